"""One source: when it lists its server, and what it then does."""

import asyncio
import hashlib
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from .. import logs
from ..config.reading import FileSettings
from ..config.source import AnySource
from ..errors import Cause, RemoteError, SftpostError, TryLaterError
from ..metrics import SourceMetrics
from .checkpoints import Checkpoints, SetbackError
from .database import Database
from .discovery import File, Listing
from .feeding import Feeder, Outlet, Route
from .history import History, Summary, Trigger, legible
from .loads import Loader, is_control_file
from .marks import Marks
from .reader import Reader
from .runs import Run, Troubles
from .site import list_files, store_for
from .stillness import Stillness
from .tidying import Tidier

_FIRST_PAUSE_SECS = 0.25
_LONGEST_PAUSE_SECS = 30.0
_ATTEMPTS = 5
"""How often in a row a single run lets its server fail."""
_ROUNDS = 10
"""How often a single run looks again at files that keep changing."""
_CONTROL_AGE_SECS = 2.0
_DOUBT_SECS = 1.5
"""After this, a change to a file shows in its time, which servers round to a second."""


@dataclass(frozen=True)
class Failure:
    time: float
    cause: str
    message: str


class Source:
    def __init__(
        self,
        settings: AnySource,
        outlets: Mapping[str, Outlet],
        database: Database,
        metrics: SourceMetrics,
    ) -> None:
        self.settings = settings
        self.history = History(database, settings.id)
        self.marks = marks = Marks(database, settings.id, _digest(settings, outlets))
        self.up = False
        self.last_poll: float | None = None
        self.last_error: Failure | None = None
        self.warnings: list[str] = []
        self._database = database
        self._metrics = metrics
        self._outlets = outlets
        self._store = store = store_for(settings)
        sinks = [outlet.sink for outlet in outlets.values()]
        self._checkpoints = checkpoints = Checkpoints(marks, sinks, settings.read_ahead_bytes)
        self._troubles = troubles = Troubles()
        self._reader = reader = Reader(settings, store, database.spool)
        self._feeder = feeder = Feeder(settings, reader, checkpoints, troubles)
        self._tidier = Tidier(settings, store, marks, checkpoints)
        self._loader = settings.control_files and Loader(
            *(settings, settings.control_files, outlets, store, marks),
            *(checkpoints, troubles, reader, feeder),
        )
        self._unreadable: dict[str, str] = {}
        self._requested: Run | None = None
        self._wake = asyncio.Event()
        self._pause = 0.0
        metrics.up.set_function(lambda: self.up)
        metrics.pending_bytes.set_function(lambda: self.pending_bytes)

    @property
    def pending_bytes(self) -> int:
        return sum(self._checkpoints.pending.values())

    @property
    def failed_files(self) -> int:
        """Those that are on the server now and could not be delivered."""
        failed = sum(mark.state == "failed" for _, mark in self.marks.items())
        return failed + len(self._troubles) + len(self._unreadable)

    def new_run(self, by: Trigger) -> Run:
        return Run(self.settings.id, self.history, self._metrics, by)

    def request_run(self) -> Summary:
        """Requests that come before the run has started share it."""
        self._requested = self._requested or self.new_run("request")
        self._requested.begin()
        self._wake.set()
        return self._requested.summary

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        stillness = self._stillness(trust_times=False)
        polls = self.settings.mode != "once"
        while True:
            self._wake.clear()
            pause = self.settings.poll_interval_secs if polls else _LONGEST_PAUSE_SECS
            run, self._requested = self._requested, None
            try:
                if run:
                    await self.run_once(run)
                elif polls:
                    await self._poll(stillness)
                elif not self.up:
                    await self._list()
            except Exception as error:  # noqa: BLE001 - a source never gives up
                pause = await self._recover(error)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._wake.wait()

    async def run_once(self, run: Run) -> None:
        """Delivers what is there now, and returns when it has landed. `run` tells how it went."""
        run.begin()
        for troubles in (self._troubles, self._tidier.troubles):
            troubles.keep_only(())
        self._unreadable = {}
        single, failures = _Single(self._stillness(trust_times=True)), 0
        try:
            while True:
                records = run.summary.records
                try:
                    if await self._round(single, run):
                        break
                except Exception as error:  # noqa: BLE001 - the run must be told
                    pause = await self._recover(error)
                    failures = failures + 1 if run.summary.records == records else 1
                    if _is_hopeless(error, failures, run):
                        run.summary.error = self.last_error.message if self.last_error else None
                        break
                    await asyncio.sleep(pause)
        except asyncio.CancelledError:
            run.release(cut_short=True)
            raise
        run.release()

    def close(self) -> None:
        if self._requested:
            self._requested.release(cut_short=True)
        self._reader.close()
        self._store.close()

    async def _poll(self, stillness: Stillness) -> None:
        run = self.new_run("poll")
        try:
            self._checkpoints.raise_if_set_back()
            listing, due = await self._look(stillness, run)
            ready = [file for file in due if not self._wait_for(file, stillness)]
            await self._deliver(ready, listing, run)
            await self._tidy(due, run)
            if ready and self.settings.removes:
                self._checkpoints.once_idle(self._wake_if_tidying_helps)
            if not self._checkpoints.is_busy:
                self._pause = 0.0
        finally:
            run.release()

    def _wake_if_tidying_helps(self) -> None:
        if self.settings.poll_interval_secs > _LONGEST_PAUSE_SECS:
            self._wake.set()

    async def _round(self, single: "_Single", run: Run) -> bool:
        """Says whether the run is over."""
        await self._checkpoints.settle()
        listing, due = await self._look(single.stillness, run)
        first = single.left is None
        if first:
            self._judge_emptiness(listing, run)
        due = [file for file in due if single.left is None or file.path in single.left]
        single.left = {file.path for file in due}
        waits = {file: self._wait_for(file, single.stillness) for file in due}
        # The first wait comes before any reading, which keeps the files in order.
        if not (first and any(waits.values())):
            ready = [file for file in due if not waits[file]]
            try:
                await self._deliver(ready, listing, run)
                await self._checkpoints.settle()
            finally:
                single.left -= {
                    f.path for f in ready if self._is_done(f) or f.path in self._troubles
                }
        single.rounds += 1
        if single.left and single.rounds < _ROUNDS:
            await asyncio.sleep(
                max(_FIRST_PAUSE_SECS / 5, *(waits[f] for f in due if f.path in single.left))
            )
            return False
        run.summary.warnings += [
            legible(f"{path} keeps changing, and is left for the next run") for path in single.left
        ]
        await self._tidy(due, run)
        self._database.commit()
        self._pause = 0.0
        return True

    async def _look(self, stillness: Stillness, run: Run) -> tuple[Listing, list[File]]:
        """Lists the server, and gives the files that have something to be read."""
        listing = await self._list()
        for path, cause in listing.unreadable.items():
            if self._unreadable.get(path) != cause:
                run.unusable(path, cause)
        self._unreadable = listing.unreadable
        self._troubles.keep_only(listing.files)
        due = [file for file in self._candidates(listing) if self._is_due(file)]
        stillness.observe(due)
        self._checkpoints.expect(due)
        return listing, [file for file in due if not self._troubles.rests(file.path)]

    async def _list(self) -> Listing:
        self._database.commit()
        listing = await list_files(self._store, self.settings)
        self.up, self.last_poll = True, time.time()
        self._metrics.last_poll.set(self.last_poll)
        self.warnings = [legible(warning) for warning in listing.empty]
        self.marks.forget_vanished(listing)
        if self.marks.is_new:
            if self.settings.start_from == "now":
                for file in self._candidates(listing):
                    if not self.marks.get(file.path):
                        self.marks.save(file.path, await self._feeder.skip(file))
            self.marks.note_start()
        return listing

    def _candidates(self, listing: Listing) -> list[File]:
        files = list(listing.files.values())
        return [file for file in files if is_control_file(file.path)] if self._loader else files

    def _is_due(self, file: File) -> bool:
        mark = self._checkpoints.head(file.path)
        if not mark or not mark.covers(file):
            return True
        return mark.unsure and time.time() > mark.time + _DOUBT_SECS

    def _is_done(self, file: File) -> bool:
        mark = self.marks.get(file.path)
        return bool(mark and mark.covers(file))

    def _wait_for(self, file: File, stillness: Stillness) -> float:
        known = self.marks.get(file.path)
        if self._reader.grows(file) or (known and known.version == file.version):
            return 0.0
        return stillness.wait_for(file)

    def _stillness(self, *, trust_times: bool) -> Stillness:
        age = self.settings.minimum_age_secs
        return Stillness(
            min(age, _CONTROL_AGE_SECS) if self._loader else age, trust_times=trust_times
        )

    async def _deliver(self, files: list[File], listing: Listing, run: Run) -> None:
        if not files:
            return
        if self._loader:
            await self._loader.load(files, listing, run)
        else:
            outlet = self._outlets[str(self.settings.destination)]
            route = Route(outlet, self.settings, self.settings.max_error_count)
            await self._feeder.feed(files, route, run)

    async def _tidy(self, due: list[File], run: Run) -> None:
        # A load that is not finished would miss its files.
        if not self._loader or all(self._is_done(f) or f.path in self._troubles for f in due):
            self._database.commit()
            await self._tidier.tidy(run)

    def _judge_emptiness(self, listing: Listing, run: Run) -> None:
        if self.settings.allow_empty or self._loader:
            run.summary.warnings += self.warnings
        elif self.warnings:
            run.summary.error = (
                f"{'; '.join(self.warnings)}. If that is normal, set allowEmpty: true"
            )

    async def _recover(self, error: Exception) -> float:
        """Notes a failure, and gives the seconds to wait before the next attempt."""
        if not isinstance(error, SftpostError):
            logs.bug("could not read a source", error, source=self.settings.id)
            error = TryLaterError("sftpost failed; its log has the details")
        cause, message = "internal", legible(str(error))
        if isinstance(error, RemoteError):
            cause, self.up = error.cause, False
        elif isinstance(error, SetbackError):
            cause, message = "destination", f"the destination failed: {message}"
        if not self._pause or not self.last_error or self.last_error.message != message:
            logs.warning(
                "a source is held up", source=self.settings.id, cause=cause, detail=message
            )
        self.last_error = Failure(time.time(), cause, message)
        if isinstance(error, SetbackError):
            with suppress(SetbackError):
                await self._checkpoints.settle()
        self._pause = min(2 * self._pause or _FIRST_PAUSE_SECS, _LONGEST_PAUSE_SECS)
        return self._pause


@dataclass
class _Single:
    """How far a single run has come."""

    stillness: Stillness
    left: set[str] | None = None
    """Of the files that were due when it began."""
    rounds: int = 0


def _is_hopeless(error: Exception, failures: int, run: Run) -> bool:
    if not isinstance(error, SetbackError):
        return failures >= _ATTEMPTS or not isinstance(error, RemoteError) or error.permanent
    # A destination is awaited without end, unless it needs a person and none is watching.
    why = error.error
    stuck = isinstance(why, RemoteError) and why.permanent and why.cause is not Cause.SERVER
    return stuck and run.summary.trigger == "pull"


def _digest(settings: AnySource, outlets: Mapping[str, Outlet]) -> str:
    """Changes with any setting that could cure a failed file."""
    parts = [getattr(settings, name) for name in (*FileSettings.model_fields, "control_files")]
    parts += [outlet.settings for outlet in outlets.values()]
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()
