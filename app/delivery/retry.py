"""Upload slots, back-off, and the one clock of an outage."""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable

from ..errors import ConnectionLostError, RemoteError
from .health import Health

FIRST_PAUSE = 0.1
LONGEST_PAUSE = 4.0


class Retrier:
    def __init__(self, parallel: int, retry_for: float, health: Health) -> None:
        self._slots = asyncio.Semaphore(parallel)
        self._retry_for = retry_for
        self._health = health
        self._waiting = 0
        self._outage_ends = math.inf
        self._outages = 0
        """How many outages have run out of time."""
        self._outage_error: RemoteError | None = None

    async def run(self, path: str, attempt: Callable[[float], Awaitable[None]]) -> None:
        """Calls `attempt`, with the seconds left for retrying, until it succeeds or time is up."""
        self._waiting += 1
        try:
            await self._keep_trying(path, attempt)
        finally:
            self._waiting -= 1
            if not self._waiting:
                self._outage_ends = math.inf

    async def _keep_trying(self, path: str, attempt: Callable[[float], Awaitable[None]]) -> None:
        now = asyncio.get_running_loop().time
        outages = self._outages
        own_end = math.inf
        pause = FIRST_PAUSE
        while True:
            async with self._slots:  # not held while pausing, so a bad file holds up no other
                if self._outage_error and outages != self._outages:
                    raise self._outage_error.copy()
                try:
                    await attempt(min(own_end, self._outage_ends) - now())
                except RemoteError as error:
                    self._health.failed(error, path)
                    own_end = min(own_end, now() + self._retry_for)
                    left = self._time_left(error, own_end, now())
                    if error.permanent or left <= 0:
                        raise
                    self._health.metrics.retries[error.cause].inc()
                else:
                    self._outage_ends = math.inf
                    return
            self._health.retrying += 1
            try:
                await asyncio.sleep(min(pause * random.uniform(0.5, 1), left))
            finally:
                self._health.retrying -= 1
            pause = min(2 * pause, LONGEST_PAUSE)

    def _time_left(self, error: RemoteError, own_end: float, now: float) -> float:
        if not isinstance(error, ConnectionLostError):
            self._outage_ends = math.inf  # even a refusal shows that the server is there
            return own_end - now
        self._outage_ends = min(self._outage_ends, now + self._retry_for)
        if now < self._outage_ends - 0.001:
            return min(own_end, self._outage_ends) - now
        self._outages += 1
        self._outage_ends, self._outage_error = math.inf, error.copy()
        return 0
