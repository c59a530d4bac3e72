"""A file's intent: it is committed before the rename, and closed when the outcome is known."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec.structs import replace
from sqlalchemy import bindparam, select
from sqlalchemy.sql import ClauseElement

from ..errors import ClaimLostError, JournalDownError, NotYetError, SupersededError
from .entries import Delivery, FileEntry, Ranges, Share, merged
from .group import hold_file
from .journal import Journal
from .outcomes import deliveries_in
from .schema import SECOND, SLOT_BITS, Presence, files
from .sql import Sql, Transaction, number

CLAIM_LOST = "another process took the delivery over, as this one was silent for too long; retry"
SUPERSEDED = "a file that was sent later has taken the name, and an older never replaces it"
_RIVALS = 100
"""How many of a name's latest files are searched for an open or newer one."""


@dataclass(eq=False, slots=True)
class FileIntent:
    """What an upload tells the journal. A file with no keyed records lands even if that fails."""

    journal: Journal
    entry: FileEntry
    is_control: bool = False
    """Whether the upload is that of the file's control file."""
    before_first_commit: Callable[[], Awaitable[None]] | None = None
    """For a file from a queue: opens the file in the journal, or raises if it must not land."""
    queued_content: object = None
    """For a file from a queue, which has no shares yet: what identifies its records."""
    _turn: int = 0
    _early: asyncio.Event | None = None

    @property
    def is_keyed(self) -> bool:
        return self.entry.intent.keyed

    @property
    def temporary(self) -> str | None:
        intent = self.entry.intent
        return intent.control_temporary if self.is_control else intent.temporary

    @property
    def age_secs(self) -> float:
        return (self.journal.now() - (self.entry.id >> SLOT_BITS)) / SECOND

    @property
    def content_key(self) -> str | None:
        """The same for each attempt that sends the same keyed records. Call it before `record`."""
        keyed = [(share.delivery, share.ranges) for share in self.entry.shares if share.ranges]
        content = self.queued_content or keyed
        return hashlib.sha256(ascii(content).encode()).hexdigest()[:32] if content else None

    def for_control_file(self) -> "FileIntent":
        return FileIntent(self.journal, self.entry, is_control=True)

    def add(self, delivery: Delivery, ranges: Ranges) -> None:
        """Says that the file holds these of the delivery's records."""
        entry, positions, records = self.entry, None, 0
        for start, end in ranges:
            records += end - start
        if delivery.key is not None:
            entry.intent.keyed, positions = True, msgspec.json.encode(merged(ranges)).decode()
            entry.lease = min(entry.lease or delivery.lease, delivery.lease)
        self._turn = delivery.turn or delivery.id
        if not delivery.skipped:
            entry.skipped = False
            entry.shares.append(Share(delivery.id, entry.id, records, positions))

    def take_turn(self) -> None:
        """For `ifExists: replace`: fixes the file's place in the order of all processes.

        That is when its request arrived, so that a delay does not make it replace a newer file.
        """
        self.entry.turn = self._turn or self.journal.new_id()

    async def record(self, temporary: str | None) -> None:
        """Call it before each request that may land the file from the path `temporary`.

        None says that no such request can have taken effect.
        """
        early, self._early = self._early, None
        if early and temporary == self.temporary:
            await early.wait()
        else:
            self._set_temporary(temporary)
            await self.confirm()

    def record_early(self, temporary: str) -> None:
        """Starts the commit of `record` while the temporary file is written, if it has no keys.

        With keys it is too soon: a server may discard an unfinished file, which would then look
        as if it had been renamed.
        """
        if not (self.is_keyed or self.entry.turn):
            self._set_temporary(temporary)
            self._save()
            self._early = early = asyncio.Event()
            self.journal.after_commit(lambda _: early.set())

    async def confirm(self) -> bool:
        """Commits the intent, and raises `ClaimLostError` if another process has taken it over.

        False if the database is down, and another process may therefore be settling it.
        """
        entry, journal = self.entry, self.journal
        if self.before_first_commit:
            await self.before_first_commit()
            self.before_first_commit = None
            self._save()
        try:
            if entry.turn and not entry.has_turn and not entry.skipped:
                await self._wait_for_turn()
            self._save()
            await journal.commit()
        except JournalDownError:
            if self.is_keyed:
                raise
            entry.has_turn = True
            self._save()
            return not entry.sent
        if entry.lease and entry.lease != journal.lease:
            raise ClaimLostError(CLAIM_LOST)
        return True

    def mark_landed(self) -> None:
        intent = self.entry.intent
        if intent.control_path and not self.is_control:
            intent.has_landed = intent.may_assume = True
            self._save()
        else:
            self.close(Presence.LANDED)
        self.journal.write_soon()

    async def withdraw(self) -> bool:
        """For an upload that has failed for certain. True if its files may now be removed.

        Otherwise they show whoever settles the intent that the file has not landed.
        """
        entry = self.entry
        must_commit = self.is_keyed and entry.saved
        self.end(may_have_landed=False)
        if entry.released or not must_commit:
            return not entry.released
        try:
            await self.journal.commit()
        except JournalDownError:
            entry.state = Presence.OPEN
            self.release()
        return not entry.released and entry.lease == self.journal.lease

    def end(self, *, may_have_landed: bool) -> None:
        """Closes the intent of an upload that has failed, or leaves it to be settled."""
        entry = self.entry
        if entry.state is not Presence.OPEN or entry.released or not entry.saved:
            return
        if may_have_landed or (self.is_keyed and entry.intent.has_landed):
            self.release()
        else:
            self.close_as_not_landed()

    def close_as_not_landed(self) -> None:
        """If `ifUnconfirmed` has had the file sent again, the partner may have the first copy."""
        absent = Presence.UNCONFIRMED if self.entry.decided else Presence.ABSENT
        self.close(Presence.INCOMPLETE if self.entry.intent.has_landed else absent)

    def close(self, state: Presence) -> None:
        self.entry.state = state
        self._save()

    def release(self) -> None:
        """Leaves the intent open, for any process to settle."""
        entry = self.entry
        entry.released = True
        self._save()
        if not entry.adopted:
            self.journal.to_settle[entry.place].set()

    def _set_temporary(self, temporary: str | None) -> None:
        intent = self.entry.intent
        if self.is_control:
            intent.control_temporary = temporary
        else:
            intent.temporary, intent.has_landed, intent.control_temporary = temporary, False, None

    def _save(self) -> None:
        if not self.entry.skipped:
            self.entry.saved = True
            self.journal.save_file(self.entry)

    async def _wait_for_turn(self) -> None:
        """An open intent holds its name, so that no late rename can replace a newer file."""
        entry, path = self.entry, self.entry.intent.file.path
        try:
            lease, rival = await self.journal.transact(partial(_open_unless_taken, entry))
        except JournalDownError:  # the commit may have worked, and would hold the name
            self.journal.save_file(replace(entry, state=Presence.ABSENT, shares=[]))
            raise
        if rival == Presence.OPEN:
            self.journal.to_settle[entry.place].set()
            raise NotYetError(f"{path}: another file for this name has no outcome yet; retry")
        if rival:
            raise SupersededError(f"{path}: {SUPERSEDED}")
        entry.has_turn, entry.lease = True, entry.lease or lease


