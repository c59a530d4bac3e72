"""What one simulated run consists of, and how a seed chooses it."""

import random
from dataclasses import dataclass, field

from tests.simulation.disk import DIRECTORY
from tests.simulation.server import Fault
from tests.simulation.world import API_KEY

STEPS = ("connect", "mkdir", "open", "write", "sync", "close", "rename", "remove", "stat", "list")
KINDS = ("cut", "exit", "freeze", "fail", "deny")
PREFIXES = ("", "a/", "a/b/", "c/", "c/x-")
CONTROL_LINES = {"path": "{path}", "sha256": "{sha256}", "key": {"credential": API_KEY}}


@dataclass
class Caller:
    """Sends one batch until it is acknowledged, once for each item of `hang_ups`."""

    prefixes: list[str]  # one for each record
    start: float = 0
    padding: int = 100
    hang_ups: list[float | None] = field(default_factory=lambda: [None])
    resend_after: float = 1
    twin: bool = False  # whether a second request with the same key races the first
    options: dict = field(default_factory=dict)


@dataclass
class Schedule:
    seed: int
    callers: list[Caller]
    settings: dict = field(default_factory=dict)
    shrink: dict = field(default_factory=dict)
    server: dict = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    events: list[tuple[float, str]] = field(default_factory=list)  # methods of the server
    shutdown_at: float | None = None
    shutdown_secs: float = 25


def is_fair(fault, settings, server):
    """Leaves out what no client could survive, or even learn of."""
    lies = fault.kind in ("fail", "deny") and fault.when == "after"
    if lies and (fault.operation == "remove" or "stat" in server.get("forbidden", ())):
        return False
    # Without a rename, an open that the server runs late or disowns strikes the final name.
    direct = settings.get("rename") is False
    return not (direct and fault.operation == "open" and (lies or fault.late is not None))


def random_schedule(seed):
    dice = random.Random(seed)
    settings, server = _settings(dice), _server(dice)
    if settings.get("rename") is False or "stat" in server["forbidden"]:
        server["rename_overwrites"] = False
    if settings.get("ifUnconfirmed") == "assumeLanded":  # which these servers would defeat
        server |= {"discards_uploads": False, "loses_directory_for": 0}
    if server["loses_directory_for"]:  # a name can seem free, and be back at the rename
        server["rename_overwrites"] = False
    faults = [_fault(dice) for _ in range(dice.choice([0, 1, 1, 2, 3, 5, 8]))]
    if settings.get("rename") is False or settings.get("filePerBatch"):
        for fault in faults:  # a final name is used again, so late calls of others could hit it
            fault.late = None if fault.operation != "rename" else fault.late
    return Schedule(
        seed,
        [_caller(dice, number, settings) for number in range(dice.randint(1, 6))],
        settings,
        {
            "max_object_bytes": dice.choice([1500, 4000, 2**20]),
            "buffer_bytes": dice.choice([14_000, 30_000, 2**22]),
        },
        server,
        [fault for fault in faults if is_fair(fault, settings, server)],
        _events(dice, collectors=settings.get("rename", True)),
        shutdown_at=_moment(dice) if dice.random() < 0.15 else None,
        shutdown_secs=dice.choice([0, 0.52, 2, 25]),
    )


def _moment(dice):
    """Often within the first landings, which take some hundredths of a second."""
    return dice.uniform(0, dice.choice([0.05, 0.2, 4, 40]))


def _settings(dice):
    settings = {
        "format": dice.choice(["ndjson", "json"]),
        "compression": dice.choice(["none", "none", "gzip"]),
        "holdSecs": dice.choice([0, 0.1, 3]),
        "parallelFiles": dice.choice([1, 2, 8]),
        "retryForSecs": dice.choice([0, 1, 30, 30, 30, 120]),
        "stallAfterSecs": dice.choice([15, 30]),
    }
    settings |= dice.choice(
        [{}, {}, {}, {"tempDirectory": "staging"}, {"tempDirectory": "/tmp"}, {"rename": False}]
    )
    if settings.get("rename", True):
        settings["ifUnconfirmed"] = dice.choice(["resend", "resend", "fail", "assumeLanded"])
    if dice.random() < 0.3:
        folder = dice.choice([None, "control"])
        settings["controlFile"] = {"directory": folder, "lines": CONTROL_LINES}
    if dice.random() < 0.25:
        settings["filePerBatch"] = True
    return settings


def _server(dice):
    return {
        "offers_sync": dice.random() < 0.7,
        "rename_overwrites": dice.random() < 0.3,
        "offers_posix_rename": dice.random() < 0.5,
        "discards_uploads": dice.random() < 0.25,
        "loses_directory_for": dice.choice([0, 0, 0, 0, 0.3, 5]),
        "max_write": dice.choice([500, 32_768]),
        "latency": dice.choice([0.001, 0.005, 0.05]),
        "forbidden": {"stat", "list", "read", "remove"} if dice.random() < 0.15 else set(),
        "read_only": {f"{DIRECTORY}/c"} if dice.random() < 0.15 else set(),
    }


def _fault(dice):
    return Fault(
        dice.choice([*STEPS, "rename", "rename", "close"]),
        dice.choice([*KINDS, "cut", "slow"]),
        dice.choice(["before", "after"]),
        skip=dice.choice([0, 0, 1, 2, 4]),
        times=dice.choice([1, 1, 1, 2, 12]),
        path=dice.choice(["*", "*", "*", "*", "*.ctl*", "*/a/*"]),
        late=dice.choice([None, None, _moment(dice)]),
        seconds=dice.uniform(0, 14),
    )


def _events(dice, *, collectors):
    events = []
    if dice.random() < 0.2:
        start = _moment(dice)
        events += [(start, "go_down"), (start + dice.choice([0.5, 10, 100]), "come_up")]
    if dice.random() < 0.2:
        events.append((_moment(dice), "disconnect"))
    if collectors and dice.random() < 0.4:
        events += [(_moment(dice), "collect") for _ in range(12)]
    return events


def _caller(dice, number, settings):
    single = settings.get("filePerBatch")
    prefixes = dice.sample(PREFIXES, 1 if single else dice.randint(1, 3))
    options = {"wait": dice.choice([None, 0, 1]), "parts": dice.choice([1, 3])}
    options["pause"] = dice.choice([0, 0.01, 1])
    if keyed := dice.random() < 0.4:
        options["idempotency_key"] = f"key-{number}"
    if single and dice.random() < 0.7:
        options["x_file_name"] = f"name-{dice.choice([number, 0])}"
    return Caller(
        dice.choices(prefixes, k=dice.randint(1, 5 if single else 25)),
        start=_moment(dice),
        padding=dice.choice([10, 200]),
        hang_ups=[_moment(dice) if dice.random() < 0.3 else None for _ in range(3)],
        resend_after=dice.choice([0.001, 1, 15]),
        twin=keyed and dice.random() < 0.3,
        options=options,
    )
