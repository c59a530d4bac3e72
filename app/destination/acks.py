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
from ..receipts import FileShare, Outcome, Receipt


@dataclass(eq=False, slots=True)
class PendingBatch:
    """A batch that is in the writer pool, and has no outcome yet."""

    receipt: Receipt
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

    def split(self, count: int) -> "BatchSlice":
        """Removes the first `count` records, and returns them."""
        first = BatchSlice(self.batch, count, self.cost * count // self.count)
        self.count -= first.count
        self.cost -= first.cost
        return first


@dataclass(eq=False, slots=True)
class TrackedFile:
    """A file that has a result, and how many records of each batch it holds."""

    path: str
    size: int
    status: FileStatus
    batches: dict[PendingBatch, int] = field(default_factory=dict)


class AckTracker:
    """Settles receipts, after it has had the files of a failed batch deleted where that is safe."""

    def __init__(self, delete: Callable[[TrackedFile], object]) -> None:
        """`delete` starts to delete a file, and later calls `record_deletion`."""
        self._delete = delete

    def record(self, result: DeliveryResult, slices: Sequence[BatchSlice]) -> None:
        assert result.error or result.status in (FileStatus.LANDED, FileStatus.COMMITTED)
        file = TrackedFile(result.path, result.size, result.status)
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
            return [FileShare(f.path, count, f.size) for f, count in files if f.status is status]

        landed = shares(FileStatus.COMMITTED)
        unconfirmed = shares(FileStatus.UNKNOWN) if batch.error else []
        batch.receipt.settle(Outcome(batch.error, landed, unconfirmed, batch.rejected))
