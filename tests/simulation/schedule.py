"""What one simulated run consists of, and how a seed chooses it."""

import random
from dataclasses import dataclass, field

from tests.simulation.disk import DIRECTORY
from tests.simulation.server import Fault
from tests.simulation.world import API_KEY

STEPS = ("connect", "mkdir", "open", "write", "sync", "close", "rename", "remove", "stat", "list")
FAULT_KINDS = ("cut", "exit", "freeze", "fail", "deny")
PREFIXES = ("", "a/", "a/b/", "c/", "c/x-")
CONTROL_LINES = {"path": "{path}", "sha256": "{sha256}", "key": {"credential": API_KEY}}


@dataclass
class Client:
    """Sends one batch, and resends it until it is acknowledged.

    `disconnects` has an item for each attempt: the seconds after which the client disconnects,
    or None to wait for the response.
    """

    prefixes: list[str]  # one for each record
    start: float = 0
    padding: int = 100
    disconnects: list[float | None] = field(default_factory=lambda: [None])
    resend_after: float = 1
    twin: bool = False  # whether a second request with the same key races the first
    options: dict = field(default_factory=dict)


@dataclass
class Schedule:
    """The settings, clients, server behaviour and faults of one run."""

    seed: int
    clients: list[Client]
    settings: dict = field(default_factory=dict)
    shrink: dict = field(default_factory=dict)  # limits below what the configuration allows
    server: dict = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    events: list[tuple[float, str]] = field(default_factory=list)  # methods of the server
    shutdown_at: float | None = None
    shutdown_secs: float = 25


def is_survivable(fault, settings, server):
    """False for a fault that no SFTP client could detect or recover from. Those are left out."""
    false_error = fault.kind in ("fail", "deny") and fault.when == "after"
    if false_error and (fault.operation == "remove" or "stat" in server.get("forbidden", ())):
        return False
    # With `rename: false`, an open that runs late, or that succeeds but reports an error,
    # would truncate the file under its final name.
    direct = settings.get("rename") is False
    return not (direct and fault.operation == "open" and (false_error or fault.late is not None))


def random_schedule(seed):
    rng = random.Random(seed)
    settings, server = _settings(rng), random_server(rng)
    if settings.get("rename") is False or "stat" in server["forbidden"]:
        server["rename_overwrites"] = False
    if settings.get("ifUnconfirmed") == "assumeLanded":  # it is unsafe on these servers
        server |= {"discards_uploads": False, "loses_directory_for": 0}
    if server["loses_directory_for"]:  # a name can seem free, and be back at the rename
        server["rename_overwrites"] = False
    faults = [random_fault(rng) for _ in range(rng.choice([0, 1, 1, 2, 3, 5, 8]))]
    if settings.get("rename") is False or settings.get("filePerBatch"):
        for fault in faults:  # a final name is used again, so late calls of others could hit it
            fault.late = None if fault.operation != "rename" else fault.late
    return Schedule(
        seed,
        [_client(rng, number, settings) for number in range(rng.randint(1, 6))],
        settings,
        {
            "max_object_bytes": rng.choice([1500, 4000, 2**20]),
            "buffer_bytes": rng.choice([14_000, 30_000, 2**22]),
        },
        server,
        [fault for fault in faults if is_survivable(fault, settings, server)],
        random_events(rng, collectors=settings.get("rename", True)),
        shutdown_at=random_moment(rng) if rng.random() < 0.15 else None,
        shutdown_secs=rng.choice([0, 0.52, 2, 25]),
    )


def random_moment(rng):
    """A time in seconds, often during the first uploads, which take hundredths of a second."""
    return rng.uniform(0, rng.choice([0.05, 0.2, 4, 40]))


def _settings(rng):
    settings = {
        "format": rng.choice(["ndjson", "json"]),
        "compression": rng.choice(["none", "none", "gzip"]),
        "holdSecs": rng.choice([0, 0.1, 3]),
        "parallelFiles": rng.choice([1, 2, 8]),
        "retryForSecs": rng.choice([0, 1, 30, 30, 30, 120]),
        "stallAfterSecs": rng.choice([15, 30]),
    }
    settings |= rng.choice(
        [{}, {}, {}, {"tempDirectory": "staging"}, {"tempDirectory": "/tmp"}, {"rename": False}]
    )
    if settings.get("rename", True):
        settings["ifUnconfirmed"] = rng.choice(["resend", "resend", "fail", "assumeLanded"])
    if rng.random() < 0.3:
        folder = rng.choice([None, "control"])
        settings["controlFile"] = {"directory": folder, "lines": CONTROL_LINES}
    if rng.random() < 0.25:
        settings["filePerBatch"] = True
    return settings


def random_server(rng):
    return {
        "offers_sync": rng.random() < 0.7,
        "rename_overwrites": rng.random() < 0.3,
        "offers_posix_rename": rng.random() < 0.5,
        "discards_uploads": rng.random() < 0.25,
        "loses_directory_for": rng.choice([0, 0, 0, 0, 0.3, 5]),
        "max_write": rng.choice([500, 32_768]),
        "latency": rng.choice([0.001, 0.005, 0.05]),
        "forbidden": {"stat", "list", "read", "remove"} if rng.random() < 0.15 else set(),
        "read_only": {f"{DIRECTORY}/c"} if rng.random() < 0.15 else set(),
    }


def random_fault(rng):
    return Fault(
        rng.choice([*STEPS, "rename", "rename", "close"]),
        rng.choice([*FAULT_KINDS, "cut", "slow"]),
        rng.choice(["before", "after"]),
        skip=rng.choice([0, 0, 1, 2, 4]),
        times=rng.choice([1, 1, 1, 2, 12]),
        path=rng.choice(["*", "*", "*", "*", "*.ctl*", "*/a/*"]),
        late=rng.choice([None, None, random_moment(rng)]),
        seconds=rng.uniform(0, 14),
    )


def random_events(rng, *, collectors):
    events = []
    if rng.random() < 0.2:
        start = random_moment(rng)
        events += [(start, "go_down"), (start + rng.choice([0.5, 10, 100]), "come_up")]
    if rng.random() < 0.2:
        events.append((random_moment(rng), "disconnect"))
    if collectors and rng.random() < 0.4:
        events += [(random_moment(rng), "collect") for _ in range(12)]
    return events


def _client(rng, number, settings):
    single = settings.get("filePerBatch")
    prefixes = rng.sample(PREFIXES, 1 if single else rng.randint(1, 3))
    options = {"wait": rng.choice([None, 0, 1]), "parts": rng.choice([1, 3])}
    options["pause"] = rng.choice([0, 0.01, 1])
    if keyed := rng.random() < 0.4:
        options["idempotency_key"] = f"key-{number}"
    if single and rng.random() < 0.7:
        options["x_file_name"] = f"name-{rng.choice([number, 0])}"
    return Client(
        rng.choices(prefixes, k=rng.randint(1, 5 if single else 25)),
        start=random_moment(rng),
        padding=rng.choice([10, 200]),
        disconnects=[random_moment(rng) if rng.random() < 0.3 else None for _ in range(3)],
        resend_after=rng.choice([0.001, 1, 15]),
        twin=keyed and rng.random() < 0.3,
        options=options,
    )
