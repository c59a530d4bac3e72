"""A database that is frozen, restarted, locked, damaged or wrongly named."""

import asyncio
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from app.errors import JournalDownError, JournalUnusableError
from app.journal import claims, counters, database, leases, outcomes, stores
from app.journal.claims import Verdict
from app.journal.entries import Delivery
from app.journal.schema import Presence
from tests.support.journals import (
    PLACE,
    SENDER,
    eventually,
    finish,
    in_postgresql,
    keyed,
    open_file,
    rows,
    settle,
)
from tests.support.postgresql import PASSWORD, USER
from tests.support.programs import LOOPBACK, free_port


@pytest.mark.slow
async def test_a_restarted_server_fails_no_call(postgresql, start_journal):
    journal = await start_journal(in_postgresql(postgresql.url))
    await finish(journal, (await journal.claim(keyed(journal))).delivery)
    assert len(await rows(journal, "SELECT id FROM sftpost_deliveries")) == 1
    postgresql.shut_down()
    postgresql.start()
    assert (await journal.claim(keyed(journal))).verdict is Verdict.REPLAY
    assert len(await rows(journal, "SELECT id FROM sftpost_deliveries")) == 1


@pytest.mark.slow
async def test_a_silent_link_is_given_up_and_what_was_missed_is_written_later(
    shared_postgresql, postgresql_url, relay_to, start_journal, monkeypatch
):
    relay = relay_to(shared_postgresql)
    url = postgresql_url.replace(f":{shared_postgresql.port}/", f":{relay.port}/")
    journal = await start_journal(in_postgresql(url))
    relay.freeze(new_connections=False)
    with monkeypatch.context() as patch:
        patch.setattr(database, "TIMEOUT_SECS", 0.2)
        with pytest.raises(JournalDownError, match="the database gave no answer"):
            await finish(journal, Delivery(journal.new_id(), SENDER))
    await eventually(lambda: journal.up)
    assert await rows(journal, "SELECT state FROM sftpost_deliveries") == [("landed",)]


@pytest.mark.slow
async def test_a_paused_process_loses_its_locks(postgresql_url, start_journal):
    first, second = [await start_journal(in_postgresql(postgresql_url)) for _ in range(2)]
    paused, resume = threading.Event(), threading.Event()

    def pause(transaction, _):
        counters.next_number(transaction, "partner")
        paused.set()
        resume.wait(30)

    stuck = asyncio.create_task(first.transact(pause))
    try:
        await eventually(paused.is_set)
        assert await second.transact(lambda t, _: counters.next_number(t, "partner")) == 1
    finally:
        resume.set()
    with pytest.raises(JournalDownError):
        await stuck


@pytest.mark.slow
async def test_the_servers_defaults_weaken_no_commit(
    shared_postgresql, postgresql_url, start_journal
):
    name = postgresql_url.rpartition("/")[2]
    for setting in ("synchronous_commit = off", "default_transaction_isolation = serializable"):
        shared_postgresql.query(f"ALTER DATABASE {name} SET {setting}")
    journal = await start_journal(in_postgresql(postgresql_url))
    query = "SELECT current_setting('synchronous_commit'), current_setting('transaction_isolation')"
    found = await journal.transact(lambda t, _: t.connection.exec_driver_sql(query).one())
    assert found == ("on", "read committed")


