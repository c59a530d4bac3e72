"""`sftpost check`."""

import argparse
import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from ..config.root import Config
from ..delivery.sftp.check import probe as probe_destination
from ..errors import SftpostError
from ..runtime.lifecycle import load_config
from ..sources.check import check_source
from . import options

_AT_ONCE = 4  # OpenSSH starts dropping connections when ten are signing in

Probe = Callable[[], Awaitable[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument("--offline", action="store_true", help="connect to no server")


def run(arguments: argparse.Namespace) -> int:
    probes = _probes(load_config(arguments.config))
    print(f"ok    configuration {arguments.config}", flush=True)
    return 0 if arguments.offline or asyncio.run(_report(probes)) else 1


def _probes(config: Config) -> dict[str, Probe]:
    probes: dict[str, Probe] = {}
    probes |= {f"destination {s.id}": partial(probe_destination, s) for s in config.destinations}
    probes |= {f"source {s.id}": partial(check_source, s) for s in config.sources}
    return probes


async def _report(probes: dict[str, Probe]) -> bool:
    """Prints a line for each, in the file's order, and says whether all passed."""
    turn = asyncio.Semaphore(_AT_ONCE)

    async def verdict(name: str, probe: Probe) -> tuple[bool, str]:
        try:
            async with turn:
                return True, f"ok    {name}: {await probe()}"
        except SftpostError as error:
            return False, f"FAIL  {name}: {error}"

    all_passed = True
    for task in [asyncio.create_task(verdict(*entry)) for entry in probes.items()]:
        passed, line = await task
        all_passed &= passed
        # A server's words must not steer the terminal.
        print("".join(c if c.isprintable() else " " for c in line), flush=True)
    return all_passed
