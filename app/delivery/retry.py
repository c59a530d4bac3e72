"""Upload slots and retries."""

import asyncio
import math
from collections.abc import Awaitable, Callable

from ..backoff import Backoff
from ..errors import ConnectionLostError, RemoteError
from .health import Health

Attempt = Callable[[float], Awaitable[None]]
"""One attempt to upload a file. Its argument is how many seconds are left for retries."""


class Retrier:
    """Runs up to `slots` attempts at once, and retries each file for `retry_for_secs`.

    While the server does not respond, all files share one deadline. Otherwise each file that
    waits for a slot would start its own `retry_for_secs`, and the last would fail much later.
    """

    def __init__(self, slots: int, retry_for_secs: float, health: Health) -> None:
        self.in_backoff = 0
        """How many files are waiting for their next attempt. They hold no slot."""
        self._slots = asyncio.Semaphore(slots)
        self._retry_for_secs = retry_for_secs
        self._health = health
        self._files = 0
        self._outage_deadline = math.inf
        self._expired_outage: RemoteError | None = None
        """The error of the last outage that reached its deadline; a new object for each."""

    async def run(self, path: str, attempt: Attempt) -> None:
        """Calls `attempt` until it succeeds, its error is permanent, or the time is up."""
        self._files += 1
        try:
            await self._retry(path, attempt)
        finally:
            self._files -= 1
            if not self._files:
                self._outage_deadline = math.inf

    async def _retry(self, path: str, attempt: Attempt) -> None:
        now = asyncio.get_running_loop().time
        earlier_outage = self._expired_outage
        deadline = math.inf
        backoff = Backoff(first=0.1, cap=4.0)
        while True:
            async with self._slots:
                if self._expired_outage and self._expired_outage is not earlier_outage:
                    raise self._expired_outage.copy()
                try:
                    await attempt(min(deadline, self._outage_deadline) - now())
                except RemoteError as error:
                    self._health.record_failure(error, path)
                    deadline = min(deadline, now() + self._retry_for_secs)
                    seconds_left = self._seconds_left(error, deadline, now())
                    if error.permanent or seconds_left <= 0:
                        raise
                    self._health.metrics.retries[error.cause].inc()
                else:
                    self._outage_deadline = math.inf
                    return
            self.in_backoff += 1
            try:
                await asyncio.sleep(min(backoff.next_delay(), seconds_left))
            finally:
                self.in_backoff -= 1

    def _seconds_left(self, error: RemoteError, deadline: float, now: float) -> float:
        if not isinstance(error, ConnectionLostError):
            self._outage_deadline = math.inf  # a refusal shows that the server responds
            return deadline - now
        self._outage_deadline = min(self._outage_deadline, now + self._retry_for_secs)
        if now < self._outage_deadline - 0.001:
            return min(deadline, self._outage_deadline) - now
        self._outage_deadline, self._expired_outage = math.inf, error.copy()
        return 0
