"""The `FileSystem` of an FTP or FTPS source."""

from collections.abc import AsyncGenerator, Callable, Sequence
from typing import TypeVar

from ...config.source import FtpSource, FtpsSource
from ..base import DirEntry
from ..reconnect import ReconnectingSession, hash_secrets
from .connection import FtpConnection, Transfer
from .pool import FtpPool

T = TypeVar("T")


class FtpFileSystem:
    """A `FileSystem` that runs each operation on a connection from an `FtpPool`."""

    def __init__(self, settings: FtpSource | FtpsSource) -> None:
        self._settings = settings
        self._pools = ReconnectingSession(self._open_pool, lambda: hash_secrets(settings.password))

    async def connect(self) -> None:
        await self._pool()

    async def entries(self, folder: str) -> list[DirEntry]:
        return await self._call("listing", folder, FtpConnection.entries)

    async def links(self, folder: str, names: Sequence[str]) -> dict[str, str]:
        return await self._call("listing", folder, lambda c, _: c.links(folder, names))

    async def stat(self, path: str) -> DirEntry:
        return await self._call("examining", path, FtpConnection.stat)

    async def real_path(self, path: str) -> str:
        return await self._call("examining", path, FtpConnection.real_path)

    async def identity(self, folder: str) -> str:
        return await self._call("examining", folder, FtpConnection.identity)

    async def read(self, path: str, start: int, end: int) -> AsyncGenerator[bytes, None]:
        transfer = Transfer(start, end)
        while transfer.offset < transfer.end:
            yield await self._call("reading", path, lambda c, _: c.read(path, transfer), transfer)

    async def remove(self, path: str) -> None:
        await self._call("removing", path, FtpConnection.remove)

    async def rename(self, old: str, new: str) -> None:
        await self._call("renaming", old, lambda c, _: c.rename(old, new))

    async def make_folder(self, path: str) -> None:
        await self._call("making the folder", path, FtpConnection.make_folder)

    async def aclose(self) -> None:
        await self._pools.aclose()

    async def _call(
        self,
        activity: str,
        path: str,
        action: Callable[[FtpConnection, str], T],
        transfer: Transfer | None = None,
    ) -> T:
        pool = await self._pool()
        return await pool.run(lambda c: c.call(activity, path, action, transfer), transfer)

    async def _pool(self) -> FtpPool:
        # Replace a stale pool instead of letting it reconnect, because only `ReconnectingSession`
        # backs off after a refused login.
        if (pool := self._pools.current) and pool.stale:
            pool.close()
        return await self._pools.session()

    async def _open_pool(self) -> FtpPool:
        pool = FtpPool(self._settings)
        await pool.open()
        return pool
