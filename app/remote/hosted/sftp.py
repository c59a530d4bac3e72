"""The answers to one session's SFTP requests.

`asyncssh.SFTPServer` would run each request on the machine's own files. This class does not inherit
from it, so a request that has no method here cannot reach the disk.
"""

import errno
import stat
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import asyncssh
from asyncssh import FXF_APPEND, FXF_CREAT, FXF_EXCL, FXF_TRUNC, FXF_WRITE, SFTPAttrs, SFTPName

from ... import logs
from . import names
from .account import HostedAccount
from .index import HostedFile
from .store import MAX_ENTRIES
from .tree import FileHandle, not_found
from .upload import UploadWriter

_BLOCK_BYTES = 4096
_HALF_YEAR_SECS = 183 * 86400


@dataclass(eq=False)
class _Handle(FileHandle):
    writable: bool = False
    append: bool = False
    writer: UploadWriter | None = None
    """None while a finished file is open and unchanged, so that its close delivers nothing."""
    error: OSError | None = None


class SftpRequests:
    """The methods that asyncssh calls, for version 3 of the protocol."""

    def __init__(self, account: HostedAccount) -> None:
        self.account = account
        self._tree, self._store = account.tree, account.tree.store
        self._home = account.settings.home

    def realpath(self, path: bytes) -> bytes:
        return names.encode(names.absolute(self._home, names.decode(path)))

    def stat(self, path: bytes) -> SFTPAttrs:
        if self._towards_home(path):
            return self._attributes(None)
        return self._attributes(self._tree.stat(self._name(path)))

    lstat = stat

    def scandir(self, path: bytes) -> AsyncIterator[SFTPName[bytes]]:
        """Raises at once for a missing folder. A folder above `home` holds only the way there."""
        if step := self._towards_home(path):
            return self._entries({step: None})
        name = self._name(path)
        if name not in self._store.folders:
            raise not_found()
        return self._entries(self._store.folders[name])

    async def open(self, path: bytes, flags: int, _attributes: SFTPAttrs) -> _Handle:
        name, tree = self._name(path), self._tree
        if not flags & (FXF_WRITE | FXF_APPEND):
            return _Handle(tree.existing_file(name))
        file = self._store.file_at(name) if flags & FXF_CREAT else tree.existing_file(name)
        if not file or flags & (FXF_TRUNC | FXF_EXCL) or (file.complete and not file.size):
            writer = await tree.create(name, exclusive=bool(flags & FXF_EXCL))
        elif file.complete:
            handle = _Handle(file, writable=True, append=bool(flags & FXF_APPEND))
            tree.open_files.add(handle)
            return handle
        else:
            writer = await tree.resume(file)
        return _Handle(self._store.files[writer.file_id], True, bool(flags & FXF_APPEND), writer)

    async def write(self, handle: _Handle, offset: int, data: bytes) -> int:
        if data:
            writer = handle.writer or await self._start_changing(handle)
            # An append sends 0 as its first offset. A resume sends the real one, and keeps it.
            await writer.write(max(offset, writer.end) if handle.append else offset, data)
        return len(data)

    async def read(self, handle: _Handle, offset: int, size: int) -> bytes:
        if handle.writer:
            return await handle.writer.read(offset, size)
        if offset >= handle.file.size:
            return b""
        return await self._store.on_disk(self._store.index.read, handle.file.id, offset, size)

    def fstat(self, handle: _Handle) -> SFTPAttrs:
        file = self._store.files.get(handle.file.id, handle.file)
        return self._attributes(file._replace(size=handle.writer.end) if handle.writer else file)

    async def fsetstat(self, handle: _Handle, attributes: SFTPAttrs) -> None:
        """Owners and permissions are accepted and ignored, as clients set them by habit."""
        size = attributes.size
        if size is not None and (handle.writer or size != handle.file.size):
            await (handle.writer or await self._start_changing(handle)).truncate(size)
        if attributes.mtime is not None:
            await self._tree.set_time(handle.file, attributes.mtime)

    async def setstat(self, path: bytes, attributes: SFTPAttrs) -> None:
        await self._tree.set_attributes(self._name(path), attributes.size, attributes.mtime)

    lsetstat = setstat

    async def fsync(self, handle: _Handle) -> None:
        if handle.writer:
            await handle.writer.sync()

    async def close(self, handle: _Handle) -> None:
        """Only for the client's own request. `abandon` is for a session that ends without one."""
        if handle.error:
            raise handle.error
        if handle.writer:
            try:
                await handle.writer.finish()
            except OSError as error:
                self._report_broken(handle, error.strerror)
                raise
            self.account.metrics.uploads["finished"].inc()

    async def abandon(self, handle: _Handle) -> None:
        if handle.writer:
            await handle.writer.abandon()
            self._report_broken(handle, "The session ended before the file was closed")

    async def remove(self, path: bytes) -> None:
        await self._tree.remove(self._name(path))

    async def rename(self, old: bytes, new: bytes) -> None:
        await self._tree.rename(self._name(old), self._name(new), may_replace=False)

    async def posix_rename(self, old: bytes, new: bytes) -> None:
        await self._tree.rename(self._name(old), self._name(new), may_replace=True)

    async def mkdir(self, path: bytes, _attributes: SFTPAttrs) -> None:
        if self._towards_home(path):  # clients that make each folder of a path expect this error
            raise FileExistsError(errno.EEXIST, "The folder exists already")
        await self._tree.make_folder(self._name(path))

    async def rmdir(self, path: bytes) -> None:
        await self._tree.remove_folder(self._name(path))

    def statvfs(self, _path_or_handle: Any) -> asyncssh.SFTPVFSAttrs:
        """The account's quota, and nothing of the server's disk."""
        store = self._store
        total = store.quota_bytes // _BLOCK_BYTES
        free = max(0, store.quota_bytes - store.used_bytes) // _BLOCK_BYTES
        entries = max(0, MAX_ENTRIES - store.entry_count)
        blocks = _BLOCK_BYTES, _BLOCK_BYTES, total, free, free
        return asyncssh.SFTPVFSAttrs(*blocks, MAX_ENTRIES, entries, entries, 0, 0, 255)

    fstatvfs = statvfs

    def exit(self) -> None:
        """asyncssh calls it when the session has ended."""

    def _name(self, path: bytes) -> str:
        return names.name_in(self._home, names.decode(path))

    def _towards_home(self, path: bytes) -> str:
        """If `path` is above `home`, the next folder on the way there."""
        rest = names.below(names.absolute(self._home, names.decode(path)), self._home)
        return (rest or "").partition("/")[0]

    async def _start_changing(self, handle: _Handle) -> UploadWriter:
        """A change to a finished file makes a new upload, and leaves that file as it was."""
        if not handle.writable:
            raise PermissionError(errno.EACCES, "The file is open only for reading")
        if handle.error:
            raise handle.error
        try:
            handle.writer = await self._tree.create(handle.file.name, base=handle.file)
        except OSError as error:
            handle.error = error
            raise
        handle.file = self._store.files[handle.writer.file_id]
        return handle.writer

    def _report_broken(self, handle: _Handle, reason: str | None) -> None:
        self.account.metrics.uploads["broken"].inc()
        source = self.account.settings.id
        logs.warning("an upload broke off", source=source, path=handle.file.name, detail=reason)

    async def _entries(self, folder: dict[str, int | None]) -> AsyncIterator[SFTPName[bytes]]:
        for last in list(folder):
            if last in folder:
                file_id = folder[last]
                file = None if file_id is None else self._tree.current(self._store.files[file_id])
                attributes, name = self._attributes(file), names.encode(last)
                yield SFTPName(name, _ls_columns(attributes).encode() + name, attributes)

    def _attributes(self, file: HostedFile | None) -> SFTPAttrs:
        mode = stat.S_IFREG | 0o644 if file else stat.S_IFDIR | 0o755
        size, modified = (file.size, file.modified) if file else (0, self.account.started)
        return SFTPAttrs(size=size, uid=0, gid=0, permissions=mode, atime=modified, mtime=modified)


def _ls_columns(attributes: SFTPAttrs) -> str:
    """What `ls -l` prints before a name. Some clients parse it."""
    modified, mode = attributes.mtime or 0, stat.filemode(attributes.permissions or 0)
    is_recent = abs(time.time() - modified) < _HALF_YEAR_SECS
    date = time.strftime("%b %e %H:%M" if is_recent else "%b %e  %Y", time.gmtime(modified))
    return f"{mode}    1 sftp     sftp     {attributes.size:>8} {date} "
