"""Three real replicas take keyed requests through faults, and must deliver each exactly once."""

import argparse
import random
from functools import partial

from app.journal.journal import LEASE_SECS
from tests.deploy.exactly_once.run import WEIGHTS, kinds_of_fault, run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--storage", choices=["postgresql", "sqlite"], default="postgresql")
parser.add_argument("--lease", type=float, default=LEASE_SECS, help="in seconds; less is quicker")
arguments = parser.parse_args()

kinds = kinds_of_fault(arguments.storage)
faults = random.Random(arguments.seed).choices(kinds, map(WEIGHTS.get, kinds), k=arguments.faults)
tell = partial(print, flush=True)
summary = run(
    faults, arguments.storage, arguments.lease, arguments.seed, tell, time_a_takeover=True
)
for name, value in summary.items():
    print(f"{name}: {value}")
assert summary["seconds from kill -9 to a repeat's 200"] <= 30, "the takeover was late"
print("Nothing was lost or repeated, and the journal agrees with the server.")
