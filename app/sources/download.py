"""Downloads one version of a file, and notices when it is given bytes of another."""

import asyncio
import hashlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from ..errors import Cause, ConnectionLostError, ServerRefusalError, SftpostError
from ..remote.base import RemoteNotFoundError
from ..remote.filesystem import FileSystem
from ..state.file_state import FileState
from .listing import ListedFile
from .remote_calls import cancel_and_wait

T = TypeVar("T")

WHOLE_BYTES = 4 * 2**20
"""Files up to this size are prefetched whole. Larger ones are streamed as they are decoded."""
_PREFETCH_BYTES = 24 * 2**20

_CHECK_BYTES = 4 * 2**20
"""A streamed file is checked for a change each time that this much has arrived."""
_ONE_REQUEST_BYTES = 2**14
"""This much arrives in one response, and so cannot mix two versions of a file."""
_SAMPLE_BYTES = {True: 2**12, False: 2**18}
"""How much of each end makes a fingerprint, for files that grow and for others."""


class ChangedError(SftpostError):
    """The file is no longer the one that was listed. The next listing tells what it is now."""


class Download:
    """The first `file.size` bytes of a file. One that is `growing` may have more by now."""

    def __init__(self, fs: FileSystem, file: ListedFile, *, growing: bool = False) -> None:
        self.file = file
        self.fingerprint: bytes | None = None
        self._fs = fs
        self._growing = growing
        self._sample_bytes = _SAMPLE_BYTES[growing]

    async def sample(self, size: int) -> bytes:
        """The fingerprint that the file's first `size` bytes have now."""
        if size <= 2 * self._sample_bytes:
            return self._digest(await self._read_exactly(0, size))
        head = await self._read_exactly(0, self._sample_bytes)
        return self._digest(head + await self._read_exactly(size - self._sample_bytes, size))

    async def identify(self) -> None:
        self.fingerprint = await self.sample(self.file.size)

    async def read_all(self, start: int) -> bytes:
        """Everything from `start`. Unless that is 0, a growing file needs `identify` first."""
        size = self.file.size
        # Ask for one byte more, which shows without a `stat` that the file has become longer.
        data = await self._read(start, size + (not self._growing))
        if len(data) != size - start:
            await self._raise_wrong_size(start + len(data))
        needs_check = self.fingerprint or size > _ONE_REQUEST_BYTES
        if not start and not self.fingerprint:
            self.fingerprint = self._digest(data)
        if needs_check:
            await self._raise_if_changed()
        return data

    async def stream(self, start: int) -> AsyncGenerator[list[bytes], None]:
        """Yields chunks once they are known to be of this version. Call `identify` if growing."""
        offset, end = start, self.file.size
        while offset < end:
            resumed_at, buffered, size = offset, [], 0
            try:
                async with aclosing(self._fs.read(self.file.path, offset, end)) as chunks:
                    async for chunk in chunks:
                        buffered.append(chunk)
                        size += len(chunk)
                        if size >= _CHECK_BYTES and offset + size < end:
                            await self._raise_if_changed()
                            yield buffered
                            offset, buffered, size = offset + size, [], 0
                if offset + size < end:
                    await self._raise_wrong_size(offset + size)
                await self._raise_if_changed()
            except RemoteNotFoundError:
                raise ChangedError from None
            except ConnectionLostError:
                # Resume after any progress, as servers drop a transfer that we are slow to read.
                if offset == resumed_at:
                    raise
            else:
                yield buffered
                return

    async def is_unchanged(self) -> bool:
        entry = await self._fs.stat(self.file.path)
        return (entry.size, entry.modified) == self.file.version

    async def _raise_if_changed(self) -> None:
        if self._growing:
            same = await self.sample(self.file.size) == self.fingerprint
        else:
            try:
                same = await self.is_unchanged()
            except RemoteNotFoundError:  # some servers take a file away as it is read
                return
        if not same:
            raise ChangedError

    async def _raise_wrong_size(self, size: int) -> None:
        with suppress(RemoteNotFoundError):
            if await self.is_unchanged():
                sent = f"{size} bytes" if size < self.file.size else "more"
                reason = f"the server lists it with {self.file.size} bytes, but sends {sent}"
                raise ServerRefusalError(f"reading {self.file.path}: {reason}", Cause.SERVER)
        raise ChangedError

    async def _read_exactly(self, start: int, end: int) -> bytes:
        """Raises on a short read, whose fingerprint would make the file look replaced."""
        data = await self._read(start, end)
        if len(data) < end - start:
            await self._raise_wrong_size(start + len(data))
        return data

    async def _read(self, start: int, end: int) -> bytes:
        if start >= end:
            return b""
        chunks = self._fs.read(self.file.path, start, end)
        try:
            return b"".join([chunk async for chunk in chunks])
        except RemoteNotFoundError:
            raise ChangedError from None

    def sample_of(self, chunks: Iterable[bytes], size: int) -> bytes | None:
        """The same as `sample`, of a stream; None if that is shorter than `size`."""
        ends, left = b"", size
        for chunk in chunks:
            ends += chunk[:left]
            if len(ends) > 2 * self._sample_bytes:
                ends = ends[: self._sample_bytes] + ends[-self._sample_bytes :]
            if (left := left - len(chunk)) <= 0:
                break
        return None if left > 0 else self._digest(ends)

    def _digest(self, data: bytes) -> bytes:
        if len(data) > 2 * self._sample_bytes:
            data = data[: self._sample_bytes] + data[-self._sample_bytes :]
        return hashlib.sha256(data).digest()[:16]


async def is_same_file(fs: FileSystem, file: ListedFile, state: FileState) -> bool:
    """For files that do not grow: the same size, time and, if `state` has one, fingerprint."""
    if file.version != state.version or not state.fingerprint:
        return file.version == state.version
    return await Download(fs, file).sample(file.size) == state.fingerprint


async def prefetch(
    files: Iterable[ListedFile], fetch: Callable[[ListedFile], Coroutine[Any, Any, T]], limit: int
) -> AsyncGenerator[tuple[ListedFile, "asyncio.Task[T]"], None]:
    """Yields each file with the task that fetches it, while those of the next files run."""
    started: deque[tuple[ListedFile, asyncio.Task[T]]] = deque()
    # With a limit of 1, prefetch nothing, as a large file may be streaming.
    max_started = limit if limit == 1 else 4 * limit
    buffered, semaphore = 0, asyncio.Semaphore(limit)

    async def fetch_when_allowed(file: ListedFile) -> T:
        async with semaphore:
            return await fetch(file)

    try:
        for file in files:
            capacity = _PREFETCH_BYTES - _cost(file)
            while started and (len(started) >= max_started or buffered > capacity):
                yield started[0]
                buffered -= _cost(started.popleft()[0])
            started.append((file, asyncio.create_task(fetch_when_allowed(file))))
            buffered += _cost(file)
        while started:
            yield started[0]
            started.popleft()
    finally:
        await cancel_and_wait([task for _, task in started])


def _cost(file: ListedFile) -> int:
    return min(file.size, WHOLE_BYTES)
