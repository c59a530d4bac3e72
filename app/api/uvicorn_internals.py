"""All uses of uvicorn's undocumented members. Each adds a guard that uvicorn has no setting for.

tests/unit/api/test_uvicorn_internals.py fails if a release of uvicorn changes one of them. Run it
before raising the upper bound in pyproject.toml.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sized
from http import HTTPStatus
from socket import socket
from types import FrameType
from typing import Any, cast

import httptools
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from ..destination.request import PAUSE_SECS
from ..units import KIB, show_size
from .responses import problem

MAX_HEADER_BYTES = 64 * KIB
_IDLE_SECS = 620
"""Longer than common load balancers keep an idle connection, so that they close it first."""
_DISCARD_SECS = 60
"""How long a refused body may keep arriving. Closing sooner could lose the response."""
_TICKS_PER_SECOND = 10


class GuardedServer(uvicorn.Server):
    """Calls `tick` every 0.1 s, enforces the deadlines, and awaits `drain` before it stops."""

    def __init__(
        self, config: uvicorn.Config, tick: Callable[[], None], drain: Callable[[], Awaitable[None]]
    ) -> None:
        super().__init__(config)
        self._tick, self._drain = tick, drain

    async def on_tick(self, counter: int) -> bool:
        self._tick()
        if counter % _TICKS_PER_SECOND == 0:
            now = asyncio.get_running_loop().time()
            for connection in list(self.server_state.connections):
                cast("GuardedHttp", connection).close_if_overdue(now)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again, so the exit status is 0."""
        self.should_exit = True

    async def shutdown(self, sockets: list[socket] | None = None) -> None:
        await self._drain()  # with the port still open, so that /readyz can report the draining
        await super().shutdown(sockets)


class _PipelineFlowControl(FlowControl):
    """Reads nothing while pipelined requests are queued, so that they cannot fill the memory."""

    def __init__(self, transport: asyncio.Transport, pipeline: Sized) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline and not self._transport.is_closing():
            super().resume_reading()


class GuardedHttp(HttpToolsProtocol):
    """Adds limits on the headers' size and time, and sends protocol errors as problems.

    In uvicorn, a "cycle" is one request and its response. `self.cycle` is the newest one.
    """

    def __init__(self, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self.in_body = False
        self._in_headers = False
        self._header_bytes = 0
        self._close_at = self.loop.time() + _IDLE_SECS
        self._running: RequestResponseCycle | None = None
        self._keep_alive_after_body = False

    @property
    def sent_early_final_response(self) -> bool:
        """Whether a response with `Connection: close` was sent while the body is still arriving."""
        cycle = self.cycle
        return self.in_body and bool(cycle) and cycle.response_complete and not cycle.keep_alive

    def pause_briefly(self) -> None:
        """Pauses reading until the request takes its buffered body, or for one loop iteration."""
        if not self.flow.read_paused and not self.transport.is_closing():
            self.flow.pause_reading()
            if not (self.cycle and self.cycle.body):
                self.loop.call_soon(self.flow.resume_reading)

    def close_if_overdue(self, now: float) -> None:
        if now < self._close_at or (self.cycle and not self.cycle.response_complete):
            return
        if self._in_headers:
            self._refuse(408, f"the headers took longer than {PAUSE_SECS:g}s")
        self.transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlowControl(transport, self.pipeline)

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnect_running()
        super().connection_lost(exc)

    def eof_received(self) -> None:
        """A client that ends only its sending side can still read why its body was refused."""
        if self.in_body and self.cycle is self._running:
            self._refuse(400, "the body ended before its Content-Length, or its last chunk")

    def data_received(self, data: bytes | memoryview) -> None:
        self._header_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(400, "the request is not valid HTTP")
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        if self._header_bytes >= MAX_HEADER_BYTES:
            self._refuse(431, f"the headers are larger than {show_size(MAX_HEADER_BYTES)}")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_headers = True
        self._close_at = self.loop.time() + PAUSE_SECS

    def on_headers_complete(self) -> None:
        self._in_headers, self.in_body, self._header_bytes = False, True, 0
        self._close_at = math.inf
        super().on_headers_complete()
        # uvicorn would add a chunked body's trailers to the request's headers.
        self.headers = cast("dict[str, Any]", self.scope)["trailers"] = []
        if self.expect_100_continue and self.cycle and self.cycle.scope is self.scope:
            # Close after a response that is sent before the body has ended. The client may or may
            # not send that body, so the start of the next request could not be found.
            self._keep_alive_after_body, self.cycle.keep_alive = self.cycle.keep_alive, False

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.in_body = False
        self._close_at = self.loop.time() + _IDLE_SECS
        if self._keep_alive_after_body:
            self._keep_alive_after_body, self.cycle.keep_alive = False, True
        super().on_message_complete()
        if not self.flow.read_paused:  # else only `receive` makes it notice a disconnect
            cast("dict[str, Any]", self.scope)["disconnect"] = self.loop.create_future()

    def on_response_complete(self) -> None:
        """Frees an unread body, and sets `_close_at` in place of uvicorn's keep-alive timer.

        Any byte cancels that timer, so a client that trickles would keep its connection for ever.
        """
        if self.cycle.response_complete:  # otherwise the body belongs to a pipelined request
            self.cycle.body = bytearray()
        seconds = _DISCARD_SECS if self.in_body else PAUSE_SECS if self._in_headers else _IDLE_SECS
        self._close_at = self.loop.time() + seconds
        if self.pipeline and not self.transport.is_closing():
            self._start_asgi_task(*self.pipeline.pop())
        self.flow.resume_reading()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def _should_upgrade(self) -> bool:
        return True  # so that uvicorn leaves every upgrade request to `_decline_upgrade`

    def _decline_upgrade(self, rest: bytes | memoryview) -> None:
        """Parses the request again without `Upgrade`, because httptools has skipped its body.

        Java's HTTP client offers HTTP/2 in this way.
        """
        if self.scope["method"] == "CONNECT":
            self._refuse(400, "this is not a proxy")
            return
        version = self.scope["http_version"].encode()
        lines = [b"%b %b HTTP/%b" % (self.scope["method"].encode(), self.url, version)]
        lines += [b"%b: %b" % (k, v) for k, v in self.scope["headers"] if k != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _disconnect_running(self) -> None:
        """Tells the running request. uvicorn tells only the newest, which may still be queued."""
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()
            if (
                future := cast("dict[str, Any]", self._running.scope).get("disconnect")
            ) and not future.done():
                future.set_result(None)

    def _refuse(self, status: int, detail: str) -> None:
        """Sends a problem, unless the request has its response already, and closes."""
        if self.transport.is_closing():
            return
        if not (self.in_body and self.cycle and self.cycle.response_started):
            headers, content = problem(status, detail, (b"connection", b"close")).encode()
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()]
            lines += [b"%b: %b" % header for header in headers]
            self.transport.write(b"\r\n".join([*lines, b"", content]))
        self._disconnect_running()
        self.transport.close()
