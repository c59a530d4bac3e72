"""Turns a destination's receipts into saved file states.

Invariants:
- A state is saved only when every batch before it in its file was acknowledged.
- After a batch fails, no later state of that file is saved until reading has gone back.
- A batch's key is released only when a state after the batch is safe from a power cut.
- Records are not kept for a retry. They are read again from the last saved state.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from ..errors import ClientError, SftpostError, is_unconfirmed
from ..receipts import Outcome, Receipt, Series, Sink
from ..state.file_state import Append, FileState, FileStateStore
from ..state.history import ActiveRun, FileReport, RejectedRecord, escape_surrogates
from .listing import ListedFile, unclaimed
from .reader import OpenedFile

_BATCH_OVERHEAD_BYTES = 2**12
"""About the memory that it takes to await a batch, however small."""


class DestinationUnavailableError(SftpostError):
    """A destination could not take records that it may take later."""

    def __init__(self, read: "FileRead", outcome: Outcome) -> None:
        super().__init__(f"the destination failed at {read.file.name}: {outcome.error}")
        self.error = outcome.error
        self.read = read
        self.was_received = bool(outcome.unconfirmed)
        """Whether the records were sent, rather than turned away unread."""


@dataclass(eq=False)
class FileRead:
    """One read of one file, until the outcome of all its batches is known."""

    file: ListedFile
    run: ActiveRun
    report: FileReport
    queue: "_PathQueue"
    growing: bool
    saved: FileState
    """Where the read started, and then its last acknowledged checkpoint."""
    control_path: str | None
    """The control file of the load that the file belongs to."""

    def add_delivered(self, outcome: Outcome) -> None:
        self.report.records += outcome.records
        control_file = self.control_path and unclaimed(self.control_path)
        self.run.add_delivered(outcome.records, control_file, queued=outcome.queued)


@dataclass(slots=True)
class PendingCheckpoint:
    """A state to save once `receipt`, and those before it in the file, have succeeded."""

    read: FileRead
    state: FileState | None
    receipt: Receipt | None = None
    rejected: Sequence[RejectedRecord] = ()
    bytes_left: int = 0
    is_last: bool = False
    numbers: Sequence[int] = ()
    """The numbers of its records, if they have one prefix and so are sent in this order."""
    on_synced: Callable[[], object] | None = None
    """Called once `state` is safe from a power cut, to release the key of the batch."""
    ends: Append | None = None
    """The part of a tailed file that has been delivered once `state` is saved."""


@dataclass
class _PathQueue:
    """The pending checkpoints of all reads of one path, in order."""

    checkpoints: deque[PendingCheckpoint] = field(default_factory=deque)
    reads: int = 0
    latest: FileState | None = None
    error: SftpostError | None = None
    series: Series = field(default_factory=Series)
    ended: set[Append] = field(default_factory=set)
    """The stored appends that have been read to their end."""
    content: bytes | None = None


@dataclass
class CheckpointTracker:
    """Saves checkpoints as they are acknowledged, and lets at most `limit` bytes await that."""

    states: FileStateStore
    sinks: Collection[Sink]
    limit: int
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self.pending_bytes: dict[str, int] = {}
        """For each file, the bytes that have not been delivered."""
        self.acknowledged = 0
        """How many batches have been acknowledged since the start."""
        self._queues: dict[str, _PathQueue] = {}
        self._by_content: dict[bytes, _PathQueue] = {}
        self._idle_callbacks: list[Callable[[], object]] = []
        self._unacknowledged_bytes = self._unflushed_bytes = self._unsynced_bytes = 0
        self._first_failure: tuple[FileRead, Outcome] | None = None
        """Of the failed batches, the one submitted first. It may have caused the others to fail."""
        self._submitted = self._first_failure_number = 0
        self._progress = asyncio.Event()

    @property
    def is_busy(self) -> bool:
        return bool(self._queues)

    @property
    def has_failed(self) -> bool:
        return self._first_failure is not None

    @property
    def free_bytes(self) -> int:
        return self.limit - self._unacknowledged_bytes

    def is_in_flight(self, path: str) -> bool:
        return path in self._queues

    def has_checkpoints(self, path: str) -> bool:
        return path in self._queues and self._queues[path].latest is not None

    def when_idle(self, callback: Callable[[], object]) -> None:
        self._idle_callbacks.append(callback)
        self._notify_if_idle()

    def expect(self, files: Iterable[ListedFile]) -> None:
        """Call after each listing, with the files that have something to be read."""
        self.pending_bytes = {path: self.pending_bytes.get(path, 0) for path in self._queues}
        for file in files:
            state = self.states.get(file.path)
            done = state.position.offset if state and state.position else 0
            self.pending_bytes[file.path] = file.size - done if done <= file.size else file.size

    def latest(self, path: str) -> FileState | None:
        """How far the file has been read, acknowledged or not."""
        queue = self._queues.get(path)
        return queue.latest if queue and queue.latest and not queue.error else self.states.get(path)

    def is_latest(self, path: str, state: FileState | None) -> bool:
        """Whether reading would still go on from `state`."""
        if not (state and (latest := self.latest(path))):
            return state is self.latest(path)
        return state is latest or replace(state, appends=latest.appends) == latest

    def unread_appends(self, path: str) -> list[Append]:
        """Those that have to be read again, in order, before any new part of the file."""
        state, queue = self.states.get(path), self._queues.get(path)
        ended = queue.ended if queue and not queue.error else ()
        return [append for append in state.appends if append not in ended] if state else []

    def all_latest(self) -> dict[str, FileState]:
        in_flight = {path: state for path in self._queues if (state := self.latest(path))}
        return dict(self.states.items()) | in_flight

    def begin(self, opened: OpenedFile, run: ActiveRun, control_path: str | None) -> FileRead:
        file, start, growing = opened.download.file, opened.start, opened.is_tailed
        queue = self._queues.setdefault(file.path, _PathQueue())
        queue.reads += 1
        run.hold()
        report = FileReport(escape_surrogates(file.name), size=file.size)
        return FileRead(file, run, report, queue, growing, start, control_path)

    def add(self, checkpoint: PendingCheckpoint, size: int = 0) -> None:
        """A read adds its checkpoints in order, and must end with one that `is_last`."""
        read = checkpoint.read
        read.queue.checkpoints.append(checkpoint)
        read.queue.latest = checkpoint.state or read.queue.latest
        if checkpoint.ends:
            read.queue.ended.add(checkpoint.ends)
        if checkpoint.state and (content := checkpoint.state.content):
            read.queue.content, self._by_content[content] = content, read.queue
        if checkpoint.receipt:
            size += _BATCH_OVERHEAD_BYTES
            self._unacknowledged_bytes += size
            self._unflushed_bytes += size
            self._submitted += 1
            checkpoint.receipt.when_settled(partial(self._on_outcome, read, self._submitted, size))
        else:
            self._advance(read.file.path)

    async def wait_for_capacity(self) -> None:
        """Flushes at half of `limit`, so that one half lands while the other is read.

        It syncs as often, to release keys during a large file: after a kill, nothing would.
        """
        if 2 * self._unsynced_bytes >= self.limit:
            self._unsynced_bytes = 0
            await self.states.sync()
        self._unflushed_bytes = min(self._unflushed_bytes, self._unacknowledged_bytes)
        if 2 * self._unflushed_bytes >= self.limit:
            self._flush()
        await self._until(lambda: self._unacknowledged_bytes < self.limit or self._first_failure)
        self.raise_if_failed()

    async def wait_for_content(self, content: bytes) -> None:
        """For `skipIdentical`: lands any file with that digest that is in flight."""
        if content in self._by_content:
            self._flush()
            await self._until(lambda: content not in self._by_content)
            self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._first_failure:
            raise DestinationUnavailableError(*self._first_failure)

    async def settle(self) -> None:
        """Lands all that was read. Raises `DestinationUnavailableError` once if any failed."""
        if self._unacknowledged_bytes:
            self._flush()
        await self._until(lambda: not self._queues)
        failure, self._first_failure = self._first_failure, None
        if failure:
            raise DestinationUnavailableError(*failure)

    def _flush(self) -> None:
        self._unflushed_bytes = 0
        for sink in self.sinks:
            sink.flush()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._progress.clear()
            await self._progress.wait()

    def _notify_if_idle(self) -> None:
        while self._idle_callbacks and not self._queues:
            self._idle_callbacks.pop(0)()

    def _on_outcome(self, read: FileRead, number: int, size: int, outcome: Outcome) -> None:
        self._unacknowledged_bytes -= size
        is_first = not self._first_failure or number < self._first_failure_number
        if not outcome.error:
            self.acknowledged += 1
            self._unsynced_bytes += size
        elif is_first and not _is_final(outcome.error):
            self._first_failure, self._first_failure_number = (read, outcome), number
        if read.file.path in self._queues:
            self._advance(read.file.path)
        self._progress.set()

    def _advance(self, path: str) -> None:
        """Handles the path's checkpoints, up to the first whose outcome is not known."""
        queue = self._queues[path]
        while queue.checkpoints:
            receipt = queue.checkpoints[0].receipt
            if receipt and not receipt.outcome:
                break
            checkpoint, outcome = queue.checkpoints.popleft(), receipt.outcome if receipt else None
            if outcome and outcome.error and not queue.error:
                queue.error = outcome.error
                self._save_failure(checkpoint, outcome)
            elif not queue.error:
                self._save(checkpoint, outcome or Outcome())
            elif outcome and _is_final(queue.error):  # SFTP may have landed a later batch
                checkpoint.read.add_delivered(outcome)
            if checkpoint.is_last:
                self._end(checkpoint.read)
        if not queue.reads:
            del self._queues[path]
            if queue.content and self._by_content.get(queue.content) is queue:
                del self._by_content[queue.content]
            self._notify_if_idle()

    def _save(self, checkpoint: PendingCheckpoint, outcome: Outcome) -> None:
        read = checkpoint.read
        read.add_delivered(outcome)
        read.report.rejected += len(checkpoint.rejected)
        read.run.add_rejected(checkpoint.rejected, left_out=not checkpoint.is_last)
        if not (state := checkpoint.state):
            return
        if state.status == "read" and state.content:
            self.states.contents.add(state.content, read.file.name)
        self._store(read, state, checkpoint.ends)
        self.pending_bytes[read.file.path] = checkpoint.bytes_left
        if checkpoint.on_synced:
            self.states.after_sync(checkpoint.on_synced)
        if state.status in ("read", "failed"):
            read.report.state = "skipped" if read.report.same_as else state.status

    def _store(self, read: FileRead, state: FileState, ended: Append | None = None) -> None:
        """Keeps the stored appends, which later reads may have added to, except up to `ended`."""
        stored = self.states.get(read.file.path)
        appends = stored.appends if stored else ()
        if ended in appends:
            read.queue.ended.discard(ended)
            appends = appends[appends.index(ended) + 1 :]
        read.saved = state if state.appends == appends else replace(state, appends=appends)
        self.states.save(read.file.path, read.saved)

    def _save_failure(self, checkpoint: PendingCheckpoint, outcome: Outcome) -> None:
        """Handles the first failed batch of a file.

        An `http` destination may split a batch into requests, and sends none after one fails.
        The journal knows which records it took before that. After a refusal they are also saved as
        `delivered`, as the settings that fix it may change which records the batch has.
        """
        read, error, path = checkpoint.read, outcome.error, checkpoint.read.file.path
        has_no_gap = bool(outcome.records and checkpoint.numbers and read.queue.series.error)
        if has_no_gap and isinstance(error, ClientError):
            left_out = {rejection.record for rejection in outcome.rejected}
            sent = [number for number in checkpoint.numbers if number not in left_out]
            read.saved = replace(read.saved, delivered=sent[outcome.records - 1])
            read.run.add_rejected(checkpoint.rejected)  # a retry may not come across them again
        if _is_final(error):
            read.add_delivered(outcome)
            verb, state = "refused", read.saved.as_failed(self.now())
            if is_unconfirmed(error):
                verb, state = "did not confirm", read.saved.as_unconfirmed()
            read.report.state = "failed"
            read.report.error = escape_surrogates(f"the destination {verb} its records: {error}")
            self._store(read, state)
            self.pending_bytes[path] = 0
        is_refused = isinstance(error, ClientError) and read.queue.series.error
        if is_refused and checkpoint.on_synced and (has_no_gap or not outcome.records):
            # A retry needs a new key, as a receiver may repeat its refusal for the same one.
            self.states.after_sync(checkpoint.on_synced)

    def _end(self, read: FileRead) -> None:
        report = read.report
        read.queue.reads -= 1
        if report.state != "failed":
            report.error = None
        uneventful = report.state == "interrupted" or (read.growing and report.state == "read")
        if report.records or report.rejected or not uneventful:
            read.run.add_file(report)
        # Only a poll ends as interrupted. Any other run reads the file again by itself.
        read.run.release(interrupted=read.run.is_poll and report.state == "interrupted")


def _is_final(error: SftpostError | None) -> bool:
    """Whether the records must not be sent again until a person has changed something."""
    return isinstance(error, ClientError) or is_unconfirmed(error)
