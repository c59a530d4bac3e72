"""`sftpost deliveries`."""

import argparse
import json
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from urllib.parse import urlencode, urlsplit

from ..client.display import aligned, warn
from ..client.http import ServiceClient, ServiceRequest
from ..errors import ConfigError
from .client import DAY, add_url_option, ask, in_url, number_in, option_group, token_header

_FILTERS = ("destination", "key", "requestId", "path", "state", "since", "until", "before")
_COLUMNS = ("id", "received (utc)", "destination", "token", "key", "state", "records", "files")
_PAGE = 100
_LIMIT = 20
_TIMEOUT_SECS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", metavar="ID", help="show this delivery in full")
    parser.add_argument("--json", action="store_true", help="print JSON, as the API gives it")
    arrived = "as an admin, record whether the unconfirmed files of ID, or --path, arrived"
    action = parser.add_mutually_exclusive_group().add_argument
    action("--arrived", choices=("yes", "no"), help=arrived)
    action("--cancel", action="store_true", help="as an admin, remove ID from its queue for good")

    add = option_group(parser, "which deliveries are listed, newest first")
    add("--destination ID", "those to this destination", str)
    add("--key", "those with this Idempotency-Key")
    add("--request-id ID", "those with this X-Request-Id", str, dest="requestId")
    add("--path", "those in the file with this whole path")
    add("--state", "queued, landing, landed, failed, unconfirmed or cancelled")
    add("--since TIME", "received from then on, such as 2027-03-31T14:30 (UTC by default)", str)
    add("--until TIME", "received before then", str)
    add("--before ID", "older than this delivery", str)
    add("--limit N", f"at most so many (default {_LIMIT})", number_in(int, 1, 10**6))

    retry = "how long a request is retried (default 0)"
    add_url_option(parser)("--retry-for SECS", retry, number_in(float, 0, DAY), default=0)


def run(arguments: argparse.Namespace) -> int:
    filters = {name: value for name in _FILTERS if (value := vars(arguments)[name]) is not None}
    path = filters.pop("path", None) if arguments.arrived else None
    if arguments.id is not None and (filters or arguments.limit):
        raise ConfigError("give either an ID or filters")
    if arguments.id == "" or ((arguments.arrived or arguments.cancel) and arguments.id is None):
        raise ConfigError("give the delivery's ID")
    url, headers = urlsplit(arguments.url), token_header()
    service = ServiceClient(url, "deliveries", headers, _TIMEOUT_SECS, arguments.retry_for, "none")
    with closing(service):
        if arguments.id:
            answer = ask(service, _request_for(arguments, path), "files")
            lines = _details(answer)
        else:
            answer = {"deliveries": _list(service, filters, arguments.limit or _LIMIT)}
            lines = _table(answer["deliveries"])
    print(json.dumps(answer, indent=2) if arguments.json else "\n".join(lines))
    return 0


def _request_for(arguments: argparse.Namespace, path: str | None) -> ServiceRequest:
    delivery, arrived = arguments.id, arguments.arrived
    if not arrived:
        return ServiceRequest(
            {}, [], "DELETE" if arguments.cancel else "GET", f"/{in_url(delivery)}"
        )
    body = json.dumps({"arrived": arrived == "yes", "path": path}).encode()
    route = f"/{in_url(delivery)}/confirmation"
    return ServiceRequest({"Content-Type": "application/json"}, [body], "POST", route)


def _list(service: ServiceClient, filters: dict[str, str], limit: int) -> list[Any]:
    found: list[Any] = []
    while len(found) <= limit:  # one more shows whether the list was cut
        size = min(_PAGE, limit + 1 - len(found))
        after = {"before": found[-1]["id"]} if found else {}
        query = urlencode(filters | after | {"limit": size}, errors="surrogateescape")
        page = ask(service, ServiceRequest({}, [], "GET", "", query), "deliveries")["deliveries"]
        found += page
        if len(page) < size:
            return found
    warn(f"there are more; raise --limit, or add --before {found[limit - 1]['id']}")
    return found[:limit]


def _table(deliveries: list[Any]) -> Iterator[str]:
    rows: list[list[object]] = [[title.upper() for title in _COLUMNS]]
    for delivery in deliveries:
        paths = [file["path"] for file in delivery["files"]]
        files = f"{paths[0]} and {len(paths) - 1} more" if paths[1:] else "".join(paths) or None
        state = delivery["state"] + (f" ({delivery['cause']})" if delivery["cause"] else "")
        made = {"received (utc)": delivery["receivedAt"][:19], "state": state, "files": files}
        rows.append([(delivery | made)[name] for name in _COLUMNS])
    return aligned(rows) if deliveries else iter(["No delivery matches."])


def _details(delivery: Any) -> Iterator[str]:
    yield from aligned([[name, value] for name, value in delivery.items() if name != "files"])
    if files := delivery["files"]:
        yield ""
        yield from aligned([[*map(str.upper, files[0])], *([*file.values()] for file in files)])
