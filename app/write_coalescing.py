"""Sends all that a protocol writes in one iteration of the event loop with one system call.

asyncssh writes each packet separately, and uvicorn a response's headers and body. Joining them
saves up to a tenth of the CPU time for small files and small batches.
"""

import asyncio
from typing import Any, cast

_EVENTS = ("data_received", "eof_received", "connection_lost", "pause_writing", "resume_writing")


class CoalescingTransport:
    """Wraps a transport, and holds writes until the loop's next iteration."""

    def __init__(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast("asyncio.Transport", transport)
        self._loop = asyncio.get_running_loop()
        self._pending: list[bytes] = []
        self.is_closing = transport.is_closing  # called too often for `__getattr__`

    def write(self, data: bytes) -> None:
        if not self._pending:
            self._loop.call_soon(self._flush)
        self._pending.append(data)

    def write_eof(self) -> None:
        self._flush()
        self._transport.write_eof()

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        if pending and not self.is_closing():
            self._transport.writelines(pending)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class CoalescingProtocol(asyncio.BaseProtocol):
    """Forwards a connection's events to `inner`, whose transport is a `CoalescingTransport`."""

    def __init__(self, inner: asyncio.Protocol) -> None:
        self.inner = inner
        for event in _EVENTS:
            setattr(self, event, getattr(inner, event))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.inner.connection_made(cast("asyncio.Transport", CoalescingTransport(transport)))
