"""The bytes of a file that is relayed: in memory, on the source's server, or in a local copy."""

import asyncio
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path
from typing import IO

from ..decoding.base import ReadContext
from ..errors import Cause, RemoteError, RetryableError, ServerRefusalError, ShuttingDownError
from ..receipts import Blocks
from ..subprocess_job import ChildError
from ..units import KIB
from .block_spool import disk_errors
from .blocks import unpack
from .reader import WHOLE_BYTES, ChangedError, Download

_READ_BYTES = 4 * 255 * KIB  # four whole SFTP writes


class SourceContent:
    """A `FileContent` that is in memory, or else is downloaded for each `read`."""

    def __init__(self, download: Download, data: bytes | None) -> None:
        self.size = download.file.size if data is None else len(data)
        self.data = data
        self.failure: ChangedError | RemoteError | None = None
        """Why the file could not be read. The destination knows only that it could not."""
        self.offset = 0
        """How far the last `read` has got."""
        self.on_progress: Callable[[], object] = bool
        self._download = download
        self._is_abandoned = False

    async def read(self) -> Blocks:
        if self.data is not None:
            yield [self.data]
            return
        self.raise_if_failed()
        self.offset = 0
        try:
            async with aclosing(self._large_blocks()) as blocks:
                async for block in blocks:
                    self.raise_if_failed()
                    self.offset += sum(map(len, block))
                    self.on_progress()
                    yield block
        except (ChangedError, RemoteError) as error:
            self.failure = error
            self.raise_if_failed()

    @property
    def has_failed(self) -> bool:
        return bool(self.failure) or (self._is_abandoned and self.data is None)

    def raise_if_failed(self) -> None:
        if self.failure:
            reason = str(self.failure) or "it has changed"
            raise RetryableError(f"the source could not read the file: {reason}")
        if self.has_failed:  # a small file lands, as a batch would
            raise ShuttingDownError("the source stopped before it had read the whole file")

    def abandon(self) -> None:
        """Ends a `read` that is in progress, so that the file does not land."""
        self._is_abandoned = True

    async def digest(self) -> bytes:
        """The SHA-256. Call it only for content that is in memory or in a local copy."""
        assert self.data is not None
        work = partial(hashlib.sha256, self.data)
        return (work() if self.size <= 256 * KIB else await asyncio.to_thread(work)).digest()

    async def aclose(self) -> None:
        """Leaves `data`, which a destination may still be uploading."""

    def _large_blocks(self) -> Blocks:
        return self._download.stream(0, checks_each=False)


class LocalCopy(SourceContent):
    """Content in a file without a name, for when all of it must be examined before it is sent."""

    def __init__(self, download: Download, folder: Path | None) -> None:
        super().__init__(download, None)
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._hash = hashlib.sha256()
        self._lock = threading.Lock()
        """Held by a thread that uses `_file`. Once closed, its descriptor may be another file's."""

    async def fill(self, data: bytes | None) -> None:
        """Downloads the file, unless `data` is all of it."""
        with self._local_errors():
            self._file, self.size = await asyncio.to_thread(self._new_file), 0
            if data is not None:
                await asyncio.to_thread(self._append, [data])
                return
            async with aclosing(self._download.stream(0)) as blocks:
                async for block in blocks:
                    await asyncio.to_thread(self._append, block)
                    self.offset = self.size

    async def decrypt(self, context: ReadContext) -> None:
        """Replaces the content by its plain text, or raises a `ClientError`."""
        try:
            with self._local_errors():
                await asyncio.to_thread(self._decrypt, context)
        finally:
            context.abandoned.set()

    async def digest(self) -> bytes:
        return self._hash.digest()

    async def aclose(self) -> None:
        """Closing a large file takes up to a second, so a thread does it."""
        await asyncio.to_thread(self._close)

    async def _large_blocks(self) -> Blocks:
        for offset in range(0, self.size, _READ_BYTES):
            with self._local_errors():
                chunk = await asyncio.to_thread(self._read_at, offset)
            yield [chunk]

    def _new_file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._folder)

    def _append(self, chunks: Iterable[bytes]) -> None:
        with self._lock:
            assert self._file
            for chunk in chunks:
                self._hash.update(chunk)
                self.size += self._file.write(chunk)
            self._file.flush()

    def _decrypt(self, context: ReadContext) -> None:
        with self._lock:
            assert self._file
            if self._file.closed:
                return
            encrypted, self._file = self._file, self._new_file()
            self._hash, self.size = hashlib.sha256(), 0

        def consume() -> Iterator[bytes]:
            with encrypted:
                encrypted.seek(0)
                yield from iter(partial(encrypted.read, _READ_BYTES), b"")

        with encrypted:
            for chunk in unpack(consume(), self._download.file.name, context):
                self._append([chunk])
        if self.size <= WHOLE_BYTES:
            self.data = self._read_at(0, self.size)

    def _read_at(self, offset: int, size: int = _READ_BYTES) -> bytes:
        with self._lock:
            assert self._file
            self.raise_if_failed()  # it is closed once the source has stopped
            return os.pread(self._file.fileno(), size, offset)

    def _close(self) -> None:
        with self._lock:
            if self._file:
                self._file.close()

    @contextmanager
    def _local_errors(self) -> Iterator[None]:
        """Such a file is retried like one that the server refuses."""
        path = self._download.file.path
        try:
            with disk_errors(path):
                yield
        except ChildError as error:
            raise ServerRefusalError(f"could not decrypt {path}: {error}", Cause.SERVER) from None
