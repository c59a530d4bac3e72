"""The steps of one pass over a source: list, choose the files that are due, deliver, clean up."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import cast

from ..config.arrivals import parse_marker
from ..errors import Cause, RemoteError
from ..state.file_state import FileState, Version
from ..state.history import ActiveRun, escape_surrogates
from ..state.notes import Notes
from ..state.sqlite import StateDatabase
from .ack_tracker import DestinationUnavailableError
from .after_read import AfterRead
from .context import PathBackoff, SourceContext
from .listing import ListedFile, Listing, is_within
from .markers import MarkerPair, Markers
from .pipeline import FilePipeline
from .renames import LogRotation, MoveTracker
from .strategy import ReadStrategy
from .timetable import ArrivalTimes, Timetable

_CLOCK_SKEW_SECS = 86400
"""How far a wrong clock or time zone may put a server's times from ours. It is added to the age
that a file needs to be read and removed at first sight."""
_RECHECK_SECS = 1.5
"""When an `unsure` log is checked again. Servers round times to a second, so a write now shows."""
_ABANDONED_SECS = 600
_MAX_FAILURES = 3


@dataclass
class _Failures:
    data_path: str
    """The file whose records failed. For a load, it is not the control file."""
    progress: object
    acknowledged: int
    """`CheckpointTracker.acknowledged` at the last failure."""
    count: int = 0


class FailingFiles(PathBackoff):
    """The files that their destination always fails, as opposed to during an outage.

    After three failures at the same place in a file, one other file goes first. If the destination
    takes that one and fails the first again, the first is reported, and retried with a back-off.
    """

    def __init__(self, context: SourceContext) -> None:
        super().__init__(context.clock)
        self._states = context.states
        self._checkpoints = context.checkpoints
        self._failures: dict[str, _Failures] = {}
        self._waiting: list[str] = []
        self._unreported: dict[str, str] = {}

    def count_failure(self, failure: DestinationUnavailableError) -> None:
        error, data_path = failure.error, failure.read.file.path
        path = failure.read.control_path or data_path
        cause = error.cause if isinstance(error, RemoteError) else None
        if cause not in (Cause.SERVER, Cause.PERMISSION) and not failure.was_received:
            return
        progress, acknowledged = self._progress(data_path), self._checkpoints.acknowledged
        known = self._failures.get(path)
        if not known or (known.data_path, known.progress) != (data_path, progress):
            known = self._failures[path] = _Failures(data_path, progress, acknowledged)
        # Try another file at once after a denial, because `pull` gives up at the second one.
        known.count += _MAX_FAILURES if cause is Cause.PERMISSION else 1
        others_succeed = known.acknowledged != acknowledged
        known.acknowledged = acknowledged
        # With no other file left to try, blame this one only if the receiver got its records.
        all_failed = min(map(self._failure_count, [path, *self._waiting])) >= _MAX_FAILURES
        is_to_blame = others_succeed or (all_failed and failure.was_received)
        if path in self or (known.count >= _MAX_FAILURES and is_to_blame):
            reason = f"the destination keeps failing its records, so other files go first: {error}"
            if self.record_failure(path, reason):
                self._unreported[path] = reason

    def update(self, due: Iterable[ListedFile], run: ActiveRun) -> None:
        """Call after each listing. Reports files, and forgets those that have made progress."""
        while self._unreported:
            run.add_unusable(*self._unreported.popitem())
        paths = {file.path for file in due} if self._failures else set()
        self._failures = {
            path: known
            for path, known in self._failures.items()
            if path in paths or self._checkpoints.is_in_flight(path)
            if known.progress == self._progress(known.data_path)
        }
        self.keep_only(self._failures)

    def in_order(self, files: list[ListedFile]) -> list[ListedFile]:
        """Puts reported files last, and another file first if the first has failed three times."""
        others = [file for file in files if file.path not in self]
        self._waiting = [file.path for file in others]
        if others and self._failure_count(others[0].path) >= _MAX_FAILURES:
            trial = min(others, key=lambda file: self._failure_count(file.path))
            others.sort(key=lambda file: file is not trial)
        return others + [file for file in files if file.path in self]

    def _failure_count(self, path: str) -> int:
        return self._failures[path].count if path in self._failures else 0

    def _progress(self, path: str) -> object:
        state = self._states.get(path) or FileState(0, None, "partial")
        return state.position, state.delivered, state.status == "read"


class StabilityTracker:
    """Measures, by our own clock, how long each file's size and time have been unchanged."""

    def __init__(self, context: SourceContext, *, trust_file_times: bool) -> None:
        """With `trust_file_times`, a file's age when it is first seen counts too."""
        skew = _CLOCK_SKEW_SECS if context.settings.removes_files else 0
        self._skew = skew if trust_file_times else math.inf
        self._clock = context.clock
        self._seen: dict[ListedFile, float] = {}

    def ages(self, files: Iterable[ListedFile]) -> dict[ListedFile, float]:
        """Call after each listing. Forgets all other files."""
        now, seen, self._seen = self._clock.monotonic(), self._seen, {}
        paths, cutoff = {file.path for file in seen}, self._clock.time() - self._skew
        for file in files:
            since = seen.get(file, now)
            if file.path not in paths and file.modified is not None:
                since -= max(0.0, cutoff - file.modified - 1)  # servers round times down
            self._seen[file] = since
        return {file: now - since for file, since in self._seen.items()}


