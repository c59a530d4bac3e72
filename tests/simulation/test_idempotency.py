"""Idempotency keys, and batches that are sent again after a hang-up."""

import asyncio

import pytest

from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World, under

ONE = [{"n": 1}]
TOKENS = {"tokens": [{"name": "a", "token": "A"}, {"name": "b", "token": "B"}]}


async def hang_up(world, **headers):
    assert (await world.post(ONE, wait=None, hang_up_after=0.5, **headers)).status is None


@on_virtual_time
async def test_a_repeat_with_a_key_joins_the_first_attempt_or_gets_its_answer_for_an_hour():
    async with World() as world:
        replies = await asyncio.gather(*(world.post(ONE, idempotency_key="k") for _ in range(2)))
        await asyncio.sleep(3590)
        replies.append(await world.post(ONE, idempotency_key="k"))
        assert replies[0].body == replies[1].body == replies[2].body
        assert world.records() == ONE
        assert world.metric("batches_total", outcome="replayed") == 2
        await asyncio.sleep(20)
        await world.post(ONE, idempotency_key="k")
        assert world.records() == ONE * 2


@pytest.mark.parametrize(
    "change",
    [{"body": [{"n": 2}]}, {"content_type": "application/json"}, {"x_destination_prefix": "a/"}],
)
@on_virtual_time
async def test_the_same_key_with_another_batch_is_refused(change):
    async with World() as world:
        await world.post(ONE, idempotency_key="k")
        reply = await world.post(**{"body": ONE, **change}, idempotency_key="k")
        assert (reply.status, world.records()) == (422, ONE)


@on_virtual_time
async def test_a_failed_attempt_frees_its_key():
    async with World(retryForSecs=0) as world:
        world.server.inject("write", "cut")
        assert (await world.post([{"n": 0}], idempotency_key="k")).status == 503
        assert (await world.post(ONE, idempotency_key="k")).status == 200
        assert world.records() == ONE


@on_virtual_time
async def test_tokens_share_neither_keys_nor_abandoned_attempts():
    async with World(top=TOKENS) as world:
        for token in "ab":
            await world.post(ONE, idempotency_key="k", authorization=f"Bearer {token}")
        await hang_up(world, authorization="Bearer a")
        await world.post(ONE, authorization="Bearer b")
        assert world.records() == ONE * 4


@on_virtual_time
async def test_a_hang_up_cancels_nothing():
    async with World() as world:
        await hang_up(world)
        await asyncio.sleep(5)
        assert world.records() == ONE
        assert world.metric("possible_duplicate_records_total") == 1


@on_virtual_time
async def test_a_hang_up_before_the_end_of_the_body_writes_nothing():
    async with World() as world:
        await hang_up(world, parts=3, pause=0.2)
        await asyncio.sleep(5)
        assert not world.server.files


@pytest.mark.parametrize(("seconds", "copies"), [(0, 1), (2, 1), (3, 2)])
@on_virtual_time
async def test_an_equal_batch_joins_an_abandoned_attempt_only_until_that_has_landed(
    seconds, copies
):
    async with World(holdSecs=3) as world:
        await hang_up(world)
        await asyncio.sleep(seconds)
        assert (await world.post(ONE)).status == 200
        assert world.records() == ONE * copies


@on_virtual_time
async def test_an_event_that_happens_again_is_written_again():
    opened, closed = [{"door": "open"}], [{"door": "closed"}]
    async with World() as world:
        await world.post(opened, wait=None, hang_up_after=0.5)
        assert [(await world.post(event)).status for event in (closed, opened)] == [200, 200]
        assert world.records() == opened + closed + opened


@pytest.mark.parametrize("records", [1, 20], ids=["to read the body", "for what it grows into"])
@pytest.mark.parametrize("key", [None, "k"])
@on_virtual_time
async def test_callers_that_hang_up_while_waiting_for_room_leave_no_copies(key, records):
    batch = [under(f"{n}-", n=n) for n in range(records)]
    async with World(shrink={"buffer_bytes": 10_000}) as world:
        world.server.inject("write", "slow", seconds=10)
        filling = world.start([{"text": "x" * (9_720 if records == 1 else 5_000)}])
        await asyncio.sleep(1)
        tries = []
        for timeout in (1, 1, 1, None):
            tries.append(world.start(batch, hang_up_after=timeout, idempotency_key=key))
            await asyncio.sleep(1.5)
        assert not world.server.visible()
        replies = await asyncio.gather(filling, *tries)
        assert [reply.status for reply in replies] == [200, None, None, None, 200]
        assert sorted(record["n"] for record in world.records()[1:]) == list(range(records))


@on_virtual_time
async def test_a_retry_joins_an_abandoned_attempt_that_still_waits_for_a_thread():
    batch = [{"text": "x" * 2**20}]
    async with World() as world:
        world.ingest.converter.thread_slots = asyncio.Semaphore(0)
        tries = []
        for timeout in (1, 1, 1, None):
            tries.append(world.start(batch, hang_up_after=timeout))
            await asyncio.sleep(1.5)
        world.ingest.converter.thread_slots.release()
        assert [reply.status for reply in await asyncio.gather(*tries)] == [None, None, None, 200]
        assert world.records() == batch


@on_virtual_time
async def test_an_attempt_can_be_claimed_again_until_a_caller_gets_its_answer():
    async with World() as world:
        for _ in range(3):
            await hang_up(world)
        assert (await world.post(ONE)).status == 200
        assert world.records() == ONE
        await world.post(ONE)
        assert world.records() == ONE * 2


@on_virtual_time
async def test_an_abandoned_attempt_that_fails_cannot_be_claimed():
    async with World(retryForSecs=0) as world:
        world.server.inject("write", "cut")
        await hang_up(world)
        await asyncio.sleep(5)
        assert (await world.post(ONE)).status == 200
        assert world.records() == ONE


@on_virtual_time
async def test_equal_batches_whose_callers_stay_are_separate_batches():
    async with World() as world:
        await asyncio.gather(*(world.post(ONE) for _ in range(3)))
        assert world.records() == ONE * 3
