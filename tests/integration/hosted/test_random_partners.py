"""Seeded runs of a partner that does everything at once, through outages and restarts."""

import asyncio
import random
from contextlib import suppress

import asyncssh
import pytest

from tests.integration.sources.rig import until
from tests.support.hosted import lines, put

NAMES = ["a", "b", "d/a", "d/b"]
ACTIONS = ["keep", "delete", {"moveTo": "done"}]


async def step(rig, rng, sftp, number, finished):
    name, other = rng.choice(NAMES), rng.choice(NAMES)
    match rng.choice(["put", "put", "temporary", "rename", "remove", "break", "outage", "wait"]):
        case "put":
            await put(sftp, name, lines(number))
            finished.append(number)
        case "temporary":
            await put(sftp, "x.part", lines(number))
            await sftp.posix_rename("x.part", name)
            finished.append(number)
        case "rename":
            with suppress(asyncssh.SFTPNoSuchFile):
                await sftp.posix_rename(name, other)
        case "remove":
            with suppress(asyncssh.SFTPNoSuchFile):
                await sftp.remove(name)
        case "break":
            await (await sftp.open(name, "wb")).write(lines(number))
        case "outage":
            rig.is_down = rng.random() < 0.3
        case "wait":
            await asyncio.sleep(rng.random() / 20)


@pytest.mark.parametrize("seed", range(3))
async def test_each_finished_upload_arrives_once_and_no_other(rig, seed):
    rng, settings, finished = random.Random(seed), {"afterRead": ACTIONS[seed % 3]}, []

    for start in range(0, 90, 30):
        await rig.start(**settings)
        async with rig.session() as sftp:
            await sftp.makedirs("d", exist_ok=True)
            for number in range(start, start + 30):
                await step(rig, rng, sftp, number, finished)
    rig.is_down = False
    await until(lambda: set(rig.numbers) >= set(finished))
    assert sorted(await rig.settle()) == finished
    await until(lambda: not (rig.store.hidden or rig.store.open_uploads))
    stored = (rig.store.index.folder / "files").iterdir()
    assert rig.store.used_bytes == sum(path.stat().st_size for path in stored)
