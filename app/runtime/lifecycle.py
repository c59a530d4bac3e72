"""Builds the parts, owns their tasks, and shuts them down."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Self

from ..config.load import load
from ..config.root import Config
from ..destination.factory import build_destination
from ..errors import ConfigError
from ..formats.pipeline import OutputPipeline
from ..metrics import Metrics
from ..remote.ssh import connect
from ..sources.check import settings_errors
from ..sources.clock import SYSTEM_CLOCK, Clock
from ..sources.factory import build_sources
from ..sources.source import Source
from ..state.sqlite import Database

_TIME_TO_ANSWER = 0.5
"""The end of `shutdownSecs` that is kept for telling callers that their batches did not land."""


def load_config(path: Path) -> Config:
    """Loads the file, and also checks what its credentials hold."""
    config = load(path)
    faults = []
    for index, settings in enumerate(config.destinations):
        if settings.type != "sftp":
            continue
        found = connect.key_errors(settings)
        try:
            OutputPipeline(settings)
        except ConfigError as error:
            found += error.messages
        faults += [f"destinations[{index}].{fault}" for fault in found]
    for index, source in enumerate(config.sources):
        faults += [f"sources[{index}].{fault}" for fault in settings_errors(source)]
    if faults:
        raise ConfigError(*faults)
    return config


class Runtime:
    """Use as `async with`, inside the event loop."""

    def __init__(
        self, config: Config, *, polling: bool = True, clock: Clock = SYSTEM_CLOCK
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
                config, self.destinations, self._database, self.metrics, clock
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
        destinations = self.destinations.values()
        for poll in self._polls:
            poll.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.config.shutdown_secs - _TIME_TO_ANSWER):
                stopped = asyncio.gather(*self._polls, return_exceptions=True)
                await asyncio.gather(*(destination.drain() for destination in destinations))
                await stopped
        await asyncio.gather(*(destination.stop() for destination in destinations))
