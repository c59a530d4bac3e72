"""A TCP connection for asyncssh that sends all the packets of one turn of the loop in one write.

asyncssh writes each packet by itself, and an empty one before it. Every write is a system call
here and a wake-up for the server.
"""

import asyncio
from collections.abc import Callable
from typing import Any


class Direct:
    """Given as asyncssh's `tunnel`, which may be anything that can create a connection."""

    async def create_connection(
        self, session_factory: Callable[[], Any], remote_host: str, remote_port: int
    ) -> tuple[Any, Any]:
        def protocol() -> Any:
            connection = session_factory()
            made = connection.connection_made
            connection.connection_made = lambda transport: made(_Gathering(transport))
            return connection

        return await asyncio.get_running_loop().create_connection(
            protocol, remote_host, remote_port
        )


class _Gathering:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._held: list[bytes] = []

    def write(self, data: bytes) -> None:
        if not self._held:
            asyncio.get_running_loop().call_soon(self._flush)
        self._held.append(data)

    def _flush(self) -> None:
        held, self._held = self._held, []
        if not self._transport.is_closing():
            self._transport.writelines(held)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)
