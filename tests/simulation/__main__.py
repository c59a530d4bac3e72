"""Plays many random schedules: `python -m tests.simulation`."""

import argparse
import sys
import traceback
from collections import Counter

from tests.simulation.named_files import play_named, random_named_schedule
from tests.simulation.run import play
from tests.simulation.schedule import random_schedule


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=12_000, help="of each kind")
    parser.add_argument("--first", type=int, default=0, help="the first schedule's seed")
    options = parser.parse_args()
    statuses, faults, broken = Counter(), Counter(), []
    for seed in range(options.first, options.first + options.schedules):
        for schedule, run in (
            (random_schedule(seed), play),
            (random_named_schedule(seed), play_named),
        ):
            try:
                statuses.update(reply.status or "disconnected" for reply in run(schedule).replies)
            except AssertionError:
                broken.append(seed)
                print(schedule, traceback.format_exc(), sep="\n", flush=True)
            faults.update(fault.operation for fault in schedule.faults for _ in fault.fired)
    print(f"{statuses.total()} requests: {dict(statuses.most_common())}")
    print(f"{faults.total()} faults: {dict(faults.most_common())}")
    print(f"{len(broken)} of {2 * options.schedules} schedules broke a guarantee", *broken)
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())
