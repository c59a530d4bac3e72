"""The statements that find and delete what the journal no longer needs to keep.

Lists of ids stay JSON text, as fetching each row would wait for the GIL. Each probe is a scalar
subquery, which no planner turns into a scan of the other table.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Table,
    Text,
    and_,
    case,
    cast,
    delete,
    func,
    literal,
    literal_column,
    select,
)
from sqlalchemy.sql import ClauseElement

from .queue.tables import partitions
from .schema import (
    IS_PINNED,
    NOT_LANDED,
    SECOND,
    DeliveryState,
    Presence,
    deliveries,
    files,
    senders,
    shares,
)
from .sql import Sql, Statement, Transaction, number

WINDOW = 5000
"""The most rows that one search reads."""
_MOST_SHARES = 5000
"""A batch ends sooner if its deliveries have this many files."""


class FreeRows(NamedTuple):
    """Rows that can be deleted."""

    ids: str | None
    highest: int | None
    is_last: bool
    """Whether its window holds no others."""


class Removable:
    """A table, when each of its rows may go, and how to delete them."""

    def __init__(
        self,
        table: Table,
        free_at: ColumnElement[Any],
        weight: ColumnElement[Any],
        remove: Callable[[Transaction, str, int], None],
    ) -> None:
        self.remove = remove
        self._id, self._free_at, self._weight = table.c.id, free_at, weight
        self._in_window = self._id.between(number("first"), number("last"))

    def window_end(self, transaction: Transaction, first: int, last: int) -> int | None:
        """The last id of the window that starts at `first`, unless `last` comes sooner."""
        rows = transaction.fetch(self._window_end, first=first, last=last)
        return rows[0][0] if rows else None

    def batch(
        self, transaction: Transaction, first: int, last: int, now: int, size: int
    ) -> FreeRows:
        (row,) = transaction.fetch(self._batch, first=first, last=last, now=now, size=size)
        ids, highest, taken, found = row
        return FreeRows(ids if taken else None, highest, taken == found < size)

    def next_free(
        self, transaction: Transaction, first: int, last: int, now: int, unknown: int
    ) -> int | None:
        """When the next row may go, of those that may not yet. `unknown` stands in for null."""
        parameters = {"first": first, "last": last, "now": now, "unknown": unknown}
        time: int | None = transaction.fetch(self._next_free, **parameters)[0][0]
        return time

    def _window_end(self, _: Sql) -> ClauseElement:
        return select(self._id).where(self._in_window).order_by(self._id).offset(WINDOW).limit(1)

    def _batch(self, sql: Sql) -> ClauseElement:
        query = select(self._id, self._weight.label("weight"))
        query = query.where(self._in_window, self._free_at <= number("now"))
        free = query.order_by(self._id).limit(number("size")).subquery()
        earlier = func.sum(free.c.weight).over(order_by=free.c.id) - free.c.weight
        ranked = select(free.c.id, (earlier < _MOST_SHARES).label("fits")).subquery()
        id_, fits = ranked.c
        totals = func.max(id_).filter(fits), func.count().filter(fits), func.count()
        return select(cast(_as_list(sql, id_).filter(fits), Text), *totals)

    def _next_free(self, _: Sql) -> ClauseElement:
        time = func.coalesce(self._free_at, number("unknown"))
        return select(func.min(time)).where(self._in_window, time > number("now"))


def count_awaiting_admin(transaction: Transaction) -> dict[str, int]:
    """By destination, the deliveries whose repeats get 503 until an admin decides."""
    return dict(transaction.fetch(_awaiting_admin))


def _as_list(sql: Sql, column: ColumnElement[Any]) -> Any:
    return func.json_agg(column) if sql.is_postgresql else func.json_group_array(column)


def _has_file(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    file = select(files.c.id).where(files.c.id == shares.c.file, *conditions).correlate(shares)
    share = select(shares.c.file).where(shares.c.delivery == deliveries.c.id).correlate(deliveries)
    share = share.where(file.scalar_subquery().is_not(None))
    return share.limit(1).scalar_subquery().is_not(None)


def _has_delivery() -> ColumnElement[bool]:
    """Whether a share's delivery is in the journal."""
    row = select(deliveries.c.id).where(deliveries.c.id == shares.c.delivery).correlate(shares)
    return row.scalar_subquery().is_not(None)


