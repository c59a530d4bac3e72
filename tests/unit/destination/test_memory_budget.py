"""Who gets room in a destination's buffer, and who is refused."""

import asyncio
import random

import pytest

from app.destination.memory_budget import WAITING_BYTES, MemoryBudget
from app.errors import BufferFullError, ShuttingDownError, TooLargeError


def filled(limit=100, files=100, timeout=600, make_room=lambda: None):
    budget = MemoryBudget(limit, timeout, make_room)
    lease = holding(budget, files)
    budget.transfer_to_files(lease)
    return budget


def holding(budget, size):
    lease = budget.lease()
    assert lease.try_resize(size)
    return lease


async def asking(lease, size, uncounted=0):
    task = asyncio.create_task(lease.resize(size, uncounted))
    await asyncio.sleep(0)
    return task


async def test_waiting_finishes_the_open_files_and_ends_when_they_land():
    calls = []
    budget = filled(make_room=lambda: calls.append("finish"))
    waiting = await asking(budget.lease(), 30)
    assert (calls, waiting.done()) == (["finish"], False)

    budget.release(30)

    await waiting
    assert budget.used == 100


async def test_patience_ends_in_a_refusal():
    budget = filled(timeout=0.01)
    with pytest.raises(BufferFullError, match="bufferBytes"):
        await budget.lease().resize(1)
    assert not budget.has_waiters


async def test_a_batch_has_one_patience_for_all_its_waits(monkeypatch):
    loop = asyncio.get_running_loop()
    clock, skipped = loop.time, []
    monkeypatch.setattr(loop, "time", lambda: clock() + sum(skipped))
    budget = filled(timeout=600)
    lease = budget.lease()
    first = await asking(lease, 1)
    skipped.append(400)
    budget.release(1)
    await first

    second = await asking(lease, 2)
    skipped.append(400)

    with pytest.raises(BufferFullError):
        await asyncio.wait_for(second, 60)


async def test_what_can_never_fit_does_not_wait():
    with pytest.raises(TooLargeError, match="never fit"):
        await filled().lease().resize(101)


async def test_small_batches_do_not_starve_a_large_one():
    budget = filled(files=60)
    large = await asking(budget.lease(), 90)
    small = await asking(budget.lease(), 20)
    assert not small.done()

    budget.release(60)

    await large
    assert not small.done()
    budget.close(ShuttingDownError("stopping"))
    with pytest.raises(ShuttingDownError):
        await small


async def test_of_half_read_bodies_that_block_each_other_the_youngest_is_refused():
    budget = filled(files=0)
    older, younger = holding(budget, 50), holding(budget, 50)
    refused, granted = await asking(younger, 60), await asking(older, 60)

    with pytest.raises(BufferFullError):
        await refused
    younger.release()

    await granted
    assert budget.used == 60


async def test_what_waiting_callers_hold_outside_the_buffer_is_bounded():
    budget = filled()
    first = await asking(budget.lease(), 1, WAITING_BYTES)
    with pytest.raises(BufferFullError):
        await budget.lease().resize(1, uncounted=1)
    budget.release(1)
    await first


async def test_large_bodies_leave_small_ones_a_place_to_wait():
    budget = filled()
    large = [await asking(budget.lease(), 1, 2**19) for _ in range(100)]
    small = await asking(budget.lease(), 1, 1000)

    budget.release(100)

    await small
    outcomes = await asyncio.gather(*large, return_exceptions=True)
    assert (outcomes[0], type(outcomes[-1])) == (None, BufferFullError)


@pytest.mark.parametrize("seed", range(40))
async def test_any_crowd_gets_through_without_patience_running_out(seed):
    chance = random.Random(seed)
    budget = filled(files=0)

    async def turns():
        for _ in range(chance.randrange(4)):
            await asyncio.sleep(0)

    async def caller():
        lease, size = budget.lease(), chance.randint(1, 100)
        try:
            while lease.size < size:
                await lease.resize(chance.randint(lease.size + 1, size))
                assert budget.used <= budget.limit
                await turns()
            budget.transfer_to_files(lease)
        finally:
            lease.release()
        await turns()
        budget.release(size)

    callers = [asyncio.create_task(caller()) for _ in range(30)]
    async with asyncio.timeout(60):
        outcomes = await asyncio.gather(*callers, return_exceptions=True)

    assert outcomes[0] is None, "the oldest is never refused"
    assert all(outcome is None or isinstance(outcome, BufferFullError) for outcome in outcomes)
    assert (budget.used, budget.has_waiters) == (0, False)


async def test_leases_that_ask_up_to_a_size_take_turns_and_none_is_refused():
    budget = MemoryBudget(100, 600, lambda: None)
    leases = [holding(budget, 20) for _ in range(3)]
    tasks = [asyncio.create_task(lease.resize(75, up_to=True)) for lease in leases]
    granted = []
    for lease, task in zip(leases, tasks, strict=True):
        await task
        granted.append([other.size for other in leases])
        lease.release()
    assert granted == [[60, 20, 20], [0, 75, 20], [0, 0, 75]]
