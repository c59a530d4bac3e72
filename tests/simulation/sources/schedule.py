"""What one run with a source consists of, and how a seed chooses it."""

import random
from dataclasses import dataclass, field, replace

from tests.simulation.schedule import is_survivable, random_fault
from tests.simulation.server import Fault
from tests.simulation.sources.checker import DONE_FOLDER
from tests.simulation.sources.machine import KINDS, OUTBOX, SOURCE_STEPS
from tests.simulation.sources.partner import CONTROL_FOLDER, Action
from tests.simulation.tier.cluster import Strike
from tests.simulation.tier.schedule import CONTROL, TierSchedule
from tests.simulation.world import API_KEY

MODES = {
    "watch": {},
    "tail": {"mode": "tail", "paths": [f"{OUTBOX}/app.log"]},
    "loads": {
        "controlFiles": {
            "directory": CONTROL_FOLDER,
            "apiKey": API_KEY,
            "tables": {"rows": {"maxErrorCount": 0}},
        }
    },
    "relay": {"format": "file"},
}
AFTER_READ = {"keep": "keep", "delete": "delete", "move": {"moveTo": DONE_FOLDER}}
HOURS = 2.5 * 3600
"""A restart this late is in another hour's folder, and after `journal.keyHours`."""
_AS_IF_LARGE = {
    "app.sources.reader.WHOLE_BYTES": 300,
    "app.sources.relay.WHOLE_BYTES": 300,
    "app.sources.download._CHECK_BYTES": 300,
    "app.sources.block_spool._BLOCK_OVERHEAD_BYTES": 40 * 2**20,  # so blocks go to the disk
}
_ACTIONS = {
    "watch": ("upload", "upload", "replace", "append", "bad", "bad", "again", "copy"),
    "tail": ("append", "append", "append", "rotate", "rotate", "truncate"),
    "loads": ("upload", "upload", "bad", "bad", "replace", "again", "copy"),
    "relay": ("upload", "upload", "replace", "append", "again", "copy"),
}


@dataclass
class SourceSchedule(TierSchedule):
    """`settings`, `server` and `faults` are the destination's. There are no `callers`."""

    mode: str = "watch"
    source: dict = field(default_factory=dict)
    actions: list[Action] = field(default_factory=list)
    limits: dict = field(default_factory=dict)  # the product's constants, by their full names
    partner_server: dict = field(default_factory=dict)
    partner_faults: list[Fault] = field(default_factory=list)
    last_restart: tuple[str, float] | None = None  # once all has arrived: its kind and seconds


def _source(mode, /, **settings):
    usual = {"paths": [OUTBOX], "format": "ndjson", "pollIntervalSecs": 2, "minimumAgeSecs": 1}
    return usual | settings | MODES[mode]


def _destination(mode, *, queue):
    if mode == "relay":
        settings = {"format": "file", "ifExists": "replace"}
    else:
        settings = {"prefix": "%Y/%m/%d/%H/", "fileIntervalSecs": 5}
    return settings | ({} if queue is None else {"queue": queue})


def _limits(block_bytes, *, streams):
    """A record has about 90 bytes as JSON. A file that `streams` is read as a large one is."""
    limits = {f"app.decoding.{name}.BLOCK_BYTES": block_bytes for name in ("lines", "csv.reader")}
    if streams:
        limits |= _AS_IF_LARGE
    return limits


def one_file(*strikes, mode="watch", actions=None, queue=None, **source):
    """By default, a file of three batches that land in two files, on servers like OpenSSH."""
    return SourceSchedule(
        0,
        [],
        _destination(mode, queue=queue),
        {} if mode == "relay" else {"max_object_bytes": 400},
        strikes=list(map(replace, strikes)),
        mode=mode,
        source=_source(mode, **source),
        actions=actions or [Action("upload")],
        limits=_limits(200, streams=False),
    )


