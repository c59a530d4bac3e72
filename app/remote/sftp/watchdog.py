"""Times SFTP calls, and detects one that gets no response."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass


class CallObserver:
    """Learns how calls to a server went. This base class records nothing."""

    def on_response(self, operation: str, seconds: float) -> None: ...

    def on_stall(self, operation: str) -> None: ...


@dataclass(eq=False, slots=True)
class PendingCall:
    """A call that is waiting for its response."""

    operation: str
    sent: float
    later_requests: int
    """How many more requests the call may send, each after the response to the one before."""


class Watchdog:
    """Calls `on_stall(operation)` when a call has been the oldest pending one for `limit` seconds.

    Time spent behind earlier calls does not count, so a slow link is not taken for a dead one.
    """

    def __init__(self, limit: float, on_stall: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._limit = limit
        self._on_stall = on_stall
        self._calls: dict[PendingCall, None] = {}
        self._oldest_since = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, operation: str) -> PendingCall:
        # One step of a listing may open, read and close the folder.
        call = PendingCall(operation, self._loop.time(), 2 if operation == "list" else 0)
        if not self._calls:
            self._oldest_since = call.sent
        self._calls[call] = None
        self._timer = self._timer or self._loop.call_later(self._limit, self._check)
        return call

    def end(self, call: PendingCall) -> float:
        """Returns the seconds that the call took."""
        now = self._loop.time()
        # Responses come in order. So an older call that is still pending has had its response and
        # sent its next request: move it to the back of the queue.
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
        remaining = self._oldest_since + self._limit - self._loop.time()
        if remaining > 0.001:
            self._timer = self._loop.call_later(remaining, self._check)
        else:
            self._on_stall(next(iter(self._calls)).operation)
