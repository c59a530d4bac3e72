"""The local copy of a whole file, from which it is uploaded while it arrives and on each retry.

Each copy is a file without a name, so no other user can open it and a crash leaves nothing.
"""

import asyncio
import errno
import os
import shutil
import tempfile
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from ..errors import BufferFullError, ConfigError, RetryableError, SftpostError
from ..threads import Offload
from ..units import KIB, MIB, show_size
from .upload import UploadBody

IN_MEMORY_BYTES = 256 * KIB
"""A file up to this size that arrives at once is not written to the disk."""
_READ_BYTES = 4 * 255 * KIB  # four whole SFTP writes
_KEPT_FREE_BYTES = 64 * MIB
"""Left on the disk, or a twentieth of a small one, as the saved state may be there too."""
_DISK_IS_FULL = "the disk of spoolDir has no room for the file; retry"


@dataclass(eq=False)
class Spool:
    """Counts the bytes of copies against `spoolBytes`. Any thread may call it."""

    folder: Path | None
    """None for the system's temporary folder."""
    limit: int
    _whole: "Spool | None" = None
    """The process's spool, if this is one destination's share of it."""
    used: int = 0
    announced: int = 0
    """The sum of the lengths that the files in progress will reach."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def share(self, limit: int | None) -> "Spool":
        """Raises `ConfigError` unless a copy can be made."""
        try:
            self.open().close()
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk may recover
                place = self.folder or "the temporary folder"
                reason = f"cannot write in {place}: {error.strerror}"
                raise ConfigError(f"spoolDir: {reason}; choose a writable folder") from None
        return Spool(self.folder, min(limit or self.limit, self.limit), self)

    def open(self) -> IO[bytes]:
        if self.folder:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=self.folder, buffering=0)

    def announce(self, size: int) -> None:
        """Raises `BufferFullError` for a large file that would fail midway. `-size` undoes it.

        A file below a sixteenth of the limit only needs room now, so no slow client can block it.
        """
        for spool in self._both() if size > 0 else ():
            spool.check_room(size, spool.announced if size > spool.limit // 16 else 0)
        for spool in self._both():
            spool.announced += size

    def check_room(self, size: int, promised: int = 0) -> None:
        """Raises `BufferFullError` unless `size` more bytes fit now."""
        if size > self.limit:
            reason = f"the file is larger than spoolBytes, {show_size(self.limit)}"
            raise BufferFullError(f"{reason}; raise that setting, and retry")
        if max(self.used, promised) + size > self.limit:
            raise BufferFullError(f"spoolBytes, {show_size(self.limit)}, is used up; retry")

    def check_disk(self, size: int) -> None:
        with _disk_errors():
            if self.folder:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            disk = shutil.disk_usage(self.folder or tempfile.gettempdir())
        if disk.total and disk.free - size < min(_KEPT_FREE_BYTES, disk.total // 20):
            raise BufferFullError(_DISK_IS_FULL)

    def add(self, size: int) -> None:
        """Counts `size` bytes, or raises `BufferFullError`. A negative `size` frees them."""
        with (self._whole or self)._lock:
            for spool in self._both() if size > 0 else ():
                spool.check_room(size)
            for spool in self._both():
                spool.used += size

    def _both(self) -> list["Spool"]:
        return [self, self._whole] if self._whole else [self]


class SpooledBody(UploadBody):
    """A file that one task appends to while another uploads it.

    `read` ends only after `complete`, so a file that is cut off or refused never gets its name.
    """

    def __init__(self, spool: Spool, offload: Offload) -> None:
        """`offload` runs the calls to the disk."""
        self.size = 0
        self.is_arriving = True
        self._spool, self._offload = spool, offload
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._error: SftpostError | None = None
        self._memory = b""
        self._file: IO[bytes] | None = None
        self._counted = self._announced = 0
        # `close` takes both locks, as another file would get the descriptor that a thread uses.
        self._writing, self._reading = threading.Lock(), threading.Lock()

    def expect(self, size: int) -> None:
        """Raises `BufferFullError` at once if a file of this size has no room."""
        if size > IN_MEMORY_BYTES:
            self._spool.check_disk(size)
        self._spool.announce(size)
        self._announced = size

    def append(self, data: bytes, *, last: bool = False) -> None:
        """Blocks on the disk, unless `data` is a whole file of up to `IN_MEMORY_BYTES`."""
        with self._writing, _disk_errors():
            self.raise_if_failed()
            self._spool.add(len(data))
            self._counted += len(data)
            if last and not self.size and len(data) <= IN_MEMORY_BYTES:
                self._memory, self.size = data, len(data)
                return
            self._spool.check_disk(len(data))
            self._file = self._file or self._spool.open()
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
            self.size += len(data)
            self._loop.call_soon_threadsafe(self._changed.set)

    def complete(self, sha256: str) -> None:
        self.sha256, self.is_arriving = sha256, False
        self._changed.set()

    def fail(self, error: SftpostError) -> None:
        """Makes `read` and `append` raise. Not a `RemoteError`, which would blame the server."""
        self._error = self._error or error
        self._changed.set()

    async def close(self) -> None:
        """Frees the copy. Closing a large file takes up to a second, so a thread does it."""
        self.fail(RetryableError("the local copy of the file was closed"))
        self._spool.announce(-self._announced)
        self._memory, self._announced = b"", 0
        if self._file or self._writing.locked():
            await self._offload(self._close)
        else:
            self._close()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error.with_traceback(None)

    async def wait_for_more(self) -> None:
        self.raise_if_failed()
        self._changed.clear()
        await self._changed.wait()
        self.raise_if_failed()

    async def read(self) -> AsyncIterator[bytes]:
        offset = 0
        self.raise_if_failed()
        while offset < self.size or self.is_arriving:
            if offset == self.size:
                await self.wait_for_more()
                continue
            chunk = self._memory or await self._offload(partial(self._read_at, offset))
            offset += len(chunk)
            self.farthest_read = max(self.farthest_read, offset)
            yield chunk

    def _read_at(self, offset: int) -> bytes:
        with self._reading, _disk_errors():
            self.raise_if_failed()
            assert self._file
            if chunk := os.pread(self._file.fileno(), min(_READ_BYTES, self.size - offset), offset):
                return chunk
        raise RetryableError("the local copy of the file became shorter")

    def _close(self) -> None:
        with self._writing, self._reading:
            self._spool.add(-self._counted)
            self._counted = 0
            if self._file:
                self._file.close()


@contextmanager
def _disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise BufferFullError(_DISK_IS_FULL) from None
        raise RetryableError(f"the copy of the file in spoolDir failed: {error.strerror}") from None