@dataclass
class PollStatus:
    """What the last attempt to list the server found."""

    up: bool = False
    last_poll: float | None = None
    warnings: list[str] = field(default_factory=list)
    awaiting_marker: int = 0


class Poller:
    """Performs the steps of a pass. `Source` decides when."""

    def __init__(
        self, context: SourceContext, strategy: ReadStrategy, database: StateDatabase
    ) -> None:
        settings = context.settings
        times = Notes(database, settings.id, "times", ArrivalTimes)
        last_read = max([0.0, *(state.time for _, state in context.states.items())])
        self.timetable = Timetable(settings, context.clock, times, last_read)
        self._markers = None
        if settings.marker:
            pairs = Notes(database, settings.id, "markers", MarkerPair)
            listed = Notes(database, settings.id, "listed markers", cast("type[Version]", Version))
            self._markers = Markers(parse_marker(settings.marker), pairs, listed)
        self.status = PollStatus()
        self.context = context
        self.strategy = strategy
        self.failing = FailingFiles(context)
        self._states = context.states
        self._pipeline = FilePipeline(context)
        self._after_read = AfterRead(context, strategy.retention_secs, self._markers)
        self._unreadable = context.unreadable
        self._unlistable: dict[str, str] = {}
        self._warned: set[str] = set()
        tracker = LogRotation if context.settings.mode == "tail" else MoveTracker
        self._renames = tracker(self._pipeline, strategy)

    def count_failed_files(self) -> int:
        failed = sum(state.status == "failed" for _, state in self._states.items())
        return failed + self.count_retried_paths()

    def count_retried_paths(self) -> int:
        """Those that have failed for a cause that may end without a change to the file."""
        return len(self._unreadable) + len(self.failing) + len(self._unlistable)

    def retry_filter(self) -> Callable[[str], bool]:
        """Whether a file is one of those paths, or in a folder that is one of them now."""
        folders = list(self._unlistable)
        return lambda path: self._is_reported(path) or any(is_within(path, f) for f in folders)

    def reset_backoffs(self) -> None:
        """Makes the next pass retry, and report again, every path that is in a back-off."""
        for backoff in self._unreadable, self.failing, self._after_read.unremovable:
            backoff.keep_only(())
        self._unlistable = {}

    async def list_files(self) -> Listing:
        states, status, started = self._states, self.status, self.context.clock.time()
        try:
            await states.sync()
            listing = await self._renames.list_files()
            earliest = self.timetable.last_listing - _CLOCK_SKEW_SECS
            if self._markers and self._markers.update(listing, earliest):
                listing = await self._renames.list_files()
                self._markers.update(listing, earliest)
        except Exception:
            self.timetable.record_failed_listing(started)
            raise
        status.up, status.last_poll = True, self.context.clock.time()
        if self.context.settings.warns_if_empty:
            status.warnings = list(map(escape_surrogates, listing.warnings))
        unlisted = [path for path, _ in states.items() if path not in listing.files]
        for path in filter(listing.lacks, unlisted):
            states.forget(path)
        unread = list(filter(self._is_unread, self.strategy.triggers(listing)))
        arrived = list(filter(self._is_released, unread))
        status.awaiting_marker = len(unread) - len(arrived)
        self.timetable.record_listing(started, arrived, first=states.is_new)
        if states.is_new:
            for file in self.strategy.triggers(listing):
                if self.context.settings.start_from == "now" and not states.get(file.path):
                    states.save(file.path, await self._pipeline.skip(file))
            states.register_source()
        return listing

    async def find_due(
        self, stability: StabilityTracker, run: ActiveRun
    ) -> tuple[Listing, dict[ListedFile, float]]:
        """Lists the server. Returns each file that is to be read, with the seconds it must wait."""
        listing = await self.list_files()
        for path, cause in listing.unreadable.items():
            if self._unlistable.get(path) != cause:
                run.add_unusable(path, cause)
        self._unlistable = listing.unreadable
        self._unreadable.keep_only(listing.files)
        due = list(filter(self._is_due, self.strategy.triggers(listing)))
        ages = stability.ages(due)
        unmarked = list(filterfalse(self._is_released, due))
        due = list(filter(self._is_released, due))
        self._report_skipped(listing, unmarked, run)
        # Between single runs, nothing would notice the marker, and the source would look stuck.
        self.context.checkpoints.expect(due + unmarked if self.context.settings.polls else due)
        self.failing.update(due, run)
        return listing, {
            file: max(0.0, self._minimum_age(file) - ages[file])
            for file in due
            if not (self._unreadable.in_backoff(file.path) or self.failing.in_backoff(file.path))
        }

    async def deliver(self, files: list[ListedFile], listing: Listing, run: ActiveRun) -> None:
        if files := self.failing.in_order(files):
            await self.strategy.deliver(files, listing, self._pipeline, run)

    def is_done(self, file: ListedFile) -> bool:
        """Whether it was delivered, or reported as failed."""
        state = self._states.get(file.path)
        return bool(state and state.covers(file.version)) or self._is_reported(file.path)

    async def clean_up(self, listing: Listing, due: Iterable[ListedFile], run: ActiveRun) -> None:
        if not self.strategy.defers_removal or all(map(self.is_done, due)):
            await self._after_read.remove_finished(listing, run)

    def _report_skipped(
        self, listing: Listing, unmarked: Iterable[ListedFile], run: ActiveRun
    ) -> None:
        """Warns of files with temporary names or no marker, as they may be finished all the same.

        Polls warn once, when a file is 10 minutes old. Other runs warn of every such file. A
        control file in the wrong folder gets its warning at once.
        """
        cutoff = self.context.clock.time() - _ABANDONED_SECS if run.is_poll else math.inf
        warnings = {
            f"{path} was skipped, as its name is that of an unfinished upload; "
            "if it is finished, spell out its ending in paths"
            for path, modified in listing.unfinished.items()
            if (modified or 0) < cutoff and path not in listing.files
        }
        warnings |= {
            f"{path} starts no load, as it is not in controlFiles.directory"
            for path in listing.misplaced
        }
        if markers := self._markers:
            warnings |= {markers.reason_to_wait(f) for f in unmarked if (f.modified or 0) < cutoff}
        for warning in sorted(warnings - self._warned if run.is_poll else warnings):
            run.warn(warning)
        self._warned = warnings

    def _is_reported(self, path: str) -> bool:
        return path in self._unreadable or path in self.failing

    def _is_unread(self, file: ListedFile) -> bool:
        """Whether the reading of this version has not begun."""
        state = self.context.checkpoints.latest(file.path)
        return not state or state.version != file.version

    def _is_released(self, file: ListedFile) -> bool:
        return not self._markers or self._markers.releases(file) or not self._is_unread(file)

    def _is_due(self, file: ListedFile) -> bool:
        state = self.context.checkpoints.latest(file.path)
        if not state or not state.covers(file.version):
            return True
        return state.unsure and self.context.clock.time() > state.time + _RECHECK_SECS

    def _minimum_age(self, file: ListedFile) -> float:
        state, usual = self._states.get(file.path), self.strategy.minimum_age_secs
        if (state and state.version == file.version) or self._renames.is_live_log(file.path):
            return 0.0
        return self._markers.minimum_age(file, usual) if self._markers else usual
