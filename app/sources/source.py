"""One source: when it makes a pass, and what it does when one fails."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from .. import logs
from ..config.source import AnySource
from ..errors import Cause, RemoteError, SftpostError
from ..metrics import SourceMetrics
from ..receipts import Sink
from ..state.history import History, StoredRun, Trigger, escape_surrogates
from ..state.settings_digest import SettingsDigest
from ..state.sqlite import Database
from .ack_tracker import DestinationUnavailableError
from .poller import Poller
from .runs import ActiveRun
from .single_run import SingleRun
from .stability import StabilityTracker

_FIRST_PAUSE_SECS = 0.25
_LONGEST_PAUSE_SECS = 15.0
_ATTEMPTS = 5
"""How often in a row a single run lets its server fail."""


@dataclass(frozen=True)
class Failure:
    time: float
    cause: str
    message: str


class Source:
    def __init__(
        self,
        settings: AnySource,
        sinks: Mapping[str, Sink],
        digest: SettingsDigest,
        database: Database,
        metrics: SourceMetrics,
    ) -> None:
        self.settings = settings
        self.history = History(database, settings.id)
        self.engine = Poller(settings, sinks, digest, database)
        self.last_error: Failure | None = None
        self._metrics = metrics
        self._checkpoints = self.engine.checkpoints
        self._requested: ActiveRun | None = None
        self._wake = asyncio.Event()
        self._failures = 0
        """In a row, with nothing acknowledged in between."""
        self._acknowledged = 0
        metrics.up.set_function(lambda: self.engine.up)
        metrics.last_poll.set_function(lambda: self.engine.last_poll or 0)
        metrics.pending_bytes.set_function(lambda: self.pending_bytes)

    @property
    def pending_bytes(self) -> int:
        return sum(self._checkpoints.pending.values())

    def new_run(self, by: Trigger) -> ActiveRun:
        return ActiveRun(self.settings.id, self.history, self._metrics, by)

    def request_run(self) -> StoredRun:
        """Requests that come before the run has started share it."""
        self._requested = self._requested or self.new_run("request")
        self._requested.begin()
        self._wake.set()
        return self._requested.summary

    async def serve(self) -> None:
        """Runs until it is cancelled."""
        stillness = self.engine.stillness(polled=True)
        while True:
            self._wake.clear()
            run, self._requested = self._requested, None
            pause: float | None = 0.0
            try:
                if run:
                    await self.run_once(run)
                elif self.settings.mode != "once":
                    pause = await self._poll(stillness)
                else:
                    pause = None
                    if not self.engine.up:
                        await self.engine.survey()
            except Exception as error:  # noqa: BLE001 - a source never gives up
                pause = await self._recover(error)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._wake.wait()

    async def run_once(self, run: ActiveRun) -> None:
        """Delivers what is there now, and returns when it has landed. `run` tells how it went."""
        run.begin()
        single, self._failures, over = SingleRun(self.engine, run), 0, False
        try:
            while not over:
                try:
                    await single.go_on()
                    over = True
                except Exception as error:  # noqa: BLE001 - the run must be told
                    pause = await self._recover(error)
                    if over := self._is_hopeless(error, run):
                        run.summary.error = _failure(error).message
                    else:
                        await asyncio.sleep(pause)
        finally:
            run.release(cut_short=not over)

    async def aclose(self) -> None:
        if self._requested:
            self._requested.release(cut_short=True)
        await self.engine.aclose()

    async def _poll(self, stillness: StabilityTracker) -> float:
        """Gives the pause before the next."""
        engine, run, pause = self.engine, self.new_run("poll"), self.settings.poll_interval_secs
        try:
            self._checkpoints.raise_if_set_back()
            listing, due = await engine.look(stillness, run)
            waits = [engine.wait_for(file, stillness) for file in due]
            ready = [file for file, wait in zip(due, waits, strict=True) if not wait]
            await engine.deliver(ready, listing, run)
            landing = self._checkpoints.is_busy
            await engine.tidy(listing, due, run)
        finally:
            run.release()
        if not landing:
            self._failures = 0
        # Work that was begun does not wait out a long interval.
        if landing or any(waits):
            return min(pause, max(_LONGEST_PAUSE_SECS, *waits, 0))
        return pause

    async def _recover(self, error: Exception) -> float:
        """Notes a failure, and gives the seconds to wait before the next attempt."""
        if not isinstance(error, SftpostError):
            logs.bug("could not read a source", error, source=self.settings.id)
        elif isinstance(error, RemoteError):
            self.engine.up = False
        elif isinstance(error, DestinationUnavailableError):
            error = await self._first_setback(error)
            self.engine.failing.note(error)
        failure, earlier = _failure(error), self.last_error
        if not self._failures or not earlier or earlier.message != failure.message:
            facts = {"cause": failure.cause, "detail": failure.message}
            logs.warning("a source is held up", source=self.settings.id, **facts)
        self.last_error = failure
        moved = self._checkpoints.acknowledged != self._acknowledged
        self._acknowledged = self._checkpoints.acknowledged
        self._failures = 1 if moved else self._failures + 1
        return min(_FIRST_PAUSE_SECS * 2.0 ** min(self._failures - 1, 16), _LONGEST_PAUSE_SECS)

    async def _first_setback(
        self, seen: DestinationUnavailableError
    ) -> DestinationUnavailableError:
        """Waits for all batches, as one that was submitted before `seen` may yet fail."""
        try:
            await self._checkpoints.settle()
        except DestinationUnavailableError as first:
            return first
        return seen

    def _is_hopeless(self, error: Exception, run: ActiveRun) -> bool:
        if not isinstance(error, DestinationUnavailableError):
            passing = isinstance(error, RemoteError) and not error.permanent
            return not passing or self._failures >= _ATTEMPTS
        # A destination is awaited without end, unless it needs a person and none is watching.
        why = error.error
        stuck = isinstance(why, RemoteError) and why.permanent and why.cause is not Cause.SERVER
        if isinstance(why, RemoteError) and why.cause is Cause.PERMISSION:
            stuck &= self._failures > 1  # it may deny only one file's records
        return stuck and run.summary.trigger == "pull"


def _failure(error: Exception) -> Failure:
    cause, message = "internal", "sftpost failed; its log has the details"
    if isinstance(error, RemoteError):
        cause, message = error.cause, str(error)
    elif isinstance(error, DestinationUnavailableError):
        cause, message = "destination", str(error)
    elif isinstance(error, SftpostError):
        message = str(error)
    return Failure(time.time(), cause, escape_surrogates(message))
