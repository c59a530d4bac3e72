"""A destination's `UploadSession` on a local or mounted folder."""

import errno
import hashlib
import os
import posixpath
from collections.abc import AsyncIterable, AsyncIterator
from functools import partial

from ...config.destination import DirectoryDestination
from ...errors import ConnectionLostError, RemoteError, ServerRefusalError
from ...units import MIB
from ..filesystem import DirEntry
from ..refusals import RemoteExistsError, RemoteNotFoundError, RemotePermissionError
from ..sftp.watchdog import CallObserver
from ..threaded_session import OwnThreads, ThreadedSession
from ..upload_session import UploadHandle
from .disk import Disk, DiskFile, entry_of

_BLOCK_BYTES = MIB // 2
"""Smaller chunks are gathered, as each call to a thread has a fixed cost."""
_LISTED_AT_ONCE = 500
_REFUSALS: dict[int | None, type[ServerRefusalError]] = {
    errno.ENOENT: RemoteNotFoundError,
    errno.ENOTDIR: RemoteNotFoundError,
    errno.EEXIST: RemoteExistsError,
    errno.EACCES: RemotePermissionError,
    errno.EPERM: RemotePermissionError,
    errno.EROFS: RemotePermissionError,
}
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PERMANENT = (errno.EXDEV, errno.ENAMETOOLONG, errno.EINVAL, errno.EILSEQ, errno.ELOOP)
_NO_EFFECT = (*_PERMANENT, errno.EISDIR, errno.ENOTEMPTY, errno.EBUSY, errno.ENOTSUP, errno.EMFILE)
"""After any other error, a network file system may have made the change."""


class LocalSession(ThreadedSession):
    """Holds nothing open. After a stall it is closed, and uploads wait for the disk together."""

    stall_hint = "Check the disk or mount of directory, or raise stallAfterSecs"

    def __init__(
        self, settings: DirectoryDestination, threads: OwnThreads, observer: CallObserver
    ) -> None:
        super().__init__(threads, settings.stall_after_secs, observer)
        self._settings = settings
        temporary = settings.temp_directory or ""
        self._disk = Disk([settings.directory] + [temporary] * temporary.startswith("/"))

    async def probe(self) -> None:
        folder = self._settings.directory
        try:
            await self.call("connect", folder, partial(self._disk.stat, folder))
        except RemoteNotFoundError as error:
            raise error.with_hint("Create directory, or mount its disk") from None

    def convert(self, error: Exception, operation: str, action: str) -> RemoteError | None:
        if isinstance(error, UnicodeEncodeError):
            hint = "Run sftpost in a UTF-8 locale, or set PYTHONUTF8=1"
            return ServerRefusalError(f"{action}: {error.reason}. {hint}", permanent=True)
        if not isinstance(error, OSError):
            return None
        message = f"{action}: {(error.strerror or 'failed').lower()}"
        if error.errno in _REFUSALS:
            return _REFUSALS[error.errno](message)
        if error.errno in _FULL:
            return ServerRefusalError(message)
        if error.errno in _NO_EFFECT or operation in ("write", "sync", "chmod"):
            return ServerRefusalError(message, permanent=error.errno in _PERMANENT)
        return ConnectionLostError(f"{message}. Check the disk or mount of directory")

    async def make_folder(self, path: str) -> None:
        await self.call("mkdir", path, partial(self._disk.make_folder, path))

    async def remove_folder(self, path: str) -> None:
        await self.call("remove", path, partial(self._disk.remove, path, is_folder=True))

    async def create(self, path: str, *, exclusive: bool = False) -> UploadHandle:
        # A temporary name is always new, so nothing that another program put there is written to.
        is_new = exclusive or self._settings.rename
        flags = os.O_WRONLY | os.O_CREAT | (os.O_EXCL if is_new else os.O_TRUNC)
        mode = int(self._settings.file_mode or "666", 8)
        file = DiskFile(self._disk, path)
        try:
            await self.call("open", path, partial(file.open, flags, mode))
        except BaseException:
            self._threads.submit(file.close)
            raise
        return UploadHandle(path, file)

    async def write_and_close(
        self,
        handle: UploadHandle,
        chunks: AsyncIterable[bytes],
        window: int,
        mode: int | None = None,
    ) -> None:
        """A small file takes one call. `window` is unused, as the kernel buffers the writes."""
        path, file = handle.path, handle.file
        gathered: list[bytes] = []
        size = 0
        try:
            if mode is not None:
                await self.call("chmod", path, partial(file.set_mode, mode))
            async for chunk in chunks:
                for start in range(0, len(chunk), 4 * MIB):
                    gathered.append(chunk[start : start + 4 * MIB])
                    if (size := size + len(gathered[-1])) >= _BLOCK_BYTES:
                        await self.call("write", path, partial(file.write, b"".join(gathered)))
                        gathered, size = [], 0
            await self.call("sync", path, partial(file.finish, b"".join(gathered)))
        except BaseException:
            self._threads.submit(file.close)
            raise
        if not self._settings.rename:
            await self.sync_name(path)

    async def rename(self, old: str, new: str) -> None:
        """Never replaces a file."""
        await self.call("rename", new, partial(self._disk.rename, old, new, replace=False))

    async def posix_rename(self, old: str, new: str) -> None:
        await self.call("rename", new, partial(self._disk.rename, old, new, replace=True))

    async def sync_name(self, path: str) -> None:
        await self.call("sync", path, partial(self._disk.sync_name, path))

    async def sha256(self, path: str, size: int) -> str:
        file, digest = DiskFile(self._disk, path), hashlib.sha256()

        def read_block() -> int:
            digest.update(block := file.read(MIB))
            return len(block)

        try:
            await self.call("read", path, partial(file.open, os.O_RDONLY))
            while size > 0 and (count := await self.call("read", path, read_block)):
                size -= count
        finally:
            self._threads.submit(file.close)
        return digest.hexdigest()

    async def remove(self, path: str) -> None:
        await self.call("remove", path, partial(self._disk.remove, path))

    async def stat(self, path: str) -> DirEntry:
        status = await self.call("stat", path, partial(self._disk.stat, path))
        return entry_of(posixpath.basename(path), status)

    async def filesystem_id(self, path: str) -> int:
        return (await self.call("stat", path, partial(self._disk.stat, path))).st_dev

    async def list(self, folder: str) -> AsyncIterator[DirEntry]:
        batches = self._disk.entries(folder, _LISTED_AT_ONCE)
        try:
            while entries := await self.call("list", folder, partial(next, batches, None)):
                for entry in entries:
                    yield entry
        finally:
            self._threads.submit(batches.close)
