"""One SFTP session. Every call is watched for a stall, and raises only `RemoteError`."""

import asyncio
import posixpath
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import asyncssh

from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ..base import (
    CallObserver,
    DirEntry,
    EntryType,
    RemoteExistsError,
    RemoteNotFoundError,
    RemotePermissionError,
    RemoteUnsupportedError,
)
from ..watchdog import Call, Watchdog

T = TypeVar("T")

_LARGEST_WRITE = 255 * 1024
_ONE_FILE_REMEDY = "If the server allows one open file at a time, set parallelFiles: 1"
_LOST = (asyncssh.SFTPConnectionLost, asyncssh.SFTPNoConnection, asyncssh.SFTPBadMessage)
_BAD_NAME = "Bad message"  # OpenSSH's words for EINVAL and ENAMETOOLONG
_EXISTS = ("File already exists", "File exists")  # version 3 has no status for it
_KINDS = {
    asyncssh.FILEXFER_TYPE_REGULAR: EntryType.FILE,
    asyncssh.FILEXFER_TYPE_DIRECTORY: EntryType.FOLDER,
    asyncssh.FILEXFER_TYPE_SYMLINK: EntryType.OTHER,
    asyncssh.FILEXFER_TYPE_UNKNOWN: EntryType.OTHER,
}
_DOING = {
    "mkdir": "making the folder",
    "rename": "renaming",
    "remove": "removing",
    "stat": "examining",
    "list": "listing",
    "read": "reading",
}


class SshConnection(Protocol):
    def abort(self) -> None: ...

    def is_closed(self) -> bool: ...

    async def wait_closed(self) -> None: ...


@dataclass(frozen=True)
class UploadHandle:
    path: str
    file: asyncssh.SFTPClientFile


class SftpSession:
    def __init__(
        self,
        connection: SshConnection,
        client: asyncssh.SFTPClient,
        stall_after: float,
        observer: CallObserver,
    ) -> None:
        self.client = client
        self._connection = connection
        self._observer = observer
        self._stall_after = stall_after
        self._watchdog = Watchdog(stall_after, self._stalled)
        self._has_stalled = False
        self._dropped = False
        self._open_uploads = 0

    @property
    def closed(self) -> bool:
        return self._dropped or self._connection.is_closed()

    def close(self) -> None:
        """Drops the connection. A polite goodbye would hang on a frozen server."""
        self._dropped = True
        self._watchdog.stop()
        self._connection.abort()

    async def wait_closed(self) -> None:
        await self._connection.wait_closed()

    async def make_folder(self, path: str) -> None:
        await self.call("mkdir", path, partial(self.client.mkdir, path))

    async def remove_folder(self, path: str) -> None:
        await self.call("remove", path, partial(self.client.rmdir, path))

    async def create(self, path: str, *, exclusive: bool = False) -> UploadHandle:
        """Opens a file for `write_and_close`, which closes it."""
        # With no block size, each write is one request, sent at once.
        mode = "xb" if exclusive else "wb"
        opening = partial(self.client.open, path, mode, block_size=None)
        others = self._open_uploads
        self._open_uploads += 1
        try:
            return UploadHandle(path, await self.call("open", path, opening))
        except RemoteError as error:
            self._open_uploads -= 1
            if (
                others
                and not isinstance(error, ConnectionLostError)
                and not isinstance(error, RemoteNotFoundError)
            ):
                error.args = (f"{error}. {_ONE_FILE_REMEDY}",)
            raise

    async def write_and_close(
        self, handle: UploadHandle, chunks: Iterable[bytes], window: int
    ) -> None:
        """Writes, syncs and closes, with up to `window` bytes unanswered; checks every answer.

        Requests on one handle are served in order, so the sync and close do not wait their turn.
        """
        block_size = min(self.client.limits.max_write_len, _LARGEST_WRITE)
        sent: deque[asyncio.Task[object]] = deque()

        def send(operation: str, request: Callable[[], Awaitable[object]]) -> None:
            sent.append(asyncio.create_task(self.call(operation, handle.path, request)))

        offset = 0
        try:
            for block in _blocks(chunks, block_size):
                if len(sent) * block_size >= window:
                    await sent.popleft()
                send("write", partial(handle.file.write, block, offset))
                offset += len(block)
            send("sync", partial(_sync_if_offered, handle.file))
        finally:
            send("close", handle.file.close)
            if asyncio.current_task().cancelling():  # type: ignore[union-attr]
                self.close()
            answers = await asyncio.gather(*sent, return_exceptions=True)
            self._open_uploads -= 1
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer

    async def rename(self, old: str, new: str) -> None:
        """The plain rename, which most servers refuse if `new` exists."""
        await self.call("rename", new, partial(self.client.rename, old, new))

    async def posix_rename(self, old: str, new: str) -> None:
        """Replaces `new` if it exists. May raise `RemoteUnsupportedError`."""
        await self.call("rename", new, partial(self.client.posix_rename, old, new))

    async def starts_with(self, path: str, chunks: Iterable[bytes]) -> bool:
        """Reads the file at `path` back, and says whether it starts with `chunks`."""
        file = await self.call("read", path, partial(self.client.open, path, "rb"))
        read: Callable[[int, int], Awaitable[bytes]] = file.read
        offset = 0
        try:
            for block in _blocks(chunks, _LARGEST_WRITE):
                if await self.call("read", path, partial(read, len(block), offset)) != block:
                    return False
                offset += len(block)
        finally:
            if asyncio.current_task().cancelling():  # type: ignore[union-attr]
                self.close()
            with suppress(RemoteError):
                await self.call("read", path, file.close)
        return True

    async def remove(self, path: str) -> None:
        await self.call("remove", path, partial(self.client.remove, path))

    async def stat(self, path: str) -> DirEntry:
        attributes = await self.call("stat", path, partial(self.client.stat, path))
        return _entry(path.rpartition("/")[2], attributes)

    async def find(self, path: str) -> DirEntry | None:
        """Like `stat`, but gives None if there is no such file.

        If the server refuses `stat`, as some do for upload-only accounts, this looks in the
        folder's listing. Raises `ServerRefusalError` if that is refused too.
        """
        folder, name = posixpath.split(path)
        with suppress(RemoteNotFoundError):
            try:
                return await self.stat(path)
            except RemoteNotFoundError:
                raise
            except ServerRefusalError:
                found = [entry async for entry in self.list(folder) if entry.name == name]
                return found[0] if found else None
        return None

    async def filesystem_id(self, path: str) -> int:
        """The id of its file system. Few servers but OpenSSH tell."""
        return (await self.call("stat", path, partial(self.client.statvfs, path))).fsid

    async def list(self, folder: str) -> AsyncIterator[DirEntry]:
        """The folder's entries. Links are not followed."""
        names = aiter(self.client.scandir(folder or "."))
        while name := await self.call("list", folder, lambda: anext(names, None)):
            if name.filename not in (".", ".."):
                yield _entry(str(name.filename), name.attrs)

    async def call(self, operation: str, path: str, request: Callable[[], Awaitable[T]]) -> T:
        # asyncssh lets some calls on a dead connection return as if they had succeeded.
        if self.closed:
            raise self._lost(operation, path)
        call = self._watchdog.begin(operation, path)
        try:
            answer = await request()
        except (asyncssh.Error, OSError) as error:
            if isinstance(error, asyncssh.SFTPError) and _is_an_answer(error):
                raise _refusal(error, _doing(operation, path)) from None
            self.close()
            raise self._lost(operation, path) from None
        finally:
            seconds = self._watchdog.end(call)
        self._observer.on_response(operation, seconds)
        return answer

    def _stalled(self, call: Call) -> None:
        self._has_stalled = True
        self._observer.on_stall(call.operation)
        self.close()

    def _lost(self, operation: str, path: str) -> RemoteError:
        doing = _doing(operation, path)
        if not self._has_stalled:
            return ConnectionLostError(f"{doing}: the connection was lost", Cause.CONNECTION)
        if operation in ("mkdir", "rename"):
            doing = f"writing {path} ({_DOING[operation]})"
        return ConnectionLostError(
            f"{doing}: no answer within {self._stall_after:g}s. "
            "The server stopped answering; check it and the network, or raise stallAfterSecs",
            Cause.STALL,
        )


