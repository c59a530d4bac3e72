"""The SQLite file in `stateDir`, and the lock that keeps a second process out."""

import asyncio
import fcntl
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .. import logs
from ..errors import RetryableError, SftpostError

_COMMIT_DELAY_SECS = 0.05
_VERSION_1 = """
CREATE TABLE sources (source TEXT PRIMARY KEY, settings TEXT NOT NULL);
CREATE TABLE marks (source TEXT, path BLOB, mark BLOB, PRIMARY KEY (source, path)) WITHOUT ROWID;
CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, source TEXT, shelf TEXT, body BLOB);
CREATE INDEX runs_by_shelf ON runs (source, shelf, id);
CREATE INDEX runs_by_source ON runs (source, id);
CREATE TABLE entries (
    id INTEGER PRIMARY KEY, run INTEGER REFERENCES runs ON DELETE CASCADE, kind TEXT, body BLOB
);
CREATE INDEX entries_by_run ON entries (run, kind);
"""
_MIGRATIONS = (_VERSION_1,)
"""Each script takes the database to the next format version. A released one never changes."""


class StateDatabase:
    """Commits writes together, within 50 ms. A crash in that time only repeats some reading."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "sources.sqlite"
        self.spool = folder / "spool"
        """For files that have to be on disk to be read."""
        self.before_commit: list[Callable[[], None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._error: str | None = None
        try:
            with ExitStack() as stack:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock = stack.enter_context((folder / "lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(self.spool, ignore_errors=True)  # what a crash left
                self.spool.mkdir(mode=0o700, exist_ok=True)
                self._path.touch(mode=0o600)  # it holds rejected rows
                self._connection = sqlite3.connect(self._path)
                stack.callback(self._connection.close)
                self._migrate()
                self._resources = stack.pop_all()
        except BlockingIOError:
            hint = "Stop that one, or ask it for a run with POST /v1/sources/{id}/runs"
            raise SftpostError(f"stateDir {folder} is in use by another sftpost. {hint}") from None
        except OSError as error:
            raise SftpostError(f"stateDir {folder} cannot be used: {error.strerror}") from None
        except sqlite3.Error as error:
            raise SftpostError(f"{self._path} cannot be used: {error}") from None

    def read(self, statement: str, *values: object) -> list[Any]:
        try:
            return self._connection.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise RetryableError(f"{self._path} cannot be read: {error}") from None

    def write(self, statement: str, *values: object) -> int:
        """Returns the id of an inserted row. A failure is kept for `commit` to raise."""
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_COMMIT_DELAY_SECS, self._commit)
        try:
            return self._connection.execute(statement, values).lastrowid or 0
        except sqlite3.Error as error:
            self._record_error(error)
            return 0

    def commit(self) -> None:
        """Raises if anything since the last call could not be saved."""
        self._commit()
        error, self._error = self._error, None
        if error:
            raise RetryableError(error)

    def close(self) -> None:
        self._commit()
        self._resources.close()

    def _migrate(self) -> None:
        [(version,)] = self.read("PRAGMA user_version")
        if not 0 <= version <= len(_MIGRATIONS):
            versions = f"version {version}, and this sftpost reads version {len(_MIGRATIONS)}"
            raise SftpostError(f"{self._path} has format {versions}. Run the release that wrote it")
        for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "foreign_keys = ON"):
            self.read(f"PRAGMA {pragma}")
        for number, script in enumerate(_MIGRATIONS[version:], version + 1):
            self._connection.executescript(f"BEGIN;{script}PRAGMA user_version = {number}; COMMIT;")

    def _commit(self) -> None:
        if not self._timer:
            return
        for save in self.before_commit:
            save()
        self._timer.cancel()
        self._timer = None
        try:
            self._connection.commit()
        except sqlite3.Error as error:
            self._record_error(error)

    def _record_error(self, error: sqlite3.Error) -> None:
        if not self._error:
            self._error = f"positions could not be saved in stateDir {self._path.parent}: {error}"
            logs.warning("could not save state", detail=self._error)
