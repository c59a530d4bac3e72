"""A rename that got no answer: what counts as evidence, and what `ifUnconfirmed` does without."""

import asyncio

import pytest

from tests.simulation.disk import DIRECTORY
from tests.simulation.schedule import CONTROL_LINES
from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World, ndjson, under

ONE = [{"n": 1}]
UPLOAD_ONLY = {"stat", "list", "read", "remove"}
CHOICES = ["resend", "assumeLanded", "fail"]
NAME = f"{DIRECTORY}/pay"
each_kind_of_name = pytest.mark.parametrize("name", [None, "pay"])


async def post_while_collecting(world, records=ONE, **headers):
    request = world.start(records, **headers)
    while not request.done():
        await asyncio.sleep(0.001)
        world.server.collect()
    return request.result()


async def post_and_interfere(world, interfere):
    """Posts the file `pay`, and calls `interfere` while the link is cut at its rename."""
    await asyncio.sleep(1)
    world.server.reachable = False
    fault = world.server.inject("rename", "cut")
    request = world.start(ONE, x_file_name="pay")
    await asyncio.sleep(1)
    assert fault.fired
    interfere()
    world.server.come_up()
    return await request


def duplicates(world):
    return world.metric("possible_duplicate_records_total")


@each_kind_of_name
@pytest.mark.parametrize("choice", CHOICES)
@pytest.mark.parametrize("kind", ["cut", "freeze"])
@pytest.mark.parametrize("when", ["before", "after"])
@on_virtual_time
async def test_a_file_that_is_under_one_of_its_names_is_not_uploaded_again(
    when, kind, choice, name
):
    async with World(ifUnconfirmed=choice, filePerBatch=True) as world:
        world.server.inject("rename", kind, when)
        assert (await world.post(ONE, x_file_name=name)).status == 200
        assert (world.records(), world.server.hidden()) == (ONE, [])
        assert world.server.count("open") == 1
        assert name or not world.server.count("read")
        assert (world.metric("retries_total"), duplicates(world)) == (1, 0)


@each_kind_of_name
@pytest.mark.parametrize("staging", [None, "staging"])
@on_virtual_time
async def test_a_file_that_the_server_discarded_is_resent_under_the_same_name(staging, name):
    async with World(filePerBatch=True, tempDirectory=staging) as world:
        world.server.discards_uploads = True
        world.server.inject("rename", "cut")
        reply = await world.post(ONE * 2, x_file_name=name)
        assert (reply.status, reply.paths()) == (200, list(world.server.files))
        assert {path for _, call, path in world.server.calls if call == "rename"} == {
            *reply.paths()
        }
        assert (world.records(), duplicates(world)) == (ONE * 2, 2)


@each_kind_of_name
@pytest.mark.parametrize("choice", ["resend", "fail"])
@pytest.mark.parametrize("when", ["before", "after"])
@on_virtual_time
async def test_a_directory_that_is_missing_at_the_reconnect_gives_503(when, choice, name):
    async with World(ifUnconfirmed=choice, filePerBatch=True) as world:
        world.server.loses_directory_for = 60
        world.server.inject("rename", "cut", when)
        reply = await world.post(ONE, x_file_name=name)
        assert (reply.status, len(reply.paths("unconfirmed"))) == (503, 1)
        assert reply.body["cause"] == ("no_directory" if choice == "resend" else "unconfirmed")


@pytest.mark.parametrize("forbidden", [set(), UPLOAD_ONLY])
@pytest.mark.parametrize(
    ("choice", "status", "copies", "counted"),
    [("resend", 200, 2, 1), ("assumeLanded", 200, 1, 0), ("fail", 503, 1, 1)],
)
@on_virtual_time
async def test_the_setting_decides_about_a_file_that_was_collected(
    choice, status, copies, counted, forbidden
):
    async with World(ifUnconfirmed=choice) as world:
        world.server.forbidden = forbidden
        world.server.inject("rename", "cut", "after")
        reply = await post_while_collecting(world)
        named = reply.paths("files" if status == 200 else "unconfirmed")
        assert [path for path, *_ in world.server.appeared] == named * copies
        assert (reply.status, duplicates(world)) == (status, counted)
        assert world.metric("destination_up") == 1


@pytest.mark.parametrize("staging", [None, "staging"])
@pytest.mark.parametrize(("replaces", "status"), [(True, 200), (False, 503)])
@on_virtual_time
async def test_an_account_that_may_not_look_needs_an_answered_rename(replaces, status, staging):
    async with World(tempDirectory=staging) as world:
        world.server.forbidden, world.server.offers_posix_rename = UPLOAD_ONLY, replaces
        world.server.inject("rename", "cut", "after")
        reply = await world.post(ONE)
        assert (reply.status, world.records()) == (status, ONE)
        assert reply.paths("files" if replaces else "unconfirmed") == list(world.server.visible())
        assert (await world.post(ONE)).status == 200


