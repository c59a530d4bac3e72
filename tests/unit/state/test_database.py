"""What the sources' database keeps through a crash, a sync and a second process."""

import asyncio
from contextlib import closing
from unittest.mock import AsyncMock

import pytest

from app.errors import RetryableError, SftpostError
from app.state.history import History, StoredRun
from app.state.sqlite import StateDatabase

ADD = "INSERT INTO sources VALUES (?, '')"


async def test_calls_share_a_sync_and_none_returns_before_its_own_write_is_synced(tmp_path):
    synced = []

    async def note_sync(work):
        committed = other.read("SELECT source FROM sources")
        await asyncio.to_thread(work)
        synced.append({name for (name,) in committed})

    async def save(name):
        database.write(ADD, name)
        await database.sync()
        assert name in synced[-1]

    with (
        closing(StateDatabase(tmp_path, note_sync)) as database,
        closing(StateDatabase(tmp_path)) as other,
    ):
        await asyncio.gather(*(save(str(n)) for n in range(50)))
        await database.sync()
    assert list(map(len, synced)) == [1, 50]


async def test_what_a_killed_process_had_only_committed_is_synced_before_it_is_used(tmp_path):
    offload = AsyncMock(side_effect=lambda work: work())
    with closing(StateDatabase(tmp_path)) as killed:
        killed.write(ADD, "a")
        killed.commit()
        with closing(StateDatabase(tmp_path, offload)) as restarted:
            await restarted.sync()
            await restarted.sync()
    offload.assert_awaited_once()


async def test_a_write_that_fails_is_reported_and_saved_later(tmp_path):
    with closing(StateDatabase(tmp_path)) as database:
        database.read("PRAGMA query_only = ON")
        database.write(ADD, "a")
        with pytest.raises(RetryableError, match="positions could not be saved"):
            await database.sync()
        database.read("PRAGMA query_only = OFF", flush=False)
        await database.sync()
        assert database.read("SELECT source FROM sources") == [("a",)]


async def test_each_source_has_its_own_lock_and_spool(tmp_path):
    with closing(StateDatabase(tmp_path)) as first, closing(StateDatabase(tmp_path)) as second:
        (in_use := first.lock_source("a") / "file").touch()
        second.lock_source("b")
        with pytest.raises(SftpostError, match=r"the source a in stateDir .* is in use"):
            second.lock_source("a")
        assert in_use.exists()
    with closing(StateDatabase(tmp_path)) as restarted:
        assert list(restarted.lock_source("a").iterdir()) == []


async def test_a_crash_just_after_a_run_took_its_id_leaves_the_history_readable(tmp_path):
    with closing(StateDatabase(tmp_path)) as crashed, closing(StateDatabase(tmp_path)) as restarted:
        History(crashed, "in").save(StoredRun(0, "poll"))
        assert History(restarted, "in").runs(10) == []
