"""Stalls, retries, permanent causes and bad folders, on a simulated clock and server."""

import asyncio
import itertools
import math
import os

import pytest

from app.errors import Cause, ServerRefusalError, remote_error
from tests.simulation import server
from tests.simulation.disk import DIRECTORY
from tests.simulation.virtual_time import now, on_virtual_time
from tests.simulation.world import PASSWORD, World, under

ONE = [{"n": 1}]
STEPS = ("mkdir", "open", "write", "sync", "close", "rename")


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


def refuse_sign_in():
    if os.environ[PASSWORD] != "second-password":
        return ServerRefusalError("the server refused the password", Cause.SIGN_IN, permanent=True)
    return None


@pytest.mark.parametrize("step", STEPS)
@on_virtual_time
async def test_a_stall_is_counted_and_the_file_lands_over_a_new_connection(step):
    async with World(stallAfterSecs=20) as world:
        world.server.inject(step, "freeze")
        reply = await world.post([under("a/", n=1)])
        assert (reply.status, world.records()) == (200, ONE)
        assert 20 <= reply.seconds < 21
        assert [each.is_closed() for each in world.server.connections] == [True, False]
        metric = world.metric
        assert metric("stalls_total") == metric("stalls_total", operation=step) == 1
        assert metric("retries_total") == metric("retries_total", reason="stall") == 1
        assert metric("failures_total") == metric("failures_total", cause="stall") == 1


@on_virtual_time
async def test_stalled_is_shown_until_the_server_answers_again():
    async with World() as world:
        await asyncio.sleep(1)
        world.server.inject("write", "freeze")
        world.server.reachable = False
        request = world.start(ONE)
        await asyncio.sleep(35)
        assert (world.metric("stalled"), world.metric("destination_up")) == (1, 0)
        world.server.come_up()
        assert (await request).status == 200
        assert (world.metric("stalled"), world.metric("destination_up")) == (0, 1)


@on_virtual_time
async def test_a_slow_link_that_keeps_moving_never_stalls():
    batch = [under(f"{n % 8}/", padding="x" * 10_000) for n in range(4000)]
    async with World(stallAfterSecs=15) as world:
        world.server.max_write, world.server.bytes_per_second = 255 * 1024, 500_000
        reply = await world.post(batch)
        assert (reply.status, len(reply.paths())) == (200, 8)
        longest_wait = world.server.most_unanswered_bytes / world.server.bytes_per_second
        assert longest_wait > world.settings.stall_after_secs
        assert world.metric("stalls_total") == world.metric("failures_total") == 0


@on_virtual_time
async def test_a_listing_whose_next_request_queues_behind_uploads_is_no_stall(monkeypatch):
    scandir = server._SftpClient.scandir

    async def in_three_requests(client, folder):
        for _ in range(2):
            await anext(scandir(client, folder), None)
        async for name in scandir(client, folder):
            yield name

    monkeypatch.setattr(server._SftpClient, "scandir", in_three_requests)
    batch = [under(f"{n % 8}-", padding="x" * 10_000) for n in range(2000)]
    async with World(stallAfterSecs=15) as world:
        world.server.max_write, world.server.bytes_per_second = 255 * 1024, 500_000
        world.server.inject("list", "slow", seconds=1)  # the uploads begin meanwhile
        assert (await world.post(batch)).status == 200
        assert world.metric("stalls_total") == 0
        times = [at for at, operation, _ in world.server.calls if operation == "list"]
        assert max(gaps(times[:3])) > world.settings.stall_after_secs


@on_virtual_time
async def test_a_listing_that_hangs_while_later_calls_are_answered_is_a_stall(monkeypatch):
    async def unanswered(client, _):
        await client._connection.wait_closed()
        yield await client.stat(DIRECTORY)  # raises, as the connection is gone

    monkeypatch.setattr(server._SftpClient, "scandir", unanswered)
    async with World(stallAfterSecs=15) as world:
        for _ in range(20):
            assert (await world.post(ONE)).status == 200
            await asyncio.sleep(1)
        assert world.metric("stalls_total") == world.metric("stalls_total", operation="list") == 1


@on_virtual_time
async def test_a_passing_fault_is_retried_with_growing_and_uneven_pauses():
    async with World() as world:
        fault = world.server.inject("write", "fail", times=9)
        assert (await world.post(ONE)).status == 200
        pauses = gaps(fault.fired)
        assert pauses[0] < 0.2 < pauses[3] < pauses[5]
        assert all(2 <= pause < 4.1 for pause in pauses[6:])
        assert pauses[6] != pytest.approx(pauses[7], abs=1e-6)
        assert world.metric("retries_total", reason="server") == 9
        assert world.metric("failures_total", cause="server") == 9
        assert (world.records(), world.server.hidden()) == (ONE, [])


