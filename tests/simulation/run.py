"""Runs one schedule and checks the guarantees during and after it."""

import asyncio
import random

from tests.simulation.checker import GuaranteeChecker
from tests.simulation.server import Server
from tests.simulation.virtual_time import on_virtual_time
from tests.simulation.world import World, under

_SETTLE_SECS = 900
_SWEEP_SECS = 4 * 3600


@on_virtual_time
async def play(schedule):
    """Raises `AssertionError` if a guarantee is broken. Returns the `GuaranteeChecker`."""
    random.seed(schedule.seed)
    loop = asyncio.get_running_loop()
    server = Server()
    vars(server).update(schedule.server, faults=schedule.faults)
    server.folders["/tmp"] = 0
    for moment, event in schedule.events:
        loop.call_at(moment, getattr(server, event))
    top = {"shutdownSecs": schedule.shutdown_secs}
    async with World(server, top=top, shrink=schedule.shrink, **schedule.settings) as world:
        checker = GuaranteeChecker(world, schedule)
        parts = [_run_client(world, checker, *numbered) for numbered in enumerate(schedule.clients)]
        if schedule.shutdown_at is not None:
            parts.append(_shut_down(world, schedule))
        await asyncio.gather(*parts)
        await asyncio.sleep(_SETTLE_SECS)
        if schedule.shutdown_at is None:
            checker.check_that_all_has_settled()
            checker.check_that_it_has_recovered()
            server.faults = []
            server.disconnect()
            await asyncio.sleep(_SWEEP_SECS)
            checker.check_that_nothing_is_left()
        checker.check_files()
        checker.check_metrics()
    return checker


async def _shut_down(world, schedule):
    await asyncio.sleep(schedule.shutdown_at)
    async with asyncio.timeout(schedule.shutdown_secs + 0.1):
        await world.runtime.shut_down()


async def _run_client(world, checker, number, client):
    rng = random.Random(number)
    records = [
        under(prefix, batch=number, n=n, padding=rng.randbytes(client.padding // 2).hex())
        for n, prefix in enumerate(client.prefixes)
    ]

    async def post(hang_up_after):
        checker.sender.set(number)
        reply = await world.post(records, hang_up_after=hang_up_after, **client.options)
        checker.check_reply(records, reply)
        return reply.status

    await asyncio.sleep(client.start)
    for hang_up_after in client.disconnects:
        statuses = await asyncio.gather(post(hang_up_after), *([post(None)] if client.twin else []))
        if {200, 409} & set(statuses):
            return
        await asyncio.sleep(client.resend_after)
