"""The `FileSystem` of an FTP or FTPS source.

A connection is lent for one call at a time, never for a whole download. Between calls its
transfer stays open, but any other call may abort that and take the connection. So a reader that
pauses blocks nobody, even on a server that allows only one connection.
"""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TypeVar

from ...config.source import FtpSource, FtpsSource
from ..filesystem import DirEntry
from ..reconnect import ReconnectingSession
from .connect import credentials_hash
from .connection import FtpConnection, Transfer
from .pool import FtpPool

T = TypeVar("T")


class FtpFileSystem:
    """A `FileSystem` that runs each operation on a connection from an `FtpPool`."""

    def __init__(self, settings: FtpSource | FtpsSource) -> None:
        self._pools = ReconnectingSession(
            lambda: FtpPool(settings, FtpConnection).open(), lambda: credentials_hash(settings)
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
        self,
        verb: str,
        path: str,
        action: Callable[[FtpConnection], T],
        transfer: Transfer | None = None,
    ) -> T:
        pool = await self._pool()
        connection = await pool.acquire(transfer)
        try:
            return await pool.run(connection, f"{verb} {path or '.'}", action, transfer)
        finally:
            pool.release(connection)

    async def _pool(self) -> FtpPool[FtpConnection]:
        # Replace a stale pool instead of letting it reconnect, because only `ReconnectingSession`
        # backs off after a refused login.
        if (pool := self._pools.current) and pool.stale:
            pool.close()
        return await self._pools.session()
