"""The command line of `sftpost send`."""

import argparse
import os
from collections.abc import Callable
from typing import Any, TypeVar

from ..client.inputs import FORMATS
from ..client.ranges import Ranges
from ..compression.endings import COMPRESSIONS
from ..config.charsets import codec_name
from ..config.urls import check_header_value, check_url
from ..decoding.csv.dialect import DELIMITERS, check_delimiter, delimiter_name
from ..errors import SftpostError
from ..units import GIB, KIB, MIB

T = TypeVar("T")

_DAY = 86400
_DEFAULT_URL = "http://127.0.0.1:8080"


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


def _group(parser: argparse.ArgumentParser, title: str) -> Callable[..., None]:
    """A function that adds an option, written as in `--wait SECS`, under `title` in --help."""
    group = parser.add_argument_group(title)

    def add(usage: str, text: str, convert: object = None, **more: Any) -> None:
        flag, _, metavar = usage.partition(" ")
        if convert:
            more |= {"type": convert, "metavar": metavar or None}
        group.add_argument(flag, help=text, **more)

    return add


def _checked(convert: Callable[[str], T]) -> Callable[[str], T]:
    """Makes argparse print the error's message. Its own would repeat a value that may be secret."""

    def check(text: str) -> T:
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
    from pydantic import TypeAdapter, ValidationError  # slow to load

    from ..config.types import Size

    try:
        size = TypeAdapter(Size).validate_python(text)
    except ValidationError:
        size = 0
    if not KIB <= size <= GIB:
        raise ValueError("must be a size from 1KiB to 1GiB")
    return size
