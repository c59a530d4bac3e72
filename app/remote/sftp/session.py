"""SFTP operations on one connection, through asyncssh."""

import asyncio
import hashlib
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import asyncssh

from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ...units import KIB
from ..filesystem import DirEntry, EntryType
from ..refusals import (
    RemoteExistsError,
    RemoteNotFoundError,
    RemotePermissionError,
    RemoteUnsupportedError,
)
from ..upload_session import VERBS, UploadHandle, UploadSession, describe, in_blocks
from .watchdog import CallObserver, Watchdog

T = TypeVar("T")

MAX_BLOCK_BYTES = 255 * KIB
_ONE_FILE_HINT = "If the server allows one open file at a time, set parallelFiles: 1"
_CONNECTION_ERRORS = asyncssh.SFTPConnectionLost, asyncssh.SFTPNoConnection, asyncssh.SFTPBadMessage
_BAD_NAME = "Bad message"  # OpenSSH's words for EINVAL and ENAMETOOLONG
_BAD_NAME_MEANING = "a name is too long for it, or holds a forbidden character"
_EXISTS = ("File already exists", "File exists")  # SFTP version 3 has no status code for it
_ENTRY_TYPES = {
    asyncssh.FILEXFER_TYPE_REGULAR: EntryType.FILE,
    asyncssh.FILEXFER_TYPE_DIRECTORY: EntryType.FOLDER,
    asyncssh.FILEXFER_TYPE_SYMLINK: EntryType.OTHER,
    asyncssh.FILEXFER_TYPE_UNKNOWN: EntryType.OTHER,
}


@dataclass(eq=False)
class SftpSession(UploadSession):
    """One SFTP session. Its calls raise only `RemoteError`, and a stalled call closes it."""

    _connection: asyncssh.SSHClientConnection
    client: asyncssh.SFTPClient
    _stall_after: float
    _observer: CallObserver
    _jump_host: asyncssh.SSHClientConnection | None = None

    def __post_init__(self) -> None:
        self._watchdog = Watchdog(self._stall_after, self._on_stall)
        self._has_stalled = self._aborted = False
        self._open_uploads = 0

    @property
    def closed(self) -> bool:
        return self._aborted or self._connection.is_closed()

    @property
    def server_version(self) -> str:
        """The server's greeting, such as `SSH-2.0-OpenSSH_9.2`."""
        return str(self._connection.get_extra_info("server_version"))

    def close(self) -> None:
        """Aborts the connection, because a clean disconnect would hang on a frozen server."""
        self._aborted = True
        self._watchdog.stop()
        self._connection.abort()
        if self._jump_host:
            self._jump_host.abort()

    async def wait_closed(self) -> None:
        await self._connection.wait_closed()

    async def make_folder(self, path: str) -> None:
        await self.call("mkdir", path, partial(self.client.mkdir, path))

    async def remove_folder(self, path: str) -> None:
        await self.call("remove", path, partial(self.client.rmdir, path))

    async def create(self, path: str, *, exclusive: bool = False) -> UploadHandle:
        # With no block size, each write is one request, sent at once.
        mode = "xb" if exclusive else "wb"
        opening = partial(self.client.open, path, mode, block_size=None)
        others_open = self._open_uploads > 0
        self._open_uploads += 1
        try:
            return UploadHandle(path, await self.call("open", path, opening))
        except RemoteError as error:
            self._open_uploads -= 1
            if others_open and not isinstance(error, ConnectionLostError | RemoteNotFoundError):
                error.args = (f"{error}. {_ONE_FILE_HINT}",)
            raise

    async def write_and_close(
        self,
        handle: UploadHandle,
        chunks: AsyncIterable[bytes],
        window: int,
        mode: int | None = None,
    ) -> None:
        """Writes, syncs and closes, with up to `window` bytes in flight. Checks every response.

        The sync and close are sent without waiting for the writes, as a server handles the requests
        for one file in order. Cancelling this before they are sent closes the whole session.
        """
        block_size = min(self.client.limits.max_write_len, MAX_BLOCK_BYTES)
        sent: deque[asyncio.Task[object]] = deque()

        def send(operation: str, request: Callable[[], Awaitable[object]]) -> None:
            sent.append(asyncio.create_task(self.call(operation, handle.path, request)))

        offset = 0
        try:
            if mode is not None:  # first, so that a private file is never readable by others
                send("chmod", partial(handle.file.chmod, mode))
                await sent.popleft()
            async for block in in_blocks(chunks, block_size):
                while sent and (sent[0].done() or len(sent) * block_size >= window):
                    await sent.popleft()
                send("write", partial(handle.file.write, block, offset))
                offset += len(block)
            send("sync", partial(_sync_if_offered, handle.file))
        finally:
            send("close", handle.file.close)
            self._close_if_cancelled()
            try:
                results = await asyncio.gather(*sent, return_exceptions=True)
            finally:
                self._open_uploads -= 1
        for result in results:
            if isinstance(result, BaseException):
                raise result

    async def rename(self, old: str, new: str) -> None:
        await self.call("rename", new, partial(self.client.rename, old, new))

    async def posix_rename(self, old: str, new: str) -> None:
        await self.call("rename", new, partial(self.client.posix_rename, old, new))

    async def sha256(self, path: str, size: int) -> str:
        file = await self.call("read", path, partial(self.client.open, path, "rb"))
        read: Callable[[int, int], Awaitable[bytes]] = file.read
        digest = hashlib.sha256()
        try:
            for offset in range(0, size, MAX_BLOCK_BYTES):
                block = partial(read, min(MAX_BLOCK_BYTES, size - offset), offset)
                digest.update(await self.call("read", path, block))
        finally:
            self._close_if_cancelled()
            with suppress(RemoteError):
                await self.call("read", path, file.close)
        return digest.hexdigest()

    async def remove(self, path: str) -> None:
        await self.call("remove", path, partial(self.client.remove, path))

    async def stat(self, path: str) -> DirEntry:
        attributes = await self.call("stat", path, partial(self.client.stat, path))
        return _entry(path.rpartition("/")[2], attributes)

    async def filesystem_id(self, path: str) -> int:
        return (await self.call("stat", path, partial(self.client.statvfs, path))).fsid

    async def list(self, folder: str) -> AsyncIterator[DirEntry]:
        names = aiter(self.client.scandir(folder or "."))
        while name := await self.call("list", folder, lambda: anext(names, None)):
            if name.filename not in (".", ".."):
                yield _entry(str(name.filename), name.attrs)

    async def call(self, operation: str, path: str, request: Callable[[], Awaitable[T]]) -> T:
        """Awaits `request` under the watchdog, and converts its errors."""
        # asyncssh lets some calls on a dead connection return as if they had succeeded.
        if self.closed:
            raise self._lost_error(operation, path)
        call = self._watchdog.begin(operation)
        try:
            result = await request()
        except (asyncssh.Error, OSError) as error:
            if isinstance(error, asyncssh.SFTPError) and _is_server_status(error):
                raise _refusal(error, describe(operation, path)) from None
            self.close()
            raise self._lost_error(operation, path) from None
        finally:
            seconds = self._watchdog.end(call)
        self._observer.on_response(operation, seconds)
        return result

    def _close_if_cancelled(self) -> None:
        """Makes pending calls fail now, so that a cancelled task does not wait for the server."""
        if (task := asyncio.current_task()) and task.cancelling():
            self.close()

    def _on_stall(self, operation: str) -> None:
        self._has_stalled = True
        self._observer.on_stall(operation)
        self.close()

    def _lost_error(self, operation: str, path: str) -> RemoteError:
        action = describe(operation, path)
        if not self._has_stalled:
            return ConnectionLostError(f"{action}: the connection was lost")
        if operation in ("mkdir", "rename"):
            action = f"writing {path} ({VERBS[operation]})"
        message = f"{action}: no answer within {self._stall_after:g}s"
        hint = "The server stopped answering; check it and the network, or raise stallAfterSecs"
        return ConnectionLostError(f"{message}. {hint}", Cause.STALL)


