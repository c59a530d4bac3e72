"""Builds the destinations and sources, starts them, and shuts them down."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Self

from . import logs
from .config.destination import AnyDestination
from .config.root import Config, load
from .delivery.server import connect
from .delivery.spool import Spool
from .destination.destination import Destination
from .destination.example import ExampleWriter
from .destination.factory import build_destination
from .destination.queue.records import QueuedRecords
from .destination.record_destination import RecordDestination
from .errors import ConfigError, RetryableError
from .journal.database import Database
from .journal.journal import Journal
from .journal.pruning import Pruner
from .journal.queue.monitor import QueueMonitor
from .journal.stores import database_errors, open_store
from .metrics import DestinationMetrics, Metrics
from .receipts import FileSink, Sink
from .schema.convert import constant_errors
from .sources.context import Clock
from .sources.hosted.hosting import Hosting, hosting_errors
from .sources.inspection import settings_errors
from .sources.source import Source, build_sources
from .state import sqlite
from .tasks import TaskSet, cancel_and_wait

DestinationFactory = Callable[[AnyDestination, Metrics, Spool, QueueMonitor], Destination]

_RESPONSE_SECS = 0.5
"""The last part of `shutdownSecs`, kept for telling clients that their batches did not land."""
_JOURNAL_SECS = 0.4
"""How much of that the journal's last commit may take."""


def load_config(path: Path) -> Config:
    """Loads the file, and also checks that the keys in its credentials can be used."""
    config = load(path)
    errors = database_errors(config) + hosting_errors(config)
    for index, settings in enumerate(config.destinations):
        errors += [f"destinations[{index}].{message}" for message in constant_errors(settings)]
        if settings.type == "http":
            continue
        found = connect.key_errors(settings)
        try:
            ExampleWriter(settings).check_names()
        except ConfigError as error:
            found += error.messages
        errors += [f"destinations[{index}].{message}" for message in found]
    for index, source in enumerate(config.sources):
        errors += [f"sources[{index}].{message}" for message in settings_errors(source)]
    if errors:
        raise ConfigError(*errors)
    return config


def open_journal(config: Config, metrics: Metrics) -> Journal:
    return Journal(Database(open_store(config)), config.journal, metrics)


class Runtime:
    """All destinations and sources of one configuration. Use it with `async with`."""

    def __init__(
        self,
        config: Config,
        *,
        polling: bool = True,
        clock: Clock | None = None,
        build_destination: DestinationFactory = build_destination,
        open_journal: Callable[[Config, Metrics], Journal] = open_journal,
    ) -> None:
        """Without `polling`, a source does nothing until its `run_once` is called."""
        self.config = config
        self.metrics = Metrics()
        self.journal = open_journal(config, self.metrics)
        self.queues = QueueMonitor(self.journal, self.metrics)
        spool = Spool(config.spool_folder, config.spool_bytes)
        self.destinations = {
            settings.id: build_destination(settings, self.metrics, spool, self.queues)
            for settings in config.destinations
        }
        self.sinks = {
            n: d
            for n, d in self.destinations.items()
            if isinstance(d, RecordDestination | QueuedRecords)
        }
        """The destinations that take records."""
        self.sources: dict[str, Source] = {}
        self.draining = False
        self._polling = polling
        gauges = {n: DestinationMetrics(self.metrics, n).awaiting_admin for n in self.destinations}
        self.pruner, self._upkeep = Pruner(self.journal, gauges), TaskSet()
        self._polls: list[asyncio.Task[None]] = []
        self._database = sqlite.StateDatabase(config.state_dir) if config.sources else None
        clock = clock or Clock()
        self.hosting = Hosting(config, self.metrics, clock)
        if self._database:
            files = {n: d for n, d in self.destinations.items() if isinstance(d, FileSink)}
            sinks: dict[str, Sink | FileSink] = {**self.sinks, **files}
            self.sources = build_sources(
                config, sinks, self._database, self.metrics, clock, self.hosting.filesystem_for
            )

    async def __aenter__(self) -> Self:
        try:
            await self.journal.start()
            await self.hosting.start(self.sources, serving=self._polling)
        except BaseException:
            await self.__aexit__()
            raise
        for work in (self.pruner.run, self.queues.keep_watching, self.queues.keep_tidying):
            self._upkeep.start(work())
        for destination in self.destinations.values():
            destination.start()
        if self._polling:
            self._polls = [asyncio.create_task(source.serve()) for source in self.sources.values()]
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.shut_down()
        for source in self.sources.values():
            await source.aclose()
        await self.hosting.aclose()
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
                drains = (destination.drain() for destination in destinations)
                await asyncio.gather(self.hosting.stop(), *drains)
                await asyncio.gather(*self._polls, return_exceptions=True)
        await asyncio.gather(*(destination.stop() for destination in destinations))
        await self._upkeep.cancel_and_wait()
        if self._database:
            with suppress(RetryableError):  # the keys then stay, and a restart repeats nothing
                await self._database.sync()  # releases the sources' keys in the journal
        await self.journal.stop(_JOURNAL_SECS)
        await cancel_and_wait(self._polls)
