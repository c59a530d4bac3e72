"""Measures the journal, and gives SQLite's unused pages back to the file system."""

from typing import NamedTuple

from sqlalchemy import TextClause, text

from .queue.status import stored_bytes
from .schema import deliveries, files, shares
from .sql import Sql, Transaction

_SAMPLED_PAGES = 200
_WITH_INDEXES = 2
"""In PostgreSQL, a row's index entries take about as much as the row."""
_RELEASED_PAGES = 500


class JournalSize(NamedTuple):
    """In bytes, without the content of the queues."""

    used: int
    releasable: int = 0


def measure(transaction: Transaction) -> JournalSize:
    if transaction.is_postgresql:
        return JournalSize(int(transaction.fetch(_sample)[0][0]) * _WITH_INDEXES)
    pages, free, page_size, can_shrink = transaction.fetch(_pages)[0]
    used = max(0, (pages - free) * page_size - stored_bytes(transaction))
    return JournalSize(used, free * page_size if can_shrink else 0)


def release_pages(transaction: Transaction) -> None:
    for _ in range(_RELEASED_PAGES):  # some versions of Python stop the pragma after one page
        transaction.fetch(_release_page)


def _pages(_: Sql) -> TextClause:
    names = "page_count", "freelist_count", "page_size", "auto_vacuum"
    return text("SELECT * FROM " + ", ".join(f"pragma_{name}" for name in names))  # noqa: S608


def _release_page(_: Sql) -> TextClause:
    return text("PRAGMA incremental_vacuum(1)")


def _sample(_: Sql) -> TextClause:
    """The bytes of the live rows, from evenly spaced pages.

    A table's own size does not fall when rows are deleted, and its statistics lag behind.
    """
    of_table = """
        SELECT sum(step * (
            SELECT sum(pg_column_size(t.*)) FROM {name} t
            WHERE ctid >= format('(%s,0)', page)::tid AND ctid < format('(%s,0)', page + 1)::tid
        )) AS bytes
        FROM div(pg_relation_size('{name}'), current_setting('block_size')::int) pages,
            div(pages + {sampled}, {sampled}) step,
            generate_series(div(step, 2), pages - 1, step) page"""
    tables = deliveries, files, shares
    parts = [of_table.format(name=table.name, sampled=_SAMPLED_PAGES) for table in tables]
    return text(f"SELECT coalesce(sum(bytes), 0) FROM ({' UNION ALL '.join(parts)}) t")  # noqa: S608
