"""A file's steps to its final name, and what is left when they fail."""

import asyncio
import math

import pytest

from tests.simulation.disk import DIRECTORY
from tests.simulation.schedule import CONTROL_LINES
from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World, under

ONE = [{"n": 1}]
MIXED = [under("good/", n=1), under("bad/", n=2)]
CONTROL = {"lines": CONTROL_LINES}
UPLOAD_ONLY = {"stat", "list", "remove"}


def opened(world):
    return [path for _, operation, path in world.server.calls if operation == "open"]


@on_virtual_time
async def test_a_small_file_lands_in_three_round_trips():
    async with World(prefix="a/") as world:
        await world.post(ONE)
        calls, round_trips = len(world.server.calls), world.server.round_trips
        assert (await world.post(ONE)).status == 200
        steps = [operation for _, operation, _ in world.server.calls[calls:]]
        assert steps == ["open", "write", "sync", "close", "rename"]
        assert world.server.round_trips - round_trips == 3


@pytest.mark.parametrize(
    ("step", "skip"), [("write", 0), ("write", 1), ("write", 2), ("sync", 0), ("close", 0)]
)
@on_virtual_time
async def test_no_rename_follows_a_write_sync_or_close_that_failed(step, skip):
    async with World(retryForSecs=0) as world:
        world.server.max_write = 3
        world.server.inject(step, "fail", skip=skip)
        assert (await world.post(ONE)).status == 503
        assert (world.server.count("rename"), world.server.files) == (0, {})


@on_virtual_time
async def test_each_upload_of_a_file_has_its_own_temporary_name():
    async with World() as world:
        world.server.inject("write", "cut", times=2, late=5)
        reply = await world.post(ONE)
        await asyncio.sleep(10)
        assert len(set(opened(world))) == 3
        assert (list(world.server.files), world.records()) == (reply.paths(), ONE)


@on_virtual_time
async def test_a_temporary_file_that_vanishes_before_its_rename_is_not_acknowledged():
    async with World() as world:
        world.server.inject("rename", "slow", seconds=2)
        request = world.start(ONE)
        await asyncio.sleep(1)
        world.server.files.clear()
        assert (await request).status == 503
        assert "set tempDirectory" in request.result().body["detail"]


@pytest.mark.parametrize(("has_renamed", "status"), [(False, 503), (True, 200)])
@on_virtual_time
async def test_three_refused_renames_are_final_only_if_none_ever_succeeded(has_renamed, status):
    async with World() as world:
        world.server.offers_posix_rename = False
        if has_renamed:
            await world.post(ONE)
        world.server.inject("rename", "fail", times=3)
        reply = await world.post(ONE)
        assert reply.status == status
        assert has_renamed or "rename: false" in reply.body["detail"]
        assert not world.server.hidden()


@on_virtual_time
async def test_files_that_hold_only_a_failed_batch_are_deleted():
    async with World() as world:
        world.server.inject("write", "deny", path="*/bad/*")
        reply = await world.post(MIXED)
        assert (reply.status, reply.paths("landed"), world.server.files) == (503, [], {})
        assert len(world.server.appeared) == 1
        assert world.metric("possible_duplicate_records_total") == 0


@on_virtual_time
async def test_a_file_shared_with_an_acknowledged_batch_stays_and_is_listed():
    async with World() as world:
        world.server.inject("write", "deny", path="*/bad/*")
        batches = (MIXED, [under("good/", n=3)])
        failed, landed = await asyncio.gather(*(world.post(each, wait=2) for each in batches))
        assert (failed.status, landed.status) == (503, 200)
        assert failed.paths("landed") == landed.paths() == list(world.server.files)
        assert world.metric("possible_duplicate_records_total") == 1


@on_virtual_time
async def test_a_file_that_cannot_be_deleted_is_listed():
    async with World() as world:
        world.server.forbidden = UPLOAD_ONLY
        world.server.inject("write", "deny", path="*/bad/*")
        reply = await world.post(MIXED)
        assert (reply.status, reply.paths("landed")) == (503, list(world.server.visible()))
        assert world.metric("possible_duplicate_records_total") == 1


@pytest.mark.parametrize("step", ["open", "write", "sync", "close", "rename"])
@pytest.mark.parametrize("kind", ["cut", "freeze", "fail"])
@on_virtual_time
async def test_a_control_file_that_fails_is_retried_alone_before_the_answer(step, kind):
    async with World(controlFile=CONTROL) as world:
        fault = world.server.inject(step, kind, path="*.ctl*")
        (data,) = (await world.post(ONE)).paths()
        assert fault.fired
        assert [path for path, *_ in world.server.appeared] == [data, f"{data}.ctl"]
        assert sum(".ctl" not in path for path in opened(world)) == 1


@on_virtual_time
async def test_a_data_file_whose_control_file_cannot_land_is_taken_back():
    async with World(controlFile=CONTROL) as world:
        world.server.inject("write", "fail", times=math.inf, path="*.ctl*")
        assert (await world.post(ONE)).status == 503
        assert (len(world.server.appeared), world.server.files) == (1, {})


@on_virtual_time
async def test_a_data_file_whose_control_file_may_have_landed_stays():
    async with World(controlFile=CONTROL, retryForSecs=0) as world:
        world.server.inject("rename", "cut", "after", path="*.ctl")
        reply = await world.post(ONE)
        (data,) = reply.paths("landed")
        assert (reply.status, list(world.server.files)) == (503, [data, f"{data}.ctl"])


@pytest.mark.parametrize("rename", [True, False])
@on_virtual_time
async def test_a_data_file_does_not_appear_beside_an_old_control_file_of_its_name(rename):
    async with World(controlFile=CONTROL, filePerBatch=True, rename=rename) as world:
        world.server.plant(f"{DIRECTORY}/pay.csv.ctl")
        reply = await world.post(ONE, x_file_name="pay.csv")
        assert (reply.status, world.server.appeared) == (409, [])
        assert "pay.csv.ctl" in reply.body["detail"]


@on_virtual_time
async def test_two_files_that_would_share_a_control_file_do_not_both_land():
    async with World(controlFile=CONTROL | {"directory": "control"}, filePerBatch=True) as world:
        world.server.rename_overwrites = True
        requests = [world.post([under(prefix)], x_file_name="pay.csv") for prefix in ("a/", "b/")]
        assert sorted(reply.status for reply in await asyncio.gather(*requests)) == [200, 409]
        assert (len(world.server.appeared), world.server.replaced) == (2, [])
