"""Reading from an FTP or FTPS server."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from ...config.credentials import CredentialError
from ...config.source import FtpSource, FtpsSource
from ..base import DirEntry
from ..reconnect import ReconnectingSession
from .connection import FtpConnection, Transfer
from .pool import FtpPool

T = TypeVar("T")


class FtpFileSystem:
    def __init__(self, settings: FtpSource | FtpsSource) -> None:
        self._settings = settings
        self._link = ReconnectingSession(self._open_pool, self._secrets)

    async def connect(self) -> None:
        await self._pool()

    async def entries(self, folder: str) -> list[DirEntry]:
        return await self._call("listing", folder, FtpConnection.entries)

    async def links(self, folder: str, names: Sequence[str]) -> dict[str, str]:
        return await self._call("listing", folder, lambda one, _: one.links(folder, names))

    async def stat(self, path: str) -> DirEntry:
        return await self._call("examining", path, FtpConnection.stat)

    async def real_path(self, path: str) -> str:
        return await self._call("examining", path, FtpConnection.real_path)

    async def identity(self, folder: str) -> str:
        return await self._call("examining", folder, FtpConnection.identity)

    async def read(self, path: str, start: int, end: int) -> AsyncGenerator[bytes, None]:
        transfer = Transfer(start, end)
        while transfer.at < transfer.end:
            yield await self._call("reading", path, lambda c, _: c.read(path, transfer), transfer)

    async def remove(self, path: str) -> None:
        await self._call("removing", path, FtpConnection.remove)

    async def rename(self, old: str, new: str) -> None:
        await self._call("renaming", old, lambda connection, _: connection.rename(old, new))

    async def make_folder(self, path: str) -> None:
        await self._call("making the folder", path, FtpConnection.make_folder)

    async def aclose(self) -> None:
        await self._link.aclose()

    async def _call(
        self,
        doing: str,
        path: str,
        action: Callable[[FtpConnection, str], T],
        transfer: Transfer | None = None,
    ) -> T:
        pool = await self._pool()
        return await pool.run(lambda one: one.call(doing, path, action, transfer), transfer)

    async def _pool(self) -> FtpPool:
        # A first sign-in always goes through the link, which is patient after a refusal.
        if (pool := self._link.current) and pool.stale:
            pool.close()
        return await self._link.session()

    async def _open_pool(self) -> FtpPool:
        pool = FtpPool(self._settings)
        await pool.open()
        return pool

    def _secrets(self) -> int:
        with suppress(CredentialError):
            return hash(self._settings.password and self._settings.password.read_bytes())
        return 0
