"""Creates the journal's tables, or brings those of an earlier release up to date."""

from collections.abc import Callable, Sequence

from sqlalchemy import Column, Integer, Table, insert, inspect, select, update

from ..errors import SftpostError
from .schema import metadata
from .sql import Transaction

_format = Table("sftpost_format", metadata, Column("version", Integer, nullable=False))

MIGRATIONS: Sequence[Callable[[Transaction], None]] = ()
"""Each takes the database to the next format version, from 1. A released one never changes."""


class NewerFormatError(SftpostError):
    """A later release has migrated the database."""


def migrate(transaction: Transaction, name: str) -> None:
    """`name` is the database's, for the error. Of processes that start together, one migrates."""
    connection, latest = transaction.connection, len(MIGRATIONS) + 1
    transaction.lock()
    if not inspect(connection).has_table(_format.name):
        metadata.create_all(connection, checkfirst=False)
        connection.execute(insert(_format).values(version=latest))
        return
    version = connection.execute(select(_format.c.version)).scalar_one()
    if version > latest:
        versions = f"version {version}, and this sftpost reads up to version {latest}"
        raise NewerFormatError(f"{name} has format {versions}. Run the release that wrote it")
    for step in MIGRATIONS[version - 1 :]:
        step(transaction)
    if version < latest:
        connection.execute(update(_format).values(version=latest))