def random_source_schedule(seed):
    rng = random.Random(seed)
    mode = rng.choice([*MODES, "watch"])
    queue = rng.choice([None, None, None, {}, {"schedule": "0,20,40 * * * * *"}])
    settings = _destination(mode, queue=queue) | {
        "parallelFiles": rng.choice([1, 2, 8]),
        "retryForSecs": rng.choice([0, 1, 30, 30]),
        **rng.choice([{}, {}, {"tempDirectory": "staging"}]),
        **rng.choice([{}, {}, {}, CONTROL]),
    }
    streams = rng.random() < 0.3
    faults = [random_fault(rng) for _ in range(rng.choice([0, 0, 0, 1, 2]))]
    for fault in faults:
        fault.late = fault.late if fault.operation == "rename" else None
    return SourceSchedule(
        seed,
        [],
        settings,
        {} if mode == "relay" else {"max_object_bytes": rng.choice([400, 1000, 2**20])},
        {"latency": rng.choice([0.001, 0.05]), "offers_posix_rename": rng.random() < 0.5},
        [_strike(rng, queue, is_first=not n) for n in range(rng.choice([1, 2, 3, 4, 6]))],
        [fault for fault in faults if is_survivable(fault, settings, {})],
        database_latency=rng.choice([0.0005, 0.003, 0.05]),
        mode=mode,
        source=_random_source(rng, mode),
        actions=_actions(rng, mode),
        limits=_limits(rng.choice([200, 500, 2**20]), streams=streams),
        partner_server={
            "latency": rng.choice([0.001, 0.005, 0.05]),
            "max_read": 200 if streams else 32_768,
            "rename_overwrites": rng.random() < 0.3,
        },
        partner_faults=[_partner_fault(rng) for _ in range(rng.choice([0, 0, 0, 1, 2]))],
        last_restart=rng.choice([None, ("kill", 1), ("power", 1), ("power", HOURS)]),
    )


def _random_source(rng, mode):
    settings = {
        "format": rng.choice(["ndjson", "ndjson", "csv"]),
        "pollIntervalSecs": rng.choice([1, 2, 4]),
        "parallelFiles": rng.choice([1, 10]),
    }
    if mode != "relay" and rng.random() < 0.2:
        settings["recordPrefixes"] = True
    if mode != "tail":
        settings["mode"] = rng.choice(["watch", "watch", "watch", "once"])
        settings["afterRead"] = rng.choice(list(AFTER_READ.values()))
        settings |= rng.choice([{}, {}, {"skipIdentical": True}])
    return _source(mode, **settings)


def _actions(rng, mode):
    actions = [
        Action(
            rng.choice(_ACTIONS[mode]),
            records=rng.choice([1, 3, 6, 6, 15]),
            after=rng.uniform(0, rng.choice([0, 0.1, 3, 10])),
            file=rng.choice([0, 0, 1, 2]),
            waits=rng.random() < 0.3,
            in_place=mode != "loads" and rng.random() < 0.4,
        )
        for _ in range(rng.randint(1, 6))
    ]
    if mode == "tail":  # what is rotated away before the source has first seen the log is skipped
        for action in [each for each in actions[1:] if each.kind != "append"][:1]:
            action.waits = True
    return actions


def _strike(rng, queue, *, is_first):
    """The first is at a step that every run has."""
    steps = ["save", "save", "sync", "download", "intent", "rename", "rename", "outcome"]
    steps += ["claim"] if queue is None else ["store", "store", "job", "dequeue"]
    if not is_first:
        steps += [*SOURCE_STEPS.values(), "move", "open", "close", "takeover", "settle", "save"]
    step = rng.choice(steps)
    kind = rng.choice([*KINDS, "kill", "kill", "kill", "power", "power"])
    ends_process = kind in ("kill", "power", "stop")
    return Strike(
        step,
        kind,
        rng.choice(["before", "after"]),
        skip=rng.choice([0, 1, 2, 3, 5, 8] if step in ("save", "download") else [0, 0, 1, 2]),
        seconds=rng.choice([0.5, 0.5, 10, 25, HOURS if ends_process else 45]),
        late=rng.choice([None, 0.001, rng.uniform(0, 60)]) if step == "rename" else None,
    )


def _partner_fault(rng):
    """A refusal always comes before the server has acted, as nothing could tell otherwise."""
    kind = rng.choice(["cut", "cut", "exit", "freeze", "slow", "fail"])
    return Fault(
        rng.choice(["connect", *SOURCE_STEPS, "read", "rename"]),
        kind,
        "before" if kind == "fail" else rng.choice(["before", "after"]),
        skip=rng.choice([0, 0, 1, 2, 4]),
        times=rng.choice([1, 1, 2]),
        seconds=rng.uniform(0, 14),
    )
