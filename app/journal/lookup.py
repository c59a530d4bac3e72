"""Finds deliveries.

Neither database's planner is left a choice of index. Both guess badly when a value is common and
its rows are old, and then read the whole table.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Select, func, select, true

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

_Condition = ColumnElement[bool]
_Index = Callable[[Sequence[_Condition], int], Select[Any]]
"""Selects ids, which include at least so many of the newest that meet the conditions."""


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
    rows: Sequence[Any] = transaction.connection.execute(_Plan(transaction, search).query()).all()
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
        self._transaction, self._search = transaction, search
        self._highest = search.highest
        self._senders: list[_Condition] = []
        if search.destinations is not None:
            self._senders.append(senders.c.destination.in_([*map(storable, search.destinations)]))
        if search.token is not None:
            self._senders.append(senders.c.token == storable(search.token))

    def query(self) -> Select[Any]:
        conditions = self._conditions()
        ids = self._choose_index()(conditions, self._search.limit)
        own = senders.c.id == deliveries.c.sender
        names = [select(senders.c[n]).where(own).label(n) for n in ("destination", "token")]
        query = select(*names, deliveries).where(self._is_in(deliveries.c.id, ids), *conditions)
        query = query.where(self._in_range(_unindexed(deliveries.c.id)))
        return query.order_by(_unindexed(deliveries.c.id).desc()).limit(self._search.limit)

    def _conditions(self) -> list[_Condition]:
        search = self._search
        texts = {"key": search.key, "request_id": search.request_id, "state": search.state}
        conditions = [
            _unindexed(deliveries.c[name]) == storable(str(text))
            for name, text in texts.items()
            if text is not None
        ]
        if self._senders:
            permitted = select(senders.c.id).where(*self._senders).correlate(None)
            conditions.append(_unindexed(deliveries.c.sender).in_(permitted))
        if search.path is not None:
            is_it = select(self._has_path(_unindexed(files.c.path)))
            share = select(shares.c.file).where(
                shares.c.delivery == deliveries.c.id,
                is_it.where(files.c.id == shares.c.file).scalar_subquery(),
            )
            conditions.append(share.correlate(deliveries).limit(1).scalar_subquery().is_not(None))
        return conditions

    def _choose_index(self) -> _Index:
        search = self._search
        in_order: list[_Index] = []
        if search.state not in (None, DeliveryState.LANDED):
            in_order.append(self._by_state)
        elif self._senders:
            in_order.append(self._by_sender)
        if search.request_id is not None:
            in_order.append(partial(self._newest, deliveries.c.request_id, search.request_id))
        unsorted: list[_Index] = [] if search.key is None else [self._by_key]
        if search.path is not None:
            unsorted.append(self._by_path)
        if unsorted or len(in_order) > 1:
            best, least = None, _FEW
            for index in unsorted + in_order[::-1]:
                ids = index([], least).limit(least).subquery()
                if (count := self._value(select(func.count()).select_from(ids))) < least:
                    best, least = index, count
            if best:
                return best
        if search.path is not None:  # a file is newer than its deliveries
            newest = select(files.c.id).where(self._equals(files.c.path, storable(search.path)))
            newest = newest.order_by(files.c.path.desc(), files.c.id.desc()).limit(1)
            self._highest = min(self._highest, (self._value(newest) or 0) + _CLOCK_SKEW)
        return in_order[0] if in_order else partial(self._newest, None, None)

    def _newest(
        self, column: Any, value: Any, conditions: Sequence[_Condition], limit: int
    ) -> Select[Any]:
        """Reads the index that starts with `column`, or with None the primary key."""
        query = select(deliveries.c.id).where(self._in_range(deliveries.c.id), *conditions)
        if column is not None:
            value = storable(value) if isinstance(value, str) else value
            query = query.where(self._equals(column, value)).order_by(column.desc())
        return query.order_by(deliveries.c.id.desc()).limit(limit).correlate(None)

    def _by_sender(self, conditions: Sequence[_Condition], limit: int) -> Select[Any]:
        sender = self._each_sender()
        newest = self._newest(deliveries.c.sender, sender.c.id, conditions, limit)
        return self._for_each(sender, newest)

    def _by_state(self, conditions: Sequence[_Condition], limit: int) -> Select[Any]:
        sender = self._each_sender()
        newest = self._newest(deliveries.c.state, str(self._search.state), conditions, limit)
        return self._for_each(sender, newest.where(NOT_LANDED, deliveries.c.sender == sender.c.id))

    def _by_key(self, *_: object) -> Select[Any]:
        has_key = deliveries.c.key == storable(self._search.key or "")
        query = select(deliveries.c.id).where(has_key, self._in_range(_unindexed(deliveries.c.id)))
        return query.correlate(None)

    def _by_path(self, *_: object) -> Select[Any]:
        """Whatever the range of ids, and absent files too, so that counting them stops early."""
        named = select(files.c.id).where(files.c.path == storable(self._search.path or ""))
        file = named.subquery()
        own = shares.c.file == file.c.id
        if self._transaction.is_postgresql:
            return self._for_each(file, select(shares.c.delivery.label("id")).where(own).offset(0))
        return select(shares.c.delivery).select_from(file).outerjoin(shares, own)

    def _each_sender(self) -> Any:
        return select(senders.c.id).where(*self._senders).correlate(None).subquery()

    def _for_each(self, outer: Any, ids: Select[Any]) -> Select[Any]:
        """Runs `ids` for each row of `outer`. SQLite keeps the order of an outer join's tables."""
        ids = ids.correlate(outer)
        if self._transaction.is_postgresql:
            each = ids.lateral()
            return select(each.c.id).select_from(outer).join(each, true())
        row = deliveries.alias()
        return select(row.c.id).select_from(outer).outerjoin(row, row.c.id.in_(ids))

    def _has_path(self, path: ColumnElement[str]) -> _Condition:
        is_there = files.c.state != Presence.ABSENT.value
        return (path == storable(self._search.path or "")) & is_there

    def _in_range(self, column: ColumnElement[int]) -> _Condition:
        return column.between(self._search.lowest, self._highest)

    def _equals(self, column: ColumnElement[Any], value: Any) -> _Condition:
        """With `=`, PostgreSQL would drop the column from the order, and might take any index."""
        return column.in_([value, value]) if self._transaction.is_postgresql else column == value

    def _is_in(self, column: ColumnElement[int], ids: Select[Any]) -> _Condition:
        if self._transaction.is_postgresql:
            return column == func.any(func.array(ids.scalar_subquery()))
        return column.in_(ids)

    def _value(self, query: Select[Any]) -> Any:
        return self._transaction.connection.execute(query).scalar()
