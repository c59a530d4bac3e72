"""The database that the replicas share. Triggers tell which step each transaction is."""

import asyncio
import json
from dataclasses import dataclass, field
from functools import cache

from app.errors import JournalDownError
from app.journal.database import TIMEOUT_SECS, Database
from app.journal.schema import SECOND
from tests.simulation.database import SimulatedStore
from tests.simulation.virtual_time import PROCESS, now

_FILE = "'file', new.id, new.state, new.owner, new.decided, new.intent"
_TRIGGERS = {
    "INSERT ON sftpost_deliveries WHEN new.key NOT NULL": "'claim'",
    "UPDATE ON sftpost_deliveries WHEN old.owner IS NULL AND new.owner NOT NULL": "'claim'",
    "UPDATE ON sftpost_deliveries WHEN old.owner NOT NULL AND new.owner IS NULL": "'outcome'",
    "INSERT ON sftpost_counters": "'counter'",
    "UPDATE ON sftpost_counters": "'counter'",
    "INSERT ON sftpost_files": _FILE,
    "UPDATE ON sftpost_files": _FILE,
    "INSERT ON sftpost_shares WHEN new.ranges NOT NULL": "'keyed', new.file",
    "INSERT ON sftpost_leases": "'lease', new.id",
    "DELETE ON sftpost_leases": "'takeover', old.id",
    "INSERT ON sftpost_queue_items": "'store', new.delivery",
    "INSERT ON sftpost_queue_runs": "'run', new.time",
    "UPDATE ON sftpost_queue_partitions WHEN new.job > coalesce(old.job, 0)": "'job'",
    "DELETE ON sftpost_queue_items": "'dequeue'",
}


@cache
def _empty_journal():
    store = SimulatedStore()
    for number, (event, values) in enumerate(_TRIGGERS.items()):
        store.sqlite.execute(
            f"CREATE TRIGGER t{number} AFTER {event} BEGIN SELECT note({values}); END"
        )
    return store.sqlite.serialize()


@dataclass
class FileHistory:
    """What has been committed about one file."""

    states: list[str] = field(default_factory=list)
    marks: set[str | None] = field(default_factory=set)  # each value of `decided`
    keyed: bool = False
    owner: int | None = None
    adopted: bool = False
    temporaries: list[str] = field(default_factory=list)
    decided_at: float | None = None
    decided_on_control: bool = False
    has_landed: bool = False
    """Whether its last intent left only the control file."""


class _RolledBackError(Exception):
    pass


class SharedStore(SimulatedStore):
    """Keeps the history of the files and leases, which the tables do not."""

    def __init__(self):
        super().__init__(_empty_journal())
        self.files = {}
        self.leases = {}  # the replica that started each
        self.lease_ends = {}
        self.stored = {}  # when each delivery was queued, in that order
        self.runs = []  # (when it was started, its scheduled time)
        self.clock_shift = 0
        self._notes = []
        self.sqlite.create_function("note", -1, lambda *note: self._notes.append(note))

    def now(self):
        """As with PostgreSQL, a replica's clock may be wrong until it next reads the server's."""
        error = getattr(PROCESS.get(), "clock_error", 0)
        return super().now() + int((self.clock_shift + error) * SECOND)

    def read_clock(self, transaction):
        PROCESS.get().clock_error = 0

    def rows(self, table):
        cursor = self.sqlite.execute(f"SELECT * FROM sftpost_{table}")
        names = [name for name, *_ in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor]

    def is_busy(self):
        landing = "SELECT 1 FROM sftpost_deliveries WHERE state = 'landing'"
        is_open = any(file.states[-1] == "open" for file in self.files.values())
        return is_open or bool(self.sqlite.execute(landing).fetchall())

    def is_settling(self, replica):
        owners = (file.owner for file in self.files.values() if file.adopted)
        return any(self.leases.get(owner) is replica for owner in owners)

    def attempt(self, replica, work, may_commit, *, sync=True):
        """Returns the steps and result of `work`, or None if `may_commit` refuses its steps.

        `sync` matters only to a subclass that can lose power.
        """

        def run(transaction):
            self._notes.clear()
            result = work(transaction)
            steps = {self._step_of(*note) for note in self._notes} or {"other"}
            if not may_commit(steps):
                raise _RolledBackError
            return steps, result

        try:
            outcome = self.transact(run)
        except _RolledBackError:
            return None
        for note in self._notes:
            self._remember(replica, *note)
        return outcome

    def _step_of(self, kind, *values):
        if kind != "file":
            return "other" if kind in ("lease", "keyed") else kind
        id_, state, owner, *_ = values
        before = self.files.get(id_)
        if before and before.owner is None and owner:
            return "adopt"
        if before and before.adopted:
            return "settle"
        return "intent" if state == "open" and owner else "outcome"

    def _remember(self, replica, kind, *values):
        if kind == "lease":
            self.leases[values[0]] = replica
        elif kind == "keyed":
            self.files[values[0]].keyed = True
        elif kind == "store":
            self.stored.setdefault(values[0], now())
        elif kind == "run":
            self.runs.append((now(), values[0] / SECOND))
        elif kind == "takeover":
            self.lease_ends[values[0]] = now()
        elif kind == "file":
            id_, state, owner, decided, intent = values
            file = self.files.setdefault(id_, FileHistory())
            file.adopted |= self._step_of(kind, *values) == "adopt" and bool(file.states)
            file.states.append(state)
            file.marks.add(decided)
            file.owner, known = owner, json.loads(intent or "{}")
            if decided and file.decided_at is None:
                file.decided_at, file.decided_on_control = now(), file.has_landed
            file.has_landed = known.get("has_landed", file.has_landed and not known)
            temporary = known.get("temporary")
            if temporary and temporary not in file.temporaries:
                file.temporaries.append(temporary)


class ReplicaDatabase(Database):
    """One replica's connection. A transaction takes time, and a fault can hit its commit."""

    def __init__(self, store, replica, on_step, latency):
        self.store = store
        self._replica, self._on_step, self._latency = replica, on_step, latency

    async def write(self, work, *, sync=True):
        replica, started = self._replica, now()
        outcome = None
        while outcome is None:  # after a pause, the transaction starts again
            await asyncio.sleep(self._latency)
            self._raise_if_down()
            outcome = self.store.attempt(replica, work, self._may_commit, sync=sync)
        steps, result = outcome
        self._on_step(replica, steps, "after")
        self._raise_if_down()
        await asyncio.sleep(self._latency)
        if now() - started > TIMEOUT_SECS and replica.times_out:
            raise JournalDownError("the database gave no answer")
        return result

    async def read(self, work):
        await asyncio.sleep(self._latency)
        self._raise_if_down()
        result = self.store.transact(work)
        await asyncio.sleep(self._latency)
        return result

    async def close(self):
        pass

    def _may_commit(self, steps):
        self._on_step(self._replica, steps, "before")
        return self._replica.held is None and self._replica.has_database

    def _raise_if_down(self):
        if not self._replica.has_database:
            raise JournalDownError("the database: no connection")
