"""Notices a call that gets no answer, without mistaking a slow link for a dead one."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Call:
    operation: str
    path: str
    sent: float
    later_requests: int
    """How many more it may send, each when the one before is answered."""


class Watchdog:
    """Times only the oldest call, from when the calls ahead of it were answered."""

    def __init__(self, limit: float, on_stall: Callable[[Call], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._limit = limit
        self._on_stall = on_stall
        self._calls: dict[Call, None] = {}
        self._oldest_since = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, operation: str, path: str) -> Call:
        # One step of a listing may open, read and close the folder.
        call = Call(operation, path, self._loop.time(), 2 if operation == "list" else 0)
        if not self._calls:
            self._oldest_since = call.sent
        self._calls[call] = None
        self._timer = self._timer or self._loop.call_later(self._limit, self._check)
        return call

    def end(self, call: Call) -> float:
        """Gives the seconds that the call took."""
        now = self._loop.time()
        # A call that is overtaken has sent its next request, which queues last.
        while (oldest := next(iter(self._calls))) is not call and oldest.later_requests:
            oldest.later_requests -= 1
            self._calls[oldest] = self._calls.pop(oldest)
            self._oldest_since = now
        if oldest is call:
            self._oldest_since = now
        del self._calls[call]
        return now - call.sent

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check(self) -> None:
        self._timer = None
        if not self._calls:
            return
        left = self._oldest_since + self._limit - self._loop.time()
        if left > 0.001:
            self._timer = self._loop.call_later(left, self._check)
        else:
            self._on_stall(next(iter(self._calls)))
