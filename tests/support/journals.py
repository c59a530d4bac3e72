"""A journal in memory, for tests that use a destination or an uploader without a `Runtime`."""

from contextlib import asynccontextmanager

from app.config.journal import JournalSettings
from app.journal.database import Database
from app.journal.journal import Journal
from app.journal.stores import InMemory
from app.metrics import Metrics


@asynccontextmanager
async def journal_in_memory():
    journal = Journal(Database(InMemory()), JournalSettings(), Metrics())
    await journal.start()
    try:
        yield journal
    finally:
        await journal.stop(5)
