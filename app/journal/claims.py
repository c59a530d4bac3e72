"""Decides what a request with an `Idempotency-Key` may do, from the delivery that has the key."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from sqlalchemy import bindparam, case, null, select, update
from sqlalchemy.sql import ClauseElement

from .entries import Delivery, StoredFile
from .leases import end_lease
from .outcomes import stored_files
from .schema import FINAL_STATES, IS_PINNED, DeliveryState, Presence, deliveries
from .sql import Sql, Transaction, as_json, number


class Verdict(Enum):
    """What the request must do."""

    WRITE = auto()
    """It holds the claim, and writes the records that have not landed."""
    REPLAY = auto()
    WAIT = auto()
    """Another attempt is in progress."""
    SETTLE = auto()
    """A file of an earlier attempt has an open intent."""
    ASK_ADMIN = auto()
    OTHER_BODY = auto()
    UNUSED = auto()
    """No delivery has the key now."""


class Claim(NamedTuple):
    """The verdict, with the delivery that has the key and the files of its earlier attempts."""

    verdict: Verdict
    delivery: Delivery
    files: Sequence[StoredFile] = ()
    is_new: bool = False


def is_pinned(delivery: Delivery) -> bool:
    """Whether its key is a source's, which does not expire until the source releases it."""
    return (delivery.key_scope or 0) < 0


def release_keys(sql: Sql) -> ClauseElement:
    is_listed = deliveries.c.key.in_(sql.rows(deliveries, ["key"]))
    has_landed = deliveries.c.state == DeliveryState.LANDED.value
    keep_until = case((has_landed, deliveries.c.ended), else_=deliveries.c.keep_until)
    statement = update(deliveries).where(is_listed, deliveries.c.key.is_not(None), IS_PINNED)
    return statement.values(key_scope=null(), keep_until=keep_until)


def insert_claims(sql: Sql) -> ClauseElement:
    statement: ClauseElement = sql.insert_rows(deliveries).on_conflict_do_nothing()
    return statement


def find_key(transaction: Transaction, wanted: Delivery) -> Delivery | None:
    rows = transaction.fetch(_by_key, key=wanted.key, scope=wanted.key_scope)
    return Delivery(*rows[0]) if rows else None


def taken_keys(transaction: Transaction, wanted: Sequence[Delivery]) -> set[int]:
    """The `key_scope` of those whose key a delivery has, or had until it expired."""
    keys = [(delivery.key, delivery.key_scope) for delivery in wanted]
    return {scope for (scope,) in transaction.fetch(_taken, rows=as_json(keys))} if keys else set()


def examine(transaction: Transaction, wanted: Delivery) -> Claim:
    """It changes nothing."""
    if not (found := find_key(transaction, wanted)):
        return Claim(Verdict.UNUSED, wanted)
    files = stored_files(transaction, [found.id])[found.id]
    files = [file for file in files if file.state != Presence.ABSENT]
    return Claim(_verdict(found, files, wanted, transaction.now()), found, files)


def free_key(transaction: Transaction, delivery: int) -> None:
    transaction.run(_free_key, delivery=delivery)


def resolve(transaction: Transaction, lease: int, wanted: Delivery, key_life: int) -> Claim:
    """For a claim that may not have been inserted. It takes over a delivery that has failed."""
    transaction.lock()
    claim = examine(transaction, wanted)
    if is_pinned(wanted) and (owner := claim.delivery.owner) not in (None, lease):
        # Only the holder of a source's lock uses its keys, so that owner is dead.
        end_lease(transaction, owner or 0, key_life)
        claim = examine(transaction, wanted)
    verdict, found, files, _ = claim
    if found is wanted:
        return claim
    if found.id == wanted.id and found.owner == lease:
        return Claim(Verdict.WRITE, wanted, is_new=True)
    if verdict is Verdict.UNUSED:
        free_key(transaction, found.id)
    elif verdict is Verdict.WRITE:
        if not (files or found.stamp):  # the partner may no longer look in the old folder
            found.prefix = wanted.prefix
        transaction.run(_take, delivery=found.id, lease=lease, new_prefix=found.prefix)
        found.state, found.owner = DeliveryState.LANDING, lease
        found.ended = found.keep_until = found.cause = found.detail = None
    return claim


def _verdict(found: Delivery, files: Sequence[StoredFile], wanted: Delivery, now: int) -> Verdict:
    """A key is free after `keyHours`, unless only part of its delivery may have landed."""
    has_expired = found.keep_until is not None and found.keep_until <= now
    has_expired &= not is_pinned(found)
    is_final = found.state in FINAL_STATES
    is_same = found.fingerprint == wanted.fingerprint
    left_nothing = found.state == DeliveryState.FAILED and not files
    if (is_final and has_expired) or (left_nothing and (has_expired or not is_same)):
        return Verdict.UNUSED
    if not is_same:
        return Verdict.OTHER_BODY
    if is_final:
        return Verdict.REPLAY
    if found.owner is not None:
        return Verdict.WAIT
    if any(file.state == Presence.OPEN for file in files):
        return Verdict.SETTLE
    return Verdict.ASK_ADMIN if any(file.needs_admin for file in files) else Verdict.WRITE


def _by_key(_: Sql) -> ClauseElement:
    is_it = (deliveries.c.key == bindparam("key")) & (deliveries.c.key_scope == number("scope"))
    return select(deliveries).where(is_it)


def _taken(sql: Sql) -> ClauseElement:
    wanted = sql.rows(deliveries, ("key", "key_scope")).subquery()
    is_it = (deliveries.c.key == wanted.c.key) & (deliveries.c.key_scope == wanted.c.key_scope)
    scope = select(deliveries.c.key_scope).where(is_it).scalar_subquery()
    return select(wanted.c.key_scope).where(scope.is_not(None))


def _free_key(_: Sql) -> ClauseElement:
    return update(deliveries).where(deliveries.c.id == number("delivery")).values(key_scope=None)


def _take(_: Sql) -> ClauseElement:
    cleared = dict.fromkeys(("ended", "keep_until", "cause", "detail"))
    statement = update(deliveries).where(deliveries.c.id == number("delivery"))
    statement = statement.values(prefix=bindparam("new_prefix"))
    return statement.values(state=DeliveryState.LANDING.value, owner=number("lease"), **cleared)
