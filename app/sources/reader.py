"""Joins a download, which lives in the event loop, to the decoders, which block."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from ..config.columns import ColumnRules
from ..config.source import SourceSettings
from ..decoding.base import ReadContext
from ..errors import Cause, ServerRefusalError
from ..remote.filesystem import FileSystem
from ..subprocess_job import ChildError
from .blocks import CheckedBlock, first_byte, read_blocks
from .download import WHOLE_BYTES, ChangedError, Download
from .file_state import FileState
from .listing import ListedFile
from .unpacking import encoding_of, unpack

_INLINE_BYTES = 2**15
"""Decoding this little takes less time than handing it to a thread."""
_INLINE_FORMATS = ("ndjson", "json", "text", "blob")


@dataclass
class OpenedFile:
    download: Download
    reading: ReadContext
    known: FileState | None
    """What was known of the file when it was opened."""
    start: FileState
    """Where this reading starts."""
    data: bytes | None = None
    """All that is to be read, if that is little."""
    fetched: int = 0
    """How far into the file the decoder has been fed."""


class BlockReader:
    def __init__(self, settings: SourceSettings, store: FileSystem, spool: Path | None) -> None:
        self._settings = settings
        self._store = store
        self._spool = spool
        # One file is decoded at a time, so one thread also keeps each generator's steps in order.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="source")

    def grows(self, file: ListedFile) -> bool:
        """A compressed file cannot be followed, so even `tail` waits until it stands still."""
        return self._settings.mode == "tail" and encoding_of(file.name, self._settings).is_plain

    async def open(
        self, file: ListedFile, known: FileState | None, reading: ReadContext, table: str = ""
    ) -> OpenedFile:
        """`table` is that of the load which names the file."""
        growing = self.grows(file)
        download = Download(self._store, file, growing=growing)
        resumed = known if known and _may_resume(known, file, table, growing=growing) else None
        identified = self._settings.mode == "tail" or self._settings.removes_files
        if identified and (resumed or file.size > WHOLE_BYTES):
            await download.identify()
        if resumed and resumed.fingerprint:
            same = await download.sample(resumed.size) == resumed.fingerprint
            resumed = resumed if same else None
        if growing and known and known.fingerprint and not resumed:
            raise ChangedError  # it was rotated just now, and the next listing finds out where to
        earlier = resumed or FileState(*file.version, "partial")
        reading = replace(
            reading,
            growing=growing,
            resume=earlier.position,
            spool=self._spool,
            abandoned=threading.Event(),
        )
        first = first_byte(file, reading)
        data = await download.whole(first) if file.size - first <= WHOLE_BYTES else None
        start = earlier.resumed_in(file, download.fingerprint, known.moved_from if known else None)
        return OpenedFile(
            download, reading, known, structs.replace(start, table=table), data, first
        )

    async def unpacked_sample(self, file: ListedFile, size: int) -> bytes | None:
        """The fingerprint that a log had at `size` bytes, if this file is that log compressed."""
        reading = ReadContext(self._settings, spool=self._spool)
        unread = FileState(*file.version, "partial")
        pipe = _Pipe(OpenedFile(Download(self._store, file), reading, None, unread))

        def sample() -> bytes | None:
            chunks = unpack(pipe, encoding_of(file.name, self._settings), reading)
            return Download(self._store, file, growing=True).sample_of(chunks, size)

        try:
            return await asyncio.wrap_future(self._thread.submit(sample))
        except Exception:
            if pipe.failure:
                raise pipe.failure from None
            raise
        finally:
            reading.abandoned.set()
            await pipe.close()

    async def blocks(
        self, opened: OpenedFile, rules: ColumnRules
    ) -> AsyncGenerator[CheckedBlock, None]:
        """Each block is decoded while the one before it is being delivered."""
        file, data = opened.download.file, opened.data
        opened.data = None
        pipe = _Pipe(opened) if data is None else None
        blocks = read_blocks(pipe or [data or b""], file, opened.reading, rules)
        if data is not None:
            opened.fetched = file.size
            if len(data) <= _INLINE_BYTES and self._is_light(file, rules):
                for block in blocks:
                    yield block
                return
        coming = self._thread.submit(_next, blocks, file)
        try:
            while found := await asyncio.wrap_future(coming):
                coming = self._thread.submit(_next, blocks, file)
                yield found
        except Exception:
            if pipe and pipe.failure:  # a library may have dressed it up as damage
                raise pipe.failure from None
            raise
        finally:
            opened.reading.abandoned.set()
            self._thread.submit(blocks.close)
            if pipe:
                await pipe.close()

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _is_light(self, file: ListedFile, rules: ColumnRules) -> bool:
        plain = encoding_of(file.name, self._settings).is_plain
        return plain and not rules.columns and self._settings.format in _INLINE_FORMATS


def _may_resume(mark: FileState, file: ListedFile, table: str, *, growing: bool) -> bool:
    if growing:
        return bool(mark.fingerprint and file.size >= mark.size)
    # A failed file is opened only when a load names it again. Another table needs all its rows.
    is_unfinished = mark.is_begun and mark.state in ("partial", "failed")
    return is_unfinished and mark.version == file.version and mark.table in ("", table)


def _next(blocks: Generator[CheckedBlock, None, None], file: ListedFile) -> CheckedBlock | None:
    try:
        return next(blocks, None)
    except ChildError as error:
        raise ServerRefusalError(f"could not decode {file.path}: {error}", Cause.SERVER) from None
    except OSError as error:
        reason = f"could not use the disk in stateDir for {file.path}: {error.strerror}"
        raise ServerRefusalError(reason, Cause.SERVER) from None


class _Pipe:
    """Downloads in a task, one run of chunks ahead of the thread that iterates."""

    def __init__(self, opened: OpenedFile) -> None:
        self.failure: Exception | None = None
        self._opened = opened
        self._loop = asyncio.get_running_loop()
        self._runs: queue.SimpleQueue[list[bytes] | Exception | None] = queue.SimpleQueue()
        self._taken = asyncio.Semaphore(0)
        self._task = self._loop.create_task(self._fill())

    def __iter__(self) -> Iterator[bytes]:
        while (run := self._runs.get()) is not None:
            if isinstance(run, Exception):
                self.failure = run
                raise run
            self._loop.call_soon_threadsafe(self._taken.release)
            self._opened.fetched += sum(map(len, run))
            yield from run

    async def close(self) -> None:
        self._runs.put(ChangedError())  # wakes a thread that nobody listens to any more
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _fill(self) -> None:
        try:
            async with aclosing(self._opened.download.stream(self._opened.fetched)) as runs:
                async for run in runs:
                    self._runs.put(run)
                    await self._taken.acquire()
            self._runs.put(None)
        except Exception as error:  # noqa: BLE001 - raised again in the thread
            self._runs.put(error)
