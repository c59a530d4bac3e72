"""The journal's real statements on SQLite in memory, run on virtual time and without threads."""

import asyncio

from app.journal.database import Database, Session
from app.journal.journal import Journal
from app.journal.schema import SECOND
from app.journal.stores import InMemory
from tests.simulation.disk import wall_clock


class SimulatedStore(InMemory):
    def now(self):
        return int(wall_clock() * SECOND)


class SimulatedDatabase(Database):
    def __init__(self, store):
        self.store = store
        self._session = Session(store)

    async def write(self, work, *, sync=True):
        await asyncio.sleep(0)
        return self._session.transact(work, write=True, sync=sync)

    read = write

    async def close(self):
        pass


def simulated_journal(config, metrics):
    """For one replica. Its lease is long, as renewing it every 3 s for hours would be slow."""
    return Journal(SimulatedDatabase(SimulatedStore()), config.journal, metrics, lease_secs=7200)
