"""What the API hands to a destination: one request, whose body has not been read yet."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..config.root import Token
from ..tasks import TaskSet

_LOOP_ITERATIONS_TO_NOTICE = 8
"""From resuming a paused socket to reporting its end, the event loop needs 4 iterations."""


class DisconnectedError(Exception):
    """The client has disconnected, so it gets no response."""


@dataclass(slots=True)
class BatchHeaders:
    """The request headers that describe a batch."""

    content_type: str
    codecs: Sequence[str]
    """The compressions to undo, in that order."""
    length: int | None
    wait: float | None
    """From `Prefer: wait=`."""
    prefix: str | None
    record_type: str
    file_name: str | None
    idempotency_key: bytes | None


class BatchRequest(Protocol):
    """A request that posts a batch."""

    token: Token | None
    max_body_bytes: int

    def headers(self) -> BatchHeaders:
        """Raises a `ClientError` for a malformed header."""

    async def receive(self) -> tuple[bytes, bool]:
        """The next part of the body, and whether more follows. Raises `DisconnectedError`."""

    async def wait_for_disconnect(self) -> None:
        """May be called only after the whole body has been received."""


class DisconnectWatcher:
    """Notices that a request's client disconnects, until `close` is called."""

    __slots__ = ("_listeners", "_task", "disconnected")

    def __init__(self, request: BatchRequest, owner: TaskSet) -> None:
        self.disconnected = False
        self._listeners: list[Callable[[], object]] = []
        self._task = owner.start(self._watch(request))

    def on_disconnect(self, listener: Callable[[], object]) -> None:
        """Calls `listener` at the disconnect, or now if that has happened."""
        if self.disconnected:
            listener()
        else:
            self._listeners.append(listener)

    async def catch_up(self) -> None:
        """Learns of a disconnect that arrived while the socket was not being read."""
        for _ in range(_LOOP_ITERATIONS_TO_NOTICE):
            await asyncio.sleep(0)

    def close(self) -> None:
        self._task.cancel()
        del self._task  # its traceback refers to this object, which would make a cycle

    async def _watch(self, request: BatchRequest) -> None:
        await request.wait_for_disconnect()
        self.disconnected = True
        for listener in self._listeners:
            listener()
