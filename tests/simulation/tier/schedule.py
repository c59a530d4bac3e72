"""What one run of a tier consists of: chosen by a seed, or one for each fault at each step."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, field, replace

from tests.simulation.schedule import (
    PREFIXES,
    is_survivable,
    random_events,
    random_fault,
    random_moment,
    random_server,
)
from tests.simulation.server import Fault
from tests.simulation.tier.cluster import DATABASE_STEPS, KINDS, SERVER_STEPS, Strike

CONTROL = {"controlFile": {"text": "{path} {sha256}"}}
LAYOUTS = {
    "batches": {},
    "named": {"filePerBatch": True},
    "numbered": {"fileName": "n{seq:04}"},
    "numbered-batch": {"filePerBatch": True, "fileName": "n{seq:04}"},
    "replacing-batch": {"filePerBatch": True, "ifExists": "replace"},
    "whole": {"format": "file"},
    "whole-numbered": {"format": "file", "fileName": "n{seq:04}"},
    "whole-replacing": {"format": "file", "ifExists": "replace"},
}


@dataclass
class Caller:
    """Sends one batch or whole file. With a key, it repeats it until it gets a 200.

    `timeouts` are those of its first attempts. It waits for the later ones without a limit.
    """

    prefixes: list[str]  # one for each record
    keyed: bool = True
    name: str | None = None
    start: float = 0
    timeouts: list[float | None] = field(default_factory=list)
    resend_after: float = 2
    repeats_after: float | None = None  # seconds after which it sends again, in spite of a 200
    twin: bool = False  # whether each attempt goes to two replicas at once
    options: dict = field(default_factory=dict)


@dataclass
class TierSchedule:
    """The settings, callers, server behaviour and faults of one run."""

    seed: int
    callers: list[Caller]
    settings: dict
    shrink: dict = field(default_factory=dict)
    server: dict = field(default_factory=dict)
    strikes: list[Strike] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)  # of the server alone
    events: list[tuple[float, str]] = field(default_factory=list)
    database_latency: float = 0.001
    clock_spread: float = field(default=0, kw_only=True)  # seconds between the replicas' clocks


def random_tier_schedule(seed):
    rng = random.Random(seed)
    settings = _settings(rng)
    server = random_server(rng) | {"read_only": set()}
    server["takes_after"] = rng.choice([None, None, 0.0005, 0.5, 10])
    if server["forbidden"] or server["loses_directory_for"]:  # a taken name could seem free
        server["rename_overwrites"] = False
    faults = [random_fault(rng) for _ in range(rng.choice([0, 0, 0, 1, 2, 4]))]
    strikes = [_strike(rng, is_first=not n) for n in range(rng.choice([1, 2, 3, 4, 6]))]
    for fault in faults:
        fault.late = fault.late if fault.operation == "rename" else None
    if server["forbidden"] and server["loses_directory_for"]:
        # Without `stat`, a hidden file seems gone, so nothing can take it from a late rename.
        for fault in [*faults, *strikes]:
            fault.late = None
    return TierSchedule(
        seed,
        [_caller(rng, number, settings) for number in range(rng.randint(1, 5))],
        settings,
        {"max_object_bytes": _object_bytes(rng, settings)},
        server,
        strikes,
        [fault for fault in faults if is_survivable(fault, settings, server)],
        random_events(rng, collectors=True),
        rng.choice([0.0005, 0.003, 0.05]),
    )


def _settings(rng):
    settings = {
        "parallelFiles": rng.choice([1, 2, 8]),
        "retryForSecs": rng.choice([0, 1, 30, 30]),
        "ifUnconfirmed": rng.choice(["resend", "resend", "fail", "assumeLanded"]),
        **LAYOUTS[rng.choice([*LAYOUTS, "batches", "batches", "batches", "whole"])],
        **rng.choice([{}, {}, {"tempDirectory": "staging"}, {"tempDirectory": "/tmp"}]),
        **rng.choice([{}, {}, CONTROL]),
    }
    if "format" not in settings:
        settings["format"] = rng.choice(["ndjson", "ndjson", "json", "csv", "parquet"])
        settings["holdSecs"] = rng.choice([0, 0.1, 3])
        if settings["format"] != "parquet":
            settings["compression"] = rng.choice(["none", "none", "gzip"])
    return settings


def _is_one_file(settings):
    return settings.get("filePerBatch") or settings.get("format") == "file"


def _object_bytes(rng, settings):
    if _is_one_file(settings):
        return 2**20
    return rng.choice([700, 1500, 2**20]) + 1500 * (settings["format"] == "parquet")


def _caller(rng, number, settings):
    is_one_file = _is_one_file(settings)
    prefixes = rng.sample(PREFIXES[:4], 1 if is_one_file else rng.randint(1, 3))
    name = None
    if settings.get("ifExists") == "replace":
        name, prefixes = rng.choice(["feed", f"name-{number}"]), ["a/"]
    elif is_one_file and "fileName" not in settings:
        name = f"name-{number}" if settings["format"] == "file" or rng.random() < 0.8 else None
    keyed = rng.random() < 0.8 or not number
    return Caller(
        rng.choices(prefixes, k=rng.randint(1, 4 if is_one_file else 14)),
        keyed,
        name,
        start=rng.uniform(0, rng.choice([0.05, 0.2, 4, 30])),
        timeouts=[random_moment(rng) if rng.random() < 0.4 else None for _ in range(4)],
        resend_after=rng.choice([0.01, 2, 15]),
        twin=keyed and rng.random() < 0.25,
        options={
            "wait": rng.choice([None, 0, 1]),
            "parts": rng.choice([1, 3]),
            "pause": rng.choice([0, 0, 0.01, 1]),
        },
        repeats_after=rng.choice([None, None, None, 0, 30]) if keyed else None,
    )


def _strike(rng, *, is_first):
    """The first is at a step that every run has, and the later ones often hit the settling."""
    steps = ["claim", "intent", "intent", "rename", "rename", "outcome"]
    if not is_first:
        steps += [*DATABASE_STEPS, *SERVER_STEPS, "settling", "settling", "settle"]
    step = rng.choice(steps)
    return Strike(
        step,
        rng.choice([*KINDS, "kill", "kill", "pause"]),
        rng.choice(["before", "after"]),
        skip=rng.choice([0, 0, 0, 1] if is_first else [0, 0, 1, 2, 3]),
        seconds=rng.choice([0.5, 10, 19, 25, 25, 45]),
        late=rng.choice([None, 0.001, rng.uniform(0, 60)]) if step != "remove" else None,
    )


def one_caller(*strikes, layout="batches", server=None, database_latency=0.001, **settings):
    """A keyed batch of three files, or one named or whole file, on a server like OpenSSH."""
    settings = LAYOUTS[layout] | settings
    is_one_file = _is_one_file(settings)
    name = "pay" if is_one_file and "fileName" not in settings else None
    caller = Caller(["a/"] * 2 if is_one_file else ["a/"] * 6 + ["b/"], name=name, timeouts=[4] * 5)
    shrink = {"max_object_bytes": 700}
    return TierSchedule(
        0,
        [caller],
        settings,
        shrink,
        server or {},
        list(map(replace, strikes)),
        database_latency=database_latency,
    )


def every_strike(steps, wanted, kinds):
    """Yields each kind of strike, before and after each `wanted` step that a run has taken."""
    seen = Counter()
    for step in (step for _, step in steps if step in wanted):
        for kind, when in itertools.product(kinds, ("before", "after")):
            yield Strike(step, kind, when, seen[step])
            if step in ("rename", "control") and when == "before" and kind in ("kill", "cut"):
                yield Strike(step, kind, when, seen[step], late=40)
        seen[step] += 1