@pytest.mark.slow
async def test_a_takeover_reads_no_landed_rows_and_the_session_keeps_no_state(
    shared_postgresql, postgresql_url, start_journal
):
    """The statistics are those of empty tables, as in the first minute of a new database."""
    journal = await start_journal(in_postgresql(postgresql_url))
    shared_postgresql.query("ANALYZE", postgresql_url)
    for _ in range(500):
        entry = open_file(journal, delivery := Delivery(journal.new_id(), SENDER))
        entry.state, delivery.state = Presence.LANDED, "landed"
    await journal.commit()
    delivery = (await journal.claim(keyed(journal))).delivery
    await settle(journal, open_file(journal, delivery), Presence.OPEN)

    def rows_read(transaction, lease):
        query = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
        before = transaction.connection.exec_driver_sql(query).scalar()
        claims.resolve(transaction, lease, delivery, key_life=0)
        leases.release(transaction, lease, (), 1)
        leases.places_to_settle(transaction)
        leases.open_intents(transaction)
        outcomes.decide(transaction, delivery.id, 1, arrived=True)
        leases.adopt(transaction, lease, PLACE, 0)
        return transaction.connection.exec_driver_sql(query).scalar() - before

    assert 0 < await journal.transact(rows_read) < 100

    def session_state(transaction, _):
        transaction.commit()
        query = """SELECT name FROM pg_prepared_statements
            UNION SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val"""
        return transaction.connection.exec_driver_sql(query).all()

    assert await journal.transact(session_state) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (PASSWORD, "wrong-staple", "password authentication failed"),
        ("/postgres", "/staple", "does not exist"),
        ("/postgres", "/postgres?sslmode=staple", "invalid sslmode"),
        (":{port}", ":{closed}", "Connection refused"),
    ],
)
async def test_no_error_quotes_the_url(shared_postgresql, start_journal, caplog, old, new, reason):
    url = f"postgres://{USER}:{PASSWORD}@{LOOPBACK}:{{port}}/postgres".replace(old, new)
    url = url.format(port=shared_postgresql.port, closed=free_port())
    journal = await start_journal(in_postgresql(url))
    with pytest.raises(JournalDownError, match=reason) as raised:
        await journal.claim(keyed(journal))
    shown = f"{raised.value} {journal.status()} {[vars(record) for record in caplog.records]}"
    assert [part for part in ("staple", USER, LOOPBACK) if part in shown] == []


@pytest.mark.slow
async def test_a_database_that_is_not_utf8_is_refused(shared_postgresql, start_journal):
    url = shared_postgresql.new_database("ENCODING 'LATIN1' TEMPLATE template0")
    with pytest.raises(JournalUnusableError, match="has the encoding LATIN1"):
        await start_journal(in_postgresql(url))


async def test_while_another_process_holds_sqlites_lock_only_writes_fail(
    tmp_path, start_journal, monkeypatch
):
    monkeypatch.setattr(stores, "_BUSY_SECS", 0.05)
    journal = await start_journal({"stateDir": str(tmp_path)})
    with closing(sqlite3.connect(tmp_path / stores.FILE_NAME)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(JournalDownError, match="is locked by another process"):
            await journal.claim(keyed(journal))
        assert await rows(journal, "SELECT id FROM sftpost_deliveries") == []
    await eventually(lambda: journal.up)
    assert (await journal.claim(keyed(journal))).verdict is Verdict.WRITE


async def test_the_journal_in_memory_outlives_a_failed_transaction(start_journal):
    (Path("state")).write_text("not a folder")
    journal = await start_journal({})
    assert journal.status().storage == "memory"
    await finish(journal, (await journal.claim(keyed(journal))).delivery)

    def fail(transaction, _):
        for statement in ("DELETE FROM sftpost_deliveries", "SELECT nothing"):
            transaction.connection.exec_driver_sql(statement)

    with pytest.raises(JournalDownError):
        await journal.transact(fail)
    await eventually(lambda: journal.up)
    assert (await journal.claim(keyed(journal))).verdict is Verdict.REPLAY


@pytest.mark.slow
async def test_this_machines_clock_does_not_move_postgresqls(
    postgresql_url, start_journal, monkeypatch
):
    """A jump of a day would otherwise make every key look expired."""
    journal = await start_journal(in_postgresql(postgresql_url))
    before, tomorrow = journal.now(), time.time_ns() + 86_400 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: tomorrow)
    assert abs(journal.now() - before) < 3600 * 10**6
