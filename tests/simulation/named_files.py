"""Runs in which clients send whole files, or named batches, that compete for the same names."""

import asyncio
import hashlib
import itertools
import random
from dataclasses import dataclass, field

from tests.simulation.disk import DIRECTORY
from tests.simulation.schedule import (
    FAULT_KINDS,
    Schedule,
    is_survivable,
    random_events,
    random_fault,
    random_moment,
    random_server,
)
from tests.simulation.server import Fault, Server
from tests.simulation.virtual_time import now, on_virtual_time
from tests.simulation.world import World, ndjson

CONTROL = {"text": "{sha256}"}
OLD = ndjson([{"client": "none", "padding": "-" * 1000}])
SERVERS = {
    "posix": {"offers_posix_rename": True},
    "overwriting": {"offers_posix_rename": False, "rename_overwrites": True},
    "two-step": {"offers_posix_rename": False},
    "discarding": {"offers_posix_rename": False, "discards_uploads": True},
    "blind": {"offers_posix_rename": False, "forbidden": {"stat", "list", "read"}},
}
_SETTLE_SECS = 900
_SWEEP_SECS = 4 * 3600


@dataclass
class Sender:
    """Sends one file until it is acknowledged. `disconnects` is as in `schedule.Client`."""

    name: str = "a/feed"
    start: float = 0
    disconnects: list[float | None] = field(default_factory=lambda: [None] * 3)
    resend_after: float = 11
    options: dict = field(default_factory=dict)


def content_of(number):
    """All have the size of `OLD`, so that a size proves nothing."""
    return ndjson([{"client": f"{number:04}", "padding": "-" * 1000}])


class NameChecker:
    """Checks what each name holds after every change on the server, and at the end."""

    def __init__(self, server, schedule):
        self.server, self.schedule = server, schedule
        self.replaces = schedule.settings.get("ifExists") == "replace"
        self.has_control = "controlFile" in schedule.settings
        self.replies = []
        self.first_start, self.last_start = {OLD: -1}, {OLD: -1}
        self.acknowledged = {}  # by path: the newest content that got a 200
        self._held = {}
        self._broken = []
        self._collected = set()
        # After three faults, sftpost concludes that the server cannot replace in one step.
        faults = sum(fault.times for fault in schedule.faults if fault.kind != "slow")
        self._one_step = (server.offers_posix_rename or server.rename_overwrites) and faults < 3
        for operation in ("rename", "remove", "collect"):
            setattr(server, operation, self._checked(getattr(server, operation), operation))

    def plant(self, path):
        self.server.plant(path, OLD)
        self.acknowledged[path] = self._held[path] = OLD
        if self.has_control:
            self.server.plant(f"{path}.ctl", _control_of(OLD))

    def on_request(self, content):
        self.first_start.setdefault(content, now())
        self.last_start[content] = now()

    def check_reply(self, path, content, reply):
        self.replies.append(reply)
        assert reply.seconds < _SETTLE_SECS, "a client was left waiting"
        assert reply.status in (None, 200, 409, 429, 503), reply
        if reply.status == 409 and self.replaces:
            assert reply.body["cause"] == "superseded"
        if reply.status != 200:
            return
        appeared = {(at, bytes(file.data)) for at, file, *_ in self.server.appeared}
        assert (path, content) in appeared, "acknowledged, but never under its name"
        assert not self.has_control or (f"{path}.ctl", _control_of(content)) in appeared
        earlier = self.acknowledged.get(path, OLD)
        self.acknowledged[path] = max(earlier, content, key=self.first_start.get)

    def check_end(self, *, was_shut_down):
        assert not self._broken, self._broken[0]
        for _, _, closed, _ in self.server.appeared:
            assert closed, "an unfinished file was visible"
        kept = [bytes(file.data) for file in self.server.files.values()]
        for path, content in self.acknowledged.items():
            if path not in self._collected and path not in self.server.files:
                assert was_shut_down or self._cannot_put_back(), "an old file was not put back"
                assert any(self._is_as_new(each, content) for each in kept), "a file was lost"
        if not (was_shut_down or self.server.forbidden):
            left = [path for path in self.server.hidden() if "-old." not in path]
            assert not left, "a temporary file outlived the sweeps"

    def _cannot_put_back(self):
        """Only the sweep is left if `directory` was missing, and it needs to list and look."""
        limited = self.server.forbidden or "tempDirectory" in self.schedule.settings
        return self.server.loses_directory_for and limited

    def _checked(self, act, operation):
        def act_and_check(*args, **options):
            if operation == "collect":
                self._collected |= self.server.visible().keys()
                self._held.clear()
            act(*args, **options)
            try:
                self._check_names()
            except AssertionError as error:  # raising here would only fail the server's callback
                self._broken.append(f"{error} at {now()}, after {operation} {args}")

        return act_and_check

    def _check_names(self):
        visible = {path: bytes(file.data) for path, file in self.server.visible().items()}
        held = {path: data for path, data in visible.items() if not path.endswith(".ctl")}
        for path, content in held.items():
            assert content in self.last_start, "a name holds part of a file"
            control = visible.get(f"{path}.ctl", _control_of(content))
            assert control == _control_of(content), "a control file describes another file"
            if content != self._held.get(path) and self.replaces:
                newest = self.acknowledged.get(path, OLD)
                assert self._is_as_new(content, newest), "an older file replaced a newer"
        for path, before in self._held.items():
            if self.replaces:
                assert path in held or not self._one_step, "the name was empty for a moment"
            elif before == self.acknowledged.get(path):
                assert held.get(path) == before, "an acknowledged file was removed or replaced"
        self._held = held

    def _is_as_new(self, content, other):
        return self.last_start.get(content, -2) >= self.first_start[other]


