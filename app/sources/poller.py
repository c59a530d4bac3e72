"""The steps of one pass over a source: list, choose the files that are due, deliver, clean up."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from ..state.file_state import Version
from ..state.history import escape_surrogates
from .ack_tracker import DestinationUnavailableError
from .after_read import AfterRead
from .clock import Clock
from .context import SourceContext
from .failures import FailingFiles
from .listing import ListedFile, Listing
from .moves import MoveTracker
from .pipeline import FilePipeline
from .runs import ActiveRun
from .strategy import Pass, ReadStrategy
from .tail.log_rotation import LogRotation

_CLOCK_SKEW_SECS = 86400
"""Added to the age that a file needs to be read and removed at first sight, in case the server's
clock or time zone is wrong."""
_RECHECK_SECS = 1.5
"""When an `unsure` log is checked again. Servers round times to a second, so a write now shows."""
_ABANDONED_SECS = 600
_SKIPPED = (
    "was skipped, as its name is that of an unfinished upload; "
    "if it is finished, spell out its ending in paths"
)


class RenameTracker(Protocol):
    """Moves a file's state when its path changes: `LogRotation` for `tail`, or `MoveTracker`."""

    async def list_files(self) -> Listing: ...

    def is_live_log(self, path: str) -> bool:
        """Whether the file is read while it is being written."""


class StabilityTracker:
    """Measures, by our own clock, how long each file's size and time have been unchanged."""

    def __init__(self, minimum_age: float, skew: float, clock: Clock) -> None:
        """A file's age when it is first seen, less `skew`, counts as time without a change."""
        self._minimum_age = minimum_age
        self._skew = skew
        self._clock = clock
        self._seen: dict[str, tuple[Version, float]] = {}
        self._listed_at = 0.0

    def observe(self, files: Iterable[ListedFile]) -> None:
        """Call after each listing. Forgets all other files."""
        self._listed_at = self._clock.monotonic()
        self._seen = {file.path: (file.version, self._unchanged_since(file)) for file in files}

    def delay(self, file: ListedFile) -> float:
        """The seconds from the last listing until one that could find the file old enough."""
        return max(0.0, self._seen[file.path][1] + self._minimum_age - self._listed_at)

    def _unchanged_since(self, file: ListedFile) -> float:
        if seen := self._seen.get(file.path):
            return seen[1] if seen[0] == file.version else self._listed_at
        if file.modified is None:
            return self._listed_at
        age = self._clock.time() - file.modified - 1  # servers round times down to a second
        return self._listed_at - max(0.0, age - self._skew)


@dataclass
class PollStatus:
    """What the last attempt to list the server found."""

    up: bool = False
    last_poll: float | None = None
    warnings: list[str] = field(default_factory=list)


class Poller:
    """Performs the steps of a pass. `Source` decides when."""

    def __init__(self, context: SourceContext, strategy: ReadStrategy) -> None:
        self.status = PollStatus()
        self._context = context
        self._settings = context.settings
        self._states = context.states
        self._strategy = strategy
        self._pipeline = FilePipeline(context)
        self._after_read = AfterRead(context, strategy.retention_secs)
        self._unreadable = context.unreadable
        self._failing = FailingFiles(context.states, context.checkpoints, context.clock)
        self._unlistable: dict[str, str] = {}
        self._skipped: set[str] = set()
        list_files = partial(strategy.list_files, context.fs)
        self._renames: RenameTracker = (
            LogRotation(context, list_files, self._pipeline.skip)
            if context.settings.mode == "tail"
            else MoveTracker(context, list_files)
        )

    def count_failed_files(self) -> int:
        failed = sum(state.status == "failed" for _, state in self._states.items())
        return failed + len(self._unreadable) + len(self._failing) + len(self._unlistable)

    def new_stability_tracker(self, *, trust_file_times: bool) -> StabilityTracker:
        skew = _CLOCK_SKEW_SECS if self._settings.removes_files else 0
        age, clock = self._strategy.minimum_age_secs, self._context.clock
        return StabilityTracker(age, skew if trust_file_times else math.inf, clock)

    def reset_backoffs(self) -> None:
        """Makes the next pass retry, and report again, every path that is in a back-off."""
        for backoff in self._unreadable, self._failing, self._after_read.unremovable:
            backoff.keep_only(())
        self._unlistable = {}

    def destination_failed(self, error: DestinationUnavailableError) -> None:
        self._failing.count_failure(error)

    async def list_files(self) -> Listing:
        states, status = self._states, self.status
        states.commit()
        listing = await self._renames.list_files()
        status.up, status.last_poll = True, self._context.clock.time()
        status.warnings = list(map(escape_surrogates, listing.warnings))
        for path in [path for path, _ in states.items() if path not in listing.files]:
            if listing.lacks(path):
                states.forget(path)
        if states.is_new:
            for file in self._strategy.triggers(listing):
                if self._settings.start_from == "now" and not states.get(file.path):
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
        self._report_skipped(listing, run)
        self._unreadable.keep_only(listing.files)
        due = list(filter(self._is_due, self._strategy.triggers(listing)))
        stability.observe(due)
        self._context.checkpoints.expect(due)
        self._failing.update(due, run)
        return listing, {
            file: stability.delay(file) if self._must_be_stable(file) else 0.0
            for file in due
            if not (self._unreadable.in_backoff(file.path) or self._failing.in_backoff(file.path))
        }

    def may_be_empty(self, listing: Listing) -> bool:
        return self._settings.allow_empty or self._strategy.may_be_empty(listing)

    async def deliver(self, files: list[ListedFile], listing: Listing, run: ActiveRun) -> None:
        if files := self._failing.in_order(files):
            await self._strategy.deliver(files, Pass(self._context, self._pipeline, listing, run))

    def is_done(self, file: ListedFile) -> bool:
        """Whether it was delivered, or reported as failed."""
        state = self._states.get(file.path)
        is_reported = file.path in self._unreadable or file.path in self._failing
        return bool(state and state.covers(file.version)) or is_reported

    async def clean_up(self, listing: Listing, due: Iterable[ListedFile], run: ActiveRun) -> None:
        if not self._strategy.defers_removal or all(map(self.is_done, due)):
            await self._after_read.remove_delivered(listing, run)

    def _report_skipped(self, listing: Listing, run: ActiveRun) -> None:
        """Warns of files with temporary names, as a finished file may have such a name too.

        Polls warn once, when a file is 10 minutes old. Other runs warn of every such file.
        """
        cutoff = self._context.clock.time() - _ABANDONED_SECS if run.is_poll else math.inf
        old = {path for path, modified in listing.unfinished.items() if (modified or 0) < cutoff}
        old -= listing.files.keys()
        for path in sorted(old - self._skipped if run.is_poll else old):
            run.warn(f"{path} {_SKIPPED}")
        self._skipped = old

    def _is_due(self, file: ListedFile) -> bool:
        state = self._context.checkpoints.latest(file.path)
        if not state or not state.covers(file.version):
            return True
        return state.unsure and self._context.clock.time() > state.time + _RECHECK_SECS

    def _must_be_stable(self, file: ListedFile) -> bool:
        state = self._states.get(file.path)
        is_resumed = state and state.version == file.version
        return not (is_resumed or self._renames.is_live_log(file.path))
