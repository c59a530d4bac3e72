"""One HTTP connection: uvicorn's, with bounds on what it reads ahead and on how long it idles.

Left to itself, uvicorn reads 256 KB from every ready socket before any request gets to run, keeps
that after an early answer, and waits for ever for headers of any size.
"""

import asyncio
import math
from collections.abc import Callable, Sized
from http import HTTPStatus
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from ..destination.request_body import PAUSE_SECS, READ_BYTES
from ..units import KIB, MIB, show_size
from .batches import ARRIVED
from .responses import problem

KEEP_ALIVE_SECS = 620
"""Longer than common balancers keep an idle connection, so that they close it first."""
HEAD_BYTES = 64 * KIB
DISCARD_SECS = 60
"""How long a refused body may go on arriving. Closing sooner could lose the caller its answer."""

_TURN_BYTES = 4 * MIB
_CROWDED_READ_BYTES = 8 * KIB


class SharedReadBuffer:
    """The read buffer that all connections share, and what they took in this turn of the loop."""

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(READ_BYTES))
        self._taken = 0

    @property
    def is_crowded(self) -> bool:
        return self._taken > _TURN_BYTES

    def take(self, size: int) -> memoryview:
        if not self._taken:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._taken += size
        return self.buffer[:size]

    def _next_turn(self) -> None:
        self._taken = 0


class HttpProtocol(asyncio.BufferedProtocol):
    """Chooses the size of each read, which uvloop allows to no subclass of `asyncio.Protocol`."""

    def __init__(self, intake: SharedReadBuffer, **options: Any) -> None:
        self._intake = intake
        self._http = Http(**options)

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._intake.is_crowded:
            return self._intake.buffer[:_CROWDED_READ_BYTES]
        return self._intake.buffer if self._http.in_body else self._intake.buffer[:HEAD_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        self._http.feed(self._intake.take(nbytes))
        if self._intake.is_crowded:
            self._http.give_way()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._http.connection_made(transport)  # type: ignore[arg-type]

    def connection_lost(self, exc: Exception | None) -> None:
        self._http.connection_lost(exc)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()


class _Flow(FlowControl):
    """Reads nothing while requests queue, or a caller that never waits would fill the memory."""

    def __init__(self, transport: asyncio.Transport, queued: Sized) -> None:
        super().__init__(transport)
        self._queued = queued

    def resume_reading(self) -> None:
        if self.read_paused and not self._queued and not self._transport.is_closing():
            super().resume_reading()


class _OneWrite:
    """Holds an answer's head back for its body: a write costs a tenth of a small request."""

    __slots__ = ("_held", "_transport", "close")

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self._transport = transport
        self._held = b""
        self.close = close

    def write(self, data: bytes) -> None:
        if not self._held and data.startswith(b"HTTP/1.1 200"):
            self._held = data
        else:
            self._transport.write(self._held + data)
            self._held = b""

    def is_closing(self) -> bool:
        return self._transport.is_closing()


class Http(HttpToolsProtocol):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.in_body = False
        self._in_head = False
        self._head_bytes = 0
        self._expires = self.loop.time() + KEEP_ALIVE_SECS
        self._running: RequestResponseCycle | None = None
        self._keep_alive_after_body = False
        self._discarding = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport, self.pipeline)

    def connection_lost(self, exc: Exception | None) -> None:
        self._hang_up()
        super().connection_lost(exc)

    def feed(self, data: bytes | memoryview) -> None:
        if self._discarding:
            return
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self._refuse(400, "the request is not valid HTTP")
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        if self._head_bytes >= HEAD_BYTES:
            self._refuse(431, f"the headers are larger than {show_size(HEAD_BYTES)}")

    def give_way(self) -> None:
        """Reads no more until the request takes what it has, or else until the next turn."""
        if not self.flow.read_paused and not self.transport.is_closing():
            self.flow.pause_reading()
            if not (self.cycle and self.cycle.body):
                self.loop.call_soon(self.flow.resume_reading)

    def close_if_overdue(self, now: float) -> None:
        if now < self._expires or (self.cycle and not self.cycle.response_complete):
            return
        if self._in_head:
            self._refuse(408, f"the headers took longer than {PAUSE_SECS:g}s")
        self.transport.close()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._in_head = True
        self._expires = self.loop.time() + PAUSE_SECS

    def on_headers_complete(self) -> None:
        self._in_head, self.in_body, self._head_bytes = False, True, 0
        self._expires = math.inf
        super().on_headers_complete()
        self.headers = []  # or a chunked body's trailers would join the request's headers
        if self.scope["method"] == "POST" and self.cycle and self.cycle.scope is self.scope:
            self.cycle.transport = _OneWrite(self.transport, self._close)  # type: ignore[assignment]
            if self.expect_100_continue:
                # After an early answer, nobody can tell whether the body or a request comes next.
                self._keep_alive_after_body, self.cycle.keep_alive = self.cycle.keep_alive, False

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.in_body = False
        self._expires = self.loop.time() + KEEP_ALIVE_SECS
        self.scope[ARRIVED] = True  # type: ignore[literal-required]
        if self._keep_alive_after_body:
            self._keep_alive_after_body, self.cycle.keep_alive = False, True
        super().on_message_complete()

    def on_response_complete(self) -> None:
        """As uvicorn's, without a timer for each answer: `close_if_overdue` does that job."""
        if self.cycle.response_complete:  # else it is a later request's, sent without waiting
            self.cycle.body = bytearray()
        seconds = DISCARD_SECS if self.in_body else PAUSE_SECS if self._in_head else KEEP_ALIVE_SECS
        self._expires = self.loop.time() + seconds
        if self.pipeline and not self.transport.is_closing():
            self._start_asgi_task(*self.pipeline.pop())
        self.flow.resume_reading()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        super()._start_asgi_task(cycle, app)

    def _should_upgrade(self) -> bool:
        return True  # so that uvicorn leaves the request to `_decline_upgrade`

    def _decline_upgrade(self, rest: bytes | memoryview) -> None:
        """The parser skips the body of a request that offers HTTP/2, as Java's client does."""
        if self.scope["method"] == "CONNECT":
            self._refuse(400, "this is not a proxy")
            return
        version = self.scope["http_version"].encode()
        lines = [b"%b %b HTTP/%b" % (self.scope["method"].encode(), self.url, version)]
        lines += [b"%b: %b" % (k, v) for k, v in self.scope["headers"] if k != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.feed(b"\r\n".join([*lines, b"", rest]))

    def _close(self) -> None:
        """Closing on a body that is still arriving would reset the caller before it reads."""
        if self.in_body and self.cycle.response_complete and not self.transport.is_closing():
            self._discarding = True
            self.transport.write_eof()
        else:
            self.transport.close()

    def _hang_up(self) -> None:
        """uvicorn tells only the newest request, which may still be queued."""
        if self._running and not self._running.response_complete:
            self._running.disconnected = True
            self._running.message_event.set()

    def _refuse(self, status: int, detail: str) -> None:
        if self.transport.is_closing():
            return
        if not (self.in_body and self.cycle and self.cycle.response_started):
            headers, content = problem(status, detail).encode()
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()]
            lines += [b"%b: %b" % header for header in [*headers, (b"connection", b"close")]]
            self.transport.write(b"\r\n".join([*lines, b"", content]))
        self._hang_up()
        self.transport.close()