def _open_unless_taken(
    entry: FileEntry, transaction: Transaction, lease: int
) -> tuple[int, str | None]:
    """Returns the lease, and the state of a file that stands in the way."""
    transaction.lock()
    now, path = (transaction.now() + SECOND) << SLOT_BITS, entry.intent.file.path
    rows = transaction.fetch(_latest_of_name, name=path, at=entry.place, own=entry.id)
    for id_, state, turn in rows:
        # A turn in the future is from before the clock was set back.
        is_newer = entry.turn and entry.turn < (turn or 0) <= now
        if state == Presence.OPEN or (
            is_newer and not _is_earlier_attempt(transaction, entry, id_)
        ):
            return lease, state
    if entry.lease in (0, lease):
        hold_file(transaction, entry, lease)
    return lease, None


def _is_earlier_attempt(transaction: Transaction, entry: FileEntry, other: int) -> bool:
    """Of two requests with one key, the one that started later may have had the claim first."""
    return deliveries_in(transaction, [other]) == [share.delivery for share in entry.shares]


def _latest_of_name(_: Sql) -> ClauseElement:
    is_other = (files.c.place == number("at")) & (files.c.id != number("own"))
    query = select(files.c.id, files.c.state, files.c.turn).where(is_other)
    query = query.where(files.c.path == bindparam("name"), files.c.state != Presence.ABSENT.value)
    return query.order_by(files.c.id.desc()).limit(_RIVALS)
