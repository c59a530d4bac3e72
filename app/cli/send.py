"""`sftpost send`."""

import argparse
import os
import signal
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any
from urllib.parse import urlsplit

from ..client.batch import Ranges
from ..client.display import printable, progress_bar, warn
from ..client.http import ServiceClient
from ..client.inputs import FORMATS, Input
from ..client.report import FileProgress, Report
from ..client.sender import Sender
from ..compression.endings import COMPRESSIONS
from ..config.checks import check_header_value, check_url, codec_name, parse_size
from ..decoding.csv.dialect import DELIMITERS, check_delimiter, delimiter_name
from ..errors import ConfigError, SftpostError
from ..units import GIB, KIB, MIB
from . import stop_signals

_DAY = 86400
_DEFAULT_URL = "http://127.0.0.1:8080"
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The token, if the service needs one, comes from SFTPOST_TOKEN."
    parser.add_argument("destination", metavar="DESTINATION", help="the destination's id")
    parser.add_argument("files", nargs="+", metavar="FILE", help="a file, or - for standard input")
    text, url = _checked(check_header_value), os.environ.get("SFTPOST_URL") or _DEFAULT_URL

    add = _group(parser, "how records land")
    add("--prefix", "what the paths start with, for records that carry no prefix", text)
    add("--record-type TYPE", "sent as X-Record-Type, which keeps types of record apart", text)
    add("--whole", "send each file as one batch, for filePerBatch", action="store_true")
    add("--file-name NAME", "the landed file's name; {name} is the input's; implies --whole", text)
    wait = "how long a batch may wait for others, for fewer and larger files (default 0)"
    add("--wait SECS", wait, _number(float, 0, 3600), default=0)

    add = _group(parser, "how files are read")
    add("--format", "by default from the file's name; json for standard input", choices=FORMATS)
    codecs = [*COMPRESSIONS.values(), "none"]
    add("--unpack", "the files' compression; by default from the name", choices=codecs)
    add("--charset", "the files' character set (default utf-8)", _checked(codec_name))
    add("--delimiter", f"of CSV: the characters, or {', '.join(DELIMITERS)}", _checked(_delimiter))
    add("--no-header", "the first CSV row is a record", action="store_true")
    add("--no-quotes", "quotes in CSV are ordinary characters", action="store_true")
    add("--quotes", "a quoted cell may span lines that look like rows", action="store_true")
    add("--skip-lines N", "how many lines come before the CSV header", _number(int, 0, 10**6))
    only = "send only these lines (or records of a JSON array), such as 501-900,2001-"
    add("--only RANGES", only, _checked(Ranges.parse))

    add = _group(parser, "how batches are posted")
    address = f"the service's address (or SFTPOST_URL; default {_DEFAULT_URL})"
    add("--url", address, _checked(check_url), default=url)
    add("--batch-size SIZE", "from 1KiB to 1GiB (default 8MiB)", _checked(_size), default=8 * MIB)
    parallel = "how many batches are posted at once; 1 keeps their order (default 4)"
    add("--parallel N", parallel, _number(int, 1, 64), default=4)
    compress = "compress requests, not the landed files (default zstd; none to localhost)"
    add("--compress", compress, choices=["zstd", "gzip", "none"])
    retry = "how long a batch is retried (default 300; 5 until one connection has succeeded)"
    add("--retry-for SECS", retry, _number(float, 0, 7 * _DAY))
    timeout = "how long the service may be silent, on top of --wait (default 120)"
    add("--timeout SECS", timeout, _number(float, 0.1, _DAY), default=120)


def run(arguments: argparse.Namespace) -> int:
    inputs = _inputs(arguments)
    file_name = arguments.file_name
    whole = arguments.whole or file_name is not None
    if arguments.only and (whole or len(inputs) > 1):
        raise ConfigError("--only takes one file, and neither --whole nor --file-name")
    if file_name is not None:
        _check_names(file_name, inputs)
    report = Report([FileProgress(source, arguments.only or Ranges()) for source in inputs])
    sizes = [source.size for source in inputs]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    for number in stop_signals():
        signal.signal(number, signal.default_int_handler)
    with closing(_service(arguments)) as service, progress_bar(total) as advance:
        batch_bytes, parallel = arguments.batch_size, arguments.parallel
        Sender(service, report, advance, batch_bytes, parallel, whole, file_name).run()
        for number in stop_signals():  # a signal now must not make a success a failure
            signal.signal(number, signal.SIG_IGN)
    for line in report.summary():
        print(printable(line), flush=True)
    for line in report.warnings():
        warn(line)
    return 1 if report.errors else 0


def _inputs(arguments: argparse.Namespace) -> list[Input]:
    csv = {
        "delimiter": arguments.delimiter,
        "header": arguments.no_header and "absent",
        "quoted": "false" if arguments.no_quotes else arguments.quotes and "true",
        "skiplines": arguments.skip_lines,
    }
    given = {name: str(value) for name, value in csv.items() if value}
    how_to_read = arguments.format, arguments.unpack, arguments.charset, given
    return [Input(name, *how_to_read) for name in arguments.files]


def _check_names(template: str, inputs: list[Input]) -> None:
    try:
        names = {check_header_value(template.replace("{name}", s.name)) for s in inputs}
    except ValueError as error:
        raise ConfigError(f"--file-name, with the file's name filled in, {error}") from None
    if len(names) < len(inputs):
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
    url = urlsplit(arguments.url)
    return ServiceClient(
        url,
        arguments.destination,
        {name: value for name, value in headers.items() if value is not None},
        timeout=arguments.timeout + arguments.wait,
        retry_for=arguments.retry_for,
        compression=arguments.compress or ("none" if url.hostname in _LOOPBACK else "zstd"),
    )


def _group(parser: argparse.ArgumentParser, title: str) -> Callable[..., None]:
    """A function that adds an option, written as in `--wait SECS`, under `title` in --help."""
    group = parser.add_argument_group(title)

    def add(usage: str, text: str, convert: object = None, **more: Any) -> None:
        flag, _, metavar = usage.partition(" ")
        if convert:
            more |= {"type": convert, "metavar": metavar or None}
        group.add_argument(flag, help=text, **more)

    return add


def _checked(convert: Callable[[str], object]) -> Callable[[str], object]:
    """Makes argparse print the error's message. Its own would repeat a value that may be secret."""

    def check(text: str) -> object:
        try:
            return convert(text)
        except (ValueError, SftpostError) as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return check


def _number(parse: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := parse(text)) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return value

    return number


def _delimiter(text: str) -> str:
    """The delimiter, spelled as in a Content-Type parameter."""
    delimiter = delimiter_name(check_delimiter(text))
    if not delimiter.isascii():
        raise ValueError("must be below U+10000, as a header has to carry it")
    return delimiter


def _size(text: str) -> int:
    with suppress(ValueError):
        if KIB <= (size := parse_size(text)) <= GIB:
            return size
    raise ValueError("must be a size from 1KiB to 1GiB")