@pytest.mark.parametrize(("settings", "seconds"), [({}, 30), ({"retryForSecs": 0}, 0)])
@on_virtual_time
async def test_a_file_is_given_up_after_retry_for_secs(settings, seconds):
    async with World(**settings) as world:
        fault = world.server.inject("close", "fail", times=math.inf)
        reply = await world.post(ONE)
        assert (reply.status, reply.body["cause"]) == (503, "server")
        assert "retry-after" in reply.headers
        assert seconds <= reply.seconds < seconds + 0.2
        assert world.metric("retries_total") == len(fault.fired) - 1
        assert world.metric("batches_total", outcome="failed") == 1
        assert not world.server.files


@pytest.mark.parametrize(("kind", "longest"), [("cut", 33), ("freeze", 63)])
@on_virtual_time
async def test_an_outage_has_one_clock_which_fails_queued_files_too(kind, longest):
    async with World(parallelFiles=1) as world:
        world.server.inject("connect", kind, times=math.inf)
        requests = []
        for n in range(25):
            requests.append(world.start([under(f"{n}/")]))
            await asyncio.sleep(1)
        assert {reply.status for reply in await asyncio.gather(*requests)} == {503}
        assert 30 <= now() < longest


@on_virtual_time
async def test_an_outage_shorter_than_retry_for_secs_costs_callers_only_time():
    async with World() as world:
        for _ in range(3):
            world.server.go_down()
            request = world.start(ONE)
            await asyncio.sleep(25)
            world.server.come_up()
            assert (await request).status == 200
        assert world.records() == ONE * 3


@pytest.mark.parametrize("noticed", [True, False])
@on_virtual_time
async def test_a_connection_closed_while_idle_costs_the_caller_nothing(noticed):
    async with World(retryForSecs=0) as world:
        await asyncio.sleep(10)
        if noticed:
            world.server.disconnect()
        else:
            world.server.inject("open", "cut")
        reply = await world.post(ONE)
        assert (reply.status, reply.seconds < 0.2) == (200, True)
        assert world.metric("failures_total") == world.metric("retries_total") == 0


@pytest.mark.parametrize(
    ("cause", "words"),
    [
        ("host_key", "host key"),
        ("sign_in", "refused the password"),
        ("permission", "permission denied. Check that the user may create files and folders"),
        ("no_directory", "file not found. Create directory on the server"),
    ],
)
@on_virtual_time
async def test_a_permanent_cause_gives_503_at_once(cause, words):
    async with World() as world:
        if cause == "permission":
            world.server.read_only.add(DIRECTORY)
        elif cause == "no_directory":
            del world.server.folders[DIRECTORY]
        else:
            world.server.dial_refusal = lambda: remote_error(words, Cause(cause), permanent=True)
        for wait in (0, None):  # once the cause is known, a batch does not even wait for company
            reply = await world.post([under("a/")], wait=wait)
            assert (reply.status, reply.body["cause"], reply.seconds < 0.5) == (503, cause, True)
            assert words in reply.body["detail"]
        assert world.metric("retries_total") == 0
        assert world.metric("failures_total") == world.metric("failures_total", cause=cause) > 0


@on_virtual_time
async def test_a_refused_sign_in_is_repeated_after_30_seconds_doubling_to_15_minutes():
    async with World() as world:
        world.server.dial_refusal = refuse_sign_in
        while len(world.server.dials) < 8:
            assert (await world.post(ONE)).status == 503
            await asyncio.sleep(2)
        expected = [30, 60, 120, 240, 480, 900, 900]
        for gap, least in zip(gaps(world.server.dials), expected, strict=True):
            assert least <= gap < least + 3


@on_virtual_time
async def test_a_changed_credential_is_tried_at_once():
    async with World() as world:
        world.server.dial_refusal = refuse_sign_in
        assert (await world.post(ONE)).status == 503
        os.environ[PASSWORD] = "second-password"
        assert (await world.post(ONE)).status == 200
        assert now() < 1


@on_virtual_time
async def test_a_folder_that_is_being_retried_holds_up_no_other():
    async with World(parallelFiles=1) as world:
        world.server.inject("write", "fail", times=math.inf, path="*/bad/*")
        bad = world.start([under(f"bad/{n}/") for n in range(3)])
        while not bad.done():
            reply = await world.post([under("good/")])
            assert (reply.status, reply.seconds < 0.2) == (200, True)
            await asyncio.sleep(1)
        assert (bad.result().status, world.metric("destination_up")) == (503, 1)


@on_virtual_time
async def test_resending_a_batch_that_needs_a_bad_folder_piles_up_no_copies():
    batch = [under("good/", n=1), under("bad/", n=2)]
    async with World() as world:
        world.server.folders[f"{DIRECTORY}/bad"] = 0
        world.server.read_only.add(f"{DIRECTORY}/bad")
        assert (await world.post(batch)).status == 503
        calls, landed = len(world.server.calls), len(world.server.appeared)
        assert (await world.post(batch)).status == 503
        assert len(world.server.calls) == calls
        for _ in range(10):
            await asyncio.sleep(7)
            assert (await world.post(batch)).status == 503
        assert len(world.server.appeared) == landed
        world.server.read_only.clear()
        await asyncio.sleep(10)
        assert (await world.post(batch)).body["records"] == 2
        assert sorted(record["n"] for record in world.records()) == [1, 2]
