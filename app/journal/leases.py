"""Leases: each process has one, and another process takes over what an expired one owned.

Ending a lease deletes its row. Every write checks that row first, so a process that was only
paused finds out before it can record an intent.
"""

from collections.abc import Collection
from typing import Any

import msgspec
from sqlalchemy import Select, delete, insert, null, select, update
from sqlalchemy.sql import ClauseElement

from .entries import FileEntry, Intent
from .outcomes import INTERRUPTED, reconcile
from .schema import IS_OPEN, NOT_LANDED, SLOT_BITS, DeliveryState, deliveries, files, leases
from .sql import Sql, Transaction, as_json, number

SLOTS = 2 ** (SLOT_BITS - 1)
"""The upper half of the slots is for processes that have not reached the database yet."""
_INTERRUPTED = "the process that had it ended, or lost its database, before it recorded the outcome"


def start_lease(transaction: Transaction, life: int) -> int:
    """Returns its id, which ends in a slot that no other lease has."""
    transaction.lock()
    taken = {lease % 2**SLOT_BITS for (lease,) in transaction.fetch(_all)}
    slot = next((slot for slot in range(SLOTS) if slot not in taken), 0)
    lease = transaction.now() << SLOT_BITS | slot
    transaction.run(_insert, lease=lease, until=transaction.now() + life)
    return lease


def is_held(transaction: Transaction, lease: int) -> bool:
    """If so, the lease cannot end before this transaction does."""
    return bool(transaction.fetch(_hold, lease=lease))


def fail_unless_held(sql: Sql) -> ClauseElement:
    """Breaks a constraint, as a lease must have an expiry."""
    missing = select(number("lease"), null()).where(~_hold(sql).exists())
    return insert(leases).from_select(["id", "expires"], missing)


def renew(transaction: Transaction, lease: int, life: int) -> None:
    transaction.defer(_renew, lease=lease, until=transaction.now() + life)


def end_expired_leases(transaction: Transaction, key_life: int) -> int:
    expired = transaction.fetch(_expired, now=transaction.now())
    for (lease,) in expired:
        end_lease(transaction, lease, key_life)
    return len(expired)


def end_lease(transaction: Transaction, lease: int, key_life: int) -> None:
    transaction.run(_delete, lease=lease)
    release(transaction, lease, (), key_life)


def release(transaction: Transaction, lease: int, keep: Collection[int], key_life: int) -> None:
    """Gives up the deliveries and open files of `lease`, except those with the ids in `keep`."""
    transaction.lock()
    transaction.run(_release_files, lease=lease, ids=as_json(keep))
    released = transaction.fetch(_release_deliveries, lease=lease, ids=as_json(keep))
    reconcile(transaction, [delivery for (delivery,) in released], key_life)


def places_to_settle(transaction: Transaction) -> list[int]:
    """The places that have an open file which no process owns."""
    return [place for (place,) in transaction.fetch(_places)]


def adopt(transaction: Transaction, lease: int, place: int, after: int) -> FileEntry | None:
    """Takes the oldest open file of `place` that has no owner, and an id above `after`."""
    transaction.lock()
    for id_, turn, size, sha256, decided, intent in transaction.fetch(
        _adopt, lease=lease, at=place, after=after
    ):
        decoded = msgspec.json.decode(intent, type=Intent)
        entry = FileEntry(id_, place, decoded, [], turn, size, sha256, decided=decided, lease=lease)
        entry.adopted = entry.has_turn = entry.saved = entry.sent = True
        return entry
    return None


def open_intents(transaction: Transaction) -> list[Intent]:
    return [msgspec.json.decode(text, type=Intent) for (text,) in transaction.fetch(_intents)]


def _all(_: Sql) -> ClauseElement:
    return select(leases.c.id)


def _insert(_: Sql) -> ClauseElement:
    return insert(leases).values(id=number("lease"), expires=number("until"))


def _hold(_: Sql) -> Select[Any]:
    query = select(leases.c.id).where(leases.c.id == number("lease"))
    return query.with_for_update(read=True, key_share=True)


def _renew(_: Sql) -> ClauseElement:
    return update(leases).where(leases.c.id == number("lease")).values(expires=number("until"))


def _expired(_: Sql) -> ClauseElement:
    query = select(leases.c.id).where(leases.c.expires < number("now"))
    return query.with_for_update(skip_locked=True)


def _delete(_: Sql) -> ClauseElement:
    return delete(leases).where(leases.c.id == number("lease"))


def _release_files(sql: Sql) -> ClauseElement:
    is_lost = (files.c.owner == number("lease")) & ~sql.is_listed(files.c.id)
    return update(files).where(IS_OPEN, is_lost).values(owner=None)


def _release_deliveries(sql: Sql) -> ClauseElement:
    is_landing = deliveries.c.state == DeliveryState.LANDING.value
    is_lost = (deliveries.c.owner == number("lease")) & ~sql.is_listed(deliveries.c.id)
    statement = update(deliveries).where(NOT_LANDED, is_landing, is_lost)
    return statement.values(owner=None, cause=INTERRUPTED, detail=_INTERRUPTED).returning(
        deliveries.c.id
    )


def _places(_: Sql) -> ClauseElement:
    return select(files.c.place).distinct().where(IS_OPEN, files.c.owner.is_(None))


def _adopt(_: Sql) -> ClauseElement:
    is_free = (files.c.place == number("at")) & files.c.owner.is_(None)
    oldest = select(files.c.id).where(IS_OPEN, is_free, files.c.id > number("after"))
    oldest = oldest.order_by(files.c.id).limit(1).correlate(None)
    names = ("id", "turn", "bytes", "sha256", "decided", "intent")
    statement = update(files).where(files.c.id == oldest.scalar_subquery(), IS_OPEN)
    return statement.values(owner=number("lease")).returning(*(files.c[name] for name in names))


def _intents(_: Sql) -> ClauseElement:
    return select(files.c.intent).where(IS_OPEN)
