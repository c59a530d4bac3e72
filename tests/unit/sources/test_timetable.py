"""`schedule` and `expect` on a clock that the test moves, with restarts and outages."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager, closing
from datetime import datetime

import pytest

from app.config.root import parse
from app.metrics import Metrics
from app.remote.filesystem import DirEntry, EntryType
from app.remote.refusals import RemotePermissionError
from app.sources.context import Clock
from app.sources.source import build_sources
from app.state.sqlite import StateDatabase
from app.tasks import cancel_and_wait
from tests.unit.sources.test_in_memory import MemoryFolder, MemorySink

DAILY = {"expect": "0 6 * * *", "timezone": "Europe/Berlin"}


def at(text):
    """A time in January in Berlin, such as "04 06:00"."""
    return datetime.fromisoformat(f"2027-01-{text}+01:00").timestamp()


class SteppedClock(Clock):
    """Runs through the source's sleeps up to `limit`, and then holds the source there."""

    def __init__(self, now):
        self.now = self.limit = now
        self.is_held, self.moved = asyncio.Event(), asyncio.Event()

    def time(self):
        return self.now

    monotonic = time

    async def sleep(self, seconds, wake=None):
        end = self.now + (float("inf") if seconds is None else seconds)
        while end > self.limit and not (wake and wake.is_set()):
            self.now = self.limit
            self.moved.clear()
            self.is_held.set()
            await self.moved.wait()
        self.now = self.now if wake and wake.is_set() else end

    async def run_until(self, text):
        self.limit = at(text)
        self.is_held.clear()
        self.moved.set()
        await self.is_held.wait()


class Partner(MemoryFolder):
    def __init__(self, start, state_dir):
        super().__init__(SteppedClock(at(start)), {})
        self.times, self.sink, self._state_dir = {}, MemorySink(), state_dir
        self.locked = set()

    def put(self, name, modified=None):
        self.files[name] = json.dumps({"name": name}).encode()
        self.times[name] = modified or self.clock.now

    async def entries(self, folder):
        return [DirEntry(n, EntryType.FILE, len(d), self.times[n]) for n, d in self.files.items()]

    async def stat(self, path):
        if path in self.locked:
            raise RemotePermissionError(f"{path} is locked")
        return DirEntry(path, EntryType.FILE, len(self.files[path]), self.times[path])

    @property
    def delivered(self):
        return [record["name"] for record in self.sink.records]

    @asynccontextmanager
    async def served(self, start=None, **settings):
        self.clock.now = self.clock.limit = at(start) if start else self.clock.now
        account = {"type": "ftp", "host": "ftp.example.com", "username": "anonymous"}
        reading = {"paths": ["*"], "format": "ndjson", "destination": "out"}
        reading |= {} if "schedule" in settings else {"pollIntervalSecs": 7000}
        destinations = [{"id": "out", "type": "http", "url": "https://example.com"}]
        sources = [{"id": "in", **account, **reading, **settings}]
        config, metrics = parse({"destinations": destinations, "sources": sources}), Metrics()
        self.metric = lambda name: metrics.registry.get_sample_value(
            f"sftpost_source_{name}", {"source": "in"}
        )
        with closing(StateDatabase(self._state_dir)) as database:
            parts = config, {"out": self.sink}, database, metrics, self.clock, lambda _: self
            async with aclosing(build_sources(*parts)["in"]) as source:
                task = asyncio.create_task(source.serve())
                try:
                    yield source
                finally:
                    await cancel_and_wait([task])

    async def is_late_at(self, text):
        await self.clock.run_until(text)
        return bool(self.metric("late"))


@pytest.mark.parametrize("own_time", [None, 1e9, 3e9], ids=["true", "old", "future"])
@pytest.mark.parametrize("polling", [{}, {"schedule": "0 7 * * *"}, {"mode": "once"}], ids=str)
async def test_a_day_without_a_file_is_late_until_one_comes(tmp_path, polling, own_time):
    partner = Partner("04 05:00", tmp_path)
    async with partner.served(**DAILY, **polling) as source:
        await partner.clock.run_until("04 05:59:59")
        partner.put("monday", own_time)
        assert not await partner.is_late_at("05 05:59:59")
        assert await partner.is_late_at("05 06:00")
        assert await partner.is_late_at("06 06:30")
        assert source.timetable.late_since == at("05 06:00")
        partner.put("wednesday", own_time)
        await partner.clock.run_until("06 06:31")
        source.request_run()
        assert not await partner.is_late_at("06 06:35")
        assert at("06 06:30") <= partner.metric("last_file_timestamp_seconds") <= at("06 06:31")


async def test_lateness_survives_restarts_while_the_server_is_down(tmp_path):
    partner = Partner("04 05:00", tmp_path)
    partner.put("monday")
    async with partner.served(**DAILY):
        assert not await partner.is_late_at("04 07:00")
    partner.down = True
    async with partner.served("05 05:58", **DAILY):
        assert not await partner.is_late_at("05 05:59")
        assert await partner.is_late_at("05 06:01")
    async with partner.served("05 09:00", **DAILY):
        assert (partner.metric("late"), partner.metric("up")) == (1, 0)
        assert partner.metric("last_file_timestamp_seconds") == at("04 05:00")
        partner.down = False
        assert await partner.is_late_at("05 09:05")  # Monday's file is no new arrival


