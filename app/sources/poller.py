"""The steps of a pass over a source: look, deliver, tidy."""

import math
import time
from collections.abc import Mapping

from ..config.source import AnySource
from ..receipts import Sink
from ..state.history import escape_surrogates
from ..state.settings_digest import SettingsDigest
from ..state.sqlite import Database
from .ack_tracker import CheckpointTracker
from .after_read import AfterRead
from .failing_files import FailingFiles
from .file_state import FileStateStore
from .listing import ListedFile, Listing
from .loads.control_file import is_control_file
from .loads.loader import Loader
from .moves import Moves
from .pipeline import FilePipeline, Target
from .reader import BlockReader
from .runs import ActiveRun, PathBackoff
from .site import list_files, store_for
from .stability import StabilityTracker
from .tail.log_rotation import LogRotation

_CONTROL_AGE_SECS = 2.0
"""A control file is tiny, but half of one could ask for something else."""
_CLOCK_DOUBT_SECS = 86400
"""A server's time zone or clock must not get a paused upload removed."""
_DOUBT_SECS = 1.5
"""After this, a change to a file shows in its time, which servers round to a second."""
_ABANDONED_SECS = 600
_SKIPPED = (
    "was skipped, as its name is that of an unfinished upload; "
    "if it is finished, spell out its ending in paths"
)


class Poller:
    def __init__(
        self,
        settings: AnySource,
        sinks: Mapping[str, Sink],
        digest: SettingsDigest,
        database: Database,
    ) -> None:
        self.settings = settings
        self._store = store_for(settings)
        self._reader = BlockReader(settings, self._store, database.spool)
        self.marks = FileStateStore(database, settings.id, digest, self._reader.grows)
        if settings.mode != "tail":
            self.marks.reopen_tails()
        self.checkpoints = CheckpointTracker(
            self.marks, list(sinks.values()), settings.read_ahead_bytes
        )
        self.failing = FailingFiles(self.marks, self.checkpoints)
        self.up = False
        self.last_poll: float | None = None
        self.warnings: list[str] = []
        self._sinks = sinks
        self._troubles = PathBackoff()
        self._unreadable: dict[str, str] = {}
        self._skipped: set[str] = set()
        self._feeder = FilePipeline(settings, self._reader, self.checkpoints, self._troubles)
        self._tidier = AfterRead(settings, self._store, self.marks, self.checkpoints)
        self._moves = Moves(self._store, self.marks, self.checkpoints)
        self._rotation = LogRotation(
            settings, self._store, self._reader, self.marks, self.checkpoints, self._feeder.skip
        )
        self._loader = Loader(self._feeder, sinks, self._store, self.marks)

    @property
    def failed_files(self) -> int:
        """Those that are on the server now and could not be delivered."""
        failed = sum(mark.state == "failed" for _, mark in self.marks.items())
        return failed + len(self._troubles) + len(self.failing.set_aside) + len(self._unreadable)

    def stillness(self, *, polled: bool) -> StabilityTracker:
        age = self.settings.minimum_age_secs
        age = min(age, _CONTROL_AGE_SECS) if self.settings.control_files else age
        doubt = _CLOCK_DOUBT_SECS if self.settings.removes_files else 0
        return StabilityTracker(age, math.inf if polled else doubt)

    def forget_troubles(self) -> None:
        """What the server refused is tried, and reported, anew."""
        self._troubles.keep_only(())
        self._tidier.troubles.keep_only(())
        self.failing.set_aside.keep_only(())
        self._unreadable = {}

    async def survey(self) -> Listing:
        self.marks.commit()
        if self.settings.mode == "tail":
            listing = await self._rotation.list_files()
        else:
            listing = await list_files(self._store, self.settings)
            await self._moves.follow(listing)
        self.up, self.last_poll = True, time.time()
        self.warnings = [escape_surrogates(warning) for warning in listing.warnings]
        self.marks.forget_vanished(listing)
        if self.marks.is_new:
            if self.settings.start_from == "now":
                for file in self._candidates(listing):
                    if not self.marks.get(file.path):
                        self.marks.save(file.path, await self._feeder.skip(file))
            self.marks.note_start()
        return listing

    async def look(
        self, stillness: StabilityTracker, run: ActiveRun
    ) -> tuple[Listing, list[ListedFile]]:
        """Lists the server, and gives the files that have something to be read."""
        listing = await self.survey()
        for path, cause in listing.unreadable.items():
            if self._unreadable.get(path) != cause:
                run.unusable(path, cause)
        self._unreadable = listing.unreadable
        self._report_skipped(listing, run)
        self._troubles.keep_only(listing.files)
        due = [file for file in self._candidates(listing) if self._is_due(file)]
        stillness.observe(due)
        self.checkpoints.expect(due)
        self.failing.review(due, run)
        troubles = self._troubles, self.failing.set_aside
        return listing, [f for f in due if not any(one.rests(f.path) for one in troubles)]

    def wait_for(self, file: ListedFile, stillness: StabilityTracker) -> float:
        known = self.marks.get(file.path)
        grows = self._reader.grows(file) and file.path not in self._rotation.copies
        if (known and known.version == file.version) or grows:
            return 0.0
        return stillness.wait_for(file)

    async def deliver(self, files: list[ListedFile], listing: Listing, run: ActiveRun) -> None:
        files = self.failing.in_order(files)
        if files and self.settings.control_files:
            await self._loader.load(files, listing, run)
        elif files:
            sink = self._sinks[str(self.settings.destination)]
            route = Target(self.settings, sink, self.settings, self.settings.max_error_count)
            await self._feeder.feed(files, route, run)

    def is_dealt_with(self, file: ListedFile) -> bool:
        """Whether it was delivered or reported."""
        mark = self.marks.get(file.path)
        is_reported = file.path in self._troubles or file.path in self.failing.set_aside
        return bool(mark and mark.covers(file)) or is_reported

    async def tidy(self, listing: Listing, due: list[ListedFile], run: ActiveRun) -> None:
        # A load that is not finished would miss its files.
        if not self.settings.control_files or all(map(self.is_dealt_with, due)):
            await self._tidier.tidy(listing, run)

    async def aclose(self) -> None:
        self._reader.close()
        await self._store.aclose()

    def _report_skipped(self, listing: Listing, run: ActiveRun) -> None:
        """A finished file may have such a name too. Polls report each once, when it is old."""
        is_poll = run.summary.trigger == "poll"
        latest = time.time() - _ABANDONED_SECS if is_poll else math.inf
        old = {path for path, modified in listing.unfinished.items() if (modified or 0) < latest}
        old -= listing.files.keys()
        for path in sorted(old - self._skipped if is_poll else old):
            run.warn(f"{path} {_SKIPPED}")
        self._skipped = old

    def _candidates(self, listing: Listing) -> list[ListedFile]:
        if self.settings.control_files:
            return [file for file in listing.files.values() if is_control_file(file.path)]
        return list(listing.files.values())

    def _is_due(self, file: ListedFile) -> bool:
        mark = self.checkpoints.head(file.path)
        if not mark or not mark.covers(file):
            return True
        return mark.unsure and time.time() > mark.time + _DOUBT_SECS
