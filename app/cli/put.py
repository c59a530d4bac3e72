"""`sftpost put`."""

import argparse

from ..client.local_files import Selection
from ..client.uploader import FileSender, PutReport
from ..config.checks import check_header_value
from .client import (
    DAY,
    add_service_arguments,
    checked,
    number_in,
    option_group,
    run_and_report,
    service_client,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_service_arguments(parser)
    paths = "a file, a folder, FOLDER/. for its contents, or - for standard input"
    parser.add_argument("paths", nargs="+", metavar="PATH", help=paths)
    parallel = "how many files are sent at once; 1 keeps their order (default 8)"
    add("--parallel N", parallel, number_in(int, 1, 64), default=8)
    timeout = "how long the service may be silent (default: as long as the connection is alive)"
    add("--timeout SECS", timeout, number_in(float, 0.1, DAY))

    add, text = option_group(parser, "how files land"), checked(check_header_value)
    add("--name", "the path for standard input, or another for the only PATH")
    add("--prefix", "what the paths start with, such as out/; replaces the destination's", text)
    add("--record-type TYPE", "sent as X-Record-Type, for {recordType} in templates", text)


def run(arguments: argparse.Namespace) -> int:
    service = service_client(arguments, arguments.timeout)
    report = PutReport(Selection(arguments.paths, arguments.name))
    sizes = [file.size for file in report.selection.files]
    total = None if "-" in arguments.paths else sum(sizes)
    return run_and_report(
        service,
        report,
        total,
        lambda advance: FileSender(service, report, advance, arguments.parallel).run(),
    )
