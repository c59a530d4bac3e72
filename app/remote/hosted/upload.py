"""One file that a client is writing. It becomes `complete` only through the client's own close."""

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

from ...units import MIB
from .index import HostedFile, IndexChange, sync_folder
from .ranges import WrittenRanges
from .store import AccountStore

KEEP_FREE_BYTES = 256 * MIB
"""Uploads leave this much of the disk, or a tenth of a small one, to the rest of `stateDir`."""
_BATCH_BYTES = MIB
_MAX_BUFFERED_BYTES = 8 * MIB
"""For each account. Past it, a write is acknowledged only when it has reached the disk."""
_WRITE_OVERHEAD_BYTES = 2048
"""What each write counts for besides its data, so that a batch has at most 512."""
_WRITEBACK_BYTES = 16 * MIB
_MAX_RANGES = 4096


class BaseFile(NamedTuple):
    """A finished file that a client writes to without truncating it.

    What the client does not overwrite is copied from there at the close.
    """

    id: int
    size: int
    descriptor: int


class UploadWriter:
    """Acknowledges writes before they reach the disk. One that fails there fails the close."""

    def __init__(self, store: AccountStore, file: HostedFile, base: BaseFile | None = None) -> None:
        """`file` is new, or an upload that broke off and is now resumed."""
        self.file_id = file.id
        self.size = file.size
        self._store = store
        self._ranges = WrittenRanges()
        self._ranges.add(0, file.size)
        self._base = base
        self._base_size = base.size if base else 0
        self._needs_data = file.size > 0
        self._stored_size, self._reserved = file.size, 0
        self._error: OSError | None = None
        self._batch: list[tuple[int, bytes]] = []
        self._batch_bytes = self._unflushed_bytes = 0
        self._writing: asyncio.Future[None] | None = None
        self._descriptor: int | None = None
        self._lock = asyncio.Lock()
        """Another session may truncate the file, or take it over."""
        self._ended = self._sync_failed = False
        store.open_uploads[file.id] = self
        self.count_deleted_base()

    @property
    def written(self) -> int:
        return self._ranges.prefix

    @property
    def end(self) -> int:
        return max(self.size, self._base_size)

    def fail(self, reason: str) -> None:
        self._error = self._error or OSError(errno.EIO, reason)

    def count_deleted_base(self) -> None:
        """An open file keeps its place on the disk, so this upload now counts as that large."""
        if (base := self._base) and base.id not in self._store.files:
            more = self._uncounted(base.size)
            self._store.used_bytes += more
            self._reserved += more

    async def write(self, offset: int, data: bytes) -> None:
        async with self._step():
            if not data:
                return
            if self._needs_data and not offset:  # the client starts over, so keep nothing
                await self._cut(0)
            await self._grow(offset + len(data))
            self._ranges.add(offset, offset + len(data))
            if len(self._ranges.ranges) > _MAX_RANGES:
                raise OSError(errno.EINVAL, f"The writes leave more than {_MAX_RANGES} gaps")
            self._needs_data = False
            self._batch.append((offset, data))
            self._batch_bytes += len(data) + _WRITE_OVERHEAD_BYTES
            self._store.buffered_bytes += len(data) + _WRITE_OVERHEAD_BYTES
            if self._store.buffered_bytes > _MAX_BUFFERED_BYTES:
                await self._flush()
            elif self._batch_bytes >= _BATCH_BYTES:
                await self._start_batch()

    async def truncate(self, size: int) -> None:
        """A larger size leaves a gap, which the client has to fill."""
        async with self._step():
            if size < self.size:
                await self._cut(size)
            await self._grow(size)
            self.size, self._base_size = size, min(size, self._base_size)

    async def sync(self) -> None:
        async with self._step():
            await self._flush()
            await self._store.on_disk(self._sync)

    async def read(self, offset: int, size: int) -> bytes:
        async with self._step():
            await self._flush()
            await self._copy_base(self._base_size)
            if offset >= self.size:
                return b""
            return await self._store.on_disk(lambda: os.pread(self._open(), size, offset))

    async def finish(self) -> None:
        """The client's close. Returns when the content, its folder and its name are synced."""
        try:
            async with self._step():
                if self._needs_data:
                    raise OSError(errno.EIO, "The earlier upload broke off; send the file again")
                await self._copy_base(self._base_size)
                if self.written < self.size:
                    reason = f"Nothing was written at byte {self.written}, so the file has a hole"
                    raise OSError(errno.EIO, reason)
                await self._end(self.size, complete=True)
        finally:
            await self.abandon()
        self._store.on_change()

    async def abandon(self) -> None:
        """Keeps the part before the first gap, for the client to resume."""
        async with self._lock:
            if self._ended:
                return
            self.fail("The upload was given up, or taken over by another session")
            try:
                await self._flush()
                if ranges := self._ranges.ranges:
                    await self._copy_base(min(ranges[0][0], self._base_size))
                await self._end(self.written, complete=False)
            except OSError:
                await self._discard()

    @asynccontextmanager
    async def _step(self) -> AsyncIterator[None]:
        async with self._lock:
            if self._error:
                raise OSError(self._error.errno, self._error.strerror)
            try:
                yield
            except OSError as error:
                self._error = OSError(error.errno, error.strerror)
                raise

    async def _grow(self, size: int) -> None:
        """The quota counts a file's length, so a write at a huge offset is refused."""
        if (more := self._uncounted(size)) and not self._store.has_room(more):
            await self._store.make_room()
        if more := self._uncounted(size):
            self._store.reserve(more)
            self._reserved += more
        self.size = max(self.size, size)

    def _uncounted(self, size: int) -> int:
        return max(0, size - self._stored_size - self._reserved)

    async def _cut(self, size: int) -> None:
        store = self._store
        await self._flush()
        await store.on_disk(lambda: os.ftruncate(self._open(), size))
        self._ranges.cut(size)
        self.size = size
        self._needs_data &= size > 0
        if size < self._stored_size:  # after a crash, nobody may resume from unsynced bytes
            async with store.lock:
                await store.commit(IndexChange(put=[store.files[self.file_id]._replace(size=size)]))
                self._stored_size = size

    async def _start_batch(self) -> None:
        if self._writing:
            await self._writing  # after a failure this raises each time
        if self._batch:
            batch, size, self._batch, self._batch_bytes = self._batch, self._batch_bytes, [], 0
            self._writing = self._store.on_disk(self._write, batch)
            self._writing.add_done_callback(lambda _: self._release_buffer(size))

    def _release_buffer(self, size: int) -> None:
        self._store.buffered_bytes -= size

    async def _flush(self) -> None:
        await self._start_batch()
        if self._writing:
            await self._writing

    async def _copy_base(self, size: int) -> None:
        if gaps := list(self._ranges.gaps(size)):
            await self._grow(size)
            await self._flush()
            await self._store.on_disk(self._copy, gaps)
            self._ranges.add(0, size)

    async def _end(self, size: int, *, complete: bool) -> None:
        store = self._store
        if self._writing:
            await self._writing
        await store.on_disk(self._save, self._batch, size)  # one call for all of a small file
        async with store.lock:
            if complete and self._error:  # it was removed meanwhile
                raise self._error
            file = store.files[self.file_id]
            file = file._replace(size=size, time=store.next_time(), complete=complete)
            is_kept = complete or file.hidden is None
            await store.commit(IndexChange(put=[file]) if is_kept else IndexChange(drop=[file]))
            self._release()

    async def _discard(self) -> None:
        """The disk has failed, so nothing that was written can be trusted."""
        store = self._store
        with suppress(OSError):
            await store.on_disk(self._close)
        async with store.lock:
            change = IndexChange(drop=[store.files[self.file_id]])
            with suppress(OSError):
                await store.on_disk(store.index.discard, store.files[self.file_id])
            store.apply(change)
            self._release()

    def _release(self) -> None:
        self._ended = True
        self.fail("The file is closed")
        self._release_buffer(self._batch_bytes)
        self._batch = []
        self._store.used_bytes -= self._reserved
        del self._store.open_uploads[self.file_id]

    # The rest runs in a thread, one call at a time.

    def _open(self) -> int:
        if self._descriptor is None:
            path = self._store.index.path_of(self.file_id)
            flags = os.O_RDWR | (0 if self._stored_size else os.O_CREAT)
            self._descriptor = os.open(path, flags, 0o600)
        return self._descriptor

    def _write(self, batch: list[tuple[int, bytes]]) -> None:
        descriptor, size = self._open(), sum(len(data) for _, data in batch)
        disk = os.fstatvfs(descriptor)
        keep_free = min(KEEP_FREE_BYTES, disk.f_blocks * disk.f_frsize // 10)
        if disk.f_bavail * disk.f_frsize - size < keep_free:
            raise OSError(errno.ENOSPC, "The server's disk is full")
        for start, parts, end in _runs(batch):
            if os.pwritev(descriptor, parts, start) != end - start:
                raise OSError(errno.ENOSPC, "The server's disk is full")
        self._unflushed_bytes += size
        if self._unflushed_bytes >= _WRITEBACK_BYTES and hasattr(os, "posix_fadvise"):
            # Linux starts to write these pages out, which leaves little for the sync at the close.
            start, self._unflushed_bytes = max(0, end - self._unflushed_bytes), 0
            os.posix_fadvise(descriptor, start, end - start, os.POSIX_FADV_DONTNEED)

    def _copy(self, gaps: list[tuple[int, int]]) -> None:
        assert self._base is not None
        for start, end in gaps:
            for offset in range(start, end, _BATCH_BYTES):
                size = min(_BATCH_BYTES, end - offset)
                if len(data := os.pread(self._base.descriptor, size, offset)) < size:
                    raise OSError(errno.EIO, "The earlier content cannot be read")
                self._write([(offset, data)])

    def _sync(self) -> None:
        """A second fsync would succeed after a failed one, though the data is lost."""
        if self._sync_failed:
            raise OSError(errno.EIO, "The server's disk failed")
        self._sync_failed = True
        os.fsync(self._open())
        self._sync_failed = False

    def _save(self, batch: list[tuple[int, bytes]], size: int) -> None:
        if batch:
            self._write(batch)
        descriptor = self._open()
        if (stored := os.fstat(descriptor).st_size) < size:
            raise OSError(errno.EIO, "A part of the file was lost on the server's disk")
        if stored > size:
            os.ftruncate(descriptor, size)
        self._sync()
        sync_folder(self._store.index.path_of(self.file_id).parent)
        self._close()

    def _close(self) -> None:
        descriptors = self._descriptor, self._base.descriptor if self._base else None
        self._descriptor, self._base, self._base_size = None, None, 0
        for descriptor in descriptors:
            if descriptor is not None:
                os.close(descriptor)


def _runs(batch: list[tuple[int, bytes]]) -> Iterator[tuple[int, list[bytes], int]]:
    """Joins writes that follow one another, and keeps their order."""
    start = end = batch[0][0]
    parts: list[bytes] = []
    for offset, data in batch:
        if offset != end:
            yield start, parts, end
            start, parts = offset, []
        parts.append(data)
        end = offset + len(data)
    yield start, parts, end
