"""One destination's part of the journal: its deliveries, keys, files and counters."""

import asyncio
from collections.abc import Sequence
from functools import partial

from ..errors import JournalDownError, JournalFullError
from ..templates import FileInfo
from . import claims, counters, leases
from .entries import Delivery, FileEntry, Intent
from .intents import FileIntent
from .journal import Journal
from .sql import Transaction, stable_hash, storable

_UNNAMED = FileInfo("", "")


class DestinationJournal:
    """Keys and files belong to the destination's id and to `where` it delivers."""

    def __init__(self, journal: Journal, destination: str, where: Sequence[str]) -> None:
        self.journal = journal
        self._destination = destination
        self.place = stable_hash(destination, *where)
        self._senders: dict[str | None, int] = {}
        self.to_settle = journal.to_settle[self.place] = asyncio.Event()
        """Set when the destination may have an open intent that no process owns."""

    def new_delivery(
        self, token: str | None, request_id: str | None, key: bytes | None = None
    ) -> Delivery:
        """Nothing is written until it is claimed or saved."""
        journal = self.journal
        delivery = Delivery(journal.new_id(), self._sender(token), request_id)
        if key is None:
            delivery.skipped = not journal.has_room
        else:
            delivery.key = storable(key.decode(errors="backslashreplace"))
            delivery.key_scope = stable_hash(self.place, token, key)
        return delivery

    def new_source_delivery(self, key: str, variant: str = "") -> Delivery:
        """A source's key has a negative scope, which no client's has. See `claims.is_pinned`."""
        delivery = Delivery(self.journal.new_id(), self._sender(None), key=key)
        delivery.key_scope = -1 - stable_hash(self.place, key, variant)
        return delivery

    def release_source_key(self, key: str) -> None:
        """Call it once the source's position after the delivery is synced."""
        self.journal.release_key(key)

    async def find_key(self, wanted: Delivery) -> Delivery | None:
        """The delivery that has the key of `wanted`, or had it until it expired."""
        if not self.journal.up:
            raise self.journal.down_error()
        return await self.journal.database.read(partial(claims.find_key, wanted=wanted))

    async def check_room_for_key(self, wanted: Delivery) -> None:
        """A source's keys always have room, as `readAheadBytes` limits how many are live."""
        if self.journal.full and not claims.is_pinned(wanted) and not await self.find_key(wanted):
            reason = "live keys and unfinished deliveries fill journal.maxBytes"
            raise JournalFullError(f"{reason}; retry later, or raise it")

    def new_intent(self, id_: int = 0) -> FileIntent:
        entry = FileEntry(
            id_ or self.journal.new_id(), self.place, Intent(_UNNAMED, 0), skipped=True
        )
        return FileIntent(self.journal, entry)

    async def adopt(self, after: int) -> FileIntent | None:
        """Takes the next open intent that has no owner. The caller must close or release it."""
        entry = await self.journal.transact(partial(leases.adopt, place=self.place, after=after))
        if entry is None:
            return None
        self.journal.save_file(entry)
        return FileIntent(self.journal, entry)

    async def open_temporary_files(self) -> list[str]:
        """The paths that the open intents of all destinations name, as they may share a server."""
        if not self.journal.up:
            raise JournalDownError("the journal is down")
        intents = await self.journal.database.read(leases.open_intents)
        return [
            path for each in intents for path in (each.temporary, each.control_temporary) if path
        ]

    async def next_numbers(self, first_seq: int | None, day: str | None) -> tuple[int, int]:
        """The next `{seq}` and `{daySeq}`. One whose argument is None is not taken, and is 0."""

        def take(transaction: Transaction, _: int) -> tuple[int, int]:
            take = partial(counters.next_number, transaction, self._destination)
            return 0 if first_seq is None else take(least=first_seq), take(day) if day else 0

        return await self.journal.transact(take)

    def _sender(self, token: str | None) -> int:
        if (sender := self._senders.get(token)) is None:
            sender = self._senders[token] = stable_hash(self._destination, token)
            self.journal.changes.senders[sender] = (
                sender,
                self._destination,
                token and storable(token),
            )
        return sender
