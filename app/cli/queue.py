"""`sftpost queue`."""

import argparse
import json
from collections.abc import Iterator
from contextlib import closing
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from ..client.display import aligned, printable
from ..client.http import ServiceClient, ServiceRequest
from ..errors import ConfigError, SftpostError
from .client import add_url_option, ask, in_url, token_header

_TITLES = ("DESTINATION", "DELIVERIES", "BYTES", "OLDEST", "NEXT RUN (UTC)", "CAUSE")
_TIMEOUT_SECS = 30
_STARTED = {
    "flush": "What is queued is being delivered",
    "release": "What was stranded is moving to the present address",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("destination", nargs="?", metavar="DESTINATION", help="only this one")
    parser.add_argument("--json", action="store_true", help="print JSON, as the API gives it")
    action = parser.add_mutually_exclusive_group().add_argument
    for name, text in (
        ("flush", "deliver what is queued now"),
        ("release", "send what was queued for an earlier host, user or directory to the new one"),
    ):
        action(
            f"--{name}",
            dest="action",
            action="store_const",
            const=name,
            help=f"as an admin, {text}",
        )
    add_url_option(parser)


def run(arguments: argparse.Namespace) -> int:
    name, action = arguments.destination, arguments.action
    if action and not name:
        raise ConfigError(f"--{action} needs the DESTINATION")
    resource = f"destinations/{in_url(name)}/{action}" if action else "queues"
    service = ServiceClient(
        urlsplit(arguments.url), resource, token_header(), _TIMEOUT_SECS, 0, "none"
    )
    with closing(service):
        if action:
            queues = [ask(service, ServiceRequest({}, [], "POST", ""), "destination", str)]
        else:
            every = ask(service, ServiceRequest({}, [], "GET", ""), "queues")["queues"]
            queues = [queue for queue in every if name in (None, queue["destination"])]
    if name and not queues:
        raise SftpostError(f"there is no queue for a destination {name!r} that this token may use")
    if arguments.json:
        print(json.dumps({"queues": queues}, indent=2))
    elif action:
        print(f"{_STARTED[action]}; `sftpost queue {name}` shows what is still queued.")
    else:
        print("\n".join(_table(queues)))
    return 0


def _table(queues: list[Any]) -> Iterator[str]:
    rows: list[list[object]] = [[*_TITLES]]
    for queue in queues:
        oldest = timedelta(seconds=round(queue["oldestSeconds"])) if queue["deliveries"] else None
        counts = (f"{queue[name]:,}" for name in ("deliveries", "bytes"))
        next_run = queue["nextRun"] and queue["nextRun"][:19]
        rows.append([queue["destination"], *counts, oldest, next_run, queue["cause"]])
    yield from aligned(rows) if queues else ["No destination has a queue."]
    for queue in filter(lambda queue: queue["detail"], queues):
        yield printable(f"{queue['destination']}: {queue['detail']}")
