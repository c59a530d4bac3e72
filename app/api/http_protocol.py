"""The asyncio protocol between a client's socket and uvicorn's HTTP protocol.

It limits how much is read at a time. uvicorn alone reads 256 KB from every ready socket before any
request runs, so a few thousand clients could take gigabytes that no buffer accounts for.
"""

import asyncio
import weakref
from typing import Any, cast

from ..destination.request import READ_BYTES
from ..units import KIB, MIB
from ..write_coalescing import CoalescingProtocol, CoalescingTransport
from .uvicorn_internals import MAX_HEADER_BYTES, GuardedHttp

_BUSY_AFTER_BYTES = 4 * MIB
_BUSY_READ_BYTES = 8 * KIB


class SharedReadBuffer:
    """The buffer that all connections read into."""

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
