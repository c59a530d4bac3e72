"""Turns what became of files into what became of batches. No I/O.

Invariants:
- An account settles once, when every one of its records is in a file whose fate is known.
- It succeeds only if all those files landed.
- A file is deleted only if all of its batches have failed, and none has been told that it landed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..delivery.uploader import FileStatus
from ..errors import ClientError, SftpostError, is_unconfirmed
from ..receipts import FileShare, Outcome, Receipt


@dataclass(eq=False, slots=True)
class PendingBatch:
    """One batch."""

    receipt: Receipt
    outstanding: int
    rejected: Sequence[ClientError] = ()
    error: SftpostError | None = None
    files: list[tuple["FileResult", int]] = field(default_factory=list)


@dataclass(slots=True)
class BatchSlice:
    """Some of a batch's records, and what they cost the budget."""

    account: PendingBatch
    count: int
    cost: int

    def split(self, count: int) -> "BatchSlice":
        first = BatchSlice(self.account, count, self.cost * count // self.count)
        self.count -= first.count
        self.cost -= first.cost
        return first


@dataclass(eq=False, slots=True)
class FileResult:
    """One file."""

    path: str
    size: int
    fate: FileStatus
    accounts: dict[PendingBatch, int] = field(default_factory=dict)


class AckTracker:
    def __init__(self, delete: Callable[[FileResult], None]) -> None:
        """`delete` starts removing a file, and later calls `deleted`."""
        self._delete = delete

    def record(
        self, entry: FileResult, shares: Sequence[BatchSlice], error: SftpostError | None
    ) -> None:
        assert error or entry.fate in (FileStatus.LANDED, FileStatus.COMMITTED)
        for share in shares:
            entry.accounts[share.account] = entry.accounts.get(share.account, 0) + share.count
        for account, count in entry.accounts.items():
            account.outstanding -= count
            if account.error is None or is_unconfirmed(error):
                account.error = error
            account.files.append((entry, count))
        self._conclude_all(entry)

    def deleted(self, entry: FileResult, *, gone: bool | None) -> None:
        entry.fate = {
            True: FileStatus.ABSENT,
            False: FileStatus.COMMITTED,
            None: FileStatus.UNKNOWN,
        }[gone]
        self._conclude_all(entry)

    def _conclude_all(self, entry: FileResult) -> None:
        for account in entry.accounts:
            if not account.outstanding and account.receipt.outcome is None:
                self._conclude(account)

    def _conclude(self, account: PendingBatch) -> None:
        for entry, _ in account.files:
            if entry.fate is FileStatus.LANDED:
                unwanted = account.error and all(other.error for other in entry.accounts)
                entry.fate = FileStatus.DELETING if unwanted else FileStatus.COMMITTED
                if unwanted:
                    self._delete(entry)
        if any(entry.fate is FileStatus.DELETING for entry, _ in account.files):
            return
        files, account.files = account.files, []

        def shares(fate: FileStatus) -> list[FileShare]:
            return [FileShare(e.path, count, e.size) for e, count in files if e.fate is fate]

        unconfirmed = shares(FileStatus.UNKNOWN) if account.error else []
        outcome = Outcome(
            account.error, shares(FileStatus.COMMITTED), unconfirmed, account.rejected
        )
        account.receipt.settle(outcome)
