"""Notices that a client has disconnected, once its request body has been read."""

import asyncio
from collections.abc import Callable

from starlette.types import Receive

_TURNS_TO_NOTICE = 8
"""Turns of the event loop, from resuming a paused socket to reporting its end: four, and spare."""


class DisconnectWatcher:
    """Waits on ASGI's `receive`, which after the body gives only the end of the connection."""

    __slots__ = ("_listeners", "_task", "disconnected")

    def __init__(self, receive: Receive) -> None:
        self.disconnected = False
        self._listeners: list[Callable[[], object]] = []
        self._task = asyncio.get_running_loop().create_task(self._watch(receive))

    def on_disconnect(self, listener: Callable[[], object]) -> None:
        """Calls `listener` at the disconnect, or now if that has happened."""
        if self.disconnected:
            listener()
        else:
            self._listeners.append(listener)

    async def catch_up(self) -> None:
        """Learns of a disconnect that arrived while the socket was not being read."""
        for _ in range(_TURNS_TO_NOTICE):
            await asyncio.sleep(0)

    def close(self) -> None:
        self._task.cancel()
        del self._task  # its traceback refers to this object, which would make a cycle

    async def _watch(self, receive: Receive) -> None:
        await receive()
        self.disconnected = True
        for listener in self._listeners:
            listener()
