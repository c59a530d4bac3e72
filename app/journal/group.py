"""Group commit: all that a process has to write at one moment, as one transaction.

It writes the present state of each delivery and file, so writing it again after a lost answer
changes nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

from msgspec.structs import replace
from sqlalchemy import delete, func, literal, null, update
from sqlalchemy.sql import ClauseElement

from . import claims, leases
from .entries import Delivery, FileEntry
from .outcomes import deliveries_in, reconcile
from .schema import DeliveryState, Presence, deliveries, files, senders, shares
from .sql import Call, Sql, Statement, Transaction, as_json, number

REFUSED = "refused"
"""The state of a claim whose batch was not accepted. Its row is deleted."""
_COLUMNS = deliveries.c.keys()
_CHANGING = _COLUMNS[_COLUMNS.index("state") :]
_ACCEPTED = ("id", "sender", "request_id", "records", "rejected")
_LANDED = ("id", "ended", "keep_until", "records", "rejected")
_when_accepted, _when_landed = attrgetter(*_ACCEPTED), attrgetter(*_LANDED)

Step = Callable[[Transaction, int], Any]
"""Further work for the transaction. It gets the id of the lease."""


class LeaseEndedError(Exception):
    """Another process has ended our lease, so nothing was written."""


@dataclass
class Changes:
    """What is waiting to be written."""

    senders: dict[int, tuple[int, str, str | None]] = field(default_factory=dict)
    deliveries: dict[int, Delivery] = field(default_factory=dict)
    files: dict[int, FileEntry] = field(default_factory=dict)
    released_keys: list[tuple[str]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.deliveries) + len(self.files) + len(self.released_keys)

    def add(self, later: "Changes") -> None:
        self.senders |= later.senders
        self.deliveries |= later.deliveries
        self.files |= later.files
        self.released_keys += later.released_keys


class Group:
    """The constructor copies the changes on the event loop, and `write` runs in a thread."""

    def __init__(
        self,
        lease: int,
        key_life: int,
        changes: Changes,
        new_keys: list[Delivery],
        steps: list[Step],
    ) -> None:
        self._lease, self._key_life, self._steps = lease, key_life, steps
        self.needs_sync = bool(new_keys)
        """Whether a power cut that undid the commit could make a key's records land twice."""
        self._statements: list[Call] = []
        self._failed: list[int] = []
        self._settled_for_others: list[int] = []
        for claim in new_keys:
            claim.owner = claim.lease = lease
        # In the same order on all replicas, so that two transactions cannot wait for each other.
        self._claims = sorted(new_keys, key=lambda claim: claim.key_scope or 0)
        self._claim_rows = as_json(self._claims)
        self._add(_insert_senders, list(changes.senders.values()))
        self._add_deliveries(changes.deliveries.values())
        self._add_files(changes.files.values())
        self._add(claims.release_keys, changes.released_keys)

    def write(self, transaction: Transaction) -> tuple[dict[int, claims.Claim], list[Any]]:
        """Returns the result of each step, and by id the claims unless all their keys were new."""
        lease = self._lease
        if not (self._steps or self._failed or self._settled_for_others):
            new: list[Call] = (
                [(_insert_deliveries, {"rows": self._claim_rows})] if self._claims else []
            )
            if transaction.try_at_once(
                [(leases.fail_unless_held, {"lease": lease}), *new, *self._statements]
            ):
                return {}, []
        if not leases.is_held(transaction, lease):
            raise LeaseEndedError
        inserted = self._claims and transaction.run(claims.insert_claims, rows=self._claim_rows)
        is_contested = (inserted or 0) < len(self._claims)
        if is_contested or self._failed or self._settled_for_others:
            transaction.lock()
        for statement, parameters in self._statements:
            transaction.defer(statement, **parameters)
        others = self._settled_for_others
        ids = self._failed + (deliveries_in(transaction, others) if others else [])
        reconcile(transaction, ids, self._key_life)
        contested = self._claims if is_contested else ()
        resolve = partial(claims.resolve, transaction, lease, key_life=self._key_life)
        resolved = {claim.id: resolve(claim) for claim in contested}
        return resolved, [step(transaction, lease) for step in self._steps]

    def _add(self, statement: Statement, values: list[Any]) -> None:
        if values:
            self._statements.append((statement, {"rows": as_json(values), "lease": self._lease}))

    def _add_deliveries(self, changed: Iterable[Delivery]) -> None:
        """One with a key is written only while we hold its claim, as another may have it now."""
        rows: dict[Statement, list[Any]] = defaultdict(list)
        for delivery in changed:
            state, is_keyed = delivery.state, delivery.key is not None
            delivery.owner = self._lease if state == DeliveryState.LANDING else None
            if is_keyed and delivery.lease != self._lease:
                continue
            if delivery.unclaimed and not delivery.written and state != REFUSED:
                rows[claims.insert_claims].append(delivery)
            # The usual two changes name few columns, as each takes SQLite half a microsecond.
            if state == DeliveryState.LANDED and (is_keyed or delivery.written):
                rows[_mark_landed].append(_when_landed(delivery))
            elif delivery.owner and not is_keyed:
                rows[_insert_accepted].append(_when_accepted(delivery))
            elif state == REFUSED:
                rows[_delete_own_deliveries].append((delivery.id,))
            else:
                rows[_write_own_deliveries if is_keyed else _write_deliveries].append(delivery)
            self.needs_sync |= is_keyed
            if state == DeliveryState.FAILED:
                self._failed.append(delivery.id)
        for statement in sorted(rows, key=attrgetter("__name__")):
            self._add(statement, rows[statement])

    def _add_files(self, changed: Iterable[FileEntry]) -> None:
        certain: list[object] = []
        if_ours: list[object] = []
        new_shares: list[object] = []
        for entry in changed:
            entry.lease = entry.lease or self._lease
            is_ours, is_certain = entry.lease == self._lease, entry.is_certain
            if entry.state is Presence.OPEN:
                is_certain = is_ours and not (entry.released or entry.adopted)
            if is_certain or is_ours:
                (certain if is_certain else if_ours).append(entry.row(self._lease))
                new_shares += entry.shares
                entry.sent = True
                self.needs_sync |= entry.intent.keyed
                if entry.adopted or not is_ours:
                    self._settled_for_others.append(entry.id)
        self._add(_write_files, certain)
        self._add(_write_own_files, if_ours)
        self._add(_insert_shares, new_shares)


