"""Blocking operations on the files below a folder. None follows a link below it."""

import ctypes
import errno
import os
import stat
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress

from ...errors import Cause, ConnectionLostError, ServerRefusalError
from ...units import MIB
from ..filesystem import DirEntry, EntryType

_FOLDER = os.O_RDONLY | os.O_DIRECTORY
_PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY
"""With `O_PATH`, a folder need not be readable, as a drop box is not."""
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
_RENAME_NOREPLACE = 1
_renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
_MIN_UNSYNCED, _MAX_UNSYNCED = 4 * MIB, 256 * MIB
_WRITE_BACK_BYTES = 8 * MIB


class Disk:
    """Takes absolute paths, each below one of `roots`. Any thread may call it."""

    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = [root.rstrip("/") + "/" for root in roots]
        self._making_folder = threading.Lock()

    @contextmanager
    def parent_of(self, path: str) -> Iterator[tuple[int, str]]:
        """The open folder that holds `path`, and the name in it.

        It opens the root each time, so that a disk that is mounted again is used.
        """
        root = next((root for root in self._roots if f"{path}/".startswith(root)), None)
        *folders, name = path[len(root or "") :].rstrip("/").split("/")
        if root is None or ".." in (*folders, name):
            raise ServerRefusalError(f"{path} is outside directory", permanent=True)
        parent = os.open(root, _PASS_THROUGH)
        try:
            for folder in filter(None, folders):
                previous, parent = parent, _enter(parent, folder, path)
                os.close(previous)
            yield parent, name or "."
        finally:
            os.close(parent)

    def open(self, path: str, flags: int, mode: int = 0o666) -> int:
        with self.parent_of(path) as (parent, name):  # a pipe would block without O_NONBLOCK
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=parent)

    def stat(self, path: str) -> os.stat_result:
        with self.parent_of(path) as (parent, name):
            return os.stat(name, dir_fd=parent, follow_symlinks=False)

    def make_folder(self, path: str) -> None:
        with self.parent_of(path) as (parent, name), self._making_folder:
            os.mkdir(name, dir_fd=parent)
            _sync_folder(parent)

    def remove(self, path: str, *, is_folder: bool = False) -> None:
        with self.parent_of(path) as (parent, name):
            (os.rmdir if is_folder else os.unlink)(name, dir_fd=parent)

    def rename(self, old: str, new: str, *, replace: bool) -> None:
        """Returns once the new name would survive a power cut."""
        with self.parent_of(old) as (source, old_name), self.parent_of(new) as (target, new_name):
            if replace:
                os.rename(old_name, new_name, src_dir_fd=source, dst_dir_fd=target)
            else:
                _rename_unless_taken(source, old_name, target, new_name)
            self._sync(target, new)

    def sync_name(self, path: str) -> None:
        with self.parent_of(path) as (parent, _):
            self._sync(parent, path)

    def _sync(self, folder: int, path: str) -> None:
        try:
            _sync_folder(folder)
        except OSError as error:  # not a refusal, as the file has its name
            message = f"syncing the folder of {path}: {error.strerror}. Check the disk"
            raise ConnectionLostError(message) from None
        with self._making_folder:  # another upload may have made the folder, and still be syncing
            pass

    def entries(self, path: str, batch: int) -> Generator[list[DirEntry], None, None]:
        """Lists a folder, `batch` names at a time."""
        folder, found = self.open(path, _FOLDER), []
        try:
            with os.scandir(folder) as listing:
                for entry in listing:
                    with suppress(FileNotFoundError):
                        found.append(entry_of(entry.name, entry.stat(follow_symlinks=False)))
                    if len(found) == batch:
                        yield found
                        found = []
        finally:
            os.close(folder)
        yield found


