"""The `FileSystem` of an SFTP source."""

import asyncio
import posixpath
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ...config.source import SftpSource
from ...errors import RemoteError, ServerRefusalError
from ...tasks import cancel_and_wait
from ...units import MIB
from ..filesystem import DirEntry, EntryType
from ..reconnect import ReconnectingSession
from ..ssh import connect
from .session import MAX_BLOCK_BYTES
from .watchdog import CallObserver

_WINDOW_BYTES = 4 * MIB
_PATHS_AT_ONCE = 32


class SftpFileSystem:
    """A `FileSystem` on one SFTP session. A download keeps 4 MiB of reads in flight."""

    def __init__(self, settings: SftpSource) -> None:
        timeouts = settings.connect_timeout_secs, settings.stall_after_secs
        open_session = partial(connect.open_session, settings, *timeouts, CallObserver())
        credentials_hash = partial(connect.credentials_hash, settings)
        self._sessions = ReconnectingSession(open_session, credentials_hash)

    async def connect(self) -> None:
        await self._sessions.session()

    async def entries(self, folder: str) -> list[DirEntry]:
        session = await self._sessions.session()
        return [entry async for entry in session.list(folder)]

    async def stat(self, path: str) -> DirEntry:
        entry = await (await self._sessions.session()).stat(path or ".")
        if entry.type is not EntryType.OTHER:
            return entry
        # The server gave no file type, so try a listing: only a folder has one, though some servers
        # list a file as itself. A folder that refuses counts as a file, and fails when it is read.
        is_folder = False
        with suppress(ServerRefusalError):
            is_folder = await self.entries(path) != [entry]
        return replace(entry, type=EntryType.FOLDER if is_folder else EntryType.FILE)

    async def links(self, folder: str, names: Sequence[str]) -> dict[str, str]:
        parent, found = await self.real_path(folder), {}
        for start in range(0, len(names), _PATHS_AT_ONCE):
            group = names[start : start + _PATHS_AT_ONCE]
            requests = (self.real_path(posixpath.join(folder, name)) for name in group)
            results = await asyncio.gather(*requests, return_exceptions=True)
            for name, target in zip(group, results, strict=True):
                if isinstance(target, str):
                    if _parts(target) != _parts(f"{parent}/{name}"):
                        found[name] = target
                elif not isinstance(target, ServerRefusalError):
                    raise target
        return found

    async def real_path(self, path: str) -> str:
        session = await self._sessions.session()
        return str(await session.call("stat", path, lambda: session.client.realpath(path or ".")))

    identity = real_path

    async def read(self, path: str, start: int, end: int) -> AsyncGenerator[bytes, None]:
        session = await self._sessions.session()
        # With no block size, each read is one request. asyncssh's own splitting pads with NULs.
        opening = partial(session.client.open, path, "rb", block_size=None)
        file = await session.call("read", path, opening)
        read: Callable[[int, int], Awaitable[bytes]] = file.read

        async def read_block(offset: int, size: int) -> bytes:
            data = b""
            while len(data) < size:  # some servers return less than was asked for
                request = partial(read, size - len(data), offset + len(data))
                if not (more := await session.call("read", path, request)):
                    break
                data += more
            if len(data) > size:  # there is no telling which of the bytes are the right ones
                reason = f"the server sent {len(data)} bytes when asked for {size}"
                raise ServerRefusalError(f"reading {path}: {reason}")
            return data

        block_size = min(session.client.limits.max_read_len, MAX_BLOCK_BYTES)
        offsets = iter(range(start, end, block_size))
        reads: deque[asyncio.Task[bytes]] = deque()
        try:
            if 0 < end - start <= block_size:
                yield await read_block(start, end - start)
                return
            while True:
                while len(reads) * block_size < _WINDOW_BYTES and (at := next(offsets, -1)) >= 0:
                    reads.append(asyncio.create_task(read_block(at, min(block_size, end - at))))
                data = await reads.popleft() if reads else b""
                yield data
                if len(data) < block_size:
                    return
        finally:
            await cancel_and_wait(reads)
            with suppress(RemoteError):
                await session.call("read", path, file.close)

    async def remove(self, path: str) -> None:
        await (await self._sessions.session()).remove(path)

    async def rename(self, old: str, new: str) -> None:
        await (await self._sessions.session()).rename(old, new)

    async def make_folder(self, path: str) -> None:
        await (await self._sessions.session()).make_folder(path)

    async def aclose(self) -> None:
        await self._sessions.aclose()


def _parts(path: str) -> list[str]:
    """The path's components. Servers on Windows may separate them with backslashes."""
    return list(filter(None, path.replace("\\", "/").split("/")))
