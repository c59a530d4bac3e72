"""`sftpost check`."""

import argparse
import asyncio
import sys
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path

from ..config.destination import AnyDestination
from ..decoding.registry import BY_ENDING, BY_NAME
from ..destination.example import Sample
from ..destination.factory import check_destination
from ..errors import ConfigError, SftpostError
from ..journal.stores import check_journal
from ..runtime import load_config
from ..sources.hosted.hosting import describe_server
from ..sources.inspection import check_source
from ..tasks import TaskSet
from . import add_config_option
from .example import example_lines

_MAX_PARALLEL = 4  # OpenSSH starts to drop connections when ten are authenticating
_MAX_LINES = 10
_MAX_CHARACTERS = 160
_MAX_EXAMPLES = 10  # with more destinations, each shows only its path

Check = Callable[[], Awaitable[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    parser.add_argument("--offline", action="store_true", help="connect to no server")
    parser.add_argument(
        "--destination", metavar="ID", help="check only this one, with a longer example"
    )
    parser.add_argument(
        "--sample", type=Path, metavar="FILE", help="make the examples from this file's records"
    )


def run(arguments: argparse.Namespace) -> int:
    config, only = load_config(arguments.config), arguments.destination
    destinations = [each for each in config.destinations if only in (None, each.id)]
    if only is not None and not destinations:
        known = ", ".join(each.id for each in config.destinations)
        raise ConfigError(f"--destination: there is no destination {only!r}; there are: {known}")
    sample = arguments.sample and _read_sample(arguments.sample, config.max_body_bytes)
    print(f"ok    configuration {arguments.config}", flush=True)
    asyncio.run(_show_examples(destinations, sample, in_full=bool(only)))
    checks: dict[str, Check] = {"journal": partial(check_journal, config)}
    checks |= {f"destination {s.id}": partial(check_destination, s) for s in destinations}
    if not only and any(source.type == "hosted" for source in config.sources):
        checks["server"] = partial(asyncio.to_thread, describe_server, config)
    checks |= {f"source {s.id}": partial(check_source, s) for s in config.sources if not only}
    return 0 if arguments.offline or asyncio.run(_report(checks)) else 1


def _read_sample(path: Path, limit: int) -> Sample:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    if len(data) > limit:
        raise ConfigError(f"{path}: is larger than maxBodyBytes; use a smaller sample")
    decoder = BY_ENDING.get(path.suffix.lower(), BY_NAME["json"])
    return Sample(path.name, decoder.media_types[0], data)


async def _show_examples(
    destinations: list[AnyDestination], sample: Sample | None, *, in_full: bool
) -> None:
    """They come before the checks, so that no FAIL is lost among them."""
    on_servers = [settings for settings in destinations if settings.type != "http"]
    for settings in on_servers:
        heading, *rows = await example_lines(settings, sample, _MAX_LINES * (10 if in_full else 1))
        if rows and len(on_servers) > _MAX_EXAMPLES:
            heading, rows = f"{heading}: {rows[0].split(maxsplit=1)[1]}", []
        _print(heading)
        for row in rows:
            cut = f"{row[:_MAX_CHARACTERS]}... (--destination {settings.id} shows all)"
            _print(row if in_full else min(row, cut, key=len))
    if len(on_servers) > _MAX_EXAMPLES:
        _print("--destination ID shows a whole example")


def _print(line: str) -> None:
    encoding = sys.stdout.encoding
    print(f"      {line}".encode(encoding, "backslashreplace").decode(encoding), flush=True)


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
