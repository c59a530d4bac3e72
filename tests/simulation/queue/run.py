"""Runs one schedule on a tier with a queue, until all that got a 202 has left the queue."""

import asyncio
import itertools
import random
from contextlib import suppress
from functools import partial

from app.errors import JournalDownError
from app.journal.outcomes import decide
from app.journal.queue import admin
from app.journal.queue.status import queued_deliveries
from tests.simulation.disk import EPOCH
from tests.simulation.queue.checker import QueueChecker
from tests.simulation.tier.run import LONGEST_WAIT, records_of, run_on_tier, send
from tests.simulation.virtual_time import call_outside, now


def play_queue(schedule):
    """Raises `AssertionError` if a guarantee is broken. Returns the `QueueChecker`."""
    return run_on_tier(schedule, QueueChecker, _play, clock_shift=schedule.start - EPOCH)


async def _play(cluster, checker, schedule):
    for moment, event in schedule.events:
        call_outside(moment - now(), getattr(cluster.server, event))
    for moment, slot, seconds in schedule.clock_errors:
        call_outside(moment - now(), _set_clock, cluster, slot, seconds)
    for moment, kind, seconds in schedule.blackouts:
        call_outside(moment - now(), cluster.strike_all, kind, seconds)
    work = [_call(cluster, checker, *numbered) for numbered in enumerate(schedule.callers)]
    work += [_cancel(cluster, checker, *each) for each in schedule.cancels]
    for error in await asyncio.gather(*work, return_exceptions=True):
        if error:
            raise error
    await _wait_until_delivered(cluster, checker, schedule)
    checker.check_end()


async def _wait_until_delivered(cluster, checker, schedule):
    planned = schedule.events + schedule.clock_errors + schedule.blackouts
    await asyncio.sleep(max([schedule.lasts, *(moment for moment, *_ in planned)]) - now() + 0.1)
    started = now()
    while _is_busy(cluster) and now() < started + 100:
        await _answer_as_admin(cluster, checker)
    cluster.strikes = cluster.server.faults = []
    ends = [end for _, end in cluster.troubles]
    await asyncio.sleep(max([*ends, cluster.server.last_late_call]) - now() + 1.5)
    deadline = now() + LONGEST_WAIT
    while _is_busy(cluster) or cluster.is_busy():
        assert now() < deadline, f"it stays queued: {cluster.store.rows('queue_partitions')}"
        await _answer_as_admin(cluster, checker)


def _is_busy(cluster):
    tables = ("queue_partitions", "queue_uploads", "queue_runs")
    return any(map(cluster.store.rows, tables))


def _set_clock(cluster, slot, seconds):
    cluster.replicas[slot].clock_error = seconds


async def _call(cluster, checker, number, caller):
    records = checker.sent[number] = records_of(number, caller)
    repeats_after = caller.repeats_after
    await asyncio.sleep(caller.start - now())
    for attempt in itertools.count():
        assert attempt < 200, f"a caller never got its 202: {checker.replies_to[number][-1:]}"
        timeout = caller.timeouts[attempt] if attempt < len(caller.timeouts) else None
        ready = [replica for replica in cluster.replicas if replica.ready]
        chosen = random.sample(ready, min(len(ready), 1 + caller.twin))
        requests = (
            send(cluster, checker, number, caller, records, each, timeout) for each in chosen
        )
        statuses = {reply.status for reply in await asyncio.gather(*requests) if reply}
        if statuses & {200, 202} and repeats_after is not None:
            await asyncio.sleep(repeats_after)
            repeats_after = None
        elif not caller.keyed or statuses & {200, 202, 409}:
            return
        await asyncio.sleep(caller.resend_after if attempt < 5 else 10)


async def _cancel(cluster, checker, moment, number):
    await asyncio.sleep(moment - now())
    ids = [reply.body["id"] for reply in checker.replies_to[number] if reply.status == 202]
    if not (ids and (ready := [replica for replica in cluster.replicas if replica.ready])):
        return
    replica = random.choice(ready)

    async def request():
        checker.cancels[number] = None
        work = partial(
            admin.cancel, delivery=int(ids[0], 16), key_life=replica.runtime.journal.key_life
        )
        with suppress(JournalDownError):
            checker.cancels[number] = await replica.runtime.queues.change(work) is True

    await asyncio.wait(
        [cluster.spawn(replica, request()), replica.gone], return_when="FIRST_COMPLETED"
    )


async def _answer_as_admin(cluster, checker):
    """Asks the partner about each file that the journal cannot decide."""
    await asyncio.sleep(1)
    store, key_life = cluster.store, cluster.replicas[0].runtime.journal.key_life
    for partition in store.rows("queue_partitions"):
        own = (
            row["delivery"]
            for row in store.rows("queue_items")
            if row["partition"] == partition["id"]
        )
        if partition["cause"] != "unconfirmed" or not (delivery := next(filter(None, own), None)):
            continue

        def answer(transaction, delivery=delivery, id_=partition["file"]):
            for file in queued_deliveries(transaction, [delivery], {})[delivery].files:
                if file.id == id_ and file.state == "unconfirmed":
                    path = file.control_file or file.path
                    arrived = checker.has_path(path)
                    decide(
                        transaction,
                        delivery,
                        key_life,
                        arrived=arrived,
                        path=path,
                        from_queue=[file],
                    )

        store.attempt(None, answer, bool)
