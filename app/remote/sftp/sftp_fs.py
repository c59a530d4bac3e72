"""Reading from an SFTP server."""

import asyncio
import posixpath
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ...config.source import SftpSource
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ..base import DirEntry, EntryType, NullObserver
from ..reconnect import ReconnectingSession
from ..ssh import connect

_LARGEST_READ = 255 * 1024
_WINDOW_BYTES = 4 * 2**20
_PATHS_AT_ONCE = 32


class SftpFileSystem:
    def __init__(self, settings: SftpSource) -> None:
        limits = settings.connect_timeout_secs, settings.stall_after_secs
        dial = partial(connect.open_session, settings, *limits, NullObserver())
        self._link = ReconnectingSession(dial, partial(connect.credentials_hash, settings))

    async def connect(self) -> None:
        await self._link.session()

    async def entries(self, folder: str) -> list[DirEntry]:
        session = await self._link.session()
        return [entry async for entry in session.list(folder)]

    async def stat(self, path: str) -> DirEntry:
        entry = await (await self._link.session()).stat(path or ".")
        if entry.type is not EntryType.OTHER:
            return entry
        # The mode has no file type. Only a folder can be listed, though some servers list a file
        # as itself. A folder that refuses is taken for a file, and reported when reading it fails.
        try:
            is_folder = await self.entries(path) != [entry]
        except RemoteError as error:
            if isinstance(error, ConnectionLostError):
                raise
            is_folder = False
        return replace(entry, type=EntryType.FOLDER if is_folder else EntryType.FILE)

    async def links(self, folder: str, names: Sequence[str]) -> dict[str, str]:
        parent, found = await self.real_path(folder), {}
        for start in range(0, len(names), _PATHS_AT_ONCE):
            some = names[start : start + _PATHS_AT_ONCE]
            requests = (self.real_path(posixpath.join(folder, name)) for name in some)
            answers = await asyncio.gather(*requests, return_exceptions=True)
            for name, real in zip(some, answers, strict=True):
                if isinstance(real, str):
                    if _parts(real) != _parts(f"{parent}/{name}"):
                        found[name] = real
                elif not isinstance(real, RemoteError) or isinstance(real, ConnectionLostError):
                    raise real
        return found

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
            if len(data) > size:  # nothing says which of the bytes are the right ones
                reason = f"the server sent {len(data)} bytes when asked for {size}"
                raise ServerRefusalError(f"reading {path}: {reason}", Cause.SERVER)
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

    async def aclose(self) -> None:
        await self._link.aclose()


def _parts(path: str) -> list[str]:
    """Servers on Windows may answer with backslashes."""
    return list(filter(None, path.replace("\\", "/").split("/")))


async def _abandon(asked: deque[asyncio.Task[bytes]]) -> None:
    for task in asked:
        task.cancel()
    await asyncio.gather(*asked, return_exceptions=True)
