"""`sftpost check`."""

import argparse
import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from ..destination.factory import check_destination
from ..errors import SftpostError
from ..runtime import load_config
from ..sources.inspection import check_source
from ..tasks import TaskSet
from . import add_config_option

_MAX_PARALLEL = 4  # OpenSSH starts to drop connections when ten are authenticating

Check = Callable[[], Awaitable[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    parser.add_argument("--offline", action="store_true", help="only validate the configuration")


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments.config)
    print(f"ok    configuration {arguments.config}", flush=True)
    checks = {f"destination {s.id}": partial(check_destination, s) for s in config.destinations}
    checks |= {f"source {s.id}": partial(check_source, s) for s in config.sources}
    return 0 if arguments.offline or asyncio.run(_report(checks)) else 1


async def _report(checks: Mapping[str, Check]) -> bool:
    """Prints a line for each check, in the file's order, and says whether all passed."""
    slots, tasks = asyncio.Semaphore(_MAX_PARALLEL), TaskSet()

    async def outcome(name: str, check: Check) -> tuple[bool, str]:
        try:
            async with slots:
                return True, f"ok    {name}: {await check()}"
        except SftpostError as error:
            return False, f"FAIL  {name}: {error}"

    all_passed = True
    try:
        for task in [tasks.start(outcome(*entry)) for entry in checks.items()]:
            passed, line = await task
            all_passed &= passed
            # Blank out control characters, with which a server could steer the terminal.
            print("".join(c if c.isprintable() else " " for c in line), flush=True)
    finally:
        await tasks.cancel_and_wait()
    return all_passed