_IS_OPEN = files.c.state == Presence.OPEN.value
_PINNED_LIFE = literal_column(str(365 * 86_400 * SECOND), BigInteger)
"""Ends the keys that a source never releases, as when it was killed just before."""
_KEEP_UNTIL = case(
    (IS_PINNED, deliveries.c.keep_until + _PINNED_LIFE), else_=deliveries.c.keep_until
)
_DELIVERY_FREE_AT = case(
    (deliveries.c.state == DeliveryState.LANDED.value, _KEEP_UNTIL),
    (~_has_file(_IS_OPEN), _KEEP_UNTIL),
)
_KEPT_SHARE = select(shares.c.file).where(shares.c.file == files.c.id, _has_delivery())
_FROM_QUEUE = select(partitions.c.id).where(partitions.c.file == files.c.id)
_IS_UNUSED = and_(
    ~_IS_OPEN,
    *(
        use.correlate(files).limit(1).scalar_subquery().is_(None)
        for use in (_KEPT_SHARE, _FROM_QUEUE)
    ),
)
_FILE_COUNT = select(func.count()).where(shares.c.delivery == deliveries.c.id).scalar_subquery()


def _remove_deliveries(transaction: Transaction, ids: str, now: int) -> None:
    """With the files that only they were in. A repeat may have taken one up since it was found."""
    transaction.lock()
    transaction.run(_delete_deliveries, ids=ids, now=now)
    ((file_ids,),) = transaction.fetch(_files_of, ids=ids)
    transaction.run(_delete_shares_of_deliveries, ids=ids)
    _remove_files(transaction, file_ids or "[]", now)


def _remove_files(transaction: Transaction, ids: str, _: int) -> None:
    transaction.lock()
    transaction.run(_delete_shares_of_files, ids=ids)
    transaction.run(_delete_files, ids=ids)


def _delete(table: Table, condition: ColumnElement[bool], sql: Sql) -> ClauseElement:
    """It skips locked rows, as their writer may be waiting for `Transaction.lock`."""
    if not sql.is_postgresql:
        return delete(table).where(sql.is_listed(table.c.id), condition)
    ids = select(table.c.id).where(sql.is_listed(table.c.id), condition).correlate(None)
    unlocked = ids.with_for_update(skip_locked=True).scalar_subquery()
    return delete(table).where(table.c.id == func.any(func.array(unlocked)))


_delete_deliveries: Statement = partial(_delete, deliveries, number("now") >= _DELIVERY_FREE_AT)
_delete_files: Statement = partial(_delete, files, _IS_UNUSED)


def _files_of(sql: Sql) -> ClauseElement:
    ids = cast(_as_list(sql, shares.c.file.distinct()), Text)
    return select(ids).where(sql.is_listed(shares.c.delivery))


def _delete_shares_of_deliveries(sql: Sql) -> ClauseElement:
    return delete(shares).where(sql.is_listed(shares.c.delivery), ~_has_delivery())


def _delete_shares_of_files(sql: Sql) -> ClauseElement:
    """They name deliveries that the journal missed."""
    unused = select(files.c.id).where(sql.is_listed(files.c.id), _IS_UNUSED)
    if sql.is_postgresql:
        return delete(shares).where(shares.c.file == func.any(func.array(unused.scalar_subquery())))
    return delete(shares).where(shares.c.file.in_(unused))


def _awaiting_admin(_: Sql) -> ClauseElement:
    is_blocked = deliveries.c.keep_until.is_(None) & deliveries.c.key.is_not(None)
    needs_admin = _has_file(files.c.state == Presence.UNCONFIRMED.value, files.c.decided == "fail")
    destination = select(senders.c.destination).where(senders.c.id == deliveries.c.sender)
    query = select(destination.label("destination")).select_from(deliveries)
    is_unconfirmed = deliveries.c.state == DeliveryState.UNCONFIRMED.value
    rows = query.where(NOT_LANDED, is_unconfirmed, is_blocked, needs_admin).subquery()
    return select(rows.c.destination, func.count()).group_by(rows.c.destination)


DELIVERIES = Removable(deliveries, _DELIVERY_FREE_AT, _FILE_COUNT, _remove_deliveries)
UNUSED_FILES = Removable(files, case((_IS_UNUSED, 0)), literal(0), _remove_files)
"""Files that no delivery in the journal is in, as the journal missed or refused theirs."""