async def _sync_if_offered(file: asyncssh.SFTPClientFile) -> None:
    with suppress(asyncssh.SFTPOpUnsupported):
        await file.fsync()


def _blocks(chunks: Iterable[bytes], size: int) -> Iterator[bytes]:
    held: list[memoryview] = []
    room = size
    for whole in chunks:
        chunk, start = memoryview(whole), 0
        while len(chunk) - start >= room:
            yield b"".join([*held, chunk[start : start + room]])
            held, start, room = [], start + room, size
        held.append(chunk[start:])
        room -= len(chunk) - start
    if room < size:
        yield b"".join(held)


def _doing(operation: str, path: str) -> str:
    return f"{_DOING.get(operation, 'writing')} {path or '.'}"


def _is_an_answer(error: asyncssh.SFTPError) -> bool:
    # asyncssh raises SFTPBadMessage for a garbled stream, but also for that status.
    return not isinstance(error, _LOST) or error.reason == _BAD_NAME


def _refusal(error: asyncssh.SFTPError, doing: str) -> RemoteError:
    if isinstance(error, asyncssh.SFTPNoSuchFile | asyncssh.SFTPNoSuchPath):
        return RemoteNotFoundError(f"{doing}: file not found")
    if isinstance(error, asyncssh.SFTPPermissionDenied | asyncssh.SFTPWriteProtect):
        return RemotePermissionError(f"{doing}: permission denied")
    if isinstance(error, asyncssh.SFTPOpUnsupported):
        return RemoteUnsupportedError(f"{doing}: the server does not support that")
    if isinstance(error, asyncssh.SFTPFileAlreadyExists) or error.reason in _EXISTS:
        return RemoteExistsError(f"{doing}: it exists")
    if error.reason == _BAD_NAME:
        fault = "which often means that a name is too long for it, or holds a forbidden character"
        return ServerRefusalError(
            f"{doing}: the server answered {_BAD_NAME!r}, {fault}", Cause.SERVER
        )
    return ServerRefusalError(f"{doing}: the server answered {error.reason[:200]!r}", Cause.SERVER)


def _entry(name: str, attributes: asyncssh.SFTPAttrs) -> DirEntry:
    kind = _KINDS.get(attributes.type, EntryType.SPECIAL)
    is_link = attributes.type == asyncssh.FILEXFER_TYPE_SYMLINK
    return DirEntry(name, kind, attributes.size, attributes.mtime, is_link)
