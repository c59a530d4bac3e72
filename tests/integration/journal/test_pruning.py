"""What pruning removes, and what it must keep."""

import asyncio
import tempfile

import pytest
from sqlalchemy import text

from app.config.journal import JournalSettings
from app.journal import removal, schema, stores
from app.journal.database import Database
from app.journal.journal import Journal
from app.journal.pruning import Pruner
from app.journal.size import measure
from app.journal.stores import InMemory
from app.metrics import Metrics
from app.units import MIB
from tests.support.filled_journal import FOREVER, connected, fill
from tests.support.journals import rows

LIVE = {"key": "'key-' || n", "keep_until": FOREVER}


@pytest.fixture
def filled(journal_settings, start_journal):
    """`await filled({...}, {...}, maxBytes=...)` gives a journal, and the ids of each `fill`."""

    async def make(*groups, **bounds):
        journal = await start_journal({**journal_settings, "journal": bounds})
        with connected(journal_settings) as connection:
            return journal, *[fill(connection, **group) for group in groups]

    return make


async def kept(journal):
    """The deliveries' ids. There must be no share or file without one, and none missing."""
    ids = [id_ for (id_,) in await rows(journal, "SELECT id FROM sftpost_deliveries ORDER BY id")]
    shares = await rows(journal, "SELECT delivery, file FROM sftpost_shares")
    assert sorted(delivery for delivery, _ in shares) == ids
    files = await rows(journal, "SELECT id FROM sftpost_files")
    assert {file for (file,) in files} == {file for _, file in shares}
    return ids


async def used(journal):
    return (await journal.database.read(measure)).used


async def test_old_deliveries_go_unless_they_are_still_needed(filled):
    journal, live, landing, settling, _, _, sharing, young = await filled(
        {"count": 5, "days": (50, 49), **LIVE},
        {"count": 5, "days": (49, 48), "state": "'landing'", "keep_until": "NULL"},
        {"count": 5, "days": (48, 47), "state": "'unconfirmed'", "file_state": "'open'"},
        {"count": 5, "days": (47, 46), "key": "'expired-' || n"},
        {"count": 2500, "days": (46, 45)},
        {"count": 10, "days": (34.5, 24.5)},  # one file, on both sides of the 30 days
        {"count": 5},
    )
    await Pruner(journal, {}).prune()
    assert await kept(journal) == [*live, *landing, *settling, *sharing[5:], *young]
    assert not journal.full


async def test_a_file_whose_deliveries_were_missed_goes_when_it_is_old_and_closed(
    filled, journal_settings
):
    state = "CASE WHEN n = 0 THEN 'open' ELSE 'landed' END"
    journal, *_ = await filled({"count": 30, "days": (50, 49), "file_state": state}, {"count": 10})
    with connected(journal_settings) as connection:
        connection.execute(text("DELETE FROM sftpost_deliveries"))
    await Pruner(journal, {}).prune()
    states = await rows(journal, "SELECT state FROM sftpost_files ORDER BY id")
    assert states == [("open",), ("landed",)]
    assert await rows(journal, "SELECT count(*) FROM sftpost_shares") == [(20,)]


async def test_replicas_remove_the_oldest_until_the_rest_fits(
    filled, journal_settings, start_journal, monkeypatch
):
    monkeypatch.setattr(removal, "WINDOW", 100)
    journal, live, plain = await filled(
        {"count": 1000, "days": (22, 21), **LIVE}, {"count": 8000}, maxBytes=MIB
    )
    other = await start_journal({**journal_settings, "journal": {"maxBytes": MIB}})
    await asyncio.gather(Pruner(journal, {}).prune(), Pruner(other, {}).prune())
    ids = await kept(journal)
    assert ids == [*live, *plain[len(live) - len(ids) :]]
    assert 0.9 * MIB < await used(journal) <= MIB
    assert (journal.full, other.full) == (False, False)


async def test_live_keys_fill_it_and_are_not_read_again_until_one_expires(filled, monkeypatch):
    monkeypatch.setattr(removal, "WINDOW", 100)
    searches, search = [], removal.DELIVERIES.batch
    monkeypatch.setattr(removal.DELIVERIES, "batch", lambda *a: searches.append(a) or search(*a))
    journal, live, _ = await filled(
        {"count": 4000, "days": (22, 21), **LIVE}, {"count": 20}, maxBytes=MIB
    )
    pruner = Pruner(journal, {})
    await pruner.prune()
    assert (await kept(journal), journal.full) == ([*live], True)

    searches.clear()
    await pruner.prune()
    assert (len(searches), journal.full) == (1, True)

    journal.now = lambda: FOREVER  # as `keepDays` have passed too, nothing stays
    await pruner.prune()
    assert (await kept(journal), journal.full) == ([], False)


async def test_a_delivery_that_a_repeat_takes_up_after_the_search_stays(filled):
    journal, ids = await filled({"count": 1, "key": "'k'", "keep_until": "NULL"})
    await journal.database.write(lambda t: removal.DELIVERIES.remove(t, f"[{ids[0]}]", FOREVER))
    assert await kept(journal) == [*ids]


async def test_a_batch_is_smaller_if_its_deliveries_have_many_files(filled, journal_settings):
    journal, ids = await filled({"count": 3})
    with connected(journal_settings) as connection:
        more = [{"delivery": ids[1], "file": n, "records": 1} for n in range(5000)]
        connection.execute(schema.shares.insert(), more)
    batch = await journal.database.read(
        lambda t: removal.DELIVERIES.batch(t, 0, FOREVER, FOREVER, 50)
    )
    assert (batch.highest, batch.is_last) == (ids[1], False)


async def test_a_sqlite_file_shrinks_to_a_lower_bound(tmp_path, start_journal):
    settings = {"stateDir": str(tmp_path), "journal": {"maxBytes": MIB}}
    journal = await start_journal(settings)
    with connected(settings) as connection:
        fill(connection, 3000, detail=f"'{'x' * 3000}'")
    assert await used(journal) > 10 * MIB
    await Pruner(journal, {}).prune()
    with connected(settings) as connection:  # SQLite does this after each 4 MB that it writes
        connection.execute(text("PRAGMA wal_checkpoint(TRUNCATE)"))
    assert sum(path.stat().st_size for path in tmp_path.glob("journal.*")) < 6 * MIB


@pytest.mark.parametrize("has_temporary_folder", [True, False])
async def test_a_journal_in_memory_forgets_no_live_key(monkeypatch, has_temporary_folder):
    def no_folder():
        raise FileNotFoundError

    monkeypatch.setattr(stores, "MEMORY_BYTES", MIB)
    if not has_temporary_folder:
        monkeypatch.setattr(tempfile, "gettempdir", no_folder)
    journal = Journal(Database(InMemory()), JournalSettings(), Metrics())
    await journal.start()

    def add(transaction):
        landing = fill(transaction.connection, 5, (30, 29), state="'landing'", keep_until="NULL")
        live = fill(transaction.connection, 5000, (22, 21), **LIVE)
        return landing, live, fill(transaction.connection, 100)

    landing, live, unkeyed = await journal.database.write(add)
    await Pruner(journal, {}).prune()
    assert await kept(journal) == [*landing, *live, *(unkeyed if has_temporary_folder else [])]
    assert await used(journal) > MIB
    assert journal.full is not has_temporary_folder
    await journal.stop(5)
