"""The SQLite file in `stateDir`, and the locks that keep two processes off one source."""

import asyncio
import fcntl
import os
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .. import logs
from ..errors import RetryableError, SftpostError
from ..threads import Offload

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
_VERSION_2 = """
CREATE TABLE contents (
    source TEXT, digest BLOB, path BLOB, PRIMARY KEY (source, digest)
) WITHOUT ROWID;
CREATE TABLE notes (
    source TEXT, topic TEXT, key BLOB, note BLOB, PRIMARY KEY (source, topic, key)
) WITHOUT ROWID;
"""
_MIGRATIONS = (_VERSION_1, _VERSION_2)
"""Each script takes the database to the next format version. A released one never changes."""


class StateDatabase:
    """Keeps writes for up to 50 ms, and then commits them together, in order.

    No transaction stays open in between, so processes with different sources can share the file.
    """

    def __init__(self, folder: Path, offload: Offload = asyncio.to_thread) -> None:
        """`offload` runs the syncs. A simulation passes one that needs no thread."""
        self._folder, self._path = folder, folder / "sources.sqlite"
        self.spool = folder / "spool"
        """Holds a folder for each source: see `lock_source`."""
        self.before_commit: list[Callable[[], None]] = []
        self._offload = offload
        self._timer: asyncio.TimerHandle | None = None
        self._error: str | None = None
        self._waiting: list[tuple[str, tuple[object, ...]]] = []
        self._written, self._synced = 1, 0
        """How many writes there have been, and how many of them are safe from a power cut.
        The first stands for those that a killed process had committed and not yet synced."""
        self._sync_lock = asyncio.Lock()
        self._after_sync: list[Callable[[], object]] = []
        self._locked: set[str] = set()
        with self._explained(f"stateDir {folder}"), ExitStack() as stack:
            for each in folder, self.spool, folder / "locks":
                each.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Releases with format version 1 take this lock exclusively.
            lock = stack.enter_context((folder / "lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            with (folder / "locks" / "migration").open("a") as migration_lock:
                fcntl.flock(migration_lock, fcntl.LOCK_EX)
                if not self._path.exists():
                    self._path.touch(mode=0o600)  # it holds rejected rows
                self._connection = sqlite3.connect(self._path)
                stack.callback(self._connection.close)
                self._migrate()
            self._resources = stack.pop_all()

    def lock_source(self, source: str) -> Path:
        """Keeps other processes from the source until `close`. Returns its folder in the spool."""
        name = f"source-{source}"
        if source not in self._locked:
            with self._explained(f"the source {source} in stateDir {self._folder}"):
                lock = self._resources.enter_context((self._folder / "locks" / name).open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(self.spool / name, ignore_errors=True)  # what a crash left
                (self.spool / name).mkdir(mode=0o700, exist_ok=True)
            self._locked.add(source)
        return self.spool / name

    def read(self, statement: str, *values: object, flush: bool = True) -> list[Any]:
        """Without `flush`, the result may lack the writes of the last 50 ms."""
        if flush:
            self._flush()
        try:
            return self._connection.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise RetryableError(f"{self._path} cannot be read: {error}") from None

    def write(self, statement: str, *values: object) -> None:
        """If it fails, it is tried again with each commit, and `commit` and `sync` raise."""
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_COMMIT_DELAY_SECS, self._commit)
        self._waiting.append((statement, values))
        self._written += 1

    def insert(self, statement: str, *values: object) -> int:
        """Commits at once, and returns the row's id, or 0 if the row could not be written."""
        self._flush()
        try:
            with self._connection:
                return self._connection.execute(statement, values).lastrowid or 0
        except sqlite3.Error as error:
            self._record_error(error)
            return 0

    def commit(self) -> None:
        """Makes all writes safe from a crash of the process, or raises."""
        self._commit()
        error, self._error = self._error, None
        if error:
            raise RetryableError(error)

    async def sync(self) -> None:
        """Makes all writes safe from a power cut, or raises. Concurrent calls share a sync."""
        wanted = self._written
        async with self._sync_lock:
            if self._synced >= wanted:
                return
            self.commit()
            written, callbacks = self._written, len(self._after_sync)
            try:
                await self._offload(self._sync_files)
            except OSError as error:
                raise RetryableError(self._cannot_save(error.strerror)) from None
            self._synced = written
            for callback in self._after_sync[:callbacks]:
                callback()
            del self._after_sync[:callbacks]

    def after_sync(self, callback: Callable[[], object]) -> None:
        """Calls it after the next `sync`, when all writes so far are safe from a power cut."""
        self._after_sync.append(callback)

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
        if version == 1:  # a crash of that release may have left decrypted files
            for folder in self.spool.glob("tmp*"):
                shutil.rmtree(folder, ignore_errors=True)
        for number, script in enumerate(_MIGRATIONS[version:], version + 1):
            self._connection.executescript(f"BEGIN;{script}PRAGMA user_version = {number}; COMMIT;")

    def _commit(self) -> None:
        if self._timer:
            for save in self.before_commit:
                save()
            self._timer.cancel()
            self._timer = None
        self._flush()

    def _flush(self) -> None:
        if not self._waiting:
            return
        try:
            with self._connection:
                for statement, values in self._waiting:
                    self._connection.execute(statement, values)
        except sqlite3.Error as error:
            self._record_error(error)
        else:
            self._waiting.clear()

    def _sync_files(self) -> None:
        """Syncs the write-ahead log, as `synchronous = FULL` would do on the event loop.

        SQLite holds no lock on that file, so closing it here drops none.
        """
        for path in [f"{self._path}-wal", *([] if self._synced else [str(self._folder)])]:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def _cannot_save(self, reason: object) -> str:
        return f"positions could not be saved in stateDir {self._folder}: {reason}"

    def _record_error(self, error: sqlite3.Error) -> None:
        if not self._error:
            self._error = self._cannot_save(error)
            logs.warning("could not save state", detail=self._error)

    @contextmanager
    def _explained(self, locked: str) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            hint = "Stop that one, or ask it for a run with POST /v1/sources/{id}/runs"
            raise SftpostError(f"{locked} is in use by another sftpost. {hint}") from None
        except OSError as error:
            reason = f"stateDir {self._folder} cannot be used: {error.strerror}"
            raise SftpostError(reason) from None
        except sqlite3.Error as error:
            raise SftpostError(f"{self._path} cannot be used: {error}") from None
