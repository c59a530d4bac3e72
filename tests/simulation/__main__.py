"""Plays many random schedules: `python -m tests.simulation`."""

import argparse
import gc
import sys
import traceback
from collections import Counter, defaultdict

from tests.simulation.named_files import play_named, random_named_schedule
from tests.simulation.queue.run import play_queue
from tests.simulation.queue.schedule import random_queue_schedule
from tests.simulation.run import play
from tests.simulation.schedule import random_schedule
from tests.simulation.sources.run import play_source
from tests.simulation.sources.schedule import random_source_schedule
from tests.simulation.tier.run import play_tier
from tests.simulation.tier.schedule import random_tier_schedule

KINDS = {
    "batches": (random_schedule, play),
    "names": (random_named_schedule, play_named),
    "tier": (random_tier_schedule, play_tier),
    "queue": (random_queue_schedule, play_queue),
    "sources": (random_source_schedule, play_source),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schedules", type=int, default=12_000, help="of each kind")
    parser.add_argument("--first", type=int, default=0, help="the first schedule's seed")
    parser.add_argument("--kind", choices=KINDS, action="append", help="default: all")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.schedules)
    gc.freeze()  # or each collection would walk the libraries too
    broken = [_play_all(kind, seeds) for kind in options.kind or KINDS]
    return any(broken)


def _play_all(kind, seeds):
    """Prints what happened, and returns the seeds whose schedules broke a guarantee."""
    choose, run = KINDS[kind]
    figures, broken = defaultdict(Counter), []
    for seed in seeds:
        schedule = choose(seed)
        try:
            checker = run(schedule)
        except AssertionError:
            broken.append(seed)
            print(choose(seed), traceback.format_exc(), sep="\n", flush=True)
            continue
        if kind == "sources":
            figures["records delivered"][schedule.mode] += checker.copies().total()
        else:
            figures["responses"].update(each.status or "disconnected" for each in checker.replies)
        figures["server faults"].update(f.operation for f in schedule.faults for _ in f.fired)
        if kind == "queue":
            figures["cancels, by whether they worked"].update(checker.cancels.values())
            figures["runs"]["started"] += len(checker.store.runs)
        if kind in ("tier", "queue"):
            figures["files that ifUnconfirmed decided"] += checker.exceptions
            figures["keyed records that it affected"] += checker.records_excepted
        if kind in ("tier", "queue", "sources"):
            for strike in schedule.strikes:
                figures[f"faults of kind {strike.kind}"][strike.step] += strike.fired
    for name, counts in sorted(figures.items()):
        print(f"{kind}: {counts.total()} {name}: {dict(counts.most_common())}")
    print(f"{kind}: {len(broken)} of {len(seeds)} schedules broke a guarantee", *broken)
    return broken


if __name__ == "__main__":
    sys.exit(main())
