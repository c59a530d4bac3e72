"""A few blocking FTP connections, shared by coroutines.

A connection is lent for one call at a time, never for a whole download. Between calls its
transfer stays open, but any other call may abort that and take the connection. So a reader that
pauses blocks nobody, even on a server that allows only one connection.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from ...config.source import FtpSource, FtpsSource
from ...errors import ConnectionLostError, RemoteError
from .connect import connection_lost, new_client, tls_context
from .connection import FtpConnection, Transfer

T = TypeVar("T")

IDLE_SECS = 30
"""A connection that was idle for longer is not used again, as servers drop those silently."""
_JOIN_SECS = 0.25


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

    async def open(self) -> None:
        self._idle[await self._connect()] = time.monotonic()

    async def run(self, work: Callable[[FtpConnection], T], transfer: Transfer | None) -> T:
        """Runs `work` in a thread, if possible on the connection that has `transfer` open."""
        connection = await self._acquire(transfer)
        self._lent.add(connection)
        try:
            return await _run_in_thread(work, connection)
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
            raise connection_lost("connecting")
        try:
            return await self._connect()
        except RemoteError:
            if not (self._idle or self._lent):
                self.closed = True
                raise
            self._limit = min(self._limit, self._size)
            return None

    async def _connect(self) -> FtpConnection:
        def log_in(connection: FtpConnection) -> None:
            connection.call("greeting", self._settings.host, lambda c, _: c.open(self._settings))

        connection = FtpConnection(new_client(self._settings, self._context))
        self._connecting += 1
        try:
            await _run_in_thread(log_in, connection)
        except Exception:
            connection.close()
            raise
        finally:
            self._connecting -= 1
        return connection


def _has_expired(idle_since: float) -> bool:
    return time.monotonic() - idle_since > IDLE_SECS


async def _run_in_thread(work: Callable[[FtpConnection], T], connection: FtpConnection) -> T:
    """When cancelled, closes `connection`, which makes `work` fail, and joins the thread.

    Closing cannot interrupt a DNS lookup or a TCP connect. So the join waits only `_JOIN_SECS`,
    and the thread is a daemon: an executor's thread would keep the process from exiting.
    """
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work(connection))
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
