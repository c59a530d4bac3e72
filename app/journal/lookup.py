"""Finds deliveries.

Neither database's planner is left a choice of index. Both guess badly when a value is common and
its rows are old, and then read the whole table.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import (
    Column,
    ColumnElement,
    FromClause,
    Select,
    Subquery,
    asc,
    desc,
    func,
    select,
    true,
)

from .entries import Delivery, StoredFile
from .outcomes import stored_files
from .schema import (
    NOT_LANDED,
    SECOND,
    SLOT_BITS,
    DeliveryState,
    Presence,
    deliveries,
    files,
    senders,
    shares,
)
from .sql import Transaction, storable

LAST_ID = 2**63 - 1
_FEW = 10_000
"""This many deliveries can be read and sorted in time."""
_CLOCK_SKEW = SECOND << SLOT_BITS
_UNSORTED, _SORTED = ("key", "path"), ("request_id", "sender", "state")
"""The filters that have an index, by whether it lists deliveries in the order of their ids."""

_Condition = ColumnElement[bool]
_Ids = Select[Any]


@dataclass(frozen=True)
class Search:
    """What a delivery must match. None matches all."""

    lowest: int = 0
    highest: int = LAST_ID
    """Like `lowest`, an id that is included."""
    destinations: Collection[str] | None = None
    token: str | None = None
    key: str | None = None
    request_id: str | None = None
    path: str | None = None
    state: DeliveryState | None = None
    limit: int = 1


class Found(NamedTuple):
    """A delivery, who sent it where, and those of its files that are not absent."""

    delivery: Delivery
    destination: str
    token: str | None
    files: list[StoredFile]


def first_id_at(microseconds: int) -> int:
    return min(max(microseconds, 0) << SLOT_BITS, LAST_ID)


def find_deliveries(transaction: Transaction, search: Search) -> list[Found]:
    """Newest first."""
    rows = _Plan(transaction, search).rows()
    by_delivery = stored_files(transaction, [row.id for row in rows])
    return [
        Found(
            Delivery(*columns),
            destination,
            token,
            [file for file in by_delivery[columns[0]] if file.state != Presence.ABSENT],
        )
        for destination, token, *columns in rows
    ]


def _unindexed(column: ColumnElement[Any]) -> ColumnElement[Any]:
    return func.coalesce(column, column)


class _Plan:
    """Reads the index of the filter that matches least, and tests the others on each row."""

    def __init__(self, transaction: Transaction, search: Search) -> None:
        self._connection, self._is_postgresql = transaction.connection, transaction.is_postgresql
        self._search, self._lowest, self._highest = search, search.lowest, search.highest
        given = {name: getattr(search, name) for name in ("key", "request_id", "path", "state")}
        self._texts = {
            name: storable(str(text)) for name, text in given.items() if text is not None
        }
        self._senders = select(senders.c.id).correlate(None)
        if search.destinations is not None:
            names = [storable(name) for name in search.destinations]
            self._senders = self._senders.where(senders.c.destination.in_(names))
        if search.token is not None:
            self._senders = self._senders.where(senders.c.token == storable(search.token))
        self._filters = [*self._texts, *(() if self._senders.whereclause is None else ["sender"])]

    def rows(self) -> Sequence[Any]:
        if self._is_postgresql:  # it would sort all of an index's rows to test a filter on them
            self._connection.exec_driver_sql("SET LOCAL enable_sort = off")
        limit, index = self._search.limit, self._choose_index()
        covered = ("state", "sender") if index == "state" else (index,)
        tests = [self._test(name) for name in self._filters if name not in covered]
        if index in _UNSORTED:
            tests += [self._test(index), self._in_range(_unindexed(deliveries.c.id))]
            ids = self._ids(index, [], _FEW)
        else:
            newest = self._ids(index, tests, limit).subquery()
            ids, tests = select(newest).order_by(newest.c[0].desc()).limit(limit), []
        own = senders.c.id == deliveries.c.sender
        names = [select(senders.c[n]).where(own).label(n) for n in ("destination", "token")]
        query = select(*names, deliveries).where(self._is_in(deliveries.c.id, ids), *tests)
        query = query.order_by(_unindexed(deliveries.c.id).desc()).limit(limit)
        return self._connection.execute(query).all()

    def _choose_index(self) -> str | None:
        """A filter's name, or None for the primary key."""
        names = [name for name in (*_UNSORTED, *_SORTED) if name in self._filters]
        if self._search.state == DeliveryState.LANDED:
            names.remove("state")
        elif "state" in names and "sender" in names:
            names.remove("sender")
        in_order = [name for name in names if name in _SORTED]
        if names != in_order[:1]:
            best, least = None, _FEW
            for name in names:
                ids = self._ids(name, [], least).limit(least).subquery()
                if (count := self._value(select(func.count()).select_from(ids))) < least:
                    best, least = name, count
                elif not best:
                    self._narrow_range(name)
            if best:
                return best
        return in_order[-1] if in_order else None

    def _narrow_range(self, name: str) -> None:
        """A filter that matches many deliveries may still match only those of a short time."""
        if name == "path":  # a file is newer than its deliveries
            self._highest = min(self._highest, self._end_of(files.c.path, desc) + _CLOCK_SKEW)
        elif name == "request_id":
            self._lowest = max(self._lowest, self._end_of(deliveries.c.request_id, asc))
            self._highest = min(self._highest, self._end_of(deliveries.c.request_id, desc))

    def _end_of(self, column: Column[str], order: Callable[[Any], Any]) -> int:
        id_ = column.table.c.id
        query = select(id_).where(self._equals(column, self._texts[column.name]))
        return self._value(query.order_by(order(column), order(id_)).limit(1)) or 0

    def _ids(self, index: str | None, tests: Sequence[_Condition], limit: int) -> _Ids:
        """They include the newest `limit` that pass the tests. An unsorted index gives all."""
        if index == "path":
            file = select(files.c.id).where(files.c.path == self._texts["path"]).subquery()
            own = shares.c.file == file.c.id
            if self._is_postgresql:  # the offset keeps it from reordering the tables
                return self._for_each(file, select(shares.c.delivery).where(own).offset(0))
            return select(shares.c.delivery).select_from(file).outerjoin(shares, own)
        query = select(deliveries.c.id).correlate(None)
        if index == "key":
            return query.where(deliveries.c.key == self._texts["key"])
        query = query.where(self._in_range(deliveries.c.id), *tests).limit(limit)
        sender = self._senders.subquery()
        if index:
            value = sender.c.id if index == "sender" else self._texts[index]
            column = deliveries.c[index]
            query = query.where(self._equals(column, value)).order_by(column.desc())
        query = query.order_by(deliveries.c.id.desc())
        if index == "state":
            query = query.where(NOT_LANDED, deliveries.c.sender == sender.c.id)
        return self._for_each(sender, query) if index in ("state", "sender") else query

    def _for_each(self, outer: Subquery, ids: _Ids) -> _Ids:
        """Runs `ids` for each row of `outer`."""
        each: FromClause
        if self._is_postgresql:
            each = ids.correlate(outer).lateral()
        else:
            as_list = select(func.json_group_array(ids.correlate(outer).subquery().c[0]))
            each = func.json_each(as_list.correlate(outer).scalar_subquery()).table_valued("value")
        return select(each.c[0]).select_from(outer).join(each, true())

    def _test(self, name: str) -> _Condition:
        """Whether a delivery matches the filter."""
        if name == "sender":
            return _unindexed(deliveries.c.sender).in_(self._senders)
        if name != "path":
            return _unindexed(deliveries.c[name]) == self._texts[name]
        is_it = (files.c.path == self._texts["path"]) & (files.c.state != Presence.ABSENT.value)
        file = select(is_it).where(files.c.id == shares.c.file).scalar_subquery()
        share = select(shares.c.file).where(shares.c.delivery == deliveries.c.id, file)
        return share.correlate(deliveries).limit(1).scalar_subquery().is_not(None)

    def _in_range(self, column: ColumnElement[int]) -> _Condition:
        return column.between(self._lowest, self._highest)

    def _equals(self, column: ColumnElement[Any], value: Any) -> _Condition:
        """With `=`, PostgreSQL would drop the column from the order, and might take any index."""
        return column.in_([value, value]) if self._is_postgresql else column == value

    def _is_in(self, column: ColumnElement[int], ids: _Ids) -> _Condition:
        if self._is_postgresql:
            return column == func.any(func.array(ids.scalar_subquery()))
        return column.in_(ids)

    def _value(self, query: Select[Any]) -> Any:
        return self._connection.execute(query).scalar()
