"""When a file is finished, on a simulated clock and server."""

import asyncio
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World, under

ONE = [{"n": 1}]


def finished(world, reason):
    return world.metric("files_landed_total", reason=reason)


@pytest.mark.parametrize(
    ("settings", "seconds", "reason"),
    [
        ({}, 3, "hold"),
        ({"holdSecs": 0.5}, 0.5, "hold"),
        ({"fileIntervalSecs": 20}, 20, "interval"),
        ({"fileIntervalSecs": 20, "holdSecs": 7}, 7, "hold"),
        ({"fileIntervalSecs": 20, "holdSecs": 100}, 20, "interval"),
    ],
)
@on_virtual_time
async def test_a_batch_waits_for_company_only_as_long_as_its_hold(settings, seconds, reason):
    async with World(**settings) as world:
        first = world.start(ONE, wait=None)
        await asyncio.sleep(seconds - 0.1)
        second = await world.post([{"n": 2}], wait=None)
        assert seconds <= (await first).seconds < seconds + 0.2
        assert second.paths() == (await first).paths()
        assert finished(world, reason) == 1


@on_virtual_time
async def test_a_caller_who_prefers_a_short_wait_is_answered_within_it():
    async with World(holdSecs=60) as world:
        patient = world.start(ONE, wait=None)
        hurried = await world.post([{"n": 2}], wait=4)
        assert 1 < hurried.seconds < 4
        assert hurried.paths() == (await patient).paths()


@on_virtual_time
async def test_batches_without_a_hold_that_arrive_during_a_landing_share_the_next_file():
    async with World(holdSecs=0) as world:
        world.server.inject("rename", "slow", seconds=0.6)
        first = world.start(ONE, wait=None)
        others = []
        for n in range(5):
            await asyncio.sleep(0.1)
            others.append(world.start([{"n": n}], wait=None))
        shared = {reply.paths()[0] for reply in await asyncio.gather(*others)}
        assert len(shared) == 1
        assert (await first).paths()[0] not in shared


@on_virtual_time
async def test_a_65th_file_finishes_the_one_written_least_recently():
    async with World(holdSecs=30) as world:
        held = []
        for prefix in [*range(64), 0, 64]:
            held.append(world.start([under(f"{prefix}/")], wait=None))
            await asyncio.sleep(0.1)
        await asyncio.sleep(1)
        assert [n for n, request in enumerate(held) if request.done()] == [1]
        assert (finished(world, "open_files"), world.metric("open_files")) == (1, 64)
        await asyncio.gather(*held)


@on_virtual_time
async def test_many_prefixes_do_not_cause_a_file_for_each_record():
    batch = [under(f"{n % 70}/", n=n) for n in range(700)]
    async with World() as world:
        first, second = await asyncio.gather(*(world.post(batch, wait=None) for _ in range(2)))
        assert len(first.paths()) == len(second.paths()) == 70
        assert len(set(first.paths()) & set(second.paths())) == 64


@on_virtual_time
async def test_a_full_buffer_finishes_the_open_files():
    batch = [{"padding": "x" * 1000}] * 1500
    async with World(holdSecs=60, bufferBytes="4 MiB") as world:
        held = [world.start(batch, wait=None) for _ in range(2)]
        await asyncio.sleep(1)
        assert not world.server.visible()
        last = world.start(batch, wait=None)
        for reply in await asyncio.gather(*held):
            assert (reply.status, reply.seconds < 3) == (200, True)
        assert finished(world, "buffer") == 1
        assert (await last).status == 200


@on_virtual_time
async def test_a_full_file_lands_before_the_hold_is_over():
    async with World(holdSecs=60, maxObjectBytes="64 KiB") as world:
        request = world.start([{"n": n, "padding": "x" * 100} for n in range(1300)], wait=None)
        await asyncio.sleep(1)
        assert finished(world, "size") == len(world.server.visible()) == 2
        assert not request.done()
        assert len((await request).paths()) == 3


@on_virtual_time
async def test_a_record_too_large_for_a_file_refuses_its_batch_even_if_it_would_compress():
    async with World(maxObjectBytes="64 KiB", compression="gzip") as world:
        reply = await world.post([*ONE, {"padding": "x" * 65_536}])
        assert (reply.status, reply.body["record"]) == (422, 2)
        assert not world.server.files


@on_virtual_time
async def test_no_more_than_parallel_files_upload_at_once():
    async with World(parallelFiles=3) as world:
        request = world.start([under(f"{n}-") for n in range(20)])
        most = 0
        while not request.done():
            most = max(most, len(world.server.hidden()))
            await asyncio.sleep(0.001)
        assert (most, len(request.result().paths())) == (3, 20)


@pytest.mark.parametrize("parts", [1, 4])
@on_virtual_time
async def test_in_flight_bounds_the_bytes_of_a_file_that_await_an_answer(parts):
    noise = random.Random(0).randbytes(500).hex()
    async with World(inFlight=parts) as world:
        assert (await world.post([{"noise": noise}] * 6000)).status == 200
        assert world.server.most_unanswered_bytes == parts * 2**20


@on_virtual_time
async def test_a_preferred_wait_leaves_time_for_the_encryption_too():
    async def encrypt(body):
        await asyncio.sleep(3)
        return replace(body, parts=list(body.parts))

    async with World(holdSecs=60) as world:
        world.destination._pool._output.encryptor = SimpleNamespace(encrypt=encrypt)
        for n in range(8):
            await world.post([{"n": n}])
        assert (await world.post(ONE, wait=8)).seconds < 8


@on_virtual_time
async def test_many_small_chunked_bodies_may_wait_for_the_buffer():
    async with World() as world:
        everything = world.destination.budget.lease()
        await everything.resize(world.settings.buffer_bytes)
        chunked = {"content_length": None, "transfer_encoding": "chunked"}
        requests = [world.start([{"n": n}], **chunked) for n in range(200)]
        await asyncio.sleep(1)
        everything.release()
        assert {reply.status for reply in await asyncio.gather(*requests)} == {200}
