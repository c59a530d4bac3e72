"""The time, as a source sees it."""

import asyncio
import time
from contextlib import suppress


class Clock:
    """The real time. Tests and simulations pass a subclass."""

    def time(self) -> float:
        return time.time()

    def monotonic(self) -> float:
        return time.monotonic()

    async def sleep(self, seconds: float | None, wake: asyncio.Event | None = None) -> None:
        """Returns after `seconds`, or as soon as `wake` is set."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await (wake or asyncio.Event()).wait()


SYSTEM_CLOCK = Clock()