def _control_of(content):
    return hashlib.sha256(content).hexdigest().encode()


@on_virtual_time
async def play_named(schedule):
    """Raises `AssertionError` if a guarantee is broken. Returns the `NameChecker`."""
    random.seed(schedule.seed)
    server = Server()
    vars(server).update(schedule.server, faults=schedule.faults)
    server.folders["/tmp"] = 0
    checker = NameChecker(server, schedule)
    if checker.replaces:
        checker.plant(f"{DIRECTORY}/a/feed")
    for moment, event in schedule.events:
        asyncio.get_running_loop().call_at(moment, getattr(server, event))
    top = {"shutdownSecs": schedule.shutdown_secs}
    async with World(server, top=top, **schedule.settings) as world:
        parts = [_send(world, checker, *numbered) for numbered in enumerate(schedule.clients)]
        if schedule.shutdown_at is not None:
            parts.append(_shut_down(world, schedule))
        await asyncio.gather(*parts)
        await asyncio.sleep(_SETTLE_SECS)
        server.faults = []
        server.disconnect()
        await asyncio.sleep(_SWEEP_SECS)
        checker.check_end(was_shut_down=schedule.shutdown_at is not None)
        metric = world.metric
        assert metric("held_requests") == metric("spool_bytes") == metric("open_files") == 0
    return checker


async def _shut_down(world, schedule):
    await asyncio.sleep(schedule.shutdown_at)
    async with asyncio.timeout(schedule.shutdown_secs + 0.1):
        await world.runtime.shut_down()


async def _send(world, checker, number, sender):
    content, (folder, name) = content_of(number), sender.name.split("/")
    await asyncio.sleep(sender.start)
    for hang_up_after in sender.disconnects:
        checker.on_request(content)
        options = {"hang_up_after": hang_up_after, **sender.options}
        if world.settings.format == "file":
            reply = await world.put(sender.name, content, **options)
        else:
            place = {"x_file_name": name, "x_destination_prefix": f"{folder}/"}
            reply = await world.post(content, **place, **options)
        checker.check_reply(f"{DIRECTORY}/{sender.name}", content, reply)
        if reply.status in (200, 409):
            return
        await asyncio.sleep(sender.resend_after)


def every_step(settings, server):
    """Yields a schedule for each fault at each call of one file, which a second file follows."""

    def schedule(faults, start=None):
        senders = [Sender(disconnects=[None], options={"parts": 3, "pause": 0.06})]
        senders += [] if start is None else [Sender(start=start)]
        return Schedule(0, senders, settings, server={"max_write": 500, **server}, faults=faults)

    calls = [op for moment, op, _ in play_named(schedule([])).server.calls if moment < 60]
    starts = itertools.cycle([None, 0.1, 45])
    for at, kind, when in itertools.product(range(len(calls)), FAULT_KINDS, ("before", "after")):
        late = 20 if calls[at] == "rename" and kind == "cut" else None
        fault = Fault(calls[at], kind, when, calls[:at].count(calls[at]), late=late)
        if is_survivable(fault, settings, server) and _is_fair(fault, settings, server):
            yield schedule([fault], 1 if late else next(starts))


def _is_fair(fault, settings, server):
    """Only a rename can be stopped from running late, and only where it refuses a taken name."""
    is_overwritten = server.get("rename_overwrites") and (
        "controlFile" in settings or settings.get("ifExists") != "replace"
    )
    return fault.late is None or (fault.operation == "rename" and not is_overwritten)


def random_named_schedule(seed):
    rng = random.Random(seed)
    replaces = rng.random() < 0.75
    whole = not replaces or rng.random() < 0.75
    settings = {"format": "file"} if whole else {"filePerBatch": True}
    settings |= {
        "ifExists": "replace" if replaces else "fail",
        "parallelFiles": rng.choice([1, 2, 8]),
        "retryForSecs": rng.choice([0, 1, 30, 30]),
        "ifUnconfirmed": rng.choice(["resend", "resend", "fail"]),
        **rng.choice([{}, {}, {"tempDirectory": "/tmp"}]),
        **rng.choice([{}, {"controlFile": CONTROL}]),
    }
    server = random_server(rng) | {"read_only": set()}
    if not replaces and (server["forbidden"] or server["loses_directory_for"]):
        settings.pop("controlFile", None)
        server["rename_overwrites"] = False  # as nothing would show that a name is taken
    if "stat" in server["forbidden"] and {"tempDirectory", "controlFile"} <= settings.keys():
        server["loses_directory_for"] = 0  # as nothing would show that it hides an old control file
    faults = [random_fault(rng) for _ in range(rng.choice([0, 1, 1, 2, 3, 5, 8]))]
    for fault in faults:
        fault.operation = rng.choice([fault.operation, "rename"])
    senders = []
    for number in range(rng.randint(1, 5)):
        options = {"idempotency_key": f"key-{number}"} if rng.random() < 0.4 else {}
        if whole:
            options |= {"parts": rng.choice([1, 3]), "pause": rng.choice([0, 0.01, 0.1, 4])}
        disconnects = [random_moment(rng) if rng.random() < 0.3 else None for _ in range(3)]
        name, resend_after = rng.choice(["a/feed", "a/feed", "b/other"]), rng.choice([0.001, 15])
        senders.append(Sender(name, random_moment(rng), disconnects, resend_after, options))
    return Schedule(
        seed,
        senders,
        settings,
        server=server,
        faults=[
            f
            for f in faults
            if is_survivable(f, settings, server) and _is_fair(f, settings, server)
        ],
        events=random_events(rng, collectors=True),
        shutdown_at=random_moment(rng) if rng.random() < 0.15 else None,
        shutdown_secs=rng.choice([0, 0.52, 2, 25]),
    )
