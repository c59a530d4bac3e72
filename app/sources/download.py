"""Downloads one version of a file, and notices when it is given bytes of another."""

import asyncio
import hashlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from contextlib import aclosing
from typing import Any, TypeVar

from ..errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError, SftpostError
from ..remote.base import RemoteNotFoundError
from ..remote.filesystem import FileSystem
from .listing import ListedFile

T = TypeVar("T")

WHOLE_BYTES = 4 * 2**20
"""Files up to this size are fetched whole and ahead; larger ones stream when it is their turn."""
AHEAD_BYTES = 24 * 2**20

_CHECK_BYTES = 4 * 2**20
_ONE_REQUEST_BYTES = 2**14
_SAMPLE_BYTES = {True: 2**12, False: 2**18}
"""How much of each end makes a fingerprint, for files that grow and for others."""


class ChangedError(SftpostError):
    """The file is no longer the one that was listed. The next listing tells what it is now."""


class Download:
    """The first `file.size` bytes of a file. One that is `growing` may have more by now."""

    def __init__(self, store: FileSystem, file: ListedFile, *, growing: bool = False) -> None:
        self.file = file
        self.fingerprint: bytes | None = None
        self._store = store
        self._growing = growing
        self._sample = _SAMPLE_BYTES[growing]

    async def sample(self, size: int) -> bytes:
        """The fingerprint that the file's first `size` bytes have now."""
        if size <= 2 * self._sample:
            return self._digest(await self._exactly(0, size))
        head = await self._exactly(0, self._sample)
        return self._digest(head + await self._exactly(size - self._sample, size))

    async def identify(self) -> None:
        self.fingerprint = await self.sample(self.file.size)

    async def whole(self, start: int) -> bytes:
        """Everything from `start`. Unless that is 0, a growing file needs `identify` first."""
        size = self.file.size
        # One byte more shows, at no cost, that a longer file has taken its place.
        data = await self._range(start, size + (not self._growing))
        if len(data) != size - start:
            await self._explain(start + len(data))
        doubtful = self.fingerprint or size > _ONE_REQUEST_BYTES
        if not start and not self.fingerprint:
            self.fingerprint = self._digest(data)
        if doubtful:
            await self._confirm()
        return data

    async def stream(self, start: int) -> AsyncGenerator[list[bytes], None]:
        """Runs of chunks, each known to be of this version. A growing file needs `identify`."""
        at = start
        while at < self.file.size:
            began, held, size = at, [], 0
            try:
                async with aclosing(self._store.read(self.file.path, at, self.file.size)) as chunks:
                    async for chunk in chunks:
                        held.append(chunk)
                        size += len(chunk)
                        if size >= _CHECK_BYTES and at + size < self.file.size:
                            await self._confirm()
                            yield held
                            at, held, size = at + size, [], 0
                if at + size < self.file.size:
                    await self._explain(at + size)
                await self._confirm()
            except RemoteNotFoundError:
                raise ChangedError from None
            except RemoteError as error:
                # Servers drop a transfer that waits for a slow destination.
                if not isinstance(error, ConnectionLostError) or at == began:
                    raise
            else:
                yield held
                return

    async def is_unchanged(self) -> bool:
        entry = await self._store.stat(self.file.path)
        return (entry.size, entry.modified) == self.file.version

    async def _confirm(self) -> None:
        if self._growing:
            same = await self.sample(self.file.size) == self.fingerprint
        else:
            try:
                same = await self.is_unchanged()
            except RemoteNotFoundError:  # some servers take a file away as it is read
                return
        if not same:
            raise ChangedError

    async def _explain(self, size: int) -> None:
        try:
            if await self.is_unchanged():
                sent = f"{size} bytes" if size < self.file.size else "more"
                reason = f"the server lists it with {self.file.size} bytes, but sends {sent}"
                raise ServerRefusalError(f"reading {self.file.path}: {reason}", Cause.SERVER)
        except RemoteNotFoundError:
            pass
        raise ChangedError

    async def _exactly(self, start: int, end: int) -> bytes:
        """A read that ends early must not pass for other content, which would be read again."""
        data = await self._range(start, end)
        if len(data) < end - start:
            await self._explain(start + len(data))
        return data

    async def _range(self, start: int, end: int) -> bytes:
        if start >= end:
            return b""
        try:
            return b"".join([chunk async for chunk in self._store.read(self.file.path, start, end)])
        except RemoteNotFoundError:
            raise ChangedError from None

    def sample_of(self, chunks: Iterable[bytes], size: int) -> bytes | None:
        """The same as `sample`, of a stream; None if that is shorter than `size`."""
        ends, left = b"", size
        for chunk in chunks:
            ends += chunk[:left]
            if len(ends) > 2 * self._sample:
                ends = ends[: self._sample] + ends[-self._sample :]
            if (left := left - len(chunk)) <= 0:
                break
        return None if left > 0 else self._digest(ends)

    def _digest(self, data: bytes) -> bytes:
        if len(data) > 2 * self._sample:
            data = data[: self._sample] + data[-self._sample :]
        return hashlib.sha256(data).digest()[:16]


async def ahead(
    files: Iterable[ListedFile], fetch: Callable[[ListedFile], Coroutine[Any, Any, T]], at_once: int
) -> AsyncGenerator[tuple[ListedFile, "asyncio.Task[T]"], None]:
    """Each file in turn, with a task that fetches it. Those of the next files are running."""
    started: deque[tuple[ListedFile, asyncio.Task[T]]] = deque()
    # One at a time means that nothing is fetched while a large file streams.
    most = at_once if at_once == 1 else 4 * at_once
    held, turns = 0, asyncio.Semaphore(at_once)

    async def in_turn(file: ListedFile) -> T:
        async with turns:
            return await fetch(file)

    try:
        for file in files:
            while started and (len(started) >= most or held + _cost(file) > AHEAD_BYTES):
                yield started[0]
                held -= _cost(started.popleft()[0])
            started.append((file, asyncio.create_task(in_turn(file))))
            held += _cost(file)
        while started:
            yield started[0]
            started.popleft()
    finally:
        for _, task in started:
            task.cancel()
        await asyncio.gather(*(task for _, task in started), return_exceptions=True)


def _cost(file: ListedFile) -> int:
    return min(file.size, WHOLE_BYTES)