def hold_file(transaction: Transaction, entry: FileEntry, lease: int) -> None:
    """Writes an open file whose intent has no temporary name, as no rename may be sent yet."""
    held = replace(entry, intent=replace(entry.intent, temporary=None))
    transaction.run(_write_files, rows=as_json([held.row(lease)]))


def _insert_senders(sql: Sql) -> Any:
    return sql.insert_rows(senders).on_conflict_do_nothing()


def _insert_shares(sql: Sql) -> Any:
    return sql.insert_rows(shares).on_conflict_do_nothing()


def _insert_deliveries(sql: Sql) -> Any:
    return sql.insert_rows(deliveries)


def _write_deliveries(sql: Sql) -> Any:
    statement = sql.insert_rows(deliveries)
    values = {name: statement.excluded[name] for name in _CHANGING}
    return statement.on_conflict_do_update(index_elements=["id"], set_=values)


def _write_own_deliveries(sql: Sql) -> ClauseElement:
    new = sql.rows(deliveries).subquery()
    is_ours = (deliveries.c.id == new.c.id) & (deliveries.c.owner == number("lease"))
    return update(deliveries).where(is_ours).values({name: new.c[name] for name in _CHANGING})


def _insert_accepted(sql: Sql) -> Any:
    new = sql.rows(deliveries, _ACCEPTED).add_columns(
        literal(DeliveryState.LANDING.value), number("lease")
    )
    statement = sql.insert(deliveries).from_select([*_ACCEPTED, "state", "owner"], new)
    return statement.on_conflict_do_nothing()


def _mark_landed(sql: Sql) -> ClauseElement:
    new = sql.rows(deliveries, _LANDED).subquery()
    is_ours = deliveries.c.key.is_(None) | (deliveries.c.owner == number("lease"))
    statement = update(deliveries).where(deliveries.c.id == new.c.id, is_ours)
    statement = statement.values(
        state=DeliveryState.LANDED.value, owner=null(), cause=null(), detail=null()
    )
    return statement.values({name: new.c[name] for name in _LANDED[1:]})


def _delete_own_deliveries(sql: Sql) -> ClauseElement:
    is_listed = deliveries.c.id.in_(sql.rows(deliveries, ["id"]))
    return delete(deliveries).where(is_listed, deliveries.c.owner == number("lease"))


def _write_files(sql: Sql, where: Any = None) -> Any:
    statement = sql.insert_rows(files)
    values = {name: statement.excluded[name] for name in ("state", "owner", "intent")}
    # An uploader may report late, when its file has been sent again. The mark must stay.
    values["decided"] = func.coalesce(statement.excluded.decided, files.c.decided)
    return statement.on_conflict_do_update(index_elements=["id"], set_=values, where=where)


def _write_own_files(sql: Sql) -> Any:
    return _write_files(sql, files.c.owner == number("lease"))
