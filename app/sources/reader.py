"""Downloads one version of a file in the event loop, and decodes it in a thread."""

import asyncio
import hashlib
import queue
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.columns import ColumnRules
from ..config.source import SourceSettings
from ..decoding.base import ReadContext
from ..decoding.registry import decoder_of
from ..errors import Cause, ConnectionLostError, ServerRefusalError, SftpostError
from ..remote.filesystem import FileSystem
from ..remote.refusals import RemoteNotFoundError
from ..state.file_state import FileState
from ..subprocess_job import ChildError
from ..tasks import cancel_and_wait
from .blocks import CheckedBlock, encoding_of, first_byte, read_blocks, unpack
from .listing import ListedFile, unclaimed

WHOLE_BYTES = 4 * 2**20
"""Files up to this size are prefetched whole. Larger ones are streamed as they are decoded."""
_CHECK_BYTES = 4 * 2**20
"""A streamed file is checked for a change each time that this much has arrived."""
_ONE_REQUEST_BYTES = 2**14
"""This much arrives in one response, and so cannot mix two versions of a file."""
_SAMPLE_BYTES = {True: 2**12, False: 2**18}
"""How much of each end makes a fingerprint, for files that grow and for others."""
_INLINE_BYTES = 2**15
"""Decoding this little takes less time than handing it to a thread."""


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
        # Ask for one byte more, which shows without a `stat` that the file has become longer.
        data = await self._read(start, size, extra=0 if self._growing else 1)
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


@dataclass
class OpenedFile:
    """A file that is ready to be decoded from `start`."""

    download: Download
    context: ReadContext
    known: FileState | None
    """The file's state when it was opened."""
    start: FileState
    data: bytes | None = None
    """All that is to be read, if that is at most `WHOLE_BYTES`."""
    fetched: int = 0
    """How far into the file the decoder has been fed."""


class BlockReader:
    """Opens a source's files and decodes them, one at a time, in a thread of its own."""

    def __init__(self, settings: SourceSettings, fs: FileSystem, spool: Path | None) -> None:
        self._settings = settings
        self._fs = fs
        self._spool = spool
        self._tails = settings.mode == "tail"
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="source")

    def grows(self, path: str) -> bool:
        """Whether the file is tailed. A compressed or encrypted one cannot be."""
        return self._tails and self._is_plain(path)

    async def open(
        self, file: ListedFile, known: FileState | None, context: ReadContext, table: str = ""
    ) -> OpenedFile:
        """`table` is that of the load which names the file."""
        growing = self.grows(file.path)
        download = Download(self._fs, file, growing=growing)
        resumed = known if known and _may_resume(known, file, table, growing=growing) else None
        if (self._tails or self._settings.removes_files) and (resumed or file.size > WHOLE_BYTES):
            await download.identify()
        if resumed and resumed.fingerprint:
            same = await download.sample(resumed.size) == resumed.fingerprint
            resumed = resumed if same else None
        if growing and known and known.fingerprint and not resumed:
            raise ChangedError  # it was rotated just now, and the next listing finds out where to
        earlier = resumed or FileState(*file.version, "partial")
        context = replace(context, growing=growing, resume=earlier.position, spool=self._spool)
        first = first_byte(file, context)
        data = await download.read_all(first) if file.size - first <= WHOLE_BYTES else None
        moved_from = known.moved_from if known else None
        start = earlier.resumed_in(file.version, download.fingerprint, moved_from, table)
        return OpenedFile(download, context, known, start, data, first)

    async def unpacked_sample(self, file: ListedFile, size: int) -> bytes | None:
        """The fingerprint that a log had at `size` bytes, if this file is that log compressed."""
        context = ReadContext(self._settings, spool=self._spool)
        opened = OpenedFile(Download(self._fs, file), context, None, FileState(0, None, "partial"))

        def sample(chunks: Iterable[bytes]) -> bytes | None:
            log = Download(self._fs, file, growing=True)
            return log.sample_of(unpack(chunks, file.name, context), size)

        async with _stream_to_thread(opened) as chunks:
            try:
                return await asyncio.wrap_future(self._thread.submit(sample, chunks))
            finally:
                context.abandoned.set()

    async def blocks(
        self, opened: OpenedFile, rules: ColumnRules
    ) -> AsyncGenerator[CheckedBlock, None]:
        """Each block is decoded while the one before it is being delivered."""
        file, data, opened.data = opened.download.file, opened.data, None
        if data is not None:
            opened.fetched = file.size
            is_cheap = not rules.columns and decoder_of(self._settings).cheap_to_decode
            if len(data) <= _INLINE_BYTES and is_cheap and self._is_plain(file.path):
                for block in read_blocks([data], file, opened.context, rules):
                    yield block
                return
        async with _stream_to_thread(opened) if data is None else nullcontext([data]) as chunks:
            blocks = read_blocks(chunks, file, opened.context, rules)
            decoding = self._thread.submit(_next, blocks, file)
            try:
                while decoded := await asyncio.wrap_future(decoding):
                    decoding = self._thread.submit(_next, blocks, file)
                    yield decoded
            finally:
                opened.context.abandoned.set()
                self._thread.submit(blocks.close)

    async def aclose(self) -> None:
        """Joins the thread, which has at most one abandoned block to finish."""
        await asyncio.to_thread(self._thread.shutdown)

    def _is_plain(self, path: str) -> bool:
        return encoding_of(unclaimed(path), self._settings).is_plain


def _may_resume(state: FileState, file: ListedFile, table: str, *, growing: bool) -> bool:
    if growing:
        return bool(state.fingerprint and file.size >= state.size)
    # A failed file is opened only when a load names it again. Another table needs all its rows.
    is_unfinished = state.is_begun and state.status in ("partial", "failed")
    return is_unfinished and state.version == file.version and state.table in ("", table)


def _next(blocks: Generator[CheckedBlock, None, None], file: ListedFile) -> CheckedBlock | None:
    try:
        return next(blocks, None)
    except ChildError as error:
        raise ServerRefusalError(f"could not decode {file.path}: {error}", Cause.SERVER) from None
    except OSError as error:
        reason = f"could not use the disk in stateDir for {file.path}: {error.strerror}"
        raise ServerRefusalError(reason, Cause.SERVER) from None


@asynccontextmanager
async def _stream_to_thread(opened: OpenedFile) -> AsyncIterator[Iterable[bytes]]:
    """Downloads in a task, one list of chunks ahead of the thread that iterates over them."""
    pipe: queue.SimpleQueue[list[bytes] | Exception | None] = queue.SimpleQueue()
    loop, taken, raised = asyncio.get_running_loop(), asyncio.Semaphore(0), list[Exception]()

    async def download() -> None:
        try:
            async with aclosing(opened.download.stream(opened.fetched)) as stream:
                async for chunks in stream:
                    pipe.put(chunks)
                    await taken.acquire()
            pipe.put(None)
        except Exception as error:  # noqa: BLE001 - raised again in the thread
            pipe.put(error)

    def receive() -> Iterator[bytes]:
        while (chunks := pipe.get()) is not None:
            if isinstance(chunks, Exception):
                raised.append(chunks)
                raise chunks
            loop.call_soon_threadsafe(taken.release)
            opened.fetched += sum(map(len, chunks))
            yield from chunks

    task = loop.create_task(download())
    try:
        yield receive()
    except Exception:
        if raised:  # a decoder may have reported the download's error as damaged data
            raise raised[0] from None
        raise
    finally:
        pipe.put(ChangedError())  # wakes the thread, if it is waiting for chunks
        await cancel_and_wait([task])
