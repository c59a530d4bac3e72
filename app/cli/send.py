"""`sftpost send`."""

import argparse
import os
import signal
from contextlib import closing

from ..client.display import Display, display_for, printable
from ..client.http import ServiceClient
from ..client.inputs import Input, InputFormat
from ..client.ranges import Ranges
from ..client.report import FileProgress, Report
from ..client.sender import Sender, SendOptions
from ..config.urls import check_header_value
from ..errors import ConfigError
from . import options
from .send_options import add_arguments

__all__ = ["add_arguments", "run"]

_LOOPBACK = ("127.0.0.1", "::1", "localhost")


def run(arguments: argparse.Namespace) -> int:
    inputs = _inputs(arguments)
    whole = arguments.whole or arguments.file_name is not None
    if arguments.only and (whole or len(inputs) > 1):
        raise ConfigError("--only takes one file, and neither --whole nor --file-name")
    _check_names(arguments.file_name, inputs)
    send_options = SendOptions(arguments.batch_size, arguments.parallel, whole, arguments.file_name)
    report = Report([FileProgress(source, arguments.only or Ranges()) for source in inputs])
    sizes = [source.size for source in inputs]
    total = None if None in sizes else sum(size or 0 for size in sizes)
    for number in options.stop_signals():
        signal.signal(number, signal.default_int_handler)
    with closing(_service(arguments)) as service, display_for(total) as display:
        Sender(service, send_options, report, display).run()
        for number in options.stop_signals():  # a signal now must not make a success a failure
            signal.signal(number, signal.SIG_IGN)
    for line in report.summary():
        print(printable(line), flush=True)
    for line in report.warnings():
        Display().warn(line)
    return 1 if report.errors else 0


def _inputs(arguments: argparse.Namespace) -> list[Input]:
    csv = {
        "delimiter": arguments.delimiter,
        "header": arguments.no_header and "absent",
        "quoted": "false" if arguments.no_quotes else arguments.quotes and "true",
        "skiplines": arguments.skip_lines,
    }
    given = {name: str(value) for name, value in csv.items() if value}
    input_format = InputFormat(arguments.format, arguments.unpack, arguments.charset, given)
    return [Input(name, input_format) for name in arguments.files]


def _check_names(template: str | None, inputs: list[Input]) -> None:
    if template is None:
        return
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
    return ServiceClient(
        arguments.url,
        arguments.destination,
        {name: value for name, value in headers.items() if value is not None},
        timeout=arguments.timeout + arguments.wait,
        retry_for=arguments.retry_for,
        compression=arguments.compress
        or ("none" if arguments.url.hostname in _LOOPBACK else "zstd"),
    )
