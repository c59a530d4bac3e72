"""A destination's `UploadSession` over FTP or FTPS, on a pool of connections."""

import asyncio
import hashlib
import posixpath
import time
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from typing import Self, TypeVar

from ... import paths
from ...config.destination import FtpDestination, FtpsDestination
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ...units import KIB
from ..filesystem import DirEntry
from ..refusals import RemoteNotFoundError, RemotePermissionError
from ..sftp.watchdog import CallObserver
from ..upload_session import UploadHandle, UploadSession, describe, in_blocks
from .connection import Transfer
from .pool import FtpPool, run_in_thread
from .upload_connection import UploadConnection

T = TypeVar("T")
_Action = Callable[[UploadConnection], T]

NOOP_SECS = 10
_BLOCK_BYTES = 256 * KIB
_HIDDEN_HINT = "If the server refuses names that start with a dot, set tempExtension"


class FtpSession(UploadSession):
    """An upload keeps one connection from `create` to its end. Other calls take any free one."""

    def __init__(self, settings: FtpDestination | FtpsDestination, observer: CallObserver) -> None:
        self._settings = settings
        self._observer = observer
        self._pool = FtpPool(settings, UploadConnection)
        self._closed = asyncio.Event()
        self._last_noop = time.monotonic()
        self._streams = 0
        self._uploads: dict[UploadConnection, object] = {}
        """The task that has each upload open."""

    async def open(self) -> Self:
        with self._observed("connect"):
            await self._pool.open()
        return self

    @property
    def closed(self) -> bool:
        # A stale pool must not log in again itself, as it would not back off after a refusal.
        if self._pool.closed or self._pool.stale:
            self.close()
        return self._closed.is_set()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._pool.close()

    async def wait_closed(self) -> None:
        """Meanwhile, sends NOOP to keep one free connection open, and to notice a lost server."""
        while not self.closed:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._last_noop + NOOP_SECS - time.monotonic()):
                    await self._closed.wait()
            self._last_noop = time.monotonic()
            if not self.closed and len(self._pool.lent) <= self._streams:
                with suppress(RemoteError):
                    await self._call("stat", "", UploadConnection.keep_alive)

    async def make_folder(self, path: str) -> None:
        await self._call("mkdir", path, lambda c: c.make_folder(path))

    async def remove_folder(self, path: str) -> None:
        await self._call("remove", path, lambda c: c.remove_folder(path))

    async def create(self, path: str, *, exclusive: bool = False) -> UploadHandle:
        connection = await self._acquire()
        try:
            await self._run(
                connection, "open", path, lambda c: c.start_upload(path, exclusive=exclusive)
            )
        except BaseException as error:
            self._pool.release(connection)
            hidden = self._settings.rename and paths.is_temporary_name(posixpath.basename(path))
            if hidden and isinstance(error, RemotePermissionError):
                error.args = (f"{error}. {_HIDDEN_HINT}",)
            raise
        self._uploads[connection] = asyncio.current_task()
        return UploadHandle(path, connection)

    async def write_and_close(
        self,
        handle: UploadHandle,
        chunks: AsyncIterable[bytes],
        window: int,
        mode: int | None = None,
    ) -> None:
        """Also checks the stored size. `window` is unused, as TCP decides what is in flight."""
        path, connection = handle.path, handle.file
        run = partial(self._run, connection)
        try:
            try:
                async for block in in_blocks(chunks, _BLOCK_BYTES):
                    await run("write", path, partial(UploadConnection.write, block=block))
            except asyncio.CancelledError:
                connection.close()
                raise
            except Exception as error:
                if not isinstance(error, RemoteError):  # it comes from `chunks`
                    await self._abort(connection)
                raise
            is_there = await run("close", path, lambda c: c.finish_upload(path))
            if mode is not None and is_there:
                await run("chmod", path, lambda c: c.set_mode(path, mode))
        finally:
            del self._uploads[connection]
            self._pool.release(connection)

    @asynccontextmanager
    async def room_for_stream(self) -> AsyncIterator[bool]:
        """Only if the server allows a connection for each stream, and one more for other calls."""
        self._streams += 1
        try:
            yield await self._pool.grow_to(self._streams + 1)
        finally:
            self._streams -= 1

    async def rename(self, old: str, new: str) -> None:
        await self._call("rename", new, lambda c: c.rename(old, new))

    async def sha256(self, path: str, size: int) -> str:
        transfer, digest = Transfer(0, 2**63), hashlib.sha256()
        async with self._connection() as connection:
            read = partial(
                self._run, connection, "read", path, lambda c: c.read(path, transfer), transfer
            )
            while size > 0 and (data := await read()):
                digest.update(data)
                size -= len(data)
            await self._run(connection, "read", path, lambda _: None)  # ends the download
        return digest.hexdigest()

    async def remove(self, path: str) -> None:
        await self._call("remove", path, lambda c: c.remove(path))

    async def stat(self, path: str) -> DirEntry:
        return await self._call("stat", path, lambda c: c.stat(path))

    async def find(self, path: str) -> DirEntry | None:
        """`stat` tries the listing, unless it gets a 451, as for a file that is in use.

        Only a name in that listing counts, as it may leave out hidden ones.
        """
        try:
            return await self.stat(path)
        except RemoteNotFoundError:
            return None
        except ServerRefusalError as error:
            if error.permanent or not (entry := await super().find(path)):
                raise
            return entry

    async def list(self, folder: str) -> AsyncIterator[DirEntry]:
        """Without MLSD, a time costs a request, so only temporary files get theirs."""
        extension = self._settings.temp_extension
        for listed in await self._call("list", folder, lambda c: c.typed_entries(folder)):
            entry = listed
            needs_time = entry.modified is None and not entry.is_link
            if needs_time and paths.is_temporary_name(entry.name, extension):
                with suppress(ServerRefusalError):
                    entry = await self.stat(posixpath.join(folder, entry.name))
            yield entry

    async def _abort(self, connection: UploadConnection) -> None:
        with suppress(RemoteError):
            await run_in_thread(connection, "aborting", UploadConnection.abort_upload)

    async def _acquire(self) -> UploadConnection:
        """A task with an open upload does not wait, as it may hold the only connection."""
        if self.closed:
            raise ConnectionLostError("connecting: the connection was lost")
        return await self._pool.acquire(wait=asyncio.current_task() not in self._uploads.values())

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[UploadConnection]:
        connection = await self._acquire()
        try:
            yield connection
        finally:
            self._pool.release(connection)

    async def _call(self, operation: str, path: str, action: _Action[T]) -> T:
        async with self._connection() as connection:
            return await self._run(connection, operation, path, action)

    async def _run(
        self,
        connection: UploadConnection,
        operation: str,
        path: str,
        action: _Action[T],
        transfer: Transfer | None = None,
    ) -> T:
        with self._observed(operation):
            return await self._pool.run(connection, describe(operation, path), action, transfer)

    @contextmanager
    def _observed(self, operation: str) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except ConnectionLostError as error:
            if error.cause is Cause.STALL:
                self._observer.on_stall(operation)
            self.close()
            raise
        self._observer.on_response(operation, time.monotonic() - started)
