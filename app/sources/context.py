"""What the steps of one source share, such as its clock."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from ..backoff import Backoff
from ..config.source import SourceSettings
from ..receipts import Sink
from ..remote.filesystem import FileSystem
from ..state.file_state import FileStateStore
from .ack_tracker import CheckpointTracker
from .reader import BlockReader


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


class PathBackoff:
    """Paths that are retried every 1 to 60 seconds, as a fix such as chmod shows in no listing."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._paths: dict[str, tuple[str, Backoff, float]] = {}
        """The last cause, the back-off and the time of the next attempt."""

    def __contains__(self, path: str) -> bool:
        return path in self._paths

    def __len__(self) -> int:
        return len(self._paths)

    def record_failure(self, path: str, cause: str) -> bool:
        """Returns whether the cause is new, and so has to be reported."""
        last_cause, backoff, _ = self._paths.get(path) or ("", Backoff(first=1, cap=60), 0)
        self._paths[path] = cause, backoff, self._clock.monotonic() + backoff.next_delay()
        return cause != last_cause

    def in_backoff(self, path: str) -> bool:
        return path in self._paths and self._clock.monotonic() < self._paths[path][2]

    def clear(self, path: str) -> None:
        self._paths.pop(path, None)

    def keep_only(self, paths: Iterable[str]) -> None:
        if self._paths:
            self._paths = {path: self._paths[path] for path in paths if path in self._paths}


@dataclass(frozen=True)
class SourceContext:
    """A source's settings, its server and destinations, and what it knows of its files."""

    settings: SourceSettings
    clock: Clock
    fs: FileSystem
    reader: BlockReader
    sinks: Mapping[str, Sink]
    states: FileStateStore
    checkpoints: CheckpointTracker
    unreadable: PathBackoff
    """The files that are listed, but that the server refuses to send."""
