"""`sftpost send`."""

import argparse
from contextlib import suppress
from urllib.parse import urlsplit

from ..client.batch import Ranges
from ..client.inputs import FORMATS, Input
from ..client.report import FileProgress, Report
from ..client.sender import Sender
from ..compression.endings import COMPRESSIONS
from ..config.checks import check_header_value, codec_name, parse_size
from ..decoding.csv.dialect import DELIMITERS, check_delimiter, delimiter_name
from ..errors import ConfigError
from ..units import GIB, KIB, MIB
from .client import (
    DAY,
    add_service_arguments,
    checked,
    number_in,
    option_group,
    run_and_report,
    service_client,
)

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_service_arguments(parser)
    parser.add_argument("files", nargs="+", metavar="FILE", help="a file, or - for standard input")
    add("--batch-size SIZE", "from 1KiB to 1GiB (default 8MiB)", checked(_size), default=8 * MIB)
    parallel = "how many batches are posted at once; 1 keeps their order (default 4; 1 to a queue)"
    add("--parallel N", parallel, number_in(int, 1, 64))
    compress = "compress requests, not the landed files (default zstd; none to localhost)"
    add("--compress", compress, choices=["zstd", "gzip", "none"])
    timeout = "how long the service may be silent, on top of --wait (default 120)"
    add("--timeout SECS", timeout, number_in(float, 0.1, DAY), default=120)

    add = option_group(parser, "how records land")
    text = checked(check_header_value)
    add("--prefix", "what the paths start with, for records that carry no prefix", text)
    add("--record-type TYPE", "sent as X-Record-Type, which keeps types of record apart", text)
    add("--whole", "send each file as one batch, for filePerBatch", action="store_true")
    add("--file-name NAME", "the landed file's name; {name} is the input's; implies --whole", text)
    wait = "how long a batch may wait for others, for fewer and larger files (default 0)"
    add("--wait SECS", wait, number_in(float, 0, 3600), default=0)

    add = option_group(parser, "how files are read")
    add("--format", "by default from the file's name; json for standard input", choices=FORMATS)
    codecs = [*COMPRESSIONS.values(), "none"]
    add("--unpack", "the files' compression; by default from the name", choices=codecs)
    add("--charset", "the files' character set (default utf-8)", checked(codec_name))
    add("--delimiter", f"of CSV: the characters, or {', '.join(DELIMITERS)}", checked(_delimiter))
    add("--no-header", "the first CSV row is a record", action="store_true")
    add("--no-quotes", "quotes in CSV are ordinary characters", action="store_true")
    add("--quotes", "a quoted cell may span lines that look like rows", action="store_true")
    add("--skip-lines N", "how many lines come before the CSV header", number_in(int, 0, 10**6))
    only = "send only these lines (or records of a JSON array), such as 501-900,2001-"
    add("--only RANGES", only, checked(Ranges.parse))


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
    is_local = urlsplit(arguments.url).hostname in _LOOPBACK
    compression = arguments.compress or ("none" if is_local else "zstd")
    wait = f"wait={arguments.wait:.3f}".rstrip("0").rstrip(".")
    service = service_client(
        arguments, arguments.timeout + arguments.wait, compression, Prefer=wait
    )
    options = arguments.batch_size, arguments.parallel, whole, file_name
    return run_and_report(
        service, report, total, lambda advance: Sender(service, report, advance, *options).run()
    )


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
