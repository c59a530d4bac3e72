"""`sftpost send`."""

import argparse
import os
import signal
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from ..client.batch import MIB
from ..client.display import Display, display_for, printable
from ..client.http import ServiceClient
from ..client.inputs import FORMATS, Input, InputFormat
from ..client.ranges import Ranges
from ..client.report import FileProgress, Report
from ..client.sender import Plan, Sender
from ..compression.endings import COMPRESSIONS
from ..config.charsets import codec_name
from ..config.urls import check_header_value, check_url
from ..decoding.csv.dialect import DELIMITERS, check_delimiter, delimiter_name
from ..errors import ConfigError, SftpostError
from . import options

T = TypeVar("T")

_LOOPBACK = ("127.0.0.1", "::1", "localhost")
_DAY = 86400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The token, if the service needs one, comes from SFTPOST_TOKEN."
    parser.add_argument("destination", metavar="DESTINATION", help="the destination's id")
    parser.add_argument("files", nargs="+", metavar="FILE", help="- is standard input")
    parser.add_argument(
        "--url",
        type=_checked(check_url),
        default=os.environ.get("SFTPOST_URL") or "http://127.0.0.1:8080",
        help="the service (or SFTPOST_URL; default http://127.0.0.1:8080)",
    )
    _add_landing(parser.add_argument_group("landing").add_argument)
    _add_reading(parser.add_argument_group("reading").add_argument)
    _add_posting(parser.add_argument_group("posting").add_argument)


def _add_landing(add: Callable[..., object]) -> None:
    text = _checked(check_header_value)
    add("--prefix", type=text, help="the prefix of records that carry none")
    add("--record-type", type=text, metavar="TYPE", help="keeps kinds of record apart")
    add("--whole", action="store_true", help="send each file as one batch, for filePerBatch")
    add(
        "--file-name",
        type=text,
        metavar="NAME",
        help="the landed file's name, where {name} is the input's; implies --whole",
    )
    add(
        "--wait",
        type=_number(float, 0, 3600),
        default=0,
        metavar="SECS",
        help="how long a batch may wait for company, for fewer and larger files (default 0)",
    )


def _add_reading(add: Callable[..., object]) -> None:
    add("--format", choices=FORMATS, help="default: by the file's name; json for standard input")
    add("--unpack", choices=[*COMPRESSIONS.values(), "none"], help="default: by the file's name")
    add("--charset", type=_checked(codec_name), help="default utf-8")
    add("--delimiter", type=_checked(_delimiter), help=f"or one of {', '.join(DELIMITERS)}")
    add("--no-header", action="store_true", help="the first CSV row is a record")
    add("--no-quotes", action="store_true", help="quotes in CSV are ordinary characters")
    add("--quotes", action="store_true", help="a quoted cell may span lines that look like rows")
    add("--skip-lines", type=_number(int, 0, 10**6), metavar="N", help="lines above the CSV header")
    add(
        "--only",
        type=_checked(Ranges.parse),
        metavar="RANGES",
        help="send only these lines (records of a JSON array), such as 501-900,2001-",
    )


def _add_posting(add: Callable[..., object]) -> None:
    add("--batch-size", type=_checked(_size), default=8 * MIB, metavar="SIZE", help="default 8MiB")
    add(
        "--parallel",
        type=_number(int, 1, 64),
        default=4,
        metavar="N",
        help="batches on their way at once; 1 keeps their order (default 4)",
    )
    add(
        "--compress",
        choices=["zstd", "gzip", "none"],
        help="on the way to the service (default zstd; none to this machine)",
    )
    add(
        "--retry-for",
        type=_number(float, 0, 7 * _DAY),
        metavar="SECS",
        help="how long a batch is tried again (default 300; 5 until a first connection)",
    )
    add(
        "--timeout",
        type=_number(float, 0.1, _DAY),
        default=120,
        metavar="SECS",
        help="how long the service may be silent, on top of --wait (default 120)",
    )


def run(arguments: argparse.Namespace) -> int:
    sources = _inputs(arguments)
    whole = arguments.whole or arguments.file_name is not None
    if arguments.only and (whole or len(sources) > 1):
        raise ConfigError("--only takes one file, and neither --whole nor --file-name")
    _check_names(arguments.file_name, sources)
    plan = Plan(arguments.batch_size, arguments.parallel, whole, arguments.file_name)
    tally = Report([FileProgress(source, arguments.only or Ranges()) for source in sources])
    sizes = [source.size for source in sources]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    for number in options.stop_signals():
        signal.signal(number, signal.default_int_handler)
    with closing(_service(arguments)) as service, display_for(total) as display:
        Sender(service, plan, tally, display).run()
        for number in options.stop_signals():  # too late to change the outcome
            signal.signal(number, signal.SIG_IGN)
    for line in tally.summary():
        print(printable(line), flush=True)
    for line in tally.warnings():
        Display().warn(line)
    return 1 if tally.faults else 0


def _inputs(arguments: argparse.Namespace) -> list[Input]:
    csv = {
        "delimiter": arguments.delimiter,
        "header": arguments.no_header and "absent",
        "quoted": "false" if arguments.no_quotes else arguments.quotes and "true",
        "skiplines": arguments.skip_lines,
    }
    given = {name: str(value) for name, value in csv.items() if value}
    reading = InputFormat(arguments.format, arguments.unpack, arguments.charset, given)
    return [Input(name, reading) for name in arguments.files]


def _check_names(template: str | None, sources: list[Input]) -> None:
    if template is None:
        return
    try:
        names = {check_header_value(template.replace("{name}", s.name)) for s in sources}
    except ValueError as error:
        raise ConfigError(f"--file-name, with the file's name filled in, {error}") from None
    if len(names) < len(sources):
        raise ConfigError("--file-name gives several files one name; put {name} in it")


def _service(arguments: argparse.Namespace) -> ServiceClient:
    try:
        token = check_header_value(os.environ.get("SFTPOST_TOKEN", "").strip())
    except ValueError as error:
        raise ConfigError(f"SFTPOST_TOKEN {error}") from None
    headers = {
        "Authorization": f"Bearer {token}" if token else None,
        "Prefer": f"wait={arguments.wait:.3f}".rstrip("0").rstrip("."),
        "X-Destination-Prefix": arguments.prefix,
        "X-Record-Type": arguments.record_type,
    }
    return ServiceClient(
        arguments.url,
        arguments.destination,
        {name: value for name, value in headers.items() if value is not None},
        timeout=arguments.timeout + arguments.wait,
        retry_for=arguments.retry_for,
        compression=arguments.compress
        or ("none" if arguments.url.hostname in _LOOPBACK else "zstd"),
    )


def _checked(convert: Callable[[str], T]) -> Callable[[str], T]:
    """Has argparse give our reason, rather than repeat a value that may be secret."""

    def check(text: str) -> T:
        try:
            return convert(text)
        except (ValueError, SftpostError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return check


def _number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := kind(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return value

    return number


def _delimiter(text: str) -> str:
    """As a Content-Type parameter spells it."""
    delimiter = delimiter_name(check_delimiter(text))
    if not delimiter.isascii():
        raise ValueError("must be below U+10000, as a header has to carry it")
    return delimiter


def _size(text: str) -> int:
    from pydantic import TypeAdapter, ValidationError  # slow to load

    from ..config.types import Size
    from ..units import GIB, KIB

    try:
        size = TypeAdapter(Size).validate_python(text)
    except ValidationError:
        size = 0
    if not KIB <= size <= GIB:
        raise ValueError("must be a size from 1KiB to 1GiB")
    return size
