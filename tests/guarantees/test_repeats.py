"""Idempotency keys, and batches that are sent again after a hang-up."""

import asyncio

import pytest

from app.destination import attempts
from tests.guarantees.simulation.virtual_time import on_virtual_time
from tests.guarantees.simulation.world import World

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
async def test_the_oldest_keys_are_forgotten_when_there_are_too_many(monkeypatch):
    monkeypatch.setattr(attempts, "CAPACITY", 3)
    async with World() as world:
        for key in "abcd":
            await world.post([{"key": key}], idempotency_key=key)
        for key in "dcba":
            await world.post([{"key": key}], idempotency_key=key)
        assert [record["key"] for record in world.records()] == list("abcda")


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


@pytest.mark.parametrize(("seconds", "copies"), [(0, 1), (590, 1), (610, 2)])
@on_virtual_time
async def test_an_equal_batch_claims_an_abandoned_attempt_for_ten_minutes(seconds, copies):
    async with World() as world:
        await hang_up(world)
        await asyncio.sleep(seconds)
        assert (await world.post(ONE)).status == 200
        assert world.records() == ONE * copies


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
