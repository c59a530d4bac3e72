"""Runs the application under uvicorn: the listener, each connection's reads, and signals."""

import asyncio
import gc
import resource
import signal
import socket
import weakref
from contextlib import suppress
from functools import partial
from typing import Any, cast

import uvicorn

from .. import logs
from ..destination.request import READ_BYTES
from ..errors import SftpostError
from ..malloc_trim import HeapTrimmer
from ..runtime import Runtime
from ..units import KIB, MIB
from ..write_coalescing import CoalescingProtocol, CoalescingTransport
from .app import create_app
from .uvicorn_internals import MAX_HEADER_BYTES, GuardedHttp, GuardedServer

_BACKLOG = 8192
_BUSY_AFTER_BYTES = 4 * MIB
_BUSY_READ_BYTES = 8 * KIB
_WANTED_DESCRIPTORS = 65_536
_GC_THRESHOLD = 10_000
"""At Python's 700, rescanning the requests in flight takes 7% of the CPU time of small batches."""
_OTHER_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
"""Operators and log rotation send these, and by default each would end the process at once."""


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SftpostError(f"cannot listen on {host} port {port}: {error.strerror}") from None


class Server(GuardedServer):
    """Serves a `Runtime` until a signal arrives or `should_exit` is set."""

    def __init__(self, runtime: Runtime, *, stop_on_sighup: bool = False) -> None:
        """`stop_on_sighup` is for a server that should end with its terminal."""
        self._stop_signals = {signal.SIGQUIT, *([signal.SIGHUP] if stop_on_sighup else [])}
        config = uvicorn.Config(
            create_app(runtime),
            http=cast("type[asyncio.Protocol]", partial(HttpProtocol, SharedReadBuffer())),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config, HeapTrimmer(runtime).trim_if_needed, runtime.shut_down)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        _raise_descriptor_limit()
        for number in _OTHER_SIGNALS:
            if not callable(signal.getsignal(number)):  # else the embedding program handles it
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        gc.freeze()  # objects from start-up are never freed, so collections can skip them
        gc.set_threshold(_GC_THRESHOLD)
        await super().serve(sockets)

    def _on_signal(self, number: signal.Signals) -> None:
        if number in self._stop_signals:
            self.should_exit = True
        else:
            logs.info("ignored a signal; SIGTERM stops sftpost", signal=number.name)


def _raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard < 0 else min(hard, _WANTED_DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


class SharedReadBuffer:
    """The buffer that all connections read into. It counts the reads, so that they can be limited.

    uvicorn alone reads 256 KB from every ready socket before any request runs, so a few thousand
    clients could take gigabytes that no buffer accounts for.
    """

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(READ_BYTES))
        self.is_busy = False
        """Whether more than 4 MiB have been read in this iteration of the event loop."""
        self._bytes_read = 0

    def take(self, size: int) -> memoryview:
        """The bytes that were just read. They are valid until the next read."""
        if not self._bytes_read:
            asyncio.get_running_loop().call_soon(self._reset)
        self._bytes_read += size
        self.is_busy = self._bytes_read > _BUSY_AFTER_BYTES
        return self.buffer[:size]

    def _reset(self) -> None:
        self._bytes_read, self.is_busy = 0, False


class HttpProtocol(CoalescingProtocol, asyncio.BufferedProtocol):
    """One connection. While the shared buffer is busy, it reads 8 KiB and then pauses.

    It wraps `GuardedHttp` because uvloop lets no `asyncio.Protocol` choose the size of a read.
    """

    inner: GuardedHttp

    def __init__(self, shared: SharedReadBuffer, **uvicorn_arguments: Any) -> None:
        super().__init__(GuardedHttp(**uvicorn_arguments))
        self._shared = shared

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = _LingeringTransport(transport, self.inner)
        self.inner.connection_made(cast("asyncio.Transport", self._transport))

    def get_buffer(self, sizehint: int) -> memoryview:
        buffer = self._shared.buffer
        if self._shared.is_busy:
            return buffer[:_BUSY_READ_BYTES]
        return buffer if self.inner.in_body else buffer[:MAX_HEADER_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        data = self._shared.take(nbytes)
        if not self._transport.lingering:
            self.inner.data_received(data)
        if self._shared.is_busy:
            self.inner.pause_briefly()


class _LingeringTransport(CoalescingTransport):
    """After a response that came before the end of the body, `close` ends only the sending side.

    A full close would reset the connection, and the client would lose the response. The rest of
    the body is discarded until the client closes, or `close` is called again.
    """

    def __init__(self, transport: asyncio.BaseTransport, http: GuardedHttp) -> None:
        super().__init__(transport)
        self.lingering = False
        self._http: GuardedHttp = weakref.proxy(http)  # it refers to this object

    def close(self) -> None:
        if self.lingering or self.is_closing() or not self._http.sent_early_final_response:
            super().close()
        else:
            self.lingering = True
            self.write_eof()
