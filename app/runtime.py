"""The running process: its destinations and sources, from start to shutdown, and its heap."""

import asyncio
import ctypes
import mmap
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

import pyarrow as pa

from . import logs
from .config.destination import AnyDestination
from .config.root import Config, load
from .destination.destination import Destination
from .destination.factory import build_destination
from .errors import ConfigError
from .formats.pipeline import OutputPipeline
from .metrics import Metrics
from .remote.ssh import connect
from .sources.context import Clock
from .sources.inspection import settings_errors
from .sources.source import Source, build_sources
from .state.sqlite import Database
from .tasks import cancel_and_wait
from .units import MIB

_RESPONSE_SECS = 0.5
"""The last part of `shutdownSecs`, kept for telling clients that their batches did not land."""
_SLACK_BYTES = 32 * MIB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def load_config(path: Path) -> Config:
    """Loads the file, and also checks that the keys in its credentials can be used."""
    config = load(path)
    errors = []
    for index, settings in enumerate(config.destinations):
        if settings.type != "sftp":
            continue
        found = connect.key_errors(settings)
        try:
            OutputPipeline(settings)
        except ConfigError as error:
            found += error.messages
        errors += [f"destinations[{index}].{message}" for message in found]
    for index, source in enumerate(config.sources):
        errors += [f"sources[{index}].{message}" for message in settings_errors(source)]
    if errors:
        raise ConfigError(*errors)
    return config


class Runtime:
    """All destinations and sources of one configuration. Use it with `async with`."""

    def __init__(
        self,
        config: Config,
        *,
        polling: bool = True,
        clock: Clock | None = None,
        build_destination: Callable[[AnyDestination, Metrics], Destination] = build_destination,
    ) -> None:
        """Without `polling`, a source does nothing until its `run_once` is called."""
        self.config = config
        self.metrics = Metrics()
        self.destinations = {s.id: build_destination(s, self.metrics) for s in config.destinations}
        self.sources: dict[str, Source] = {}
        self.draining = False
        self._polling = polling
        self._polls: list[asyncio.Task[None]] = []
        self._database = Database(config.state_dir) if config.sources else None
        if self._database:
            self.sources = build_sources(
                config, self.destinations, self._database, self.metrics, clock or Clock()
            )

    async def __aenter__(self) -> Self:
        for destination in self.destinations.values():
            destination.start()
        if self._polling:
            self._polls = [asyncio.create_task(source.serve()) for source in self.sources.values()]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shut_down()
        for source in self.sources.values():
            await source.aclose()
        if self._database:
            self._database.close()

    async def shut_down(self) -> None:
        """Lands what it can within `shutdownSecs`, and fails the rest."""
        if self.draining:
            return
        self.draining = True
        logs.info("draining")
        destinations = self.destinations.values()
        for poll in self._polls:
            poll.cancel()  # it ends once the batches that it has submitted have their outcomes
        with suppress(TimeoutError):
            async with asyncio.timeout(self.config.shutdown_secs - _RESPONSE_SECS):
                await asyncio.gather(*(destination.drain() for destination in destinations))
                await asyncio.gather(*self._polls, return_exceptions=True)
        await asyncio.gather(*(destination.stop() for destination in destinations))
        await cancel_and_wait(self._polls)


class HeapTrimmer:
    """Returns free heap memory to the system. Without glibc it does nothing.

    Each thread has a heap of its own, and Arrow would have one more. Bodies are read on one thread
    and converted on others, so each heap would grow to `bufferBytes` in turn and stay there. One
    shared heap would avoid that, but waiting for its lock slows wide tables by a third.
    """

    def __init__(self, runtime: Runtime) -> None:
        """Call before threads start. From then on, a freed block of 2 MiB or more is unmapped."""
        self._budgets = [destination.budget for destination in runtime.destinations.values()]
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        if self._libc:
            pa.set_memory_pool(pa.system_memory_pool())
            self._libc.mallopt(_M_MMAP_THRESHOLD, 2 * MIB)
            self._libc.mallopt(_M_TRIM_THRESHOLD, 16 * MIB)
            self._idle_bytes = _resident_bytes()

    def trim_if_needed(self) -> None:
        """Trims only when the process is 32 MiB over its budgets, as regrowing costs time."""
        if not (self._libc and any(budget.used for budget in self._budgets)):
            return
        allowed = sum(budget.limit for budget in self._budgets)
        if any(budget.used > budget.limit // 2 for budget in self._budgets):
            allowed = sum(min(budget.limit, 2 * budget.used) for budget in self._budgets)
        if _resident_bytes() > self._idle_bytes + allowed + _SLACK_BYTES:
            self._libc.malloc_trim(0)


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:  # connections may have used up the file descriptors
        return 0
