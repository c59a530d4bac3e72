"""Downloads one version of a file, and makes its fingerprint."""

import hashlib
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress

from ..errors import Cause, ConnectionLostError, ServerRefusalError, SftpostError
from ..remote.filesystem import FileSystem
from ..remote.refusals import RemoteNotFoundError
from ..state.file_state import FileState
from .listing import ListedFile

_CHECK_BYTES = 4 * 2**20
"""A streamed file is checked for a change each time that this much has arrived."""
_SAMPLE_BYTES = {True: 2**12, False: 2**18}
"""How much of each end makes a fingerprint, for files that grow and for others."""


class ChangedError(SftpostError):
    """The file is no longer the one that was listed. The next listing tells what it is now."""


class Download:
    """The first `file.size` bytes of a file, or `ChangedError`. A `growing` one may have more."""

    def __init__(self, fs: FileSystem, file: ListedFile, *, growing: bool = False) -> None:
        self.file = file
        self.fingerprint: bytes | None = None
        self._fs = fs
        self._growing = growing
        self._sample_bytes = _SAMPLE_BYTES[growing]

    async def sample(self, size: int) -> bytes:
        """The fingerprint that the file's first `size` bytes have now."""
        if size <= 2 * self._sample_bytes:
            return self._digest(await self._read(0, size))
        head = await self._read(0, self._sample_bytes)
        return self._digest(head + await self._read(size - self._sample_bytes, size))

    async def identify(self) -> None:
        self.fingerprint = await self.sample(self.file.size)

    async def read_all(self, start: int) -> bytes:
        """Everything from `start`. Unless that is 0, a growing file needs `identify` first."""
        size = self.file.size
        # Ask for one byte more, which shows if the server lists the file as too short.
        data = await self._read(start, size, extra=0 if self._growing else 1)
        if not start and not self.fingerprint:
            self.fingerprint = self._digest(data)
        await self._raise_if_changed()
        return data

    async def stream(
        self, start: int, *, checks_each: bool = True
    ) -> AsyncGenerator[list[bytes], None]:
        """Yields chunks once they are known to be of this version. Call `identify` if growing.

        Without `checks_each` it yields each chunk at once, and only its end shows that.
        """
        head, tail, offset = b"", b"", 0
        tail_start = max(self._sample_bytes, self.file.size - self._sample_bytes)
        async with aclosing(self._stream(start, checks_each=checks_each)) as stream:
            async for chunks in stream:
                for chunk in chunks if not (start or self.fingerprint) else ():
                    head += chunk[: self._sample_bytes - len(head)]
                    tail += chunk[max(0, tail_start - offset) :]
                    offset += len(chunk)
                yield chunks
        self.fingerprint = self.fingerprint or (None if start else self._digest(head + tail))

    async def _stream(self, start: int, *, checks_each: bool) -> AsyncGenerator[list[bytes], None]:
        offset, end = start, self.file.size
        while offset < end:
            resumed_at, buffered, size = offset, [], 0
            try:
                async with aclosing(self._fs.read(self.file.path, offset, end)) as chunks:
                    async for chunk in chunks:
                        buffered.append(chunk)
                        size += len(chunk)
                        if (size >= _CHECK_BYTES or not checks_each) and offset + size < end:
                            if checks_each:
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
        if self._growing and await self.sample(self.file.size) != self.fingerprint:
            raise ChangedError
        with suppress(RemoteNotFoundError):  # some servers take a file away as it is read
            if not self._growing and not await self.is_unchanged():
                raise ChangedError

    async def _raise_wrong_size(self, size: int) -> None:
        with suppress(RemoteNotFoundError):
            if await self.is_unchanged():
                sent = f"{size} bytes" if size < self.file.size else "more"
                reason = f"the server lists it with {self.file.size} bytes, but sends {sent}"
                raise ServerRefusalError(f"reading {self.file.path}: {reason}", Cause.SERVER)
        raise ChangedError

    async def _read(self, start: int, end: int, *, extra: int = 0) -> bytes:
        """Asks for `extra` bytes past `end`, and raises unless the data stops at `end` exactly."""
        data = b""
        if start < end + extra:
            chunks = self._fs.read(self.file.path, start, end + extra)
            try:
                data = b"".join([chunk async for chunk in chunks])
            except RemoteNotFoundError:
                raise ChangedError from None
        if len(data) != end - start:  # a short read must not be taken for other content
            await self._raise_wrong_size(start + len(data))
        return data

    def sample_of(self, chunks: Iterable[bytes], size: int) -> bytes | None:
        """The same as `sample`, of a stream; None if that is shorter than `size`."""
        ends, left = b"", size
        for chunk in chunks:
            ends = self._ends(ends + chunk[:left])
            if (left := left - len(chunk)) <= 0:
                break
        return None if left > 0 else self._digest(ends)

    def _ends(self, data: bytes) -> bytes:
        size = self._sample_bytes
        return data[:size] + data[-size:] if len(data) > 2 * size else data

    def _digest(self, data: bytes) -> bytes:
        return hashlib.sha256(self._ends(data)).digest()[:16]


async def is_same_file(fs: FileSystem, file: ListedFile, state: FileState) -> bool:
    """For files that do not grow: the same size, time and, if `state` has one, fingerprint."""
    if file.version != state.version or not state.fingerprint:
        return file.version == state.version
    return await Download(fs, file).sample(file.size) == state.fingerprint