@on_virtual_time
async def test_assume_landed_needs_to_see_that_the_temporary_file_is_gone():
    async with World(tempDirectory="staging", ifUnconfirmed="assumeLanded") as world:
        world.server.forbidden = UPLOAD_ONLY
        world.server.inject("rename", "cut", "after")
        reply = await world.post(ONE)
        assert (reply.status, reply.paths("unconfirmed")) == (503, list(world.server.files))
        assert "It may have landed" in reply.body["detail"]


@pytest.mark.parametrize("theirs", [b"other", b"our size\n"])
@pytest.mark.parametrize("discards", [True, False])
@on_virtual_time
async def test_another_writers_file_under_the_name_is_not_taken_for_ours(discards, theirs):
    async with World(filePerBatch=True) as world:
        world.server.discards_uploads = discards
        reply = await post_and_interfere(world, lambda: world.server.plant(NAME, theirs))
        assert (reply.status, world.server.files[NAME].data) == (409, theirs)
        await asyncio.sleep(1)  # the temporary file stays until its intent is settled
        assert world.server.hidden() == []


@on_virtual_time
async def test_a_rename_that_stopped_between_link_and_unlink_is_confirmed_by_content():
    async with World(filePerBatch=True) as world:
        reply = await post_and_interfere(world, lambda: world.server.plant(NAME, ndjson(ONE)))
        assert (reply.status, list(world.server.files)) == (200, [NAME])
        assert world.server.count("read")


@on_virtual_time
async def test_the_size_is_enough_for_a_new_name_that_may_not_be_read():
    async with World(filePerBatch=True, ifUnconfirmed="fail") as world:
        world.server.forbidden = {"read"}
        world.server.inject("rename", "cut", "after")
        assert (await world.post(ONE, x_file_name="pay")).status == 200
        assert world.records() == ONE


@on_virtual_time
async def test_a_resent_file_is_listed_and_not_deleted_when_its_batch_fails():
    async with World() as world:
        world.server.inject("rename", "cut", "after", path="*/good/*")
        world.server.inject("write", "deny", path="*/bad/*")
        reply = await post_while_collecting(world, [under("good/"), under("bad/")])
        assert (reply.status, reply.paths("landed")) == (503, list(world.server.collected))


@on_virtual_time
async def test_a_control_file_is_resent_alone_and_counts_the_records_of_its_data_file():
    async with World(controlFile={"lines": CONTROL_LINES}) as world:
        world.server.discards_uploads = True
        world.server.inject("rename", "cut", path="*.ctl")
        (data,) = (await world.post(ONE * 3)).paths()
        assert [path for path, *_ in world.server.appeared] == [data, f"{data}.ctl"]
        assert duplicates(world) == 3


@each_kind_of_name
@on_virtual_time
async def test_a_control_file_is_not_resent_without_its_data_file(name):
    async with World(controlFile={"lines": CONTROL_LINES}, filePerBatch=True) as world:
        world.server.inject("rename", "cut", "after", path="*.ctl")
        (data,) = (await post_while_collecting(world, x_file_name=name)).paths()
        assert [path for path, *_ in world.server.appeared] == [data, f"{data}.ctl"] * 2
        assert duplicates(world) == 1


@on_virtual_time
async def test_with_fail_a_shutdown_during_the_rename_invites_no_retry():
    async with World(ifUnconfirmed="fail", top={"shutdownSecs": 1}) as world:
        world.server.inject("rename", "freeze", "after")
        request = world.start(ONE)
        await asyncio.sleep(1)
        await world.runtime.shut_down()
        reply = await request
        assert reply.body["cause"] == "unconfirmed"
        assert reply.paths("unconfirmed") == list(world.server.files)


@pytest.mark.parametrize("choice", CHOICES)
@on_virtual_time
async def test_a_server_that_does_not_come_back_leaves_the_file_unconfirmed(choice):
    async with World(ifUnconfirmed=choice) as world:
        await asyncio.sleep(1)
        world.server.reachable = False
        world.server.inject("rename", "cut", "after")
        reply = await world.post(ONE)
        assert (reply.status, reply.paths("unconfirmed")) == (503, list(world.server.visible()))
        assert reply.body["cause"] == ("unconfirmed" if choice == "fail" else "connection")
        assert duplicates(world) == 1


@on_virtual_time
async def test_with_fail_a_retry_with_the_same_key_writes_nothing():
    async with World(ifUnconfirmed="fail") as world:
        world.server.inject("rename", "cut", "after")
        first = await post_while_collecting(world, idempotency_key="k")
        again = await world.post(ONE, idempotency_key="k")
        assert (again.status, again.body | {"detail": ""}) == (503, first.body | {"detail": ""})
        assert len(world.server.appeared) == 1
        assert world.metric("failures_total", cause="unconfirmed") == 1
        assert (await world.post(ONE, idempotency_key="after asking")).status == 200
