"""The three places where a journal can be kept, and which one a configuration gets."""

import sqlite3
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, NullPool, StaticPool, create_engine

from ..config.credentials import SecretRef
from ..config.root import Config
from ..errors import SftpostError
from .database import TIMEOUT_SECS, Store
from .schema import SECOND
from .sql import Transaction

FILE_NAME = "journal.sqlite"


def open_store(config: Config) -> Store:
    if config.database:
        return PostgreSql(config.database)
    try:
        config.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        (config.state_dir / FILE_NAME).touch(mode=0o600)
    except OSError as error:
        if not config.has_state_dir:
            return InMemory()
        raise SftpostError(
            f"stateDir {config.state_dir} cannot be used: {error.strerror}"
        ) from None
    return SqliteFile(config.state_dir / FILE_NAME)


class SqliteFile(Store):
    """A file that several processes on one machine may share."""

    kind = "sqlite"
    errors = (sqlite3.Error,)

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path.absolute()

    def connect(self) -> Connection:
        def connect() -> sqlite3.Connection:
            return sqlite3.connect(self._path, timeout=TIMEOUT_SECS / 2, isolation_level=None)

        options: dict[str, Any] = {"poolclass": NullPool, "isolation_level": "AUTOCOMMIT"}
        connection = create_engine("sqlite://", creator=connect, **options).connect()
        connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        return connection

    def begin(self, connection: Connection, *, write: bool, sync: bool) -> None:
        cursor = connection.connection.cursor()
        if write and connection.info.get("sync") != sync:
            cursor.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            connection.info["sync"] = sync
        cursor.execute("BEGIN IMMEDIATE" if write else "BEGIN")


class InMemory(Store):
    """SQLite in this process's memory."""

    kind = "memory"
    name = "the journal in memory"
    errors = (sqlite3.Error,)

    def __init__(self) -> None:
        self._memory = sqlite3.connect(
            ":memory:", isolation_level=None, check_same_thread=False, factory=_NeverClosed
        )

    def connect(self) -> Connection:
        options: dict[str, Any] = {"poolclass": StaticPool, "isolation_level": "AUTOCOMMIT"}
        return create_engine("sqlite://", creator=lambda: self._memory, **options).connect()

    def begin(self, connection: Connection, *, write: bool, sync: bool) -> None:
        connection.connection.cursor().execute("BEGIN")


class _NeverClosed(sqlite3.Connection):
    def close(self) -> None:
        """A session closes its connection after an error, which would lose the data."""


class PostgreSql(Store):
    """A PostgreSQL server, which all replicas share."""

    kind = "postgresql"
    name = "the database"

    def __init__(self, url: SecretRef) -> None:
        import psycopg  # slow to import

        self.errors = (psycopg.Error,)
        self._connect = lambda: psycopg.connect(url.read().strip(), connect_timeout=4)
        self._offset = 0

    def connect(self) -> Connection:
        options: dict[str, Any] = {"poolclass": NullPool, "isolation_level": "AUTOCOMMIT"}
        engine = create_engine("postgresql+psycopg://", creator=self._connect, **options)
        connection = engine.connect()
        # A process that is paused in a transaction must not keep its locks.
        connection.exec_driver_sql("SET idle_in_transaction_session_timeout = '3s'")
        return connection

    def begin(self, connection: Connection, *, write: bool, sync: bool) -> None:
        connection.connection.cursor().execute("BEGIN")

    def now(self) -> int:
        return super().now() + self._offset

    def read_clock(self, transaction: Transaction) -> None:
        query = "SELECT extract(epoch FROM clock_timestamp())"
        seconds = transaction.connection.exec_driver_sql(query).scalar_one()
        self._offset = int(seconds * SECOND) - super().now()