class DiskFile:
    """A file that threads use in turn. `close` waits for a call that was given up."""

    def __init__(self, disk: Disk, path: str) -> None:
        self._disk, self._path = disk, path
        self._lock = threading.Lock()
        self._descriptor = -1
        self._is_closed = False
        self._size = self._synced = self._written_back = 0
        self._max_unsynced = _MIN_UNSYNCED

    def open(self, flags: int, mode: int = 0o666) -> None:
        with self._lock:
            if not self._is_closed:
                self._descriptor = self._disk.open(self._path, flags, mode)

    def read(self, size: int) -> bytes:
        with self._lock:
            return os.read(self._descriptor, size)

    def write(self, data: bytes) -> None:
        """Syncs about once a second, so that no sync of a large file looks like a stall."""
        with self._lock:
            self._write(data)
            if self._size - self._synced >= self._max_unsynced:
                started = time.monotonic()
                os.fsync(self._descriptor)
                factor = 2 if time.monotonic() - started < 1 else 0.5
                wanted = int(self._max_unsynced * factor)
                self._max_unsynced = max(_MIN_UNSYNCED, min(wanted, _MAX_UNSYNCED))
                self._synced = self._written_back = self._size
            elif self._size - self._written_back >= _WRITE_BACK_BYTES:
                self._start_write_back()

    def set_mode(self, mode: int) -> None:
        with self._lock:
            os.fchmod(self._descriptor, mode)

    def finish(self, data: bytes) -> None:
        """Writes the last bytes, syncs and closes."""
        with self._lock:
            self._write(data)
            os.fsync(self._descriptor)
        self.close()

    def close(self) -> None:
        with self._lock:
            descriptor, self._descriptor, self._is_closed = self._descriptor, -1, True
            if descriptor >= 0:
                os.close(descriptor)

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._descriptor, rest) :]
        self._size += len(data)

    def _start_write_back(self) -> None:
        """On Linux this advice starts the disk's work without waiting for it."""
        start, self._written_back = self._written_back, self._size
        with suppress(AttributeError, OSError):
            os.posix_fadvise(self._descriptor, start, self._size - start, os.POSIX_FADV_DONTNEED)


def entry_of(name: str, status: os.stat_result) -> DirEntry:
    types = {
        stat.S_IFREG: EntryType.FILE,
        stat.S_IFDIR: EntryType.FOLDER,
        stat.S_IFLNK: EntryType.OTHER,
    }
    found = types.get(stat.S_IFMT(status.st_mode), EntryType.SPECIAL)
    return DirEntry(name, found, status.st_size, status.st_mtime, found is EntryType.OTHER)


def _enter(parent: int, name: str, path: str) -> int:
    try:
        return os.open(name, _PASS_THROUGH | os.O_NOFOLLOW, dir_fd=parent)
    except OSError as error:
        is_no_folder = error.errno in (errno.ENOTDIR, errno.ELOOP)
        if is_no_folder and stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
            message = f"{path}: {name} is a symbolic link, which could lead out of directory"
            hint = "Make it a folder, or set directory to where it leads"
            raise ServerRefusalError(
                f"{message}. {hint}", Cause.PERMISSION, permanent=True
            ) from None
        raise


def _sync_folder(folder: int) -> None:
    """Does nothing for a folder that may not be read, or on a disk that has no such sync."""
    try:
        readable = os.open(".", _FOLDER, dir_fd=folder)
    except PermissionError:
        return
    try:
        os.fsync(readable)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(readable)


def _rename_unless_taken(source: int, old: str, target: int, new: str) -> None:
    """Uses the first that the disk has: `RENAME_NOREPLACE`, a link, or a look and a rename."""
    if _renameat2:
        if not _renameat2(source, os.fsencode(old), target, os.fsencode(new), _RENAME_NOREPLACE):
            return
        if (code := ctypes.get_errno()) not in (*_UNSUPPORTED, errno.EPERM):  # EPERM: seccomp
            raise OSError(code, os.strerror(code))
    try:
        os.link(old, new, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EPERM):
            raise
    else:
        with suppress(OSError):  # the file has its name; a sweep removes the other
            os.unlink(old, dir_fd=source)
        return
    try:
        os.lstat(new, dir_fd=target)
    except FileNotFoundError:
        os.rename(old, new, src_dir_fd=source, dst_dir_fd=target)
    else:
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
