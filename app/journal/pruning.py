"""Keeps the journal within `keepDays` and `maxBytes`, and sets the gauges that need a query."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from prometheus_client import Gauge

from .. import logs
from ..errors import SftpostError
from ..units import MIB
from . import removal
from .database import Database, Work
from .journal import Journal
from .lookup import LAST_ID, first_id_at
from .removal import FreeRows, Removable
from .schema import SECOND
from .size import JournalSize, measure, release_pages
from .sql import Transaction

_SPARE_BYTES = 4 * MIB
"""A SQLite file gives unused pages back when it is this much larger than the bound."""
_FASTEST_GROWTH = 10 * MIB
"""In a second."""
_LONGEST_PAUSE = 5
_SOONEST, _UNFINISHED, _LATEST = SECOND, 15 * SECOND, 600 * SECOND
"""When a window is read again: at the soonest, with an unfinished row, and at the latest."""


class _Window(NamedTuple):
    """A range of ids in which no row may go before `until`."""

    first: int
    last: int
    until: int


async def _write_and_rest(database: Database, work: Work[None]) -> None:
    """Leaves the lock to other processes for at least a third of the time."""
    clock = asyncio.get_running_loop().time
    started = clock()
    await database.write(work, sync=False)
    await asyncio.sleep((clock() - started) / 2)


class _Walk:
    """Deletes a table's rows, oldest first. It remembers the ranges that it must keep.

    So a million live keys at the start of the table are read once, and not for each batch.
    """

    def __init__(self, journal: Journal, table: Removable, size: int, unfinished: int) -> None:
        self._journal, self._table, self._size, self._unfinished = journal, table, size, unfinished
        self._kept: list[_Window] = []
        self.reached = 0
        """Up to this id, the last step left nothing that may go."""

    async def step(self, last: int) -> bool:
        """Deletes a batch of the rows up to the id `last`. Returns whether there may be more."""
        database, now = self._journal.database, self._journal.now()
        self._kept = sorted(window for window in self._kept if window.until > now)
        first = 0
        for window in self._kept:
            if window.first <= first <= window.last:
                first = window.last + 1
        batch, end, until = await database.read(partial(self._search, first, last, now))
        if ids := batch.ids:
            await _write_and_rest(database, lambda t: self._table.remove(t, ids, now))
        self.reached = (end or last) if batch.is_last else batch.highest or 0
        now = self._journal.now()
        if not batch.is_last:  # PostgreSQL reads deleted rows' index entries until it vacuums
            self._kept.append(_Window(first, self.reached, now + _SOONEST))
        elif end and until:
            self._kept.append(_Window(first, end, min(max(until, now + _SOONEST), now + _LATEST)))
        return bool(end) or not batch.is_last

    def _search(
        self, first: int, last: int, now: int, transaction: Transaction
    ) -> tuple[FreeRows, int | None, int | None]:
        """The batch, the end of its window if more follow, and until when the rest must stay."""
        end = self._table.window_end(transaction, first, last)
        batch = self._table.batch(transaction, first, end or last, now, self._size)
        if not (end and batch.is_last):
            return batch, end, None
        unknown = transaction.now() + self._unfinished
        return (
            batch,
            end,
            self._table.next_free(transaction, first, end, now, unknown) or unknown,
        )


class Pruner:
    """Each replica runs one. They delete the same oldest rows, so none deletes too much."""

    def __init__(self, journal: Journal, awaiting_admin: Mapping[str, Gauge]) -> None:
        self._journal, self._awaiting_admin = journal, awaiting_admin
        self._limit = min(journal.settings.max_bytes, journal.database.store.max_bytes)
        size = max(50, min(self._limit // 20_000, 1000))  # a few per cent of a small journal
        self._deliveries = _Walk(journal, removal.DELIVERIES, size, _UNFINISHED)
        self._files = _Walk(journal, removal.UNUSED_FILES, size, _LATEST)
        self._used = 0
        journal.metrics.limit.set(self._limit)

    async def run(self) -> None:
        """Prunes each second, or every few while the journal is far from its bound."""
        waited, pause = float(_LONGEST_PAUSE), 1.0
        while True:
            await asyncio.sleep(pause * self._journal.pace)
            waited += pause
            try:
                if self._journal.up:
                    await self.prune()
                if self._journal.up and waited >= _LONGEST_PAUSE:
                    waited = 0
                    await self.count_awaiting_admin()
            except SftpostError as error:
                logs.warning("could not prune the journal", detail=str(error))
            except Exception as error:  # noqa: BLE001 - the journal would grow without end
                logs.bug("could not prune the journal", error)
            pause = max(1, min((self._limit - self._used) / _FASTEST_GROWTH, _LONGEST_PAUSE))

    async def prune(self) -> None:
        """Returns when nothing more must go, or nothing more may."""
        journal = self._journal
        expired = first_id_at(journal.now() - int(journal.settings.keep_days * 86_400 * SECOND))
        size, has_more = await self._measure(), True
        while has_more:
            was_over = size.used > self._limit
            has_more = await self._step(LAST_ID if was_over else expired)
            if has_more or was_over:
                size = await self._measure()
            if size.used <= self._limit or (was_over and not has_more):
                self._set_full(size.used > self._limit)
        while size.releasable and size.used + size.releasable > self._limit + _SPARE_BYTES:
            await _write_and_rest(journal.database, release_pages)
            if (size := await self._measure()).used > self._limit:
                break

    async def count_awaiting_admin(self) -> None:
        counts = await self._journal.database.read(removal.count_awaiting_admin)
        for destination, gauge in self._awaiting_admin.items():
            gauge.set(counts.get(destination, 0))

    async def _step(self, last: int) -> bool:
        has_more = await self._deliveries.step(last)
        return await self._files.step(self._deliveries.reached) or has_more

    async def _measure(self) -> JournalSize:
        size = await self._journal.database.read(measure)
        self._used = size.used
        self._journal.metrics.bytes.set(size.used)
        return size

    def _set_full(self, is_full: bool) -> None:
        if is_full and not self._journal.full:
            logs.warning("the journal is full of live keys and unfinished deliveries")
        self._journal.full = is_full