@pytest.mark.parametrize("down", [False, True])
async def test_a_new_source_is_late_at_the_first_time_and_old_files_do_not_count(tmp_path, down):
    partner = Partner("04 05:58", tmp_path)
    partner.put("from-friday", at("01 05:00"))
    partner.down = down
    async with partner.served(**DAILY):
        assert not await partner.is_late_at("04 05:59")
    async with partner.served("04 06:05", **DAILY):
        assert await partner.is_late_at("04 06:06")


async def test_a_file_that_stays_unread_arrives_only_once(tmp_path):
    partner = Partner("04 05:00", tmp_path)
    async with partner.served(**DAILY, mode="once"):
        await partner.clock.run_until("04 05:30")
        partner.put("monday", 1e9)
        assert not await partner.is_late_at("04 07:00")
    async with partner.served(**DAILY, mode="once"):
        assert await partner.is_late_at("05 06:00")


@pytest.mark.parametrize("polling", [{"schedule": "0 5 * * *"}, {"mode": "once"}], ids=str)
async def test_lateness_ends_without_waiting_for_the_next_run(tmp_path, polling):
    partner = Partner("04 05:58", tmp_path)
    async with partner.served(**DAILY, **polling):
        assert await partner.is_late_at("04 06:20")
        partner.put("monday")
        assert not await partner.is_late_at("04 06:26")


async def test_a_file_that_came_in_time_while_sftpost_was_stopped_counts_for_that_day(tmp_path):
    partner = Partner("04 05:00", tmp_path)
    async with partner.served(**DAILY):
        await partner.clock.run_until("04 05:10")
    partner.put("monday", at("04 05:30"))
    async with partner.served("04 07:00", **DAILY):
        assert not await partner.is_late_at("04 07:01")
        assert await partner.is_late_at("05 06:01")


async def test_a_file_that_comes_during_a_scheduled_run_is_not_pending_until_the_next(tmp_path):
    partner = Partner("04 01:59:59", tmp_path)
    partner.put("first")
    async with partner.served(schedule="0 2 * * *", timezone="Europe/Berlin"):
        await partner.clock.run_until("04 02:00:10")
        partner.put("second")
        await partner.clock.run_until("04 03:00")
        assert (partner.delivered, partner.metric("pending_bytes")) == (["first"], 0)


async def test_a_file_that_a_scheduled_run_could_not_download_is_retried_alone(tmp_path):
    partner = Partner("04 01:58", tmp_path)
    partner.put("locked")
    partner.locked.add("locked")
    async with partner.served(schedule="0 2 * * *", timezone="Europe/Berlin") as source:
        await partner.clock.run_until("04 02:02")
        partner.put("later")
        await partner.clock.run_until("04 02:05")
        assert (partner.metric("failed_files"), len(source.history.runs(9))) == (1, 1)
        partner.locked.clear()
        await partner.clock.run_until("04 02:09")
        assert (partner.delivered, partner.metric("failed_files")) == (["locked"], 0)


async def test_a_schedule_reads_at_its_times_only(tmp_path):
    partner = Partner("04 01:00", tmp_path)
    partner.put("first")
    async with partner.served(schedule="0 2 * * *", timezone="Europe/Berlin") as source:
        source.wake()
        await partner.clock.run_until("04 01:59:59")
        assert (partner.delivered, partner.metric("up")) == ([], 1)
        assert source.timetable.next_poll == at("04 02:00")
        partner.put("just-in-time")
        await partner.clock.run_until("04 02:00:10")
        partner.put("too-late")
        await partner.clock.run_until("05 01:59")
        assert partner.delivered == ["first", "just-in-time"]
        assert max(partner.connected_at) < at("04 02:01")
        await partner.clock.run_until("06 03:00")
        assert partner.delivered[2:] == ["too-late"]
        assert [run.state for run in source.history.runs(9)] == ["succeeded"] * 2


async def test_a_time_that_a_stop_or_an_outage_missed_is_made_up_for_once(tmp_path):
    partner, nightly = Partner("04 01:00", tmp_path), {"schedule": "0 1 * * *"}
    async with partner.served(**nightly):
        await partner.clock.run_until("04 01:01")
    partner.put("missed")
    partner.down = True
    async with partner.served("07 12:00", **nightly):
        await partner.clock.run_until("07 12:10")
        partner.down = False
        await partner.clock.run_until("07 12:12")
        assert partner.delivered == ["missed"]
    partner.put("next")
    async with partner.served(**nightly):
        await partner.clock.run_until("08 01:59")
        assert partner.delivered == ["missed"]


async def test_becoming_late_is_logged_once(tmp_path, caplog):
    partner = Partner("04 05:00", tmp_path)
    async with partner.served(**DAILY):
        await partner.clock.run_until("04 09:00")
    [line] = [line for line in caplog.records if line.message == "a file is late"]
    assert line.fields == {"source": "in", "due": "2027-01-04T05:00:00+00:00"}
