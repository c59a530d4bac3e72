"""Draining at shutdown, on a simulated clock and server."""

import asyncio

import pytest

from tests.simulation.virtual_time import now, on_virtual_time
from tests.simulation.world import World

ONE = [{"n": 1}]


@on_virtual_time
async def test_open_files_are_finished_at_once():
    async with World(holdSecs=60) as world:
        request = world.start(ONE, wait=None)
        await asyncio.sleep(1)
        await world.runtime.shut_down()
        assert ((await request).status, world.records(), now() < 2) == (200, ONE, True)
        assert world.metric("files_landed_total", reason="shutdown") == 1


@on_virtual_time
async def test_a_body_that_was_already_arriving_lands_and_a_new_one_is_turned_away():
    async with World(holdSecs=60) as world:
        arriving = world.start(ONE, wait=None, parts=3, pause=1)
        await asyncio.sleep(1.5)
        draining = asyncio.create_task(world.runtime.shut_down())
        await asyncio.sleep(0.1)
        late = await world.post([{"n": 2}])
        assert (late.status, late.body["cause"]) == (503, "shutting_down")
        await draining
        assert ((await arriving).status, world.records(), now() < 4) == (200, ONE, True)


@pytest.mark.parametrize("step", ["connect", "open", "write", "sync", "close", "rename"])
@on_virtual_time
async def test_what_has_not_landed_as_time_runs_out_gets_503(step):
    async with World(top={"shutdownSecs": 10}) as world:
        world.server.inject(step, "freeze")
        request = world.start(ONE)
        await asyncio.sleep(1)
        await world.runtime.shut_down()
        reply = await request
        assert (reply.status, reply.body["cause"]) == (503, "shutting_down")
        assert 10 < reply.seconds < 11
        assert ("unconfirmed" in reply.body) == (step == "rename")


@on_virtual_time
async def test_an_unconfirmed_file_stays_unconfirmed_if_the_shutdown_interrupts_its_clean_up():
    async with World(ifUnconfirmed="fail", top={"shutdownSecs": 10}) as world:
        world.server.discards_uploads = True
        world.server.inject("rename", "cut")
        clean_up = world.server.inject("remove", "freeze")
        request = world.start(ONE)
        await asyncio.sleep(1)
        assert clean_up.fired
        await world.runtime.shut_down()
        assert (await request).body["cause"] == "unconfirmed"
