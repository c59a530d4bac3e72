"""`make bench`: prints each suite as a Markdown table."""

import argparse
import resource

import pytest

from tests.benchmarks import (
    hosted,
    journal,
    layouts,
    matrix,
    queues,
    relays,
    scaling,
    targets,
    whole_files,
)
from tests.benchmarks.rig import start_rig

COMPARED = [
    *(targets.gateway, targets.tables, targets.distance, targets.sources, layouts.layouts),
    *(whole_files.large_file, whole_files.several_files, whole_files.small_files),
    *(whole_files.put_command, relays.relay, hosted.hosted_upload),
]
ALONE = [
    *(matrix.inputs, matrix.compressions, matrix.batches, matrix.features, matrix.command_line),
    *(scaling.growth, scaling.responsiveness, journal.keys, journal.journal_size),
    *(queues.queueing, queues.queued_day, relays.relay_routes),
]
SUITES = {suite.__name__: suite for suite in COMPARED + ALONE}


def main():
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=",
        epilog="\n".join(f"{name:15} {suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", help="by default, all")
    parser.add_argument("--seconds", type=int, default=5, help="the length of each run of wrk")
    size = "the size of a large whole file or queued day; there are 4 small files for each MB"
    parser.add_argument("--megabytes", type=int, default=1000, help=size)
    parser.add_argument("--deliveries", type=int, default=10**7, help="for journal_size")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"no suite {unknown.pop()}; there are {', '.join(SUITES)}")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with start_rig(arguments.seconds, arguments.megabytes, arguments.deliveries) as rig:
        for name in arguments.suites or SUITES:
            print_table(SUITES[name], rig)


def print_table(suite, rig):
    rows = suite(rig)
    header = targets.HEADER if suite in COMPARED else next(rows)
    print(f"\n{suite.__doc__}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


try:
    main()
except pytest.skip.Exception as missing:
    raise SystemExit(missing.msg) from None
