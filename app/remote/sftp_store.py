"""Reading from an SFTP server."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial

from ..config.source import SftpSource
from ..errors import RemoteError
from . import ssh
from .base import Entry, NoObserver
from .link import Link

_LARGEST_READ = 255 * 1024
_WINDOW_BYTES = 4 * 2**20


class SftpStore:
    def __init__(self, settings: SftpSource) -> None:
        limits = settings.connect_timeout_secs, settings.stall_after_secs
        dial = partial(ssh.dial, settings, *limits, NoObserver())
        self._link = Link(dial, partial(ssh.secrets_of, settings))

    async def connect(self) -> None:
        await self._link.session()

    async def entries(self, folder: str) -> list[Entry]:
        session = await self._link.session()
        return [entry async for entry in session.list(folder)]

    async def stat(self, path: str) -> Entry:
        return await (await self._link.session()).stat(path or ".")

    async def real_path(self, path: str) -> str:
        session = await self._link.session()
        return str(await session.call("stat", path, lambda: session.client.realpath(path or ".")))

    identity = real_path

    async def read(self, path: str, start: int, end: int) -> AsyncGenerator[bytes, None]:
        session = await self._link.session()
        # With no block size, each read is one request. asyncssh's own splitting pads with NULs.
        opening = partial(session.client.open, path, "rb", block_size=None)
        file = await session.call("read", path, opening)

        async def ask(offset: int, size: int) -> bytes:
            return await file.read(size, offset)

        async def block(offset: int, size: int) -> bytes:
            data = b""
            while len(data) < size:  # some servers answer with less than was asked for
                request = partial(ask, offset + len(data), size - len(data))
                if not (more := await session.call("read", path, request)):
                    break
                data += more
            return data

        step = min(session.client.limits.max_read_len, _LARGEST_READ)
        offsets = iter(range(start, end, step))
        asked: deque[asyncio.Task[bytes]] = deque()
        try:
            if 0 < end - start <= step:
                yield await block(start, end - start)
                return
            while True:
                while len(asked) * step < _WINDOW_BYTES and (at := next(offsets, -1)) >= 0:
                    asked.append(asyncio.create_task(block(at, min(step, end - at))))
                data = await asked.popleft() if asked else b""
                yield data
                if len(data) < step:
                    return
        finally:
            await _abandon(asked)
            with suppress(RemoteError):
                await session.call("read", path, file.close)

    async def remove(self, path: str) -> None:
        await (await self._link.session()).remove(path)

    async def rename(self, old: str, new: str) -> None:
        await (await self._link.session()).rename(old, new)

    async def make_folder(self, path: str) -> None:
        await (await self._link.session()).make_folder(path)

    def close(self) -> None:
        self._link.close()


async def _abandon(asked: deque[asyncio.Task[bytes]]) -> None:
    for task in asked:
        task.cancel()
    await asyncio.gather(*asked, return_exceptions=True)
