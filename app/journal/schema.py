"""The journal's tables. Every time is a count of microseconds since 1970, by the database's clock.

An id is such a time, followed by `SLOT_BITS` bits that tell the processes apart. So ids sort by
time, and a process makes them without asking the database. The tables' names start with
`sftpost_`, so that they can share a database with another application's.
"""

from enum import StrEnum

from sqlalchemy import (
    BigInteger,
    Column,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    literal_column,
    text,
)

SLOT_BITS = 11
SECOND = 1_000_000


class DeliveryState(StrEnum):
    """What became of a batch or whole file."""

    QUEUED = "queued"
    LANDING = "landing"
    LANDED = "landed"
    FAILED = "failed"
    UNCONFIRMED = "unconfirmed"
    CANCELLED = "cancelled"


FINAL_STATES = DeliveryState.LANDED, DeliveryState.QUEUED, DeliveryState.CANCELLED
"""A repeat of a delivery in one of these states writes nothing."""


class Presence(StrEnum):
    """What is known of a file under its final name."""

    OPEN = "open"
    """Its intent is recorded, and its rename may have run or may yet."""
    LANDED = "landed"
    INCOMPLETE = "incomplete"
    """It is there, and its control file is not."""
    ABSENT = "absent"
    UNCONFIRMED = "unconfirmed"
    """It is under neither of its names. With `decided` as `fail`, an admin must say."""


RECEIVER_QUEUE = "receiver_queue"
"""Another sftpost has answered 202. It is the file's `decided`, and its deliveries' `cause`."""

metadata = MetaData()
RowId = BigInteger().with_variant(Integer, "sqlite")  # SQLite then stores rows by it
NOT_LANDED = text("state <> 'landed'")
IS_OPEN = text("state = 'open'")
"""A query must hold these literally to use the partial indexes."""
_HAS_KEY = text("key IS NOT NULL")

leases = Table(
    "sftpost_leases",
    metadata,
    Column("id", RowId, primary_key=True, autoincrement=False),
    Column("expires", BigInteger, nullable=False),
)
"""A row for each running process. It owns the deliveries and files whose `owner` is its id."""

senders = Table(
    "sftpost_senders",
    metadata,
    Column("id", RowId, primary_key=True, autoincrement=False),
    Column("destination", Text, nullable=False),
    Column("token", Text),
)
"""Each pair of a destination and a token's name, so that one index serves both filters."""

deliveries = Table(
    "sftpost_deliveries",
    metadata,
    Column("id", RowId, primary_key=True, autoincrement=False),
    Column("sender", BigInteger, nullable=False),
    Column("request_id", Text),
    Column("key", Text),
    Column("key_scope", BigInteger),  # a hash of place, token and key; null once the key is free
    Column("fingerprint", Text),
    Column("prefix", Text),  # of records that carry none, so that a repeat groups them the same
    Column("state", Text, nullable=False),
    Column("owner", BigInteger),
    Column("records", BigInteger),  # null until the batch is validated
    Column("rejected", BigInteger),
    Column("stamp", Text),  # the time and numbers of its one file, which a repeat uses again
    Column("ended", BigInteger),
    Column("keep_until", BigInteger),  # null while it is unfinished
    Column("cause", Text),
    Column("detail", Text),
    Index("deliveries_by_sender", "sender", "id"),
    Index("deliveries_by_request", "request_id", "id"),
    Index(
        "deliveries_by_key",
        *("key", "key_scope"),
        unique=True,
        sqlite_where=_HAS_KEY,
        postgresql_where=_HAS_KEY,
    ),
    Index(
        "deliveries_by_state",
        *("state", "sender", "id"),
        sqlite_where=NOT_LANDED,
        postgresql_where=NOT_LANDED,
    ),
)

IS_PINNED = deliveries.c.key_scope < literal_column("0")
"""Whether a delivery has a source's key that the source has not released."""

files = Table(
    "sftpost_files",
    metadata,
    Column("id", RowId, primary_key=True, autoincrement=False),
    Column("place", BigInteger, nullable=False),  # a hash of destination, host, user and directory
    Column("path", Text, nullable=False),
    Column("turn", BigInteger),  # with `ifExists: replace`, the id of its delivery
    Column("bytes", BigInteger, nullable=False),
    Column("sha256", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("owner", BigInteger),
    Column("decided", Text),  # what stood in for evidence, such as `resend` or `admin`
    Column("intent", Text),  # an `entries.Intent` as JSON, while open, or unconfirmed with keys
    Index("files_by_path", "path", "id"),
    Index("open_files", "place", sqlite_where=IS_OPEN, postgresql_where=IS_OPEN),
)

shares = Table(
    "sftpost_shares",
    metadata,
    Column("delivery", BigInteger, primary_key=True),
    Column("file", BigInteger, primary_key=True),
    Column("records", BigInteger, nullable=False),
    Column("ranges", Text),  # with a key: which of its records, as JSON pairs of start and end
    Index("shares_by_file", "file"),
    sqlite_with_rowid=False,
)
"""Which records of which deliveries each file holds."""

counters = Table(
    "sftpost_counters",
    metadata,
    Column("destination", Text, primary_key=True),
    Column("day", Text, primary_key=True),  # empty for `{seq}`
    Column("value", BigInteger, nullable=False),
)
