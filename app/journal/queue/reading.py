"""Reads items and their content, a page at a time."""

from collections.abc import Iterator, Sequence

from sqlalchemy import Select, select
from sqlalchemy.sql import ClauseElement

from ..sql import Sql, Transaction, number
from .rows import Item
from .tables import blocks, items, partitions

PAGE_ITEMS = 1000


def items_between(transaction: Transaction, partition: int, first: int, last: int) -> list[Item]:
    """At most `PAGE_ITEMS`, in order. Both positions are included."""
    found = transaction.fetch(_page, partition=partition, first=first, last=last)
    return [Item(*row) for row in found]


def contents(transaction: Transaction, page: Sequence[Item]) -> dict[int, bytes]:
    """By position, for consecutive items of one partition. One that is gone is missing."""
    ends = {"first": page[0].position, "last": page[-1].position}
    return dict(transaction.fetch(_contents, partition=page[0].partition, **ends))


def items_of(transaction: Transaction, delivery: int) -> list[Item]:
    return [Item(*row) for row in transaction.fetch(_of_delivery, delivery=delivery)]


def prefixes_of(transaction: Transaction, delivery: int) -> dict[int, str]:
    """By partition."""
    return dict(transaction.fetch(_prefixes, delivery=delivery))


def in_pages(every: Sequence[Item], most_bytes: int) -> Iterator[Sequence[Item]]:
    """Each has at least one item."""
    start = size = 0
    for index, item in enumerate(every):
        if size and size + item.bytes > most_bytes:
            yield every[start:index]
            start, size = index, 0
        size += item.bytes
    if every:
        yield every[start:]


def _in_range(query: Select[*tuple[object, ...]]) -> Select[*tuple[object, ...]]:
    in_range = items.c.position.between(number("first"), number("last"))
    return query.where(items.c.partition == number("partition"), in_range)


def _page(_: Sql) -> ClauseElement:
    return _in_range(select(items)).order_by(items.c.position).limit(PAGE_ITEMS)


def _contents(_: Sql) -> ClauseElement:
    is_own = (blocks.c.delivery == items.c.delivery) & (blocks.c.number == items.c.block)
    return _in_range(select(items.c.position, blocks.c.data).join_from(items, blocks, is_own))


def _of_delivery(_: Sql) -> ClauseElement:
    return select(items).where(items.c.delivery == number("delivery")).order_by(items.c.block)


def _prefixes(_: Sql) -> ClauseElement:
    own = select(items.c.partition).where(items.c.delivery == number("delivery"))
    return select(partitions.c.id, partitions.c.prefix).where(partitions.c.id.in_(own))
