"""Turns receipts into saved positions.

Invariants:
- A mark is saved only when every batch before it in its file was acknowledged.
- After a batch fails, no later mark of that file is saved until reading has gone back.
- Records are not kept for a retry. They are read again from the last saved mark.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from ..errors import ClientError, SftpostError, is_unconfirmed
from ..receipts import Outcome, Receipt, Series, Sink
from ..state.history import FileReport, RejectedRecord, escape_surrogates
from .file_state import FileState, FileStateStore
from .listing import ListedFile
from .runs import ActiveRun

_STEP_BYTES = 2**12
"""About what it costs to await a batch, however small."""


class DestinationUnavailableError(SftpostError):
    """A destination could not take records that it may take later."""

    def __init__(self, flight: "FileRead", error: SftpostError, *, was_received: bool) -> None:
        """`was_received` says that the records were sent, and not turned away unread."""
        super().__init__(f"the destination failed at {flight.file.name}: {error}")
        self.error = error
        self.path = flight.file.path
        self.control_path = flight.control_path
        self.was_received = was_received


@dataclass(eq=False)
class FileRead:
    """One reading of one file, until the fate of all its batches is known."""

    file: ListedFile
    run: ActiveRun
    report: FileReport
    lane: "_PathQueue"
    growing: bool
    saved: FileState
    """The start, and then the last acknowledged step."""
    control_path: str | None = None
    """Of the load that the file belongs to."""

    def delivered(self, records: int) -> None:
        self.report.records += records
        self.run.delivered(records)

    @property
    def doomed(self) -> bool:
        return self.lane.failure is not None


@dataclass(slots=True)
class PendingCheckpoint:
    flight: FileRead
    mark: FileState | None
    receipt: Receipt | None = None
    rejected: Sequence[RejectedRecord] = ()
    left: int = 0
    """The bytes of the file that come after it."""
    last: bool = False
    numbers: Sequence[int] = ()
    """Of its records, if they have one prefix and so are sent in this order."""


@dataclass
class _PathQueue:
    """The readings of one path, in order."""

    steps: deque[PendingCheckpoint] = field(default_factory=deque)
    flights: int = 0
    head: FileState | None = None
    failure: SftpostError | None = None
    series: Series = field(default_factory=Series)


class CheckpointTracker:
    def __init__(self, marks: FileStateStore, sinks: Sequence[Sink], limit: int) -> None:
        """`limit` is the most bytes that may await their acknowledgement."""
        self.pending: dict[str, int] = {}
        """For each file, the bytes that have not been delivered."""
        self.acknowledged = 0
        """How many batches were, ever."""
        self._when_idle: list[Callable[[], object]] = []
        self._marks = marks
        self._sinks = sinks
        self._limit = limit
        self._lanes: dict[str, _PathQueue] = {}
        self._awaited = self._unflushed = 0
        self._setback: tuple[FileRead, Outcome] | None = None
        """The failed batch that was submitted first. Those behind it may only share its fate."""
        self._submitted = self._setback_number = 0
        self._moved = asyncio.Event()

    @property
    def is_busy(self) -> bool:
        return bool(self._lanes)

    def once_idle(self, call: Callable[[], object]) -> None:
        if self._lanes:
            self._when_idle.append(call)
        else:
            call()

    def expect(self, files: Iterable[ListedFile]) -> None:
        """Call after each listing, with the files that have something to be read."""
        self.pending = {path: self.pending.get(path, 0) for path in self._lanes}
        for file in files:
            mark = self._marks.get(file.path)
            done = mark.position.offset if mark and mark.position else 0
            self.pending[file.path] = file.size - done if done <= file.size else file.size

    def head(self, path: str) -> FileState | None:
        """How far the file has been read, acknowledged or not."""
        lane = self._lanes.get(path)
        return lane.head if lane and lane.head and not lane.failure else self._marks.get(path)

    def heads(self) -> dict[str, FileState]:
        flying = {path: mark for path in self._lanes if (mark := self.head(path))}
        return dict(self._marks.items()) | flying

    def is_flying(self, path: str) -> bool:
        return path in self._lanes

    def begin(
        self, file: ListedFile, run: ActiveRun, start: FileState, *, growing: bool
    ) -> FileRead:
        lane = self._lanes.setdefault(file.path, _PathQueue())
        lane.flights += 1
        if growing and not self.head(file.path):  # to find it again if it is rotated in an outage
            self._marks.save(file.path, start)
        run.hold()
        report = FileReport(escape_surrogates(file.name), size=file.size)
        return FileRead(file, run, report, lane, growing, start)

    def add(self, step: PendingCheckpoint, weight: int = 0) -> None:
        """A flight's steps come in order, and it must have a `last` one."""
        lane = step.flight.lane
        lane.steps.append(step)
        lane.head = step.mark or lane.head
        if step.receipt:
            self._awaited += weight + _STEP_BYTES
            self._unflushed += weight + _STEP_BYTES
            self._submitted += 1
            settled = partial(self._settled, step.flight, self._submitted, weight + _STEP_BYTES)
            step.receipt.when_settled(settled)
        else:
            self._advance(step.flight.file.path)

    async def make_room(self) -> None:
        """Lands half of the limit while the rest is read. Raises `DestinationUnavailableError`."""
        self._unflushed = min(self._unflushed, self._awaited)
        if 2 * self._unflushed >= self._limit:
            self._flush()
        await self._until(lambda: self._awaited < self._limit or self._setback is not None)
        self.raise_if_set_back()

    def raise_if_set_back(self) -> None:
        if self._setback:
            flight, outcome = self._setback
            assert outcome.error
            raise DestinationUnavailableError(
                flight, outcome.error, was_received=bool(outcome.unconfirmed)
            )

    async def settle(self) -> None:
        """Lands all that was read. Raises `DestinationUnavailableError` once if any failed."""
        if self._awaited:
            self._flush()
        await self._until(lambda: not self._lanes)
        try:
            self.raise_if_set_back()
        finally:
            self._setback = None

    def _flush(self) -> None:
        self._unflushed = 0
        for sink in self._sinks:
            sink.flush()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._moved.clear()
            await self._moved.wait()

    def _settled(self, flight: FileRead, number: int, weight: int, outcome: Outcome) -> None:
        self._awaited -= weight
        if not outcome.error:
            self.acknowledged += 1
        elif not _is_final(outcome.error) and (not self._setback or number < self._setback_number):
            self._setback, self._setback_number = (flight, outcome), number
        if flight.file.path in self._lanes:
            self._advance(flight.file.path)
        self._moved.set()

    def _advance(self, path: str) -> None:
        lane = self._lanes[path]
        while lane.steps and (not (receipt := lane.steps[0].receipt) or receipt.outcome):
            step = lane.steps.popleft()
            outcome = receipt.outcome if receipt else None
            if outcome and outcome.error and not lane.failure:
                lane.failure = outcome.error
                self._failed(step, outcome)
            elif not lane.failure:
                self._acknowledged(step, outcome.records if outcome else 0)
            elif outcome and _is_final(lane.failure):  # a destination that keeps no order took them
                step.flight.delivered(outcome.records)
            if step.last:
                self._end(step.flight)
        if not lane.flights:
            del self._lanes[path]
            while self._when_idle and not self._lanes:
                self._when_idle.pop(0)()

    def _acknowledged(self, step: PendingCheckpoint, records: int) -> None:
        flight, report = step.flight, step.flight.report
        flight.delivered(records)
        report.rejected += len(step.rejected)
        flight.run.rejected(step.rejected, left_out=not step.last)
        if step.mark:
            flight.saved = step.mark
            self._marks.save(flight.file.path, step.mark)
            self.pending[flight.file.path] = step.left
            if step.mark.state in ("read", "failed"):
                report.state = step.mark.state

    def _failed(self, step: PendingCheckpoint, outcome: Outcome) -> None:
        """The first failure in a file. A batch may take several requests, and some have arrived."""
        flight, error = step.flight, outcome.error
        path, report = flight.file.path, flight.report
        has_no_gap = bool(outcome.records and step.numbers and flight.lane.series.error)
        if has_no_gap:
            left_out = {rejection.record for rejection in outcome.rejected}
            sent = [number for number in step.numbers if number not in left_out]
            flight.saved = replace(flight.saved, delivered=sent[outcome.records - 1])
            self._marks.save(path, flight.saved)
            flight.run.rejected(step.rejected)  # a retry may not come across them again
        if has_no_gap or _is_final(error):
            flight.delivered(outcome.records)
        if _is_final(error):
            verb = "refused" if isinstance(error, ClientError) else "did not confirm"
            report.state = "failed"
            report.error = escape_surrogates(f"the destination {verb} its records: {error}")
            failed = flight.saved.as_failed()
            self._marks.save(path, replace(failed, time=0) if is_unconfirmed(error) else failed)
            self.pending[path] = 0

    def _end(self, flight: FileRead) -> None:
        report = flight.report
        flight.lane.flights -= 1
        if report.state != "failed":
            report.error = None
        uneventful = report.state == "interrupted" or (flight.growing and report.state == "read")
        if report.records or report.rejected or not uneventful:
            flight.run.file(report)
        polled = flight.run.summary.trigger == "poll"  # any other run tries again by itself
        flight.run.release(cut_short=polled and report.state == "interrupted")


def _is_final(error: SftpostError | None) -> bool:
    """Whether the records must not be sent again until a person has changed something."""
    return isinstance(error, ClientError) or is_unconfirmed(error)
