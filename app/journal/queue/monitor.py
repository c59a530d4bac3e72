"""Watches all queues in the database: starts runs, wakes the deliveries, and sets the gauges."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ... import logs
from ...errors import JournalDownError
from ...metrics import Metrics, QueueMetrics
from ..journal import Journal
from ..schema import SECOND
from ..sql import Transaction
from . import landing, rows, runs, storing
from .runs import QueueSpec
from .status import QueueState, queue_states

T = TypeVar("T")

_POLL_SECS, _POLL_SECS_WITHOUT_QUEUES = 1.0, 60.0
_REFRESH_SECS = 1.0


class QueueMonitor:
    """Each replica runs one. It also sees queues whose destinations have left the configuration."""

    def __init__(self, journal: Journal, metrics: Metrics) -> None:
        self.specs: dict[str, QueueSpec] = {}
        self.states: dict[str, QueueState] = {}
        """As they were last read."""
        self.journal, self._metrics = journal, metrics
        self._wake: dict[str, Callable[[], object]] = {}
        self._gauges: dict[str, QueueMetrics] = {}
        self._uploads: set[int] = set()
        self._not_started: set[str] = set()
        self._needs_tidying = asyncio.Event()
        self._has_read = False

    def add(self, spec: QueueSpec, wake: Callable[[], object]) -> None:
        """`wake` is called when the queue has something to deliver."""
        name = spec.destination
        self.specs[name], self._wake[name] = spec, wake
        self._not_started.add(name)
        self._gauges[name] = QueueMetrics(self._metrics, name)
        self._gauges[name].limit.set(spec.max_bytes)

    async def keep_watching(self) -> None:
        while True:
            await self._guarded(self._poll)
            pause = (_POLL_SECS if self.specs else _POLL_SECS_WITHOUT_QUEUES) * self.journal.pace
            now = self.journal.now()
            times = (
                self.states[name].row.next_run or 0 for name in self.specs.keys() & self.states
            )
            await asyncio.sleep(
                min([pause, *((t - now) / SECOND + 0.001 for t in times if t > now)])
            )

    async def keep_tidying(self) -> None:
        """Removes what has landed or been cancelled, if no process that delivers is doing so."""
        while await self._needs_tidying.wait():
            self._needs_tidying.clear()
            await self._guarded(self._tidy)

    async def refresh(self) -> None:
        """Keeps the last states if the database is down or slow."""
        if self._has_read and not (self.specs or self.states):
            return
        with suppress(JournalDownError, TimeoutError):
            async with asyncio.timeout(_REFRESH_SECS):
                await self._read()

    async def room(self, spec: QueueSpec) -> int:
        queue = await self.journal.database.read(partial(rows.load_queue, id_=spec.id))
        return spec.max_bytes - (queue.bytes if queue else 0)

    async def change(self, work: Callable[[Transaction], T]) -> T:
        """Commits what an admin has asked for, and acts on it at once."""
        result = await self.journal.transact(lambda transaction, _: work(transaction))
        await self._guarded(self._poll)
        return result

    def start_upload(self, delivery: int) -> None:
        self._uploads.add(delivery)

    def end_upload(self, delivery: int) -> None:
        self._uploads.discard(delivery)

    async def _guarded(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except JournalDownError:
            pass
        except Exception as error:  # noqa: BLE001 - the next runs must still start
            logs.bug("could not look after the queues", error)

    async def _poll(self) -> None:
        if await self._read():
            self._needs_tidying.set()
        if behind := [spec for spec in self.specs.values() if self._is_behind(spec)]:
            await self.journal.transact(partial(_keep_time, behind, frozenset(self._not_started)))
            self._not_started.clear()
            await self._read()
        for name, state in self.states.items():
            if state.has_work:
                self._wake[name]()

    def _is_behind(self, spec: QueueSpec) -> bool:
        if spec.destination in self._not_started or not (
            state := self.states.get(spec.destination)
        ):
            return True
        now = self.journal.now()
        own = spec.next_run(state.row.last_run, now)
        return bool(own and not now < (state.row.next_run or 0) <= own)

    async def _read(self) -> bool:
        """Returns whether there is something to tidy."""

        def read(transaction: Transaction) -> tuple[dict[str, QueueState], bool]:
            return queue_states(transaction, self.specs), any(self._leftovers(transaction))

        if not self.journal.up:
            raise self.journal.down_error()
        self.states, has_leftovers = await self.journal.database.read(read)
        self._has_read = True
        for name in self.states.keys() | self._gauges.keys():
            self._set_gauges(name)
        return has_leftovers

    def _leftovers(self, transaction: Transaction) -> tuple[list[int], list[int]]:
        unused = storing.unused_uploads(transaction, self.journal.lease, self._uploads)
        return landing.landed_partitions(transaction), unused

    async def _tidy(self) -> None:
        journal = self.journal
        partitions, uploads = await journal.database.read(self._leftovers)
        remove_landed = partial(landing.remove_landed, key_life=journal.key_life)
        steps = [partial(remove_landed, partition_id=id_) for id_ in partitions]
        steps += [partial(storing.delete_blocks, delivery=id_) for id_ in uploads]
        for step in steps:
            while await journal.transact(partial(_without_lease, step)):
                pass

    def _set_gauges(self, name: str) -> None:
        if name not in self._gauges:
            self._gauges[name] = QueueMetrics(self._metrics, name)
        gauges, now = self._gauges[name], self.journal.now()
        state = self.states.get(name) or QueueState(rows.QueueRow(0, name))
        gauges.bytes.set(state.row.bytes)
        gauges.deliveries.set(state.row.deliveries)
        gauges.oldest.set(state.oldest_secs(now))
        gauges.overdue.set(state.overdue_secs(now))
        gauges.stuck.set(state.stuck)
        gauges.stranded.set(state.stranded)
        gauges.next_run.set((state.row.next_run or 0) / SECOND if name in self.specs else 0)


def _keep_time(
    specs: list[QueueSpec], starting: frozenset[str], transaction: Transaction, _: int
) -> None:
    for spec in specs:
        runs.keep_time(transaction, spec, is_starting=spec.destination in starting)


def _without_lease(work: Callable[[Transaction], T], transaction: Transaction, _: int) -> T:
    return work(transaction)
