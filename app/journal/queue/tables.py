"""The queues' tables. `rows.py` describes the columns."""

from typing import Any

from sqlalchemy import DDL, BigInteger, Column, Index, LargeBinary, Table, Text, event

from ..schema import RowId, metadata


def _numbers(*names: str, nullable: bool = False) -> list[Column[Any]]:
    return [Column(name, BigInteger, nullable=nullable) for name in names]


def _failure() -> list[Column[Any]]:
    times = _numbers("failing_since", "retry_at", nullable=True)
    return [Column("cause", Text), Column("detail", Text), *times]


queues = Table(
    "sftpost_queues",
    metadata,
    Column("id", RowId, primary_key=True, autoincrement=False),
    Column("destination", Text, nullable=False),
    *_numbers("position", "deliveries", "bytes", "stored"),
    *_numbers("owner", "last_run", "next_run", "release_to", nullable=True),
    *_failure(),
)

runs = Table(
    "sftpost_queue_runs",
    metadata,
    Column("queue", BigInteger, primary_key=True),
    Column("last", BigInteger, primary_key=True),
    *_numbers("time", "period_end"),
    *_numbers("empty_after", nullable=True),
    sqlite_with_rowid=False,
)

partitions = Table(
    "sftpost_queue_partitions",
    metadata,
    Column("id", RowId, primary_key=True, autoincrement=False),
    *_numbers("queue", "place"),
    *(Column(name, Text, nullable=False) for name in ("kind", "prefix", "record_type")),
    Column("name", Text),
    Column("incoming", Text),
    *_numbers("first"),
    *_numbers("run", "job", "job_last", "file", "file_last", "file_records", nullable=True),
    *_numbers("alone_until", "seq", "day_seq", nullable=True),
    Column("day", Text),
    *_failure(),
    Index("queue_partitions_by_age", "queue", "place", "first"),
    Index("queue_partitions_by_file", "file"),
)

items = Table(
    "sftpost_queue_items",
    metadata,
    Column("partition", BigInteger, primary_key=True),
    Column("position", BigInteger, primary_key=True),
    *_numbers("delivery", "block", "records", "bytes", "stored", "landed"),
    Index("queue_items_by_delivery", "delivery"),
    sqlite_with_rowid=False,
)

blocks = Table(
    "sftpost_queue_blocks",
    metadata,
    Column("delivery", BigInteger, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
"""The content of each item. No other table holds a record."""
_NOT_COMPRESSED_AGAIN = DDL("ALTER TABLE %(table)s ALTER data SET STORAGE EXTERNAL")  # type: ignore[no-untyped-call]
event.listen(blocks, "after_create", _NOT_COMPRESSED_AGAIN.execute_if(dialect="postgresql"))

uploads = Table(
    "sftpost_queue_uploads",
    metadata,
    Column("delivery", RowId, primary_key=True, autoincrement=False),
    *_numbers("queue", "bytes", "stored"),
    *_numbers("owner", nullable=True),
)
"""Deliveries whose blocks have no items. Without a running `owner`, the blocks are deleted."""

names = Table(
    "sftpost_queue_names",
    metadata,
    Column("queue", BigInteger, primary_key=True),
    Column("path", Text, primary_key=True),
    *_numbers("period_end"),
    sqlite_with_rowid=False,
)
"""Files of records that have landed. No run with a time up to `period_end` replaces one."""

ALL = queues, runs, partitions, items, blocks, uploads, names
