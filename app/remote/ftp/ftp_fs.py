"""The `FileSystem` of an FTP or FTPS source, and its pool of blocking connections.

A connection is lent for one call at a time, never for a whole download. Between calls its
transfer stays open, but any other call may abort that and take the connection. So a reader that
pauses blocks nobody, even on a server that allows only one connection.
"""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Future
from typing import Self, TypeVar

from ...config.source import FtpSource, FtpsSource
from ...errors import ConnectionLostError, RemoteError
from ..filesystem import DirEntry
from ..reconnect import ReconnectingSession, hash_secrets
from .connect import tls_context
from .connection import Action, FtpConnection, Transfer

T = TypeVar("T")

IDLE_SECS = 30
"""A connection that was idle for longer is not used again, as servers drop those silently."""
_JOIN_SECS = 0.25


class FtpFileSystem:
    """A `FileSystem` that runs each operation on a connection from an `FtpPool`."""

    def __init__(self, settings: FtpSource | FtpsSource) -> None:
        self._pools = ReconnectingSession(
            lambda: FtpPool(settings).open(),
            lambda: hash_secrets(settings.password, proxy=settings.proxy),
        )

    async def connect(self) -> None:
        await self._pool()

    async def entries(self, folder: str) -> list[DirEntry]:
        return await self._call("listing", folder, lambda c: c.entries(folder))

    async def links(self, folder: str, names: Sequence[str]) -> dict[str, str]:
        return await self._call("listing", folder, lambda c: c.links(folder, names))

    async def stat(self, path: str) -> DirEntry:
        return await self._call("examining", path, lambda c: c.stat(path))

    async def real_path(self, path: str) -> str:
        return await self._call("examining", path, lambda c: c.real_path(path))

    async def identity(self, folder: str) -> str:
        return await self._call("examining", folder, lambda c: c.identity(folder))

    async def read(self, path: str, start: int, end: int) -> AsyncGenerator[bytes, None]:
        transfer = Transfer(start, end)
        while transfer.offset < transfer.end:
            yield await self._call("reading", path, lambda c: c.read(path, transfer), transfer)

    async def remove(self, path: str) -> None:
        await self._call("removing", path, lambda c: c.remove(path))

    async def rename(self, old: str, new: str) -> None:
        await self._call("renaming", old, lambda c: c.rename(old, new))

    async def make_folder(self, path: str) -> None:
        await self._call("making the folder", path, lambda c: c.make_folder(path))

    async def aclose(self) -> None:
        await self._pools.aclose()

    async def _call(
        self, verb: str, path: str, action: Action[T], transfer: Transfer | None = None
    ) -> T:
        return await (await self._pool()).run(f"{verb} {path or '.'}", action, transfer)

    async def _pool(self) -> "FtpPool":
        # Replace a stale pool instead of letting it reconnect, because only `ReconnectingSession`
        # backs off after a refused login.
        if (pool := self._pools.current) and pool.stale:
            pool.close()
        return await self._pools.session()


class FtpPool:
    """Up to `parallelFiles` + 1 connections. When one of them is lost, the whole pool closes."""

    def __init__(self, settings: FtpSource | FtpsSource) -> None:
        self.closed = False
        self._settings = settings
        self._context = tls_context(settings) if settings.type == "ftps" else None
        # One more than the downloads, so that a listing need not abort one.
        self._limit = self._permits = settings.parallel_files + 1
        self._semaphore = asyncio.Semaphore(self._permits)
        self._idle: dict[FtpConnection, float] = {}
        self._lent: set[FtpConnection] = set()
        self._connecting = 0

    @property
    def stale(self) -> bool:
        """Whether no connection is left that can be used again."""
        return not self._lent and all(map(_has_expired, self._idle.values()))

    async def open(self) -> Self:
        self._idle[await self._connect()] = time.monotonic()
        return self

    async def run(self, activity: str, action: Action[T], transfer: Transfer | None) -> T:
        """Runs `action` in a thread, if possible on the connection that has `transfer` open."""
        connection = await self._acquire(transfer)
        self._lent.add(connection)
        try:
            return await _run_in_thread(connection, activity, action, transfer)
        except RemoteError as error:
            self.closed |= isinstance(error, ConnectionLostError)
            raise
        except Exception:
            connection.close()
            raise
        finally:
            self._lent.remove(connection)
            self._semaphore.release()
            if connection.closed or self.closed:
                connection.close()
            else:
                self._idle[connection] = time.monotonic()

    def close(self) -> None:
        self.closed = True
        for connection in (*self._lent, *self._idle):
            connection.close()
        self._idle.clear()

    @property
    def _size(self) -> int:
        return len(self._idle) + len(self._lent) + self._connecting

    async def _acquire(self, transfer: Transfer | None) -> FtpConnection:
        while True:
            await self._semaphore.acquire()
            if self._permits > self._limit:  # the limit was lowered, so discard this permit
                self._permits -= 1
                continue
            connection = None
            try:
                if connection := self._take_idle(transfer) or await self._grow():
                    return connection
            finally:
                if connection is None:
                    self._semaphore.release()

    def _take_idle(self, transfer: Transfer | None) -> FtpConnection | None:
        """Prefers the one with `transfer`, then one with none. At the limit, it takes any."""
        for expired in [idle for idle, since in self._idle.items() if _has_expired(since)]:
            del self._idle[expired]
            expired.close()
        choices = [idle for idle in self._idle if transfer and idle.transfer is transfer]
        choices = choices or [idle for idle in self._idle if not idle.transfer]
        if not choices and self._size >= self._limit:
            choices = list(self._idle)
        if not choices:
            return None
        del self._idle[choices[-1]]
        return choices[-1]

    async def _grow(self) -> FtpConnection | None:
        """A new connection. If the server allows no more, lowers the limit and returns None."""
        if self.closed:
            raise ConnectionLostError("connecting: the connection was lost")
        try:
            return await self._connect()
        except RemoteError:
            if not (self._idle or self._lent):
                self.closed = True
                raise
            self._limit = min(self._limit, self._size)
            return None

    async def _connect(self) -> FtpConnection:
        connection = FtpConnection(self._settings, self._context)
        self._connecting += 1
        try:
            await _run_in_thread(connection, f"greeting {self._settings.host}", FtpConnection.open)
        except Exception:
            connection.close()
            raise
        finally:
            self._connecting -= 1
        return connection


def _has_expired(idle_since: float) -> bool:
    return time.monotonic() - idle_since > IDLE_SECS


async def _run_in_thread(
    connection: FtpConnection, activity: str, action: Action[T], transfer: Transfer | None = None
) -> T:
    """When cancelled, closes `connection`, which makes `action` fail, and joins the thread.

    Closing cannot interrupt a DNS lookup or a TCP connect. So the join waits only `_JOIN_SECS`,
    and the thread is a daemon: an executor's thread would keep the process from exiting.
    """
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(connection.call(activity, action, transfer))
            except Exception as error:  # noqa: BLE001 - raised where the future is awaited
                future.set_exception(error)

    thread = threading.Thread(target=run, name="ftp", daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        connection.close()
        await asyncio.to_thread(thread.join, _JOIN_SECS)
        raise
