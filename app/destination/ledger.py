"""Turns what became of files into what became of batches. No I/O.

Invariants:
- An account settles once, when every one of its records is in a file whose fate is known.
- It succeeds only if all those files landed.
- A file is deleted only if all of its batches have failed, and none has been told that it landed.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from ..errors import RefusedError, SftpostError, is_unconfirmed
from ..receipts import FileShare, Outcome, Receipt


class Fate(Enum):
    ABSENT = auto()
    UNKNOWN = auto()
    """The server may have put it in place without our hearing of it."""
    LANDED = auto()
    DELETING = auto()
    KEPT = auto()
    """Landed, and for good."""


@dataclass(eq=False, slots=True)
class Account:
    """One batch."""

    receipt: Receipt
    outstanding: int
    rejected: Sequence[RefusedError] = ()
    error: SftpostError | None = None
    files: list[tuple["Entry", int]] = field(default_factory=list)


@dataclass(slots=True)
class Share:
    """Some of a batch's records, and what they cost the budget."""

    account: Account
    count: int
    cost: int

    def split(self, count: int) -> "Share":
        first = Share(self.account, count, self.cost * count // self.count)
        self.count -= first.count
        self.cost -= first.cost
        return first


@dataclass(eq=False, slots=True)
class Entry:
    """One file."""

    path: str
    size: int
    fate: Fate
    accounts: dict[Account, int] = field(default_factory=dict)


class Ledger:
    def __init__(self, delete: Callable[[Entry], None]) -> None:
        """`delete` starts removing a file, and later calls `deleted`."""
        self._delete = delete

    def record(self, entry: Entry, shares: Sequence[Share], error: SftpostError | None) -> None:
        assert error or entry.fate in (Fate.LANDED, Fate.KEPT)
        for share in shares:
            entry.accounts[share.account] = entry.accounts.get(share.account, 0) + share.count
        for account, count in entry.accounts.items():
            account.outstanding -= count
            if account.error is None or is_unconfirmed(error):
                account.error = error
            account.files.append((entry, count))
        self._conclude_all(entry)

    def deleted(self, entry: Entry, *, gone: bool | None) -> None:
        entry.fate = {True: Fate.ABSENT, False: Fate.KEPT, None: Fate.UNKNOWN}[gone]
        self._conclude_all(entry)

    def _conclude_all(self, entry: Entry) -> None:
        for account in entry.accounts:
            if not account.outstanding and account.receipt.outcome is None:
                self._conclude(account)

    def _conclude(self, account: Account) -> None:
        for entry, _ in account.files:
            if entry.fate is Fate.LANDED:
                unwanted = account.error and all(other.error for other in entry.accounts)
                entry.fate = Fate.DELETING if unwanted else Fate.KEPT
                if unwanted:
                    self._delete(entry)
        if any(entry.fate is Fate.DELETING for entry, _ in account.files):
            return
        files, account.files = account.files, []

        def shares(fate: Fate) -> list[FileShare]:
            return [FileShare(e.path, count, e.size) for e, count in files if e.fate is fate]

        unconfirmed = shares(Fate.UNKNOWN) if account.error else []
        outcome = Outcome(account.error, shares(Fate.KEPT), unconfirmed, account.rejected)
        account.receipt.settle(outcome)
