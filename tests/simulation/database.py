"""The journal's real statements on SQLite in memory, run on virtual time and without threads."""

import asyncio
import sqlite3
from collections import defaultdict
from contextvars import ContextVar
from functools import cache

from sqlalchemy import NullPool, create_engine

from app.journal.database import Database
from app.journal.journal import Journal
from app.journal.migrations import migrate
from app.journal.schema import SECOND, metadata
from app.journal.sql import Transaction
from app.journal.stores import InMemory
from tests.simulation.disk import wall_clock

_opening = ContextVar("opening")
_ENGINE = create_engine(
    "sqlite://", creator=_opening.get, poolclass=NullPool, isolation_level="AUTOCOMMIT"
)
"""One for all stores, since setting up an engine takes longer than many a schedule."""
_spares = defaultdict(list)
"""Emptied databases by their first content. Their statements are prepared already."""


def _connect(content):
    sqlite = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    if content:
        sqlite.deserialize(content)
    _opening.set(sqlite)
    return sqlite, _ENGINE.connect()


@cache
def _empty_journal():
    """The bytes of a database that has the tables. Copying them is quicker than a migration."""
    store = SimulatedStore(b"")
    store.transact(lambda transaction: migrate(transaction, store.name))
    return store.sqlite.serialize()


class SimulatedStore(InMemory):
    """One database. Its clock is the simulated one."""

    def __init__(self, content=None):
        content = _empty_journal() if content is None else content
        self._spare = _spares[content]
        self.sqlite, self._connection = self._spare.pop() if self._spare else _connect(content)

    def now(self):
        return int(wall_clock() * SECOND)

    def transact(self, work):
        with self.sqlite:  # commits, or rolls back if `work` raises
            self.sqlite.execute("BEGIN")
            return work(Transaction(self._connection, self.now))

    def close(self):
        if self.sqlite:
            for table in metadata.tables.keys() - {"sftpost_format"}:
                self.sqlite.execute(f"DELETE FROM {table}")
            self._spare.append((self.sqlite, self._connection))
            self.sqlite = None


class SimulatedDatabase(Database):
    """Runs each transaction on the event loop, and never fails."""

    def __init__(self, store):
        self.store = store

    async def write(self, work, *, sync=True):
        await asyncio.sleep(0)
        return self.store.transact(work)

    read = write

    async def close(self):
        self.store.close()


def simulated_journal(config, metrics):
    """For one replica. Its lease is long, as renewing it every 3 s for hours would be slow."""
    return Journal(SimulatedDatabase(SimulatedStore()), config.journal, metrics, lease_secs=7200)
