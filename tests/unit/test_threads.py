"""Destinations share the threads, and none can take them all."""

import asyncio
import gc
import threading
import weakref
from contextlib import suppress

import pytest

from app.threads import WORKERS, WorkQueue


async def test_a_queue_of_long_jobs_leaves_a_thread_for_another():
    busy, other, release = WorkQueue(), WorkQueue(), threading.Event()
    long_jobs = [busy(lambda: release.wait(60)) for _ in range(3 * WORKERS)]
    try:
        assert await other(lambda: "done") == "done"
        assert not any(job.done() for job in long_jobs)
    finally:
        release.set()
    assert await asyncio.gather(*long_jobs) == [True] * 3 * WORKERS


async def test_failed_and_cancelled_jobs_give_their_threads_back():
    queue, release, ran = WorkQueue(), threading.Event(), []
    blockers = [queue(lambda: release.wait(60)) for _ in range(WORKERS)]
    for _ in range(WORKERS):
        queue(lambda: ran.append("cancelled")).cancel()
    await asyncio.sleep(0)
    release.set()
    await asyncio.gather(*blockers)
    for _ in range(WORKERS):
        with pytest.raises(ZeroDivisionError):
            await queue(lambda: 1 / 0)
    assert (await queue(lambda: 1), ran) == (1, [])


async def test_what_a_failed_job_built_is_freed_without_a_garbage_collection():
    freed = threading.Event()

    def work():
        table = set()
        weakref.finalize(table, freed.set)
        raise ValueError

    gc.disable()
    try:
        with suppress(ValueError):
            await WorkQueue()(work)
        assert await asyncio.to_thread(freed.wait, 30)
    finally:
        gc.enable()
