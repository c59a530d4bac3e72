"""The rows of the queues' tables, each in the order of its columns, and how they are saved."""

from collections.abc import Sequence
from enum import StrEnum
from functools import cache
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import Table, delete, select, tuple_

from ..sql import Sql, Statement, Transaction, as_json, number, stable_hash
from .tables import items, partitions, queues, runs

LAST_POSITION = 2**62
NO_DELIVERY = 0
"""The delivery of the item that stands for the file of `whenEmpty: send`. It has no block."""


class Kind(StrEnum):
    """How a partition's items become files."""

    GATHERED = "gathered"
    BATCH = "batch"
    """Each delivery is one file of records."""
    FILE = "file"
    """Each delivery is a whole file."""


class PartitionName(NamedTuple):
    """Items may share a file only if these are equal."""

    kind: str
    prefix: str
    record_type: str
    name: str | None = None
    """From `X-File-Name`."""
    incoming: str | None = None
    """A whole file's name in its request."""


class QueueRow(msgspec.Struct, array_like=True):
    """One destination's queue, and the last failure that held all of it up."""

    id: int
    destination: str
    position: int = 0
    """The highest that an item or a run has taken. So positions are the order of the commits."""
    deliveries: int = 0
    bytes: int = 0
    stored: int = 0
    """The sum of its items' `stored`."""
    owner: int | None = None
    """The lease of the process that is delivering from it."""
    last_run: int | None = None
    next_run: int | None = None
    release_to: int | None = None
    """The place to which an admin has asked to move the items of all other places."""
    cause: str | None = None
    detail: str | None = None
    failing_since: int | None = None
    retry_at: int | None = None

    def count(self, changed: Sequence["Item"], sign: int) -> None:
        self.bytes += sign * sum(item.bytes for item in changed)
        self.stored += sign * sum(item.stored for item in changed)


class RunRow(msgspec.Struct, array_like=True):
    """A scheduled time or a flush. It has the items after the run before it, up to `last`."""

    queue: int
    last: int
    time: int
    period_end: int
    """No run up to this time replaces its files."""
    empty_after: int | None = None
    """While it may still need an empty file: the position after which its items start."""


class PartitionRow(msgspec.Struct, array_like=True):
    """The items that share a `PartitionName` and a place, and the state of their next file."""

    id: int
    queue: int
    place: int
    kind: str
    prefix: str
    record_type: str
    name: str | None
    incoming: str | None
    first: int
    """The position of its oldest item."""
    run: int | None = None
    """The `last` of the run that its next file belongs to, or of an earlier one."""
    job: int | None = None
    """The id of the file that is being made, from items up to `job_last`. A cancel clears it."""
    job_last: int | None = None
    file: int | None = None
    """The last file that had an intent, until it has landed and its items are removed."""
    file_last: int | None = None
    """The position of that file's last item. The next attempt ends there too."""
    file_records: int | None = None
    """Where in that item the file ends."""
    alone_until: int | None = None
    """Up to this position each delivery is sent alone, to find one that the receiver refuses."""
    seq: int | None = None
    day_seq: int | None = None
    day: str | None = None
    cause: str | None = None
    detail: str | None = None
    failing_since: int | None = None
    retry_at: int | None = None

    @classmethod
    def of(cls, queue: int, place: int, name: PartitionName, first: int) -> "PartitionRow":
        return cls(partition_id(place, name), queue, place, *name, first)

    @property
    def key(self) -> PartitionName:
        return PartitionName(self.kind, self.prefix, self.record_type, self.name, self.incoming)


class Item(msgspec.Struct, array_like=True, gc=False):
    """About 1 MiB, or less, of one delivery in one partition."""

    partition: int
    position: int
    delivery: int
    block: int = 0
    records: int = 0
    bytes: int = 0
    stored: int = 0
    """About how much of the database it takes, which `journal.maxBytes` does not count."""
    landed: int = 0
    """How many of its first records are in a file that has landed."""


def partition_id(place: int, name: PartitionName) -> int:
    return stable_hash(place, str(name.kind), *name[1:])


def clear_failure(row: QueueRow | PartitionRow) -> None:
    row.cause = row.detail = row.failing_since = row.retry_at = None


def load_queue(transaction: Transaction, id_: int) -> QueueRow | None:
    rows = transaction.fetch(_by_id(queues), id=id_)
    return QueueRow(*rows[0]) if rows else None


def load_partition(transaction: Transaction, id_: int) -> PartitionRow | None:
    rows = transaction.fetch(_by_id(partitions), id=id_)
    return PartitionRow(*rows[0]) if rows else None


def save(transaction: Transaction, row: QueueRow | RunRow | PartitionRow | Item) -> None:
    table = {QueueRow: queues, RunRow: runs, PartitionRow: partitions, Item: items}[type(row)]
    transaction.defer(upsert(table), rows=as_json([row]))


def add(transaction: Transaction, table: Table, rows: list[Any]) -> None:
    """Leaves a row that exists as it is."""
    if rows:
        transaction.defer(_insert(table), rows=as_json(rows))


def remove(transaction: Transaction, table: Table, keys: list[Any]) -> None:
    """Each of `keys` starts with the values of the table's primary key."""
    if keys:
        transaction.defer(_delete(table), rows=as_json(keys))


@cache
def upsert(table: Table) -> Statement:
    def statement(sql: Sql) -> Any:
        insert, keys = sql.insert_rows(table), table.primary_key.columns.keys()
        values = {c.name: insert.excluded[c.name] for c in table.c if c.name not in keys}
        return insert.on_conflict_do_update(index_elements=keys, set_=values)

    return statement


@cache
def _by_id(table: Table) -> Statement:
    return lambda _: select(table).where(table.c.id == number("id"))


@cache
def _insert(table: Table) -> Statement:
    return lambda sql: sql.insert_rows(table).on_conflict_do_nothing()


@cache
def _delete(table: Table) -> Statement:
    keys = table.primary_key.columns
    return lambda sql: delete(table).where(tuple_(*keys).in_(sql.rows(table, keys.keys())))
