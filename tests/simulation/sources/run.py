"""Runs one schedule with a source, until the partner has finished and nothing moves any more."""

import asyncio

from tests.simulation.disk import EPOCH
from tests.simulation.sources.checker import SourceChecker
from tests.simulation.sources.machine import Machine
from tests.simulation.sources.partner import LONGEST_WAIT, Partner
from tests.simulation.tier.run import run_on_tier
from tests.simulation.virtual_time import now

_WORK = {"download", "claim", "store", "intent", "outcome", "move", "delete"}


def play_source(schedule):
    """Raises `AssertionError` if a guarantee is broken. Returns the `SourceChecker`."""
    return run_on_tier(schedule, SourceChecker, _play, new_cluster=Machine)


async def _play(machine, checker, schedule):
    requests = asyncio.create_task(_request_runs(machine, schedule))
    try:
        await Partner(machine, schedule, checker.uploads, checker.has_arrived).act()
        await _wait_until_calm(machine, checker, schedule)
        machine.strikes = machine.server.faults = machine.partner_server.faults = []
        if schedule.last_restart:
            machine.strike_all(*schedule.last_restart)
            await _wait_until_calm(machine, checker, schedule)
    finally:
        requests.cancel()
    checker.check_end()


async def _request_runs(machine, schedule):
    """In mode `once`, a scheduler asks for runs, which work as those of `sftpost pull` do."""

    async def request(source):
        source.request_run()

    while schedule.source.get("mode") == "once":
        await asyncio.sleep(
            max(schedule.source["pollIntervalSecs"], machine.last_trouble() - now())
        )
        if machine.source:
            machine.spawn(machine.replicas[0], request(machine.source))


async def _wait_until_calm(machine, checker, schedule):
    """Until all has arrived, and the source has had time to read any file again."""
    quiet_secs = schedule.source["minimumAgeSecs"] + 2 * schedule.source["pollIntervalSecs"]
    started, was_calm = now(), False
    while True:
        calm = max(started, machine.last_trouble())
        if now() > calm + LONGEST_WAIT:
            checker.check_end()
            raise AssertionError("the source never came to rest")
        await asyncio.sleep(max(1, calm - now()))
        steps = (moment for moment, step in reversed(machine.steps) if step in _WORK)
        source, last_work = machine.source, max(calm, next(steps, 0))
        has_polled = source and (source.status.last_poll or 0) > EPOCH + last_work + quiet_secs
        is_idle = has_polled and not (source.pending_bytes or machine.is_busy())
        if is_idle and was_calm:  # twice, as `afterRead` comes a moment after the listing
            return
        was_calm = is_idle and checker.has_arrived()
