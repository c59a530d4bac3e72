"""Runs the journal's transactions in threads, so that none blocks the event loop."""

import asyncio
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Literal, Protocol, TypeVar

from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from ..errors import JournalDownError
from .migrations import latest_version, migrate, stored_version
from .sql import Transaction

T = TypeVar("T")
Work = Callable[[Transaction], T]

TIMEOUT_SECS = 5.0
"""A transaction that takes longer counts as failed."""


class DriverConnection(Protocol):
    """A connection of sqlite3 or psycopg."""

    def interrupt(self) -> None:
        """Makes the call that another thread is waiting in fail. It does not block."""

    def close(self) -> None:
        """Undoes what is not committed."""


class Store(ABC):
    """One kind of database. Its methods block."""

    kind: Literal["sqlite", "postgresql", "memory"]
    max_bytes = sys.maxsize
    """The most that it can hold, whatever `journal.maxBytes` allows."""
    dialect: str
    name: str
    """For messages. It holds no secret."""
    driver_error: type[Exception]

    @abstractmethod
    def connect(self) -> DriverConnection:
        """Opens a new connection."""

    @abstractmethod
    def begin(self, connection: Connection, *, write: bool, sync: bool) -> Transaction:
        """Without `sync`, the commit need only survive the end of the process."""

    @abstractmethod
    def explain(self, error: Exception) -> JournalDownError:
        """Words an error of the driver."""

    def now(self) -> int:
        """The database's time in microseconds. It does not block."""
        return time.time_ns() // 1000

    def read_clock(self, transaction: Transaction) -> None:  # noqa: B027
        """Corrects `now`, if the database has a clock of its own."""


class DatabaseSession:
    """A connection that is opened when it is needed, and the one thread that uses it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._jobs: SimpleQueue[tuple[asyncio.Future[Any], Callable[[], object]] | None] = (
            SimpleQueue()
        )
        self._thread: threading.Thread | None = None
        self._driver: DriverConnection | None = None
        self._driver_lock = threading.Lock()
        self._connection: Connection | None = None
        self._running: asyncio.Future[Any] | None = None
        self._abandoned = False
        """Whether nobody waits for the job that is running."""

    async def run(self, work: Work[T], *, write: bool, sync: bool) -> T:
        return await self._call(partial(self._transact, work, write=write, sync=sync))

    async def check(self) -> int:
        """Returns the format version. In an empty database, it makes the tables and undoes that."""
        return await self._call(self._check)

    async def close(self) -> None:
        if self._thread:
            self._interrupt()
            with suppress(JournalDownError):
                await self._call(self._disconnect, seconds=1 if self._driver else 0.01)
            self._jobs.put(None)
            self._thread = None

    async def _call(self, job: Callable[[], T], seconds: float | None = None) -> T:
        """`asyncio.wrap_future` and `asyncio.timeout` would take as long as a small commit."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        self._jobs.put((future, job))
        if not self._thread:
            # An executor's thread would delay the exit, as a connect cannot be interrupted.
            self._thread = threading.Thread(target=self._serve, name="journal", daemon=True)
            self._thread.start()
        timer = loop.call_later(seconds or TIMEOUT_SECS, self._time_out, future)
        try:
            return await future
        finally:
            timer.cancel()

    def _time_out(self, future: asyncio.Future[Any]) -> None:
        if not future.done():
            reason = f"gave no answer for {TIMEOUT_SECS:g} s"
            future.set_exception(JournalDownError(f"{self._store.name} {reason}"))
            if self._running is future or self._abandoned:
                self._interrupt()

    def _interrupt(self) -> None:
        with self._driver_lock:
            self._abandoned = True
            if self._driver:
                self._driver.interrupt()

    def _serve(self) -> None:
        for future, job in iter(self._jobs.get, None):
            self._running, self._abandoned = future, False
            if future.done():
                continue
            try:
                end = partial(future.set_result, job())
            except Exception as error:  # noqa: BLE001 - the caller gets it
                self._disconnect()
                is_drivers = isinstance(error, DBAPIError | self._store.driver_error)
                explained = (
                    self._store.explain(getattr(error, "orig", error)) if is_drivers else error
                )
                end = partial(future.set_exception, explained)
            self._running = None
            with suppress(RuntimeError):  # the loop has closed
                future.get_loop().call_soon_threadsafe(_end_unless_done, future, end)

    def _transact(self, work: Work[T], *, write: bool, sync: bool) -> T:
        """If the server has closed the connection, it tries a new one, unless in the commit."""
        is_old = self._connection is not None
        connection = self._connection or self._migrate(self._connect())
        if self._abandoned:
            return None  # type: ignore[return-value]  # the connection serves the next job
        try:
            result = work(transaction := self._store.begin(connection, write=write, sync=sync))
        except (DBAPIError, self._store.driver_error):
            if self._abandoned or not (is_old and getattr(self._driver, "broken", False)):
                raise
            self._disconnect()
            return self._transact(work, write=write, sync=sync)
        transaction.commit()
        return result

    def _check(self) -> int:
        transaction = self._store.begin(self._connect(), write=False, sync=False)
        if not (version := stored_version(transaction, self._store.name)):
            migrate(transaction, self._store.name)
        self._disconnect()
        return version

    def _connect(self) -> Connection:
        self._driver = driver = self._store.connect()
        options: dict[str, Any] = {"poolclass": NullPool, "isolation_level": "AUTOCOMMIT"}
        engine = create_engine(f"{self._store.dialect}://", creator=lambda: driver, **options)
        self._connection = engine.connect()
        return self._connection

    def _migrate(self, connection: Connection) -> Connection:
        """Takes no lock if there is nothing to do, so that a reader never waits for a writer."""
        transaction = self._store.begin(connection, write=False, sync=False)
        version = stored_version(transaction, self._store.name)
        transaction.commit()
        if version < latest_version():
            transaction = self._store.begin(connection, write=True, sync=True)
            migrate(transaction, self._store.name)
            transaction.commit()
        return connection

    def _disconnect(self) -> None:
        with self._driver_lock:
            driver, self._driver = self._driver, None
        connection, self._connection = self._connection, None
        if connection:
            connection.invalidate()
        if driver:
            driver.close()


def _end_unless_done(future: asyncio.Future[Any], end: Callable[[], object]) -> None:
    if not future.done():
        end()


class Database:
    """A `Store`, with one session for writing and one for reading.

    A call that raises `JournalDownError` may still have committed. `work` may run twice.
    """

    def __init__(self, store: Store) -> None:
        self.store = store
        self._writer = DatabaseSession(store)
        self._reader = self._writer if store.kind == "memory" else DatabaseSession(store)

    async def write(self, work: Work[T], *, sync: bool = True) -> T:
        return await self._writer.run(work, write=True, sync=sync)

    async def read(self, work: Work[T]) -> T:
        return await self._reader.run(work, write=False, sync=False)

    async def close(self) -> None:
        await asyncio.gather(*(session.close() for session in {self._writer, self._reader}))
