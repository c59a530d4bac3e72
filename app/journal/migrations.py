"""Creates the journal's tables, or brings those of an earlier release up to date."""

from collections.abc import Callable, Sequence

from sqlalchemy import Column, Integer, Table, insert, inspect, select, update

from ..errors import JournalUnusableError
from .queue import tables
from .schema import metadata
from .sql import Transaction

_format = Table("sftpost_format", metadata, Column("version", Integer, nullable=False))


def _add_queues(transaction: Transaction) -> None:
    metadata.create_all(transaction.connection, tables.ALL, checkfirst=False)


MIGRATIONS: Sequence[Callable[[Transaction], None]] = (_add_queues,)
"""Each takes the database to the next format version, from 1. A released one never changes."""


def latest_version() -> int:
    return len(MIGRATIONS) + 1


def stored_version(transaction: Transaction, name: str) -> int:
    """0 for an empty database. `name` is the database's, for the error."""
    if not inspect(transaction.connection).has_table(_format.name):
        return 0
    version: int = transaction.connection.execute(select(_format.c.version)).scalar_one()
    if version > (latest := latest_version()):
        versions = f"version {version}, and this sftpost reads up to version {latest}"
        raise JournalUnusableError(f"{name} has format {versions}. Run the release that wrote it")
    return version


def migrate(transaction: Transaction, name: str) -> None:
    """Of processes that start together, one migrates."""
    transaction.lock()
    version, latest = stored_version(transaction, name), latest_version()
    if not version:
        metadata.create_all(transaction.connection, checkfirst=False)
        transaction.connection.execute(insert(_format).values(version=latest))
    elif version < latest:
        for step in MIGRATIONS[version - 1 :]:
            step(transaction)
        transaction.connection.execute(update(_format).values(version=latest))
