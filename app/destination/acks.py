"""Turns the results of files into the outcomes of batches. No I/O.

Invariants:
- A batch's receipt settles once, when every one of its records is in a file that has a result.
- The batch succeeds only if all those files landed.
- A file is deleted only if all of its batches have failed, and none has been told that it landed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..delivery.upload import DeliveryResult, FileStatus
from ..errors import ClientError, SftpostError, is_unconfirmed
from ..journal.entries import Delivery
from ..journal.intents import FileIntent
from ..receipts import FileShare, Outcome, Receipt


@dataclass(eq=False, slots=True)
class PendingBatch:
    """A batch that is in the writer pool, and has no outcome yet."""

    receipt: Receipt
    delivery: Delivery
    outstanding: int
    """How many of its records are in files that have no result yet."""
    rejected: Sequence[ClientError] = ()
    error: SftpostError | None = None
    files: list[tuple["TrackedFile", int]] = field(default_factory=list)
    """Each file that has a result, and how many of the batch's records it holds."""


@dataclass(slots=True)
class BatchSlice:
    """Consecutive records of a batch, and the bytes of the buffer that they take."""

    batch: PendingBatch
    count: int
    cost: int
    start: int = 0
    """With a key: the position of the first in the whole batch."""

    def split(self, count: int) -> "BatchSlice":
        """Removes the first `count` records, and returns them."""
        first = BatchSlice(self.batch, count, self.cost * count // self.count, self.start)
        self.start += count
        self.count -= first.count
        self.cost -= first.cost
        return first


@dataclass(eq=False, slots=True)
class TrackedFile:
    """A file that has a result, and how many records of each batch it holds."""

    result: DeliveryResult
    status: FileStatus
    batches: dict[PendingBatch, int] = field(default_factory=dict)


def share_of(file: DeliveryResult, records: int) -> FileShare:
    return FileShare(file.path, records, file.size, file.sha256)


def add_shares(intent: FileIntent, slices: Sequence[BatchSlice]) -> None:
    """Tells the intent which records of which deliveries its file holds."""
    runs: dict[PendingBatch, list[tuple[int, int]]] = {}
    for part in slices:
        runs.setdefault(part.batch, []).append((part.start, part.start + part.count))
    for batch, ranges in runs.items():
        intent.add(batch.delivery, ranges)


class AckTracker:
    """Settles receipts, after it has had the files of a failed batch deleted where that is safe."""

    def __init__(self, delete: Callable[[TrackedFile], object]) -> None:
        """`delete` starts to delete a file, and later calls `record_deletion`."""
        self._delete = delete

    def record(self, result: DeliveryResult, slices: Sequence[BatchSlice]) -> None:
        assert result.error or result.status in (FileStatus.LANDED, FileStatus.COMMITTED)
        file = TrackedFile(result, result.status)
        for part in slices:
            file.batches[part.batch] = file.batches.get(part.batch, 0) + part.count
        for batch, count in file.batches.items():
            batch.outstanding -= count
            if batch.error is None or is_unconfirmed(result.error):
                batch.error = result.error
            batch.files.append((file, count))
        self._settle_complete_batches(file)

    def record_deletion(self, file: TrackedFile, status: FileStatus) -> None:
        file.status = status
        self._settle_complete_batches(file)

    def _settle_complete_batches(self, file: TrackedFile) -> None:
        for batch in file.batches:
            if not batch.outstanding and batch.receipt.outcome is None:
                self._settle(batch)

    def _settle(self, batch: PendingBatch) -> None:
        for file, _ in batch.files:
            if file.status is FileStatus.LANDED:
                unwanted = batch.error and all(other.error for other in file.batches)
                file.status = FileStatus.DELETING if unwanted else FileStatus.COMMITTED
                if unwanted:
                    self._delete(file)
        if any(file.status is FileStatus.DELETING for file, _ in batch.files):
            return
        files, batch.files = batch.files, []

        def shares(status: FileStatus) -> list[FileShare]:
            return [share_of(f.result, count) for f, count in files if f.status is status]

        landed = shares(FileStatus.COMMITTED)
        unconfirmed = shares(FileStatus.UNKNOWN) if batch.error else []
        is_queued = any(file.result.is_queued for file, _ in files)
        batch.receipt.settle(
            Outcome(batch.error, landed, unconfirmed, batch.rejected, queued=is_queued)
        )