async def _sync_if_offered(file: asyncssh.SFTPClientFile) -> None:
    with suppress(asyncssh.SFTPOpUnsupported):
        await file.fsync()


def _is_server_status(error: asyncssh.SFTPError) -> bool:
    # asyncssh raises SFTPBadMessage for a garbled stream, and also for a "Bad message" status.
    return not isinstance(error, _CONNECTION_ERRORS) or error.reason == _BAD_NAME


def _refusal(error: asyncssh.SFTPError, action: str) -> RemoteError:
    if isinstance(error, asyncssh.SFTPNoSuchFile | asyncssh.SFTPNoSuchPath):
        return RemoteNotFoundError(f"{action}: file not found")
    if isinstance(error, asyncssh.SFTPPermissionDenied | asyncssh.SFTPWriteProtect):
        return RemotePermissionError(f"{action}: permission denied")
    if isinstance(error, asyncssh.SFTPOpUnsupported):
        return RemoteUnsupportedError(f"{action}: the server does not support that")
    if isinstance(error, asyncssh.SFTPFileAlreadyExists) or error.reason in _EXISTS:
        return RemoteExistsError(f"{action}: it exists")
    message = f"{action}: the server answered {error.reason[:200]!r}"
    if error.reason == _BAD_NAME:
        message += f", which often means that {_BAD_NAME_MEANING}"
    return ServerRefusalError(message)


def _entry(name: str, attributes: asyncssh.SFTPAttrs) -> DirEntry:
    entry_type = _ENTRY_TYPES.get(attributes.type, EntryType.SPECIAL)
    is_link = attributes.type == asyncssh.FILEXFER_TYPE_SYMLINK
    return DirEntry(name, entry_type, attributes.size, attributes.mtime, is_link)
