"""`Journal` objects without a service, and the entries that a destination would give them."""

import asyncio
import json
import secrets
from contextlib import asynccontextmanager
from pathlib import Path

from app.config.journal import JournalSettings
from app.config.root import parse
from app.journal.database import Database
from app.journal.entries import Delivery, FileEntry, Intent, Share
from app.journal.journal import Journal
from app.journal.schema import DeliveryState, Presence
from app.journal.stores import InMemory, open_store
from app.metrics import Metrics
from app.templates import FileInfo
from tests.support.programs import LOOPBACK, free_port

SENDER, PLACE = -(2**62), 2**63 - 1
UNUSED_DESTINATION = {"id": "partner", "type": "http", "url": f"http://{LOOPBACK}:{free_port()}/"}


def in_postgresql(url):
    """Top-level settings. The URL's file is in the test's working directory."""
    (path := Path.cwd() / f"url-{secrets.token_hex(4)}").write_text(url)
    return {"database": {"file": str(path)}}


def new_journal(settings, **options):
    """`settings` are top-level ones, such as those of the fixture `journal_settings`."""
    config = parse({"destinations": [UNUSED_DESTINATION], **settings})
    return Journal(Database(open_store(config)), config.journal, Metrics(), **options)


def keyed(journal, key="key", body="body"):
    return Delivery(journal.new_id(), SENDER, "request", key, abs(hash(key)), body, records=10)


def open_file(journal, delivery, start=0, end=10):
    """Saves the intent of a file that holds those records of the delivery."""
    file_id = journal.new_id()
    ranges = json.dumps([[start, end]]) if delivery.key else None
    intent = Intent(FileInfo("in/", f"{start}.csv"), end - start, bool(ranges), "in/.temporary")
    shares = [Share(delivery.id, file_id, end - start, ranges)]
    entry = FileEntry(file_id, PLACE, intent, shares, size=2**33, sha256="ab" * 32)
    journal.save(delivery)
    journal.save_file(entry)
    return entry


async def settle(journal, entry, state=Presence.LANDED, decided=None):
    entry.state, entry.decided = state, decided
    journal.save_file(entry)
    await journal.commit()


async def finish(journal, delivery, state=DeliveryState.LANDED):
    delivery.state, delivery.ended = state, journal.now()
    delivery.keep_until = delivery.ended + journal.key_life
    journal.save(delivery)
    await journal.commit()


async def rows(journal, query):
    return await journal.database.read(lambda t: t.connection.exec_driver_sql(query).all())


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def journal_in_memory():
    journal = Journal(Database(InMemory()), JournalSettings(), Metrics())
    await journal.start()
    try:
        yield journal
    finally:
        await journal.stop(5)
