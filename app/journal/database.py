"""Runs the journal's transactions in threads, so that none blocks the event loop."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal, TypeVar

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from ..errors import JournalDownError
from .migrations import migrate
from .sql import Transaction

T = TypeVar("T")
Work = Callable[[Transaction], T]

TIMEOUT_SECS = 5.0
"""A transaction that takes longer counts as failed."""


class Store(ABC):
    """One kind of database. Its methods block."""

    kind: Literal["sqlite", "postgresql", "memory"]
    name: str
    """For messages. It holds no secret."""
    errors: tuple[type[Exception], ...]
    """What the driver raises."""

    @abstractmethod
    def connect(self) -> Connection:
        """A connection in autocommit mode."""

    @abstractmethod
    def begin(self, connection: Connection, *, write: bool, sync: bool) -> None:
        """Without `sync`, the commit need only survive the end of the process."""

    def now(self) -> int:
        """The database's time in microseconds. It does not block."""
        return time.time_ns() // 1000

    def read_clock(self, transaction: Transaction) -> None:  # noqa: B027
        """Corrects `now`, if the database has a clock of its own."""

    def interrupt(self, connection: Connection) -> None:  # noqa: B027
        """Makes the call that another thread is waiting in fail. It does not block."""


class Session:
    """A connection that is opened when it is needed, and the one thread that uses it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._errors: tuple[type[Exception], ...] = DBAPIError, *store.errors
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="journal")
        self._connection: Connection | None = None

    async def run(self, work: Work[T], *, write: bool, sync: bool) -> T:
        future = self._thread.submit(self.transact, work, write=write, sync=sync)
        try:
            async with asyncio.timeout(TIMEOUT_SECS):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            if future.running() and (connection := self._connection):
                self._store.interrupt(connection)
            reason = f"gave no answer for {TIMEOUT_SECS:g} s"
            raise JournalDownError(f"{self._store.name} {reason}") from None

    async def close(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await asyncio.wrap_future(self._thread.submit(self._disconnect))
        self._thread.shutdown(wait=False)

    def transact(self, work: Work[T], *, write: bool, sync: bool) -> T:
        """Blocks. If a connection that was open fails before the commit, tries a new one."""
        while True:
            may_repeat = self._connection is not None
            try:
                connection = self._connection or self._connect()
                self._store.begin(connection, write=write, sync=sync)
                result = work(Transaction(connection, self._store.now))
                may_repeat = False
                connection.connection.commit()
                return result
            except self._errors as error:
                self._disconnect()
                if not may_repeat:
                    reason = str(getattr(error, "orig", error)).partition("\n")[0]
                    raise JournalDownError(f"{self._store.name}: {reason}") from None
            except BaseException:
                self._disconnect()
                raise

    def _connect(self) -> Connection:
        self._connection = connection = self._store.connect()
        self._store.begin(connection, write=True, sync=True)
        migrate(Transaction(connection, self._store.now), self._store.name)
        connection.connection.commit()
        return connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(*self._errors):
                connection.connection.rollback()
            connection.invalidate()


class Database:
    """A `Store`, with one session for writing and one for reading.

    A call that raises `JournalDownError` may still have committed. `work` may run twice.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._writer = Session(store)
        self._reader = self._writer if store.kind == "memory" else Session(store)

    async def write(self, work: Work[T], *, sync: bool = True) -> T:
        return await self._writer.run(work, write=True, sync=sync)

    async def read(self, work: Work[T]) -> T:
        return await self._reader.run(work, write=False, sync=False)

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in {self._writer, self._reader}))
