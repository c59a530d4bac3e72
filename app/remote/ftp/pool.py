"""A pool of blocking FTP connections, whose calls run in threads."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, Self, TypeVar

from ...config.ftp import FtpsAccount
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from .connect import FtpSettings, credentials_hash, tls_context
from .connection import FtpConnection, Transfer

T = TypeVar("T")
C = TypeVar("C", bound=FtpConnection)

IDLE_SECS = 30
"""A connection that was idle for longer is not used again, as servers drop those silently."""
LIMITED_SECS = 300
"""After the server has refused one more connection, the pool does not grow for this long."""
_JOIN_SECS = 0.25


class FtpPool(Generic[C]):
    """Up to `parallelFiles` + 1 connections. When a call loses one, the whole pool closes."""

    def __init__(self, settings: FtpSettings, connection_type: type[C]) -> None:
        self.closed = False
        self.lent: set[C] = set()
        self._settings = settings
        self._type = connection_type
        self._context = tls_context(settings) if isinstance(settings, FtpsAccount) else None
        # One more than the transfers, so that a listing need not abort one or wait for it.
        self._limit = self._permits = self._most = settings.parallel_files + 1
        self._limited_until = math.inf
        self._refused_hash: int | None = None
        """Of credentials that the server refused. Sending them again might lock the account."""
        self._semaphore = asyncio.Semaphore(self._permits)
        self._idle: dict[C, float] = {}
        self._connecting: set[C] = set()
        self._login_ended = asyncio.Event()
        self._growing = asyncio.Lock()

    @property
    def stale(self) -> bool:
        """Whether no connection is left that can be used again."""
        return not (self.lent or self._connecting) and all(map(self._has_expired, self._idle))

    async def open(self) -> Self:
        self._idle[await self._connect()] = time.monotonic()
        return self

    async def acquire(self, transfer: Transfer | None = None, *, wait: bool = True) -> C:
        """Lends a connection until `release`, if possible the one that has `transfer` open."""
        waited = time.monotonic() > self._limited_until
        if waited and credentials_hash(self._settings) != self._refused_hash:
            for _ in range(self._most - self._permits):
                self._semaphore.release()
            self._limit, self._permits, self._limited_until = self._most, self._most, math.inf
        while wait or not self._semaphore.locked():
            await self._semaphore.acquire()
            if self._permits > self._limit and not self.closed:  # the limit was lowered
                self._permits -= 1
                continue
            connection = None
            try:
                if connection := self._take_idle(transfer) or await self._grow():
                    self.lent.add(connection)
                    return connection
            finally:
                if connection is None:
                    self._semaphore.release()
        raise ServerRefusalError("connecting: the server allows no more connections")

    async def grow_to(self, count: int) -> bool:
        """Opens connections until there are `count`. False if the server allows fewer."""
        async with self._growing:
            self._close_expired()
            while len(self._idle) + len(self.lent) < count:
                if self._connecting:  # another call's login may yet make up the number
                    self._login_ended.clear()
                    await self._login_ended.wait()
                elif self._size >= self._limit:
                    return False
                elif connection := await self._grow():
                    self._idle[connection] = time.monotonic()
        return True

    def release(self, connection: C) -> None:
        self.lent.remove(connection)
        self._semaphore.release()
        if connection.closed or self.closed:
            connection.close()
        else:
            self._idle[connection] = time.monotonic()

    async def run(
        self, connection: C, activity: str, action: Callable[[C], T], transfer: Transfer | None
    ) -> T:
        """Runs `action` on a lent connection, in a thread."""
        try:
            return await run_in_thread(connection, activity, action, transfer)
        except RemoteError as error:
            self.closed |= isinstance(error, ConnectionLostError)
            raise
        except Exception:
            connection.close()
            raise

    def close(self) -> None:
        self.closed = True
        for connection in (*self.lent, *self._idle, *self._connecting):
            connection.close()
        self._idle.clear()
        self._semaphore.release()  # each waiting call then fails, and wakes the next

    @property
    def _size(self) -> int:
        return len(self._idle) + len(self.lent) + len(self._connecting)

    def _has_expired(self, idle: C) -> bool:
        return time.monotonic() - self._idle[idle] > IDLE_SECS or idle.was_dropped()

    def _close_expired(self) -> None:
        for expired in list(filter(self._has_expired, self._idle)):
            del self._idle[expired]
            expired.close()

    def _take_idle(self, transfer: Transfer | None) -> C | None:
        """Prefers the one with `transfer`, then one with none. At the limit, it takes any."""
        self._close_expired()
        choices = [idle for idle in self._idle if transfer and idle.transfer is transfer]
        choices = choices or [idle for idle in self._idle if not idle.transfer]
        if not choices and self._size >= self._limit:
            choices = list(self._idle)
        if not choices:
            return None
        del self._idle[choices[-1]]
        return choices[-1]

    async def _grow(self) -> C | None:
        """A new connection. If the server allows no more, lowers the limit and returns None."""
        if self.closed:
            raise ConnectionLostError("connecting: the connection was lost")
        credentials = credentials_hash(self._settings)
        try:
            return await self._connect()
        except RemoteError as error:
            if not (self._idle or self.lent):
                self.closed = True
                raise
            self._limit = min(self._limit, self._size)
            self._limited_until = time.monotonic() + LIMITED_SECS
            self._refused_hash = credentials if error.cause is Cause.SIGN_IN else None
            return None

    async def _connect(self) -> C:
        connection = self._type(self._settings, self._context)
        self._connecting.add(connection)
        try:
            await run_in_thread(connection, f"greeting {self._settings.host}", self._type.open)
        except Exception:
            connection.close()
            raise
        finally:
            self._connecting.remove(connection)
            self._login_ended.set()
        return connection


async def run_in_thread(
    connection: C, activity: str, action: Callable[[C], T], transfer: Transfer | None = None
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
