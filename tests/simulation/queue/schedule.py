"""What one run of a tier with a queue consists of, and how a seed chooses it."""

import random
from dataclasses import dataclass, field
from datetime import datetime

from tests.simulation.schedule import is_survivable, random_events, random_fault, random_server
from tests.simulation.tier.cluster import KINDS, QUEUE_STEPS, SERVER_STEPS, Strike
from tests.simulation.tier.schedule import CONTROL, Caller, TierSchedule

PERIOD = 20
"""Most schedules have a time every so many seconds, and start on one."""
TIMED = {"fileName": "%Y%m%d-%H%M%S-n{seq:04}", "timezone": "Europe/Berlin"}
STEPS = (*QUEUE_STEPS, "counter", "intent", "outcome", "takeover", "adopt", "settle")
USUAL_DAY, SPRING, AUTUMN = (
    datetime.fromisoformat(text).timestamp()
    for text in ("2027-01-15T09:00+01", "2027-03-28T01:59:20+01", "2027-10-31T02:59:20+02")
)
"""Berlin's clocks change 40 s after the last two."""


@dataclass
class Cron:
    """The times with one of these seconds and, if given, this hour and minute."""

    seconds: tuple[int, ...] = tuple(range(0, 60, PERIOD))
    hour_and_minute: tuple[int, int] | None = None

    def __str__(self):
        hour, minute = self.hour_and_minute or ("*", "*")
        return f"{','.join(map(str, self.seconds))} {minute} {hour} * * *"

    def matches(self, local):
        return local.second in self.seconds and self.hour_and_minute in (
            None,
            (local.hour, local.minute),
        )


@dataclass
class QueueSchedule(TierSchedule):
    """Moments are seconds from `start`, which is in seconds since 1970."""

    cron: Cron | None = None
    start: float = USUAL_DAY
    cancels: list[tuple[float, int]] = field(default_factory=list)  # moment, caller
    clock_errors: list[tuple[float, int, float]] = field(default_factory=list)  # moment, replica
    blackouts: list[tuple[float, str, float]] = field(default_factory=list)  # all replicas: kind
    lasts: float = 0

    def __post_init__(self):
        queue = self.settings.get("queue", {}) | ({"schedule": str(self.cron)} if self.cron else {})
        self.settings = self.settings | {"queue": queue}


def two_callers(*strikes, cron=Cron(), start=USUAL_DAY, more=None, **settings):  # noqa: B008
    """A batch under two prefixes with a key, and one without, on a server like OpenSSH."""
    prefixes = ["a/"] * 2 if settings.get("format") == "file" else ["a/", "b/", "a/"]
    callers = [Caller(prefixes, start=1, timeouts=[4] * 5), Caller(["a/"], keyed=False, start=2)]
    copies = [Strike(**vars(strike)) for strike in strikes]
    return QueueSchedule(
        0, callers, TIMED | settings, strikes=copies, cron=cron, start=start, **more or {}
    )


def random_queue_schedule(seed):
    rng = random.Random(seed)
    cron = rng.choice([Cron(), Cron(), Cron(), None])
    settings = _settings(rng, cron)
    server = random_server(rng) | {"read_only": set()}
    server["takes_after"] = rng.choice([None, None, 0.0005, 0.5, 10])
    if server["forbidden"] or server["loses_directory_for"]:  # a taken name could seem free
        server["rename_overwrites"] = False
    faults = [random_fault(rng) for _ in range(rng.choice([0, 0, 0, 1, 2, 4]))]
    strikes = [_strike(rng) for _ in range(rng.choice([1, 2, 3, 4, 6]))]
    for fault in [*faults, *strikes]:
        is_rename = isinstance(fault, Strike) or fault.operation == "rename"
        if not is_rename or (server["forbidden"] and server["loses_directory_for"]):
            fault.late = None
    callers = [_caller(rng, settings) for _ in range(rng.randint(1, 7))]
    return QueueSchedule(
        seed,
        callers,
        settings,
        {"max_object_bytes": rng.choice([700, 1500])} if "maxObjectBytes" in settings else {},
        server,
        strikes,
        [fault for fault in faults if is_survivable(fault, settings, server)],
        random_events(rng, collectors=True),
        rng.choice([0.0005, 0.003, 0.05]),
        cron,
        rng.choice([USUAL_DAY, USUAL_DAY, SPRING, AUTUMN + 3600]),
        [
            (_moment(rng) + rng.choice([0, 0.05, 0.3]), n)
            for n in range(len(callers))
            if rng.random() < 0.25
        ],
        [
            (
                _moment(rng) - rng.uniform(0, 1),
                rng.randrange(3),
                rng.choice([-600, -30, -2, 2, 30, 600]),
            )
            for _ in range(rng.choice([0, 0, 1, 4]))
        ],
        [
            (_moment(rng), rng.choice(["kill", "pause"]), rng.choice([5, 30, 70]))
            for _ in range(rng.random() < 0.25)
        ],
        clock_spread=rng.choice([0, 7, 90_000]),
    )


def _moment(rng):
    """Often at the very moment of a run."""
    near = rng.choice([0, 0.002, 0.02, 0.2, 0.9 * PERIOD])
    return PERIOD * rng.randint(1, 3) + rng.uniform(-near, near)


def _settings(rng, cron):
    settings = {
        "retryForSecs": rng.choice([0, 1, 30, 30]),
        "ifUnconfirmed": rng.choice(["resend", "resend", "fail", "assumeLanded"]),
        "format": rng.choice(["ndjson", "ndjson", "json", "csv", "parquet", "file"]),
        **TIMED,
        **rng.choice([{}, {}, {"tempDirectory": "staging"}]),
        **rng.choice([{}, {}, CONTROL]),
    }
    if settings["format"] not in ("parquet", "file"):
        settings["compression"] = rng.choice(["none", "none", "gzip"])
        settings |= rng.choice([{}, {}, {"maxObjectBytes": "64KiB"}, {"filePerBatch": True}])
    if cron and settings["format"] in ("ndjson", "json") and rng.random() < 0.6:
        settings["queue"] = {"whenEmpty": "send"}
    return settings


def _caller(rng, settings):
    is_one_file = settings["format"] == "file" or "filePerBatch" in settings
    prefixes = rng.sample(["", "a/", "c/"], 1 if is_one_file else rng.randint(1, 2))
    keyed = rng.random() < 0.7
    return Caller(
        rng.choices(prefixes, k=rng.randint(1, 10)),
        keyed,
        start=_moment(rng) - rng.choice([0, 0, PERIOD / 2]),
        timeouts=[rng.choice([None, None, 0.001, 0.05, 4]) for _ in range(4)],
        resend_after=rng.choice([0.01, 2, 15]),
        twin=keyed and rng.random() < 0.25,
        repeats_after=rng.choice([None, None, 0, 30]) if keyed else None,
    )


def _strike(rng):
    step = rng.choice([*STEPS, *QUEUE_STEPS, *SERVER_STEPS, "rename", "rename", "intent"])
    return Strike(
        step,
        rng.choice([*KINDS, "kill", "kill", "pause"]),
        rng.choice(["before", "after"]),
        skip=rng.choice([0, 0, 0, 1, 2]),
        seconds=rng.choice([0.5, 10, 19, 25, 25, 45]),
        late=rng.choice([None, 0.001, rng.uniform(0, 60)]) if step != "remove" else None,
    )
