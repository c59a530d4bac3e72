"""Which store a configuration gets for its journal, and the two that use SQLite."""

import os
import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from sqlalchemy import Connection

from .. import logs
from ..config.root import Config
from ..errors import JournalDownError, JournalUnusableError, SftpostError
from ..units import MIB, show_size
from .database import TIMEOUT_SECS, DatabaseSession, DriverConnection, Store
from .sql import Transaction
from .sqlite_write import SqliteWrite

FILE_NAME = "journal.sqlite"
MEMORY_BYTES = 32 * MIB
_BUSY_SECS = TIMEOUT_SECS - 1
_WAL_BYTES, _PAGE_BYTES = 16 * MIB, 4096
_NO_TEMPORARY_FILES = "PRAGMA temp_store = MEMORY"  # no folder for them may be writable


def database_errors(config: Config) -> list[str]:
    if not config.database:
        return []
    from .postgresql import read_url  # psycopg is slow to import

    try:
        read_url(config.database)
    except JournalDownError as error:
        return [str(error)]
    return []


def open_store(config: Config) -> Store:
    if config.database:
        from .postgresql import PostgreSql

        return PostgreSql(config.database)
    folder, path = config.state_dir, config.state_dir / FILE_NAME
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _create(path)
        if not (reason := _why_unwritable(path)):
            return SqliteFile(path)
    except OSError as error:
        reason = str(error.strerror)
    problem = f"stateDir {folder} cannot be used: {reason}"
    if config.has_state_dir:
        raise SftpostError(problem)
    logs.warning("the journal is kept in memory, so a restart forgets its keys", detail=problem)
    return InMemory()


async def check_journal(config: Config) -> str:
    """For `sftpost check`. It creates no folder and no file."""
    if config.database:
        return await _check_store(open_store(config))
    folder, path = config.state_dir, config.state_dir / FILE_NAME
    if reason := _why_unwritable(path):
        if config.has_state_dir:
            raise SftpostError(f"stateDir {folder} cannot be used: {reason}")
        return f"will be in memory, which a restart forgets, as {reason}; set stateDir"
    return await _check_store(SqliteFile(path)) if path.exists() else f"{path} can be created"


def _why_unwritable(path: Path) -> str | None:
    folder = next(each for each in path.absolute().parents if os.access(each, os.F_OK))
    if not folder.is_dir():
        return f"{folder} is not a directory"
    if not os.access(folder, os.W_OK | os.X_OK):
        return f"{folder} cannot be written"
    if path.exists() and not os.access(path, os.R_OK | os.W_OK):
        return f"{path} cannot be written"
    return None


async def _check_store(store: Store) -> str:
    session = DatabaseSession(store)
    try:
        version = await session.check()
    finally:
        await session.close()
    found = f"has format version {version}" if version else "is empty, and can take the tables"
    return f"{store.name} {found}"


def _create(path: Path) -> None:
    """Opens no file that exists, as closing it would drop this process's locks on it."""
    if not path.exists():
        path.touch(mode=0o600)


class SqliteFile(Store):
    """A file that several processes on one machine may share."""

    kind, dialect, driver_error = "sqlite", "sqlite", sqlite3.Error

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()

    def connect(self) -> DriverConnection:
        try:
            _create(self._path)
        except OSError as error:
            raise JournalDownError(f"{self.name}: {error.strerror}") from None
        with ExitStack() as on_failure:
            connection = sqlite3.connect(self._path, timeout=_BUSY_SECS, isolation_level=None)
            on_failure.callback(connection.close)
            connection.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")
            connection.execute(f"PRAGMA wal_autocheckpoint = {_WAL_BYTES * 3 // 4 // _PAGE_BYTES}")
            connection.execute(_NO_TEMPORARY_FILES)
            _set_up(connection)
            on_failure.pop_all()
        return connection

    def begin(self, connection: Connection, *, write: bool, sync: bool) -> Transaction:
        if write and connection.info.get("sync") != sync:
            connection.connection.cursor().execute(
                f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}"
            )
            connection.info["sync"] = sync
        return _begin(connection, self.now, write=write)

    def explain(self, error: Exception) -> JournalDownError:
        if _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            advice = "Restore it from a backup, or move it away to start with an empty journal"
            return JournalUnusableError(f"{self.name} is damaged: {error}. {advice}")
        if _code(error) == sqlite3.SQLITE_BUSY:
            return JournalDownError(f"{self.name} is locked by another process")
        return JournalDownError(f"{self.name}: {error}")


def _begin(connection: Connection, now: Callable[[], int], *, write: bool) -> Transaction:
    if write:
        return SqliteWrite(connection, now)
    connection.connection.cursor().execute("BEGIN")
    return Transaction(connection, now)


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _set_up(connection: sqlite3.Connection) -> None:
    """If two processes set up a new file at once, SQLite fails one without waiting."""
    deadline = time.monotonic() + _BUSY_SECS
    while True:
        try:
            if connection.execute("PRAGMA page_count").fetchall() == [(0,)]:
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")  # only an empty file can
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.Error as error:
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


class InMemory(Store):
    """A SQLite database that lasts as long as this process.

    Past `MEMORY_BYTES`, SQLite moves pages to an unnamed file in the temporary folder. If no such
    folder can be written, `MEMORY_BYTES` is the journal's limit.
    """

    kind, dialect, driver_error = "memory", "sqlite", sqlite3.Error
    name = "the journal in memory"

    def __init__(self) -> None:
        try:
            tempfile.gettempdir()
            path = ""  # SQLite's name for a temporary database
        except FileNotFoundError:
            path, self.max_bytes = ":memory:", MEMORY_BYTES
            limit = f"the journal is limited to {show_size(MEMORY_BYTES)}"
            logs.warning(f"no temporary folder can be written, so {limit}")
        self._memory = sqlite3.connect(
            path, isolation_level=None, check_same_thread=False, factory=_KeptOpen
        )
        self._memory.execute(f"PRAGMA cache_size = {MEMORY_BYTES // _PAGE_BYTES}")
        self._memory.execute(_NO_TEMPORARY_FILES)

    def connect(self) -> DriverConnection:
        return self._memory

    def begin(self, connection: Connection, *, write: bool, sync: bool) -> Transaction:
        return _begin(connection, self.now, write=write)

    def explain(self, error: Exception) -> JournalDownError:
        return JournalDownError(f"{self.name}: {error}")


class _KeptOpen(sqlite3.Connection):
    def close(self) -> None:
        """A session closes its connection after an error, which would lose the data."""
        self.rollback()

    def __del__(self) -> None:
        super().close()
