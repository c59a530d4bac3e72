"""An account's folder in `stateDir`: numbered files, and the SQLite index of their names.

All calls here wait for the disk, and so run in a thread.
"""

import errno
import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from . import names

_VERSION = 1
_SCHEMA = f"""BEGIN;
CREATE TABLE files (
    id INTEGER PRIMARY KEY, name BLOB NOT NULL, size INTEGER NOT NULL, time REAL NOT NULL,
    modified INTEGER NOT NULL, complete INTEGER NOT NULL, hidden REAL, offered_as BLOB,
    done INTEGER NOT NULL
);
CREATE TABLE folders (name BLOB PRIMARY KEY) WITHOUT ROWID;
PRAGMA user_version = {_VERSION};
COMMIT;"""


class HostedFile(NamedTuple):
    """One upload. Its content never changes once it is `complete`."""

    id: int
    name: str
    """The last name that the partner gave it."""
    size: int
    time: float
    """When its upload ended. No two files of an account share it, so it tells them apart."""
    modified: int
    """The time that the partner sees, and may set."""
    complete: bool = False
    hidden: float | None = None
    """When the partner removed or replaced it. It stays on disk while it has to be read."""
    offered_as: str | None = None
    """The name under which the source lists it. It stays the same during a read."""
    done: bool = False
    """The source has finished with it, and does not list it under any name."""


@dataclass
class IndexChange:
    """What one transaction does."""

    put: Sequence[HostedFile] = ()
    drop: Sequence[HostedFile] = ()
    put_folders: Sequence[str] = ()
    drop_folders: Sequence[str] = ()


@dataclass
class AccountIndex:
    """The index, and the files that it lists."""

    folder: Path
    _connection: sqlite3.Connection | None = field(default=None, init=False)
    _discarded: list[HostedFile] = field(default_factory=list, init=False)

    def path_of(self, file_id: int) -> Path:
        return self.folder / "files" / str(file_id)

    def open(self) -> IndexChange:
        """Returns all that is stored, and deletes the uploads that a crash interrupted."""
        content = self.folder / "files"
        make_private_folder(content)
        numbered = {int(path.name) for path in content.iterdir() if path.name.isdecimal()}
        with _as_os_error():
            self._connection = sqlite3.connect(self._path, check_same_thread=False)
            if not _version(self._connection):
                if numbered:
                    reason = f"{self._path.name} is missing or empty, so its files have no names"
                    raise OSError(errno.EIO, f"{reason}. Restore it, or move the folder away")
                self._connection.executescript(_SCHEMA)
            self._connection.execute("PRAGMA journal_mode = WAL")
            self._connection.execute("PRAGMA synchronous = FULL")
            stored = _read(self._connection)
        sync_folder(self.folder)
        for file_id in numbered - {file.id for file in stored.put}:
            self.path_of(file_id).unlink()
        stored.put = [file if file.complete else self._as_on_disk(file) for file in stored.put]
        return stored

    def peek(self) -> IndexChange:
        """All that is stored. Another process may have the index open."""
        if not self._path.exists():
            return IndexChange()
        with _as_os_error(), closing(sqlite3.connect(self._path)) as connection:
            return _read(connection) if _version(connection) else IndexChange()

    def write(self, change: IndexChange) -> None:
        """Returns when the change is synced."""
        assert self._connection
        with _as_os_error(), self._connection as database:
            run = database.executemany
            dropped = *self._discarded, *change.drop
            run("DELETE FROM files WHERE id = ?", [(file.id,) for file in dropped])
            run("REPLACE INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", map(_row, change.put))
            run("DELETE FROM folders WHERE name = ?", zip(map(names.encode, change.drop_folders)))
            run("REPLACE INTO folders VALUES (?)", zip(map(names.encode, change.put_folders)))
        self._discarded.clear()

    def discard(self, file: HostedFile) -> None:
        """Deletes a file. If its row cannot be deleted now, the next `write` deletes it."""
        self._discarded.append(file)
        self.delete([file])
        self.write(IndexChange())

    def delete(self, files: Sequence[HostedFile]) -> None:
        for file in files:
            self.path_of(file.id).unlink(missing_ok=True)

    def read(self, file_id: int, offset: int, size: int) -> bytes:
        with self.path_of(file_id).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _as_on_disk(self, file: HostedFile) -> HostedFile:
        """A crash may have come while a client was resuming the upload, and had resized it."""
        path = self.path_of(file.id)
        size = path.stat().st_size if path.exists() else 0
        if size > file.size:  # the quota does not count those bytes
            os.truncate(path, file.size)
        return file._replace(size=min(file.size, size))

    @property
    def _path(self) -> Path:
        return self.folder / "index.sqlite"


def make_private_folder(folder: Path) -> None:
    """`mkdir -p`, with each new folder synced and closed to other users."""
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise OSError(errno.EIO, f"The index of files failed: {error}") from None


def _version(connection: sqlite3.Connection) -> int:
    [(version,)] = connection.execute("PRAGMA user_version")
    if version > _VERSION:
        versions = f"version {version}, and this sftpost reads version {_VERSION}"
        raise OSError(errno.EIO, f"The index has format {versions}. Run the release that wrote it")
    return int(version)


def _row(file: HostedFile) -> tuple[object, ...]:
    offered_as = file.offered_as and names.encode(file.offered_as)
    return file.id, names.encode(file.name), *file[2:-2], offered_as, file.done


def _read(connection: sqlite3.Connection) -> IndexChange:
    files = [
        HostedFile._make([n, names.decode(name), *rest, offered and names.decode(offered), done])
        for n, name, *rest, offered, done in connection.execute("SELECT * FROM files")
    ]
    folders = [names.decode(name) for (name,) in connection.execute("SELECT name FROM folders")]
    return IndexChange(put=files, put_folders=folders)
