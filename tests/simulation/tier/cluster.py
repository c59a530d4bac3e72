"""Three replicas on one journal and one server, and the faults that strike them."""

import asyncio
import math
import random
from dataclasses import dataclass, field

from app.errors import Cause, ConnectionLostError
from app.journal.journal import Journal
from tests.simulation.disk import is_hidden
from tests.simulation.server import Server
from tests.simulation.tier.process import Process
from tests.simulation.tier.store import ReplicaDatabase, SharedStore
from tests.simulation.virtual_time import PROCESS, call_outside, now
from tests.simulation.world import Service, configuration

REPLICAS = 3
KINDS = ("kill", "pause", "cut", "db-error", "db-down", "db-outage", "stop")
DATABASE_STEPS = ("claim", "counter", "intent", "outcome", "takeover", "adopt", "settle")
QUEUE_STEPS = ("store", "run", "job", "dequeue")
SERVER_STEPS = ("open", "write", "close", "rename", "control", "remove", "look", "settling")
_STEP_OF = {"stat": "look", "read": "look", "sync": "write"}
_TOP = {"stateDir": "/unused"}  # a counter or a queue needs one


@dataclass
class Strike:
    """A fault that hits the replica that reaches a step, `before` or `after` it takes effect.

    step     what a transaction does, or a call to the server. `control` is the rename of a
             control file, and `settling` any call while the replica holds another's open intent.
    kind     `kill` or `stop` it, and start another after `seconds`; `pause` it; `cut` its link to
             the server; fail one transaction (`db-error`), all of its own (`db-down`), or those of
             all replicas (`db-outage`)
    late     seconds after which the server still runs the calls that it had been sent
    """

    step: str
    kind: str
    when: str = "before"
    skip: int = 0
    seconds: float = 25
    late: float | None = None
    fired: bool = field(default=False, repr=False)


class Replica(Service, Process):
    """One process of the tier."""

    def __init__(self, cluster, shrink):
        Service.__init__(self, cluster.server, shrink)
        Process.__init__(self)
        self.killed_at = None
        self.is_starting, self.ready, self.is_stopping = True, False, False
        self.gone = asyncio.get_running_loop().create_future()
        self.cut_until = self.database_down_until = -math.inf
        self.times_out = random.random() < 0.5
        """Whether a transaction that a pause interrupted fails, although it has committed."""
        self._cluster = cluster

    @property
    def has_database(self):
        return now() > max(self.database_down_until, self._cluster.outage_until)


class WatchedServer(Server):
    """Also keeps what became of each uploaded file, and has a partner who takes them."""

    def __init__(self, on_step):
        super().__init__()
        self.takes_after = None  # seconds after which the partner takes a file that appears
        self.uploaded = {}  # by each path that it was opened as or renamed to
        self.names = {}  # by file: (time, path), with None as the path once it is gone
        self.on_step = on_step
        self.dial_refusal = self._refuse_if_cut

    def on_call(self, connection, request, when):
        step = _STEP_OF.get(request.operation, request.operation)
        if step == "rename" and request.path.endswith(".ctl"):
            step = "control"
        self.on_step(connection.client, step, when)

    def control_uploads(self, sha256):
        return [file for file in self.names if file.data.endswith(f" {sha256}".encode())]

    def was_untraceable(self, file, moment):
        """Whether, by then, nothing on the server showed if the file had been renamed."""
        names = [path for at, path in self.names[file] if at <= moment]
        is_gone = names[-1:] == [None] and all(file is not each for _, each in self.removed)
        return is_gone or (bool(names) and "stat" in self.forbidden)

    def collect(self):
        self._lose(self.visible().values())
        super().collect()

    def discard(self, uploads):
        self._lose(self.files[path] for path in self.hidden() if self.files[path] in uploads)
        super().discard(uploads)

    def remove(self, path):
        self._lose([self._find(path)])
        super().remove(path)

    def _put(self, path, file):
        self._lose([self.files[path]] if path in self.files else [])
        self.uploaded[path] = file
        self.names.setdefault(file, []).append((now(), path))
        if self.takes_after is not None and not is_hidden(path):
            call_outside(self.takes_after, self.collect)
        return super()._put(path, file)

    def _lose(self, files):
        for file in files:
            self.names[file].append((now(), None))

    def _refuse_if_cut(self):
        if now() <= PROCESS.get().cut_until:
            return ConnectionLostError("no connection", Cause.CONNECTION)
        return None


