"""Runs one schedule on a tier, and checks the guarantees during and after it."""

import asyncio
import itertools
import json
import random
from functools import partial

from app.journal.outcomes import decide
from tests.simulation.tier.checker import TierChecker
from tests.simulation.tier.cluster import Cluster
from tests.simulation.tier.schedule import one_caller
from tests.simulation.virtual_time import now, on_virtual_time
from tests.simulation.world import Surroundings, ndjson, under

LONGEST_WAIT = 1500
_SWEEP_SECS = 4 * 3600


def play_tier(schedule):
    """Raises `AssertionError` if a guarantee is broken. Returns the `TierChecker`."""
    return run_on_tier(schedule, TierChecker, _play)


@on_virtual_time
async def run_on_tier(schedule, new_checker, play, clock_shift=0, new_cluster=Cluster):
    random.seed(schedule.seed)
    with Surroundings().installed() as surroundings:
        cluster = new_cluster(schedule)
        cluster.store.clock_shift = clock_shift
        checker = new_checker(cluster, schedule, surroundings.logs)
        try:
            await cluster.start()
            await play(cluster, checker, schedule)
        except AssertionError as error:
            error.checker = checker
            for bug in surroundings.bugs:
                error.add_note(f"logged: {bug}")
            raise
        finally:
            await cluster.close()
        await surroundings.check_clean_end()
    return checker


def play_one(*strikes, **options):
    """Plays `one_caller`. Each of the strikes must hit."""
    schedule = one_caller(*strikes, **options)
    print(schedule)
    checker = play_tier(schedule)
    assert all(strike.fired for strike in schedule.strikes)
    return checker


async def _play(cluster, checker, schedule):
    for moment, event in schedule.events:
        asyncio.get_running_loop().call_at(moment, getattr(cluster.server, event))
    callers = [_call(cluster, checker, *numbered) for numbered in enumerate(schedule.callers)]
    for error in await asyncio.gather(*callers, return_exceptions=True):
        if error:
            raise error
    await _wait_until_calm(cluster, schedule)
    checker.check_end()
    if cluster.server.hidden():
        await _skip_to_the_next_sweep(cluster)
        checker.check_after_the_sweep()


async def _wait_until_calm(cluster, schedule):
    """Until all faults are over, all late calls have run, and nothing is left to settle."""
    started = now()
    while cluster.store.is_busy() and now() < started + 60:
        await asyncio.sleep(2)
    cluster.strikes = cluster.server.faults = []
    ends = [end for _, end in cluster.troubles] + [moment for moment, _ in schedule.events]
    await asyncio.sleep(max([*ends, cluster.server.last_late_call]) - now() + 1)
    while cluster.is_busy() and now() < started + LONGEST_WAIT:
        await asyncio.sleep(2)


async def _skip_to_the_next_sweep(cluster):
    """The replicas are paused meanwhile, as hours of renewing their leases would be slow."""
    for _ in range(2):
        for replica in cluster.replicas:
            replica.pause()
        await asyncio.sleep(_SWEEP_SECS)
        for replica in cluster.replicas:
            replica.resume()
        await asyncio.sleep(10)
        if not cluster.server.hidden():
            return


def records_of(number, caller):
    rng = random.Random(number)
    return [
        {"batch": number, "n": n, "padding": "x" + rng.randbytes(50).hex()}
        for n in range(len(caller.prefixes))
    ]


async def _call(cluster, checker, number, caller):
    records = checker.sent[number] = records_of(number, caller)
    send_to = partial(send, cluster, checker, number, caller, records)
    repeats_after = caller.repeats_after
    await asyncio.sleep(caller.start)
    for attempt in itertools.count():
        assert now() < LONGEST_WAIT, (
            f"a caller never got its 200: {checker.replies_to[number][-1:]}"
        )
        timeout = caller.timeouts[attempt] if attempt < len(caller.timeouts) else None
        ready = [replica for replica in cluster.replicas if replica.ready]
        chosen = random.sample(ready, min(len(ready), 1 + caller.twin))
        replies = await asyncio.gather(*(send_to(replica, timeout) for replica in chosen))
        replies = [reply for reply in replies if reply]
        statuses = {reply.status for reply in replies}
        if 200 in statuses and repeats_after is not None:
            await asyncio.sleep(repeats_after)
            repeats_after = None
        elif not caller.keyed or statuses & {200, 409}:
            return
        await asyncio.sleep(caller.resend_after if attempt < 5 else 10)
        for reply in replies:
            if reply.body.get("cause") == "unconfirmed":
                _answer_as_admin(cluster, checker, int(reply.body["id"], 16))


async def send(cluster, checker, number, caller, records, replica, timeout):
    """Returns the reply, or None if the caller gave up or the replica was killed."""

    async def request():
        options = {"hang_up_after": timeout, "x_request_id": f"caller-{number}", **caller.options}
        options["idempotency_key"] = f"key-{number}" if caller.keyed else None
        if replica.settings.format == "file":
            path = caller.prefixes[0] + (caller.name or "file")
            reply = await replica.put(path, ndjson(records), **options)
        else:
            body = [under(at, **each) for at, each in zip(caller.prefixes, records, strict=True)]
            reply = await replica.post(body, x_file_name=caller.name, **options)
        if replica.killed_at is None and reply.status:
            checker.note_reply(number, reply)
            return reply
        return None

    checker.attempts[number].append(now())
    task = cluster.spawn(replica, request())
    limit = LONGEST_WAIT if timeout is None else timeout + 0.01
    done, _ = await asyncio.wait([task, replica.gone], timeout=limit, return_when="FIRST_COMPLETED")
    assert done or timeout is not None, "a caller was left waiting"
    return task.result() if task.done() else None


def _answer_as_admin(cluster, checker, delivery):
    """Asks the partner about each file that the journal cannot decide."""
    key_life = cluster.replicas[0].runtime.journal.key_life
    for file in checker.files_awaiting_admin(delivery):
        arrived = checker.has_arrived(file)
        intent = json.loads(file["intent"] or "{}")
        path = intent["control_path"] if intent.get("has_landed") else file["path"]
        work = partial(decide, delivery=delivery, key_life=key_life, arrived=arrived, path=path)
        cluster.store.attempt(None, work, bool)
