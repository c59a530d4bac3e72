"""A few blocking FTP connections, shared by coroutines.

A connection is lent for one step at a time, never for a whole download. Between steps its
transfer stays open, but any other call may take it over. So a reader that pauses blocks nobody,
even on a server that allows one connection.
"""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from ...config.source import FtpSource, FtpsSource
from ...errors import ConnectionLostError, RemoteError
from . import connect
from .connection import FtpConnection, Transfer

T = TypeVar("T")

IDLE_SECS = 30
"""Servers drop idle connections without a word, so older ones are not used again."""


class FtpPool:
    """Connections that are dropped together when one of them fails."""

    def __init__(self, settings: FtpSource | FtpsSource) -> None:
        self.closed = False
        self._settings = settings
        self._context = connect.tls_context(settings) if settings.type == "ftps" else None
        # One more than the downloads, so that a listing need not break one off.
        self._limit = self._turn_count = settings.parallel_files + 1
        self._turns = asyncio.Semaphore(self._turn_count)
        self._idle: dict[FtpConnection, float] = {}
        self._lent: set[FtpConnection] = set()
        self._dialling = 0

    @property
    def stale(self) -> bool:
        return not self._lent and all(map(_is_old, self._idle.values()))

    async def open(self) -> None:
        self._idle[await self._dial()] = time.monotonic()

    async def run(self, work: Callable[[FtpConnection], T], transfer: Transfer | None) -> T:
        """Runs `work` in a thread, if possible on the connection that has `transfer` open."""
        connection = await self._take(transfer)
        self._lent.add(connection)
        try:
            return await asyncio.wrap_future(_in_thread(partial(work, connection)))
        except RemoteError as error:
            self.closed |= isinstance(error, ConnectionLostError)
            raise
        except BaseException:
            connection.close()
            raise
        finally:
            self._lent.remove(connection)
            self._turns.release()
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
    def _count(self) -> int:
        return len(self._idle) + len(self._lent) + self._dialling

    async def _take(self, transfer: Transfer | None) -> FtpConnection:
        while True:
            await self._turns.acquire()
            if self._turn_count > self._limit:
                self._turn_count -= 1
                continue
            try:
                if connection := self._choose(transfer) or await self._grow():
                    return connection
            except BaseException:
                self._turns.release()
                raise
            self._turns.release()

    def _choose(self, transfer: Transfer | None) -> FtpConnection | None:
        for old in [one for one, since in self._idle.items() if _is_old(since)]:
            del self._idle[old]
            old.close()
        choices = [one for one in self._idle if transfer and one.transfer is transfer]
        choices = choices or [one for one in self._idle if not one.transfer]
        if not choices and self._count >= self._limit:
            choices = list(self._idle)
        if not choices:
            return None
        del self._idle[choices[-1]]
        return choices[-1]

    async def _grow(self) -> FtpConnection | None:
        """A new connection, or None if we must make do with those that we have."""
        if self.closed:
            raise connect.lost("connecting")
        try:
            return await self._dial()
        except RemoteError:
            if not (self._idle or self._lent):
                self.closed = True
                raise
            self._limit = min(self._limit, self._count)  # servers limit an account's connections
            return None

    async def _dial(self) -> FtpConnection:
        def dial() -> FtpConnection:
            connection = FtpConnection(connect.dial(self._settings, self._context))
            try:
                connection.call("greeting", self._settings.host, FtpConnection.greet)
            except RemoteError:
                connection.close()
                raise
            return connection

        dialling = _in_thread(dial)
        self._dialling += 1
        try:
            return await asyncio.wrap_future(dialling)
        except asyncio.CancelledError:
            dialling.add_done_callback(_hang_up)
            raise
        finally:
            self._dialling -= 1


def _hang_up(dialled: Future[FtpConnection]) -> None:
    if not dialled.cancelled() and not dialled.exception():
        dialled.result().close()


def _is_old(since: float) -> bool:
    return time.monotonic() - since > IDLE_SECS


def _in_thread(work: Callable[[], T]) -> Future[T]:
    """Not an executor, whose threads would keep the process from ending while a server hangs."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:  # noqa: BLE001 - whoever waits gets it
                future.set_exception(error)

    threading.Thread(target=run, name="ftp", daemon=True).start()
    return future
