"""One source: how it is built, when it makes a pass, and what it does when one fails."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from .. import logs
from ..backoff import Backoff
from ..config.root import Config
from ..config.source import AnySource, SourceSettings
from ..errors import Cause, Failure, RemoteError, SftpostError
from ..metrics import Metrics, SourceMetrics
from ..receipts import FileSink, Sink
from ..remote.filesystem import FileSystem
from ..remote.sftp.sftp_fs import SftpFileSystem
from ..state.file_state import FileStateStore, settings_digest
from ..state.history import ActiveRun, History, StoredRun, Trigger, escape_surrogates
from ..state.sqlite import StateDatabase
from .ack_tracker import CheckpointTracker, DestinationUnavailableError
from .context import Clock, PathBackoff, SourceContext
from .hosted.view import StoredUploads
from .loads import Loads
from .poller import Poller, StabilityTracker
from .reader import BlockReader
from .relay import Relay
from .single_run import SingleRun
from .strategy import ReadStrategy

_MAX_DELAY_SECS = 15.0
_MAX_ATTEMPTS = 5
"""How often in a row a single run lets its server fail."""
_MAX_SLEEP_SECS = 60.0
"""Keeps a wait for a time of day right if the clock is set, or the machine was suspended."""


class Source:
    """Polls a server, or reads it once on request, and retries with a back-off."""

    def __init__(self, poller: Poller, history: History, metrics: SourceMetrics) -> None:
        self.settings = poller.context.settings
        self.history = history
        self.status = poller.status
        self.timetable = poller.timetable
        self.last_error: Failure | None = None
        self.has_more: Callable[[], Awaitable[bool]] = lambda: asyncio.sleep(0, False)
        """Whether the files that a run has read have made way for others, as on a hosted source."""
        self.on_forget: Callable[[], None] = lambda: None
        self.context = poller.context
        self._checkpoints = poller.context.checkpoints
        self._poller = poller
        self._metrics = metrics
        self._requested: ActiveRun | None = None
        self._retry_requested = False
        self._wake = asyncio.Event()
        self._backoff = Backoff(first=0.25, cap=_MAX_DELAY_SECS)
        self._failures = 0
        """In a row, with nothing acknowledged in between."""
        self._acknowledged = 0
        metrics.up.set_function(lambda: self.status.up)
        metrics.last_poll.set_function(lambda: self.status.last_poll or 0)
        metrics.pending_bytes.set_function(lambda: self.pending_bytes)
        metrics.failed_files.set_function(lambda: self.failed_files)
        metrics.last_file.set_function(lambda: self.timetable.last_file or 0)
        metrics.late.set_function(lambda: self.timetable.late_since is not None)

    @property
    def pending_bytes(self) -> int:
        return sum(self._checkpoints.pending_bytes.values())

    @property
    def failed_files(self) -> int:
        """How many files are on the server now and could not be delivered."""
        return self._poller.count_failed_files()

    def forget_files(self) -> None:
        """Makes the next run read every file again."""
        self.context.states.forget_all()
        self.on_forget()

    def retry_failed(self) -> None:
        """Makes the next run read each failed file again, from where it stopped."""
        self.context.states.retry_failed()

    def new_run(self, trigger: Trigger) -> ActiveRun:
        return ActiveRun(self.history, self._metrics, trigger)

    def request_run(self, *, retry: bool = False) -> StoredRun:
        """Asks `serve` for a single run. Requests that come before it has started share it."""
        self._requested = self._requested or self.new_run("request")
        self._requested.begin()
        self._retry_requested |= retry
        self._wake.set()
        return self._requested.summary

    def wake(self) -> None:
        """Makes `serve` poll at once, or again after the current poll. A `schedule` still holds."""
        self._wake.set()

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        stability = StabilityTracker(self.context, trust_file_times=False)
        while True:
            self._wake.clear()
            run, self._requested = self._requested, None
            delay = 0.0
            try:
                if run:
                    if self._retry_requested:
                        self._retry_requested = False
                        self.retry_failed()
                    await self.run_once(run)
                elif self.settings.polls:
                    delay = await self._poll(stability)
                else:
                    delay = await self._poll_if_scheduled()
            except Exception as error:  # noqa: BLE001 - a source never gives up
                await self._record_failure(error)
                delay = self._backoff.next_delay()
            else:
                delay = min(delay, self._seconds_until(self.timetable.next_listing))
            await self.context.clock.sleep(None if delay == math.inf else delay, self._wake)

    async def run_once(self, run: ActiveRun, *, only_retries: bool = False) -> None:
        """Delivers what is there now, and returns when it has landed. `run` tells how it went."""
        if not run.is_poll:
            run.begin()
            self._failures = 0
        new_run = partial(SingleRun, self._poller, run, only_retries=only_retries)
        single, ended = new_run(), False
        try:
            while not ended:
                try:
                    await single.resume()
                    if not (ended := not await self.has_more()):
                        single = new_run()
                except Exception as error:  # noqa: BLE001 - it is retried, or stored in the run
                    await self._record_failure(error)
                    if ended := self._should_give_up(error, run):
                        run.summary.error = self._as_failure(error).message
                    else:
                        await self.context.clock.sleep(self._backoff.next_delay())
        finally:
            run.release(interrupted=not ended)

    async def aclose(self) -> None:
        if self._requested:
            self._requested.release(interrupted=True)
        await self.context.reader.aclose()
        await self.context.fs.aclose()

    async def _poll_if_scheduled(self) -> float:
        """Returns the seconds until it is to be called again."""
        timetable, now = self.timetable, self.context.clock.time()
        if now >= (timetable.next_poll or math.inf):
            await self.run_once(run := self.new_run("poll"))
            if run.summary.error:
                return self._backoff.next_delay()
            timetable.record_scheduled_poll(now)
            self._failures = 0
        elif timetable.next_poll and self._poller.count_retried_paths():
            await self.run_once(self.new_run("poll"), only_retries=True)
        elif not self.status.up or now >= timetable.next_listing:
            await self._poller.list_files()
        delay = self._seconds_until(timetable.next_poll or math.inf)
        return min(delay, _MAX_SLEEP_SECS) if timetable.next_poll or self.settings.expect else delay

    def _seconds_until(self, moment: float) -> float:
        return max(0.0, moment - self.context.clock.time())

    async def _poll(self, stability: StabilityTracker) -> float:
        """Makes one pass, without waiting for it to land. Returns the seconds until the next."""
        run, interval = self.new_run("poll"), self.settings.poll_interval_secs
        try:
            self._checkpoints.raise_if_failed()
            listing, due = await self._poller.find_due(stability, run)
            await self._poller.deliver([file for file in due if not due[file]], listing, run)
            landing = self._checkpoints.is_busy
            await self._poller.clean_up(listing, due, run)
        finally:
            run.release()
        if not landing:
            self._failures = 0
        # Cut a long interval short while files are landing, or waiting for `minimumAgeSecs`.
        soon = max([_MAX_DELAY_SECS, *due.values()])
        return min(interval, soon) if landing or any(due.values()) else interval

    async def _record_failure(self, error: Exception) -> None:
        if not isinstance(error, SftpostError):
            logs.bug("could not read a source", error, source=self.settings.id)
        elif isinstance(error, RemoteError):
            self.status.up = False
        elif isinstance(error, DestinationUnavailableError):
            try:  # Wait for all batches, as an earlier one may yet fail and be the real cause.
                await self._checkpoints.settle()
            except DestinationUnavailableError as first:
                error = first
            self._poller.failing.count_failure(error)
        failure, previous = self._as_failure(error), self.last_error
        if not self._failures or not previous or previous.message != failure.message:
            fields = {"cause": failure.cause, "detail": failure.message}
            logs.warning("a source is held up", source=self.settings.id, **fields)
        self.last_error = failure
        if not self._failures or self._acknowledged != self._checkpoints.acknowledged:
            self._failures, self._acknowledged = 0, self._checkpoints.acknowledged
            self._backoff.reset()
        self._failures += 1

    def _should_give_up(self, error: Exception, run: ActiveRun) -> bool:
        if not isinstance(error, DestinationUnavailableError):
            is_transient = isinstance(error, RemoteError) and not error.permanent
            return not is_transient or self._failures >= _MAX_ATTEMPTS
        # Only `pull` gives up on a destination, and only for an error that a person must fix.
        reason = error.error
        if run.summary.trigger != "pull" or not isinstance(reason, RemoteError):
            return False
        if reason.cause is Cause.PERMISSION and self._failures == 1:
            return False  # it may deny only one file's records
        return reason.permanent and reason.cause is not Cause.SERVER

    def _as_failure(self, error: Exception) -> Failure:
        cause = "destination" if isinstance(error, DestinationUnavailableError) else "internal"
        cause = error.cause if isinstance(error, RemoteError) else cause
        is_expected = isinstance(error, SftpostError)
        message = str(error) if is_expected else "sftpost failed; its log has the details"
        return Failure(self.context.clock.time(), cause, escape_surrogates(message))


def filesystem_for(settings: AnySource) -> FileSystem:
    if settings.type == "sftp":
        return SftpFileSystem(settings)
    if settings.type == "hosted":
        return StoredUploads(settings)
    from ..remote.ftp.ftp_fs import FtpFileSystem

    return FtpFileSystem(settings)


def strategy_for(settings: SourceSettings, file_sink: FileSink | None = None) -> ReadStrategy:
    """Without its `file_sink`, the strategy of a source with `format: file` can only list."""
    if file_sink:
        return Relay(settings, file_sink)
    loads = settings.control_files
    return Loads(settings, loads) if loads else ReadStrategy(settings)


def build_sources(
    config: Config,
    all_sinks: Mapping[str, Sink | FileSink],
    database: StateDatabase,
    metrics: Metrics,
    clock: Clock,
    open_filesystem: Callable[[AnySource], FileSystem] = filesystem_for,
) -> dict[str, Source]:
    destinations = {settings.id: settings for settings in config.destinations}
    sources = {}
    for settings in config.sources:
        fs = open_filesystem(settings)
        reader = BlockReader(settings, fs, database.lock_source(settings.id))
        own = {name: all_sinks[name] for name in settings.destinations}
        sinks = {name: sink for name, sink in own.items() if not isinstance(sink, FileSink)}
        file_sink = next((sink for sink in own.values() if isinstance(sink, FileSink)), None)
        digest = settings_digest(settings, [destinations[name] for name in own])
        states = FileStateStore(database, settings.id, digest, reader.grows)
        tracker = CheckpointTracker(states, sinks.values(), settings.read_ahead_bytes, clock.time)
        backoff = PathBackoff(clock)
        context = SourceContext(settings, clock, fs, reader, sinks, states, tracker, backoff)
        poller = Poller(context, strategy_for(settings, file_sink), database)
        history = History(database, settings.id)
        sources[settings.id] = Source(poller, history, SourceMetrics(metrics, settings.id))
    return sources
