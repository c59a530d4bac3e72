"""One sftpost between a partner's server and a destination's, and the faults that strike it."""

import asyncio
import os
import random
import sqlite3
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

from app.destination.naming import FileNamer
from app.destination.queue.naming import QueueNamer
from app.errors import Cause, ConnectionLostError
from tests.simulation.disk import EPOCH
from tests.simulation.server import Server
from tests.simulation.sources.storage import JournalFile, StateFile
from tests.simulation.sources.threads import simulated_threads
from tests.simulation.tier.cluster import Cluster
from tests.simulation.virtual_time import PROCESS, now
from tests.simulation.world import ACCOUNT

OUTBOX = "/outbox"
KINDS = ("kill", "power", "stop", "pause", "cut", "cut-source", "db-error", "db-down")
"""As in `Strike`. `power` is a power cut, and `cut-source` cuts the link to the partner."""
SOURCE_STEPS = {
    "list": "list",
    "stat": "examine",
    "read": "download",
    "rename": "move",
    "remove": "delete",
}
"""The step that each call to the partner's server counts as."""


class PartnerServer(Server):
    """The server that the source reads. Like SFTP version 3, it gives times in whole seconds."""

    def __init__(self, on_step):
        super().__init__()
        self.folders[OUTBOX] = 0
        self.cut_until = -1
        self.dial_refusal = self._refuse_if_cut
        self._on_step = on_step

    def on_call(self, connection, request, when):
        if step := SOURCE_STEPS.get(request.operation):
            self._on_step(connection.client, {step}, when)

    def _now(self):
        return int(super()._now())

    def _refuse_if_cut(self):
        if now() <= self.cut_until or PROCESS.get().killed_at is not None:
            return ConnectionLostError("no connection", Cause.CONNECTION)
        return None


class Machine(Cluster):
    """A cluster of one process, whose `stateDir` outlives it."""

    def __init__(self, schedule):
        self._resources = ExitStack()
        self._folder = Path(self._resources.enter_context(TemporaryDirectory()))
        source = {"id": "in", "destination": "partner", **ACCOUNT, **schedule.source}
        top = {"stateDir": str(self._folder), "sources": [source]}
        super().__init__(schedule, 1, JournalFile, top)
        self.partner_server = PartnerServer(self._on_step)
        vars(self.partner_server).update(schedule.partner_server, faults=schedule.partner_faults)
        self.state = StateFile(self._on_step)
        self._has_lost_power = False

    @property
    def source(self):
        """None while no process is running."""
        [process] = self.replicas
        return process.runtime.sources["in"] if process.ready else None

    def last_trouble(self):
        """When the last fault so far has ended, or will end."""
        faults = self._schedule.faults + self._schedule.partner_faults
        moments = [moment for fault in faults for moment in fault.fired]
        return max([self.server.last_late_call, *moments, *(end for _, end in self.troubles)])

    async def start(self):
        self._resources.enter_context(self._surroundings())
        await super().start()

    async def close(self):
        with self._resources:
            await super().close()

    @contextmanager
    def _surroundings(self):
        """Replaces all that a source would take from the real machine, and shrinks its limits."""

        async def open_session(_settings, _timeout, stall_after, observer):
            return await self.partner_server.dial(stall_after, observer)

        def wall_clock():
            return EPOCH + loop.time()  # threads call it too, and have no running loop

        loop, limits = asyncio.get_running_loop(), self._schedule.limits
        random_bytes = _seeded_bytes(self._schedule.seed)
        sqlite = SimpleNamespace(**vars(sqlite3) | {"connect": self.state.connect})
        files = {"open": lambda path, _: str(path), "fsync": self.state.sync, "close": bool}
        with ExitStack() as stack:
            for replacement in (
                patch("app.remote.ssh.connect.open_session", open_session),
                patch("app.state.sqlite.sqlite3", sqlite),
                patch("app.state.sqlite.os", SimpleNamespace(**vars(os) | files)),
                patch.multiple(time, time=wall_clock, monotonic=loop.time),
                patch.object(FileNamer.__init__, "__defaults__", (wall_clock,)),
                patch.object(QueueNamer.__init__, "__defaults__", (wall_clock, False)),
                patch.object(os, "urandom", random_bytes),
                patch.object(random, "_urandom", random_bytes),  # which `secrets` draws on
                simulated_threads(may_block="app.sources.reader.WHOLE_BYTES" in limits),
                *(patch(name, value) for name, value in limits.items()),
            ):
                stack.enter_context(replacement)
            yield

    def _prepare(self, replica):
        """Each process has a folder of its own, as a killed one still holds its lock."""
        if self._has_lost_power:
            self._has_lost_power = False
            self.state.lose_power()
            self.store.lose_power()
        return self.config.model_copy(update={"state_dir": self._folder / str(len(self.everyone))})

    def _strike(self, replica, strike, *, is_transaction):
        if strike.kind == "power":
            self._has_lost_power = True
            self._kill(replica, strike)
        elif strike.kind == "cut-source":
            server = self.partner_server
            server.cut_until = max(server.cut_until, now() + strike.seconds)
            server.disconnect()
            self.troubles.append((now(), server.cut_until))
        else:
            super()._strike(replica, strike, is_transaction=is_transaction)

    def _kill(self, replica, strike):
        if replica.killed_at is None:
            self.partner_server.disconnect()
        super()._kill(replica, strike)


def _seeded_bytes(seed):
    """A stand-in for `os.urandom`, with a stream for each line that calls it.

    One stream would depend on earlier runs, as SQLAlchemy draws from it once for each statement.
    """
    streams = {}

    def random_bytes(size):
        frame = sys._getframe(1)
        while frame.f_globals["__name__"] in ("random", "secrets", "uuid"):
            frame = frame.f_back
        caller = f"{seed} {frame.f_globals['__name__']} {frame.f_lineno}"
        if caller not in streams:
            streams[caller] = random.Random(caller)
        return streams[caller].randbytes(size)

    return random_bytes
