"""Reading from an FTP or FTPS server, over a few blocking connections in threads."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from ..config.credentials import CredentialError
from ..config.source import FtpSource, FtpsSource
from ..errors import RemoteError
from . import ftp_dial
from .base import Entry
from .ftp import FtpConnection
from .link import Link

T = TypeVar("T")

_STEP_BYTES = 2**20
_IDLE_SECS = 30
"""Servers drop idle connections without a word, so older ones are not used again."""
_FEWEST = 2
"""One for a long transfer, and one to check meanwhile that its file has not changed."""


class _Pool:
    """Connections that are dropped together when one of them fails."""

    def __init__(self, settings: FtpSource | FtpsSource) -> None:
        self.closed = False
        self._settings = settings
        self._context = ftp_dial.tls_context(settings) if settings.type == "ftps" else None
        self._limit = max(_FEWEST, settings.parallel_files)
        self._turns = asyncio.Semaphore(self._limit)
        self._threads = ThreadPoolExecutor(self._limit, thread_name_prefix="ftp")
        self._idle: list[tuple[FtpConnection, float]] = []
        self._lent: set[FtpConnection] = set()

    @property
    def stale(self) -> bool:
        return not self._lent and all(_is_old(since) for _, since in self._idle)

    @asynccontextmanager
    async def lend(self) -> AsyncIterator[FtpConnection]:
        connection = await self._take()
        self._lent.add(connection)
        try:
            yield connection
        except RemoteError as error:
            self.closed |= error.unanswered
            raise
        except BaseException:
            connection.interrupt()
            raise
        finally:
            self._lent.remove(connection)
            self._turns.release()
            if connection.closed or self.closed:
                connection.close()
            else:
                self._idle.append((connection, time.monotonic()))

    async def run(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work)

    def close(self) -> None:
        self.closed = True
        for connection in self._lent:
            connection.interrupt()
        while self._idle:
            self._idle.pop()[0].close()

    async def _take(self) -> FtpConnection:
        while True:
            await self._turns.acquire()
            while self._idle:
                connection, since = self._idle.pop()
                if not _is_old(since):
                    return connection
                connection.close()
            try:
                return await self._dial()
            except BaseException as error:
                # Servers limit an account's connections; keeping the turn lowers ours.
                crowded = isinstance(error, RemoteError) and (self._lent or self._idle)
                if not crowded or self._limit <= _FEWEST:
                    self.closed = True
                    self._turns.release()
                    raise
                self._limit -= 1

    async def _dial(self) -> FtpConnection:
        def dial() -> FtpConnection:
            connection = FtpConnection(ftp_dial.dial(self._settings, self._context))
            connection.call("greeting", self._settings.host, FtpConnection.greet)
            return connection

        dialling = self._threads.submit(dial)
        try:
            return await asyncio.wrap_future(dialling)
        except asyncio.CancelledError:
            dialling.add_done_callback(
                lambda d: d.cancelled() or d.exception() or d.result().close()
            )
            raise


def _is_old(since: float) -> bool:
    return time.monotonic() - since > _IDLE_SECS


class FtpStore:
    def __init__(self, settings: FtpSource | FtpsSource) -> None:
        self._settings = settings
        self._link = Link(self._open_pool, self._secrets)

    async def connect(self) -> None:
        await self._pool()

    async def entries(self, folder: str) -> list[Entry]:
        return await self._call("listing", folder, FtpConnection.entries)

    async def stat(self, path: str) -> Entry:
        return await self._call("examining", path, FtpConnection.stat)

    async def real_path(self, path: str) -> str:
        return await self._call("examining", path, FtpConnection.real_path)

    async def identity(self, folder: str) -> str:
        return await self._call("examining", folder, FtpConnection.identity)

    async def read(self, path: str, start: int, end: int) -> AsyncGenerator[bytes, None]:
        at, more = start, True

        def step(connection: FtpConnection, _: str) -> tuple[bytes, bool]:
            if at == start:
                connection.open(path, start)
            data = connection.receive(min(_STEP_BYTES, end - at))
            if len(data) == _STEP_BYTES and at + len(data) < end:
                return data, True
            connection.finish()
            return data, False

        pool = await self._pool()
        async with pool.lend() as connection:
            while True:
                try:
                    data, more = await pool.run(lambda: connection.call("reading", path, step))
                except RemoteError:
                    connection.closed = True  # it may be in the middle of a transfer
                    raise
                if not more:
                    break
                at += len(data)
                yield data
        yield data

    async def remove(self, path: str) -> None:
        await self._call("removing", path, FtpConnection.remove)

    async def rename(self, old: str, new: str) -> None:
        await self._call("renaming", old, lambda connection, _: connection.rename(old, new))

    async def make_folder(self, path: str) -> None:
        await self._call("making the folder", path, FtpConnection.make_folder)

    def close(self) -> None:
        self._link.close()

    async def _call(self, doing: str, path: str, action: Callable[[FtpConnection, str], T]) -> T:
        pool = await self._pool()
        async with pool.lend() as connection:
            return await pool.run(lambda: connection.call(doing, path, action))

    async def _pool(self) -> _Pool:
        # A first sign-in always goes through the link, which is patient after a refusal.
        if (pool := self._link.current) and pool.stale:
            pool.close()
        return await self._link.session()

    async def _open_pool(self) -> _Pool:
        pool = _Pool(self._settings)
        async with pool.lend():
            return pool

    def _secrets(self) -> int:
        with suppress(CredentialError):
            return hash(self._settings.password and self._settings.password.read_bytes())
        return 0
