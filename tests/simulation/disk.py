"""The simulated server's files and folders, and a log of every file that became visible."""

import posixpath
from dataclasses import dataclass, field

import asyncssh

from tests.simulation.virtual_time import now

DIRECTORY = "/inbox"
EPOCH = 1_800_000_000


def wall_clock():
    return EPOCH + now()


def is_hidden(path):
    return posixpath.basename(path).startswith(".")


@dataclass(eq=False)
class File:
    """A file's content, and whether its upload was synced and closed."""

    modified: float
    data: bytearray = field(default_factory=bytearray)
    synced: bool = False
    closed: bool = False


class Disk:
    """Paths are absolute. It behaves as OpenSSH does, unless `rename_overwrites`."""

    def __init__(self):
        self.files = {}
        self.folders = {"/": 0, DIRECTORY: 0}
        self.read_only = set()
        self.rename_overwrites = False
        self.clock_offset = 0
        self.directory_missing_until = 0
        self.appeared = []  # (path, file, whether closed, whether synced) for each visible name
        self.collected = {}
        self.removed = []
        self.replaced = []

    def visible(self):
        return {path: file for path, file in self.files.items() if not is_hidden(path)}

    def hidden(self):
        return [path for path in self.files if is_hidden(path)]

    def delivered(self):
        """The files that the partner has collected, and those that it can see."""
        return self.collected | self.visible()

    def collect(self):
        """Takes all visible files, as a partner's job does."""
        for path in self.visible():
            self.collected[path] = self.files.pop(path)

    def discard(self, uploads):
        """Deletes those of the files that still have a hidden name."""
        for path in self.hidden():
            if self.files[path] in uploads:
                del self.files[path]

    def plant(self, path, data=b"", age=0):
        """Makes a file and its folders directly, without an SFTP call."""
        folder = path
        while (folder := posixpath.dirname(folder)) not in self.folders:
            self.folders[folder] = self._now() - age
        self.files[path] = File(self._now() - age, bytearray(data), synced=True, closed=True)

    def mkdir(self, path):
        self._check_reachable(path)
        if path in self.folders or path in self.files:
            raise asyncssh.SFTPFailure("Failure")
        self._check_writable(path)
        self.folders[path] = self._now()

    def open(self, path, *, exclusive):
        self._check_writable(path)
        if file := self.files.get(path):
            if exclusive:
                raise asyncssh.SFTPFailure("Failure")
            file.data.clear()
            file.synced = file.closed = False
            return file
        return self._put(path, File(self._now()))

    def write(self, file, data, offset):
        file.data.extend(bytes(max(0, offset - len(file.data))))
        file.data[offset : offset + len(data)] = data
        file.modified = self._now()

    def open_to_read(self, path):
        return self._find(path)

    def rename(self, old, new, *, posix=False):
        file = self._find(old)
        self._check_writable(new)
        if new in self.files:
            if not (posix or self.rename_overwrites):
                raise asyncssh.SFTPFailure("Failure")
            if self.files[new].data != file.data:
                self.replaced.append(new)
        self._put(new, self.files.pop(old))

    def remove(self, path):
        self.removed.append((path, self._find(path)))
        del self.files[path]

    def stat(self, path):
        self._check_reachable(path)
        if path in self.folders:
            return asyncssh.SFTPAttrs(asyncssh.FILEXFER_TYPE_DIRECTORY, mtime=self.folders[path])
        file = self._find(path)
        kind = asyncssh.FILEXFER_TYPE_REGULAR
        return asyncssh.SFTPAttrs(kind, size=len(file.data), mtime=file.modified)

    def list(self, folder):
        self.stat(folder)
        return [
            asyncssh.SFTPName(posixpath.basename(path), attrs=self.stat(path))
            for path in [*self.folders, *self.files]
            if path.rpartition("/")[0] == folder
        ]

    def _put(self, path, file):
        self.files[path] = file
        if not is_hidden(path):
            self.appeared.append((path, file, file.closed, file.synced))
        return file

    def _check_reachable(self, path):
        if now() < self.directory_missing_until and f"{path}/".startswith(f"{DIRECTORY}/"):
            raise asyncssh.SFTPNoSuchFile("No such file")

    def _find(self, path):
        self._check_reachable(path)
        if path not in self.files:
            raise asyncssh.SFTPNoSuchFile("No such file")
        return self.files[path]

    def _check_writable(self, path):
        self._check_reachable(path)
        folder = posixpath.dirname(path)
        if folder not in self.folders:
            raise asyncssh.SFTPNoSuchFile("No such file")
        if folder in self.read_only:
            raise asyncssh.SFTPPermissionDenied("Permission denied")

    def _now(self):
        return wall_clock() + self.clock_offset
