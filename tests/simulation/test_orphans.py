"""Temporary files that are left behind, and the sweep that finds them."""

import asyncio
import math

import pytest

from app import paths
from app.delivery.server import orphans
from tests.simulation.disk import DIRECTORY
from tests.simulation.server import Server
from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World

ONE = [{"n": 1}]
HOUR = 3600


def leave_behind(server, folder=DIRECTORY, age=3 * HOUR):
    path = f"{folder}/{paths.temporary_name('data.ndjson')}"
    server.plant(path, age=age)
    return path


def orphan_counts(world):
    return world.metric("orphaned_temp_files"), world.metric("orphaned_temp_files_removed_total")


@on_virtual_time
async def test_an_orphan_is_logged_and_counted_until_a_later_connection_removes_it():
    async with World(retryForSecs=0) as world:
        await asyncio.sleep(1)
        world.server.reachable = False
        world.server.inject("write", "cut", "after")
        assert (await world.post(ONE)).status == 503
        await asyncio.sleep(100)
        (orphan,) = world.server.hidden()
        assert orphan_counts(world) == (1, 0)
        assert orphan in [f"{DIRECTORY}/{line.get('path')}" for line in world.logs]
        world.server.come_up()
        await asyncio.sleep(31)
        assert (world.server.files, orphan_counts(world)) == ({}, (0, 1))


@on_virtual_time
async def test_the_sweep_runs_at_start_and_hourly_and_takes_only_our_old_files():
    server = Server()
    for name in ("old.ndjson", ".theirs.tmp", ".data.ndjson.1234.tmp", "a.1-2-123456789.tmp"):
        server.plant(f"{DIRECTORY}/{name}", age=99 * HOUR)
    others = set(server.files)
    leave_behind(server, f"{DIRECTORY}/2027/01/03")
    young = leave_behind(server, age=1.5 * HOUR)
    async with World(server) as world:
        await asyncio.sleep(HOUR - 10)
        assert (set(server.files), orphan_counts(world)) == ({young, *others}, (0, 1))
        await asyncio.sleep(20)
        assert (set(server.files), orphan_counts(world)) == (others, (0, 2))
        assert world.metric("last_sweep_timestamp_seconds") > 0


@pytest.mark.parametrize(("mode", "counted"), [("report", 1), ("ignore", 0)])
@on_virtual_time
async def test_orphans_can_be_only_reported_or_ignored(mode, counted):
    server = Server()
    path = leave_behind(server)
    async with World(server, orphans=mode) as world:
        await asyncio.sleep(1.5 * HOUR)
        assert (list(server.files), orphan_counts(world)) == ([path], (counted, 0))
        assert server.count("list") == 2 * counted
        server.files.clear()
        await asyncio.sleep(HOUR)
        assert orphan_counts(world) == (0, 0)


@on_virtual_time
async def test_the_sweep_spares_what_another_replica_could_still_be_retrying():
    server = Server()
    live = leave_behind(server, age=2 * HOUR)
    async with World(server, orphanAfterSecs=300, retryForSecs=HOUR):
        await asyncio.sleep(10)
        assert list(server.files) == [live]


@on_virtual_time
async def test_the_sweep_spares_a_live_upload_on_a_server_whose_clock_is_behind():
    server = Server()
    server.clock_offset = -5 * HOUR
    live = leave_behind(server, age=10)
    leave_behind(server)
    async with World(server):
        await asyncio.sleep(10)
        assert list(server.files) == [live]


@on_virtual_time
async def test_the_sweep_is_bounded_and_takes_the_newest_folders_first(monkeypatch):
    monkeypatch.setattr(orphans, "MAX_SWEPT_FOLDERS", 4)
    server = Server()
    left = [leave_behind(server, f"{DIRECTORY}/{n}", age=(3 + n) * HOUR) for n in range(9)]
    async with World(server):
        await asyncio.sleep(10)
        assert (server.count("list"), list(server.files)) == (4, left[3:])


@on_virtual_time
async def test_a_server_that_forbids_listing_turns_the_sweep_off():
    async with World() as world:
        world.server.forbidden = {"list"}
        assert (await world.post(ONE)).status == 200
        assert world.destination.status().sweep == "off: the server forbids listing"
        assert world.metric("failures_total") == 0


@on_virtual_time
async def test_a_listing_that_always_stalls_costs_the_connection_only_once_an_hour():
    async with World() as world:
        world.server.inject("list", "freeze", times=math.inf)
        await asyncio.sleep(1.5 * HOUR)
        assert world.metric("stalls_total", operation="list") == 2
        assert world.destination.status().sweep.startswith("failed")