class Cluster:
    """Keeps three replicas running, and applies the schedule's strikes."""

    def __init__(self, schedule, size=REPLICAS, new_store=SharedStore, top=None):
        self.server = WatchedServer(self._on_call)
        vars(self.server).update(schedule.server, faults=schedule.faults)
        self.server.folders["/tmp"] = 0
        self.store = new_store()
        self.config = configuration(schedule.settings, top or _TOP)
        self.replicas = [None] * size
        self.everyone = []  # also those that have ended
        self.strikes = []
        self.steps = []  # (time, step), in the order in which they took effect
        self.troubles = []  # (start, end) of each strike
        self.outage_until = -math.inf
        self._schedule = schedule
        self._tasks = []

    async def start(self):
        await asyncio.gather(*(self._start_replica(slot) for slot in range(len(self.replicas))))
        self.steps.clear()
        self.strikes = self._schedule.strikes

    async def close(self):
        """A killed replica runs again only now, with no way to reach anything, to end its tasks."""
        self.strikes, self.replicas = [], []
        for replica in self.everyone:
            replica.resume()
        while any(replica.is_starting for replica in self.everyone):
            await asyncio.sleep(0.1)
        for replica in self.everyone:
            replica.runtime.config = self.config.model_copy(update={"shutdown_secs": 0})
            if not replica.is_stopping:
                self.spawn(replica, replica.runtime.__aexit__())
        await asyncio.gather(*self._tasks)
        self.store.close()

    def is_busy(self):
        is_uploading = any(each.ready and each.destination.buffer_bytes for each in self.replicas)
        is_starting = not all(replica.ready for replica in self.replicas)
        has_changes = any(each.ready and each.runtime.journal.changes for each in self.replicas)
        return is_uploading or is_starting or has_changes or self.store.is_busy()

    def strike_all(self, kind, seconds):
        for replica in self.replicas:
            if replica.killed_at is None:
                self._strike(replica, Strike("", kind, seconds=seconds), is_transaction=False)

    def spawn(self, replica, work):
        self._tasks.append(task := replica.spawn(work))
        return task

    def _start_replica(self, slot):
        if not self.replicas:
            return None
        replica = self.replicas[slot] = Replica(self, self._schedule.shrink)
        replica.clock_error = self._schedule.clock_spread * (slot - 1)
        self.everyone.append(replica)
        latency = self._schedule.database_latency
        database = ReplicaDatabase(self.store, replica, self._on_step, latency)
        own_config = self._prepare(replica)

        async def start():
            await replica.build_runtime(
                own_config, lambda config, metrics: Journal(database, config.journal, metrics)
            ).__aenter__()
            replica.is_starting, replica.ready = False, replica.killed_at is None

        return self.spawn(replica, start())

    def _prepare(self, replica):
        """Returns the configuration of a replica that is about to start."""
        return self.config

    def _on_call(self, replica, step, when):
        self._on_step(
            replica, {step, "settling"} if self.store.is_settling(replica) else {step}, when
        )

    def _on_step(self, replica, steps, when):
        if when == "after" and self.strikes is self._schedule.strikes:
            self.steps += [(now(), step) for step in sorted(steps)]
        for strike in self.strikes:
            if strike.step in steps and strike.when == when and not strike.fired:
                strike.skip -= 1
                if strike.skip < 0 and replica.killed_at is None:
                    strike.fired = True
                    self._strike(
                        replica, strike, is_transaction=strike.step in DATABASE_STEPS + QUEUE_STEPS
                    )

    def _strike(self, replica, strike, *, is_transaction):
        until = now() + strike.seconds
        match strike.kind:
            case "kill":
                self._kill(replica, strike)
                until = now()
            case "stop":
                self.spawn(replica, self._stop(replica, strike))
            case "pause":
                replica.pause()
                call_outside(strike.seconds, lambda: replica.killed_at is None and replica.resume())
            case "cut":
                self._cut(replica, until, strike.late)
            case "db-error":
                until = now() + (0.01 if is_transaction else 0.2)
                replica.database_down_until = max(replica.database_down_until, until)
            case "db-down":
                replica.database_down_until = max(replica.database_down_until, until)
            case "db-outage":
                self.outage_until = max(self.outage_until, until)
        self.troubles.append((now(), until))

    async def _stop(self, replica, strike):
        if replica.ready:
            replica.ready, replica.is_stopping = False, True
            await replica.runtime.__aexit__()
            await asyncio.sleep(0.1)
            self._kill(replica, strike)

    def _kill(self, replica, strike):
        """None of its code runs any more, not even a `finally`."""
        if replica.killed_at is not None or not self.replicas:
            return
        replica.pause()
        replica.killed_at, replica.ready, replica.database_down_until = now(), False, math.inf
        replica.gone.set_result(None)
        self._cut(replica, math.inf, strike.late)
        self.troubles.append((now(), now() + (0 if self._has_others() else strike.seconds)))
        call_outside(strike.seconds, self._start_replica, self.replicas.index(replica))

    def _has_others(self):
        return any(replica.ready for replica in self.replicas)

    def _cut(self, replica, until, late):
        replica.cut_until = max(replica.cut_until, until)
        for connection in self.server.connections:
            if connection.client is replica and not connection.is_closed():
                connection.end(late)
