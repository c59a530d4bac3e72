"""What the commands that call a running service share: options, the client, and the report."""

import argparse
import json
import os
import signal
from collections.abc import Callable
from contextlib import closing
from typing import Any
from urllib.parse import quote, urlsplit

from ..client.display import Advance, printable, progress_bar, warn
from ..client.http import ServiceClient, ServiceRequest, describe
from ..client.report import Report
from ..client.uploader import PutReport
from ..config.checks import check_header_value, check_url
from ..errors import ConfigError, SftpostError
from . import stop_signals

DAY = 86400
_DEFAULT_URL = "http://127.0.0.1:8080"


def add_service_arguments(parser: argparse.ArgumentParser) -> Callable[..., None]:
    """Returns the function that adds more options for the requests."""
    parser.add_argument("destination", metavar="DESTINATION", help="the destination's id")
    add = add_url_option(parser)
    retry = "how long a request is retried (default 300; 5 until one connection has succeeded)"
    add("--retry-for SECS", retry, number_in(float, 0, 7 * DAY))
    return add


def add_url_option(parser: argparse.ArgumentParser) -> Callable[..., None]:
    parser.epilog = "The token, if the service needs one, comes from SFTPOST_TOKEN."
    add = option_group(parser, "how requests are sent")
    address = f"the service's address (or SFTPOST_URL; default {_DEFAULT_URL})"
    add("--url", address, checked(check_url), default=os.environ.get("SFTPOST_URL") or _DEFAULT_URL)
    return add


def token_header() -> dict[str, str]:
    try:
        token = check_header_value(os.environ.get("SFTPOST_TOKEN", "").strip())
    except ValueError as error:
        raise ConfigError(f"SFTPOST_TOKEN {error}") from None
    return {"Authorization": f"Bearer {token}"} if token else {}


def in_url(text: str) -> str:
    return quote(text, safe="", errors="surrogateescape")


def service_client(
    arguments: argparse.Namespace, timeout: float | None, compression: str = "none", **more: str
) -> ServiceClient:
    """`more` holds further headers."""
    headers = {"X-Destination-Prefix": arguments.prefix, "X-Record-Type": arguments.record_type}
    given = {name: value for name, value in (headers | more).items() if value is not None}
    url, resource = urlsplit(arguments.url), f"destinations/{in_url(arguments.destination)}"
    return ServiceClient(
        url, resource, token_header() | given, timeout, arguments.retry_for, compression
    )


def ask(service: ServiceClient, request: ServiceRequest, member: str, kind: type = list) -> Any:
    """The response's body, which must have `member`, of the type `kind`."""
    response = service.send(request)
    if not response.is_success:
        error = ConfigError if response.status == 400 else SftpostError
        raise error(printable(describe(response)))
    try:
        answer = json.loads(response.body)
        if isinstance(answer[member], kind):
            return answer
    except (ValueError, LookupError, TypeError):
        pass
    raise SftpostError(f"{service.url.netloc} does not answer as sftpost does; check --url")


def run_and_report(
    service: ServiceClient,
    report: Report | PutReport,
    total_bytes: int | None,
    work: Callable[[Advance], None],
) -> int:
    """Runs `work` with a progress bar, until it ends or is interrupted. Returns the exit status."""
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)
    with closing(service), progress_bar(total_bytes, report.noun) as advance:
        work(advance)
        for number in stop_signals():  # a signal now must not make a success a failure
            signal.signal(number, signal.SIG_IGN)
    for line in report.summary():
        print(printable(line), flush=True)
    for line in report.warnings():
        warn(line)
    return 0 if report.is_success else 1


def option_group(parser: argparse.ArgumentParser, title: str) -> Callable[..., None]:
    """A function that adds an option, written as in `--wait SECS`, under `title` in --help."""
    group = parser.add_argument_group(title)

    def add(usage: str, text: str, convert: object = None, **more: Any) -> None:
        flag, _, metavar = usage.partition(" ")
        if convert:
            more |= {"type": convert, "metavar": metavar or None}
        group.add_argument(flag, help=text, **more)

    return add


def checked(convert: Callable[[str], object]) -> Callable[[str], object]:
    """Makes argparse print the error's message. Its own would repeat a value that may be secret."""

    def check(text: str) -> object:
        try:
            return convert(text)
        except (ValueError, SftpostError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return check


def number_in(parse: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := parse(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return value

    return number
