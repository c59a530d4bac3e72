"""Joins a download, which runs in the event loop, to the decoders, which run in a thread."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from msgspec import structs

from ..config.columns import ColumnRules
from ..config.source import SourceSettings
from ..decoding.base import ReadContext
from ..decoding.registry import decoder_of
from ..errors import Cause, ServerRefusalError
from ..remote.filesystem import FileSystem
from ..state.file_state import FileState
from ..subprocess_job import ChildError
from .blocks import CheckedBlock, first_byte, read_blocks
from .download import WHOLE_BYTES, ChangedError, Download
from .listing import ListedFile, unclaimed
from .remote_calls import cancel_and_wait
from .unpacking import encoding_of, unpack

_INLINE_BYTES = 2**15
"""Decoding this little takes less time than handing it to a thread."""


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
        context.abandoned = threading.Event()
        first = first_byte(file, context)
        data = await download.read_all(first) if file.size - first <= WHOLE_BYTES else None
        moved_from = known.moved_from if known else None
        start = earlier.resumed_in(file.version, download.fingerprint, moved_from)
        return OpenedFile(
            download, context, known, structs.replace(start, table=table), data, first
        )

    async def unpacked_sample(self, file: ListedFile, size: int) -> bytes | None:
        """The fingerprint that a log had at `size` bytes, if this file is that log compressed."""
        context = ReadContext(self._settings, spool=self._spool)
        start = FileState(*file.version, "partial")

        def sample(pipe: _Pipe) -> bytes | None:
            chunks = unpack(pipe, encoding_of(file.name, self._settings), context)
            return Download(self._fs, file, growing=True).sample_of(chunks, size)

        async with _Pipe(OpenedFile(Download(self._fs, file), context, None, start)) as pipe:
            try:
                return await asyncio.wrap_future(self._thread.submit(sample, pipe))
            finally:
                context.abandoned.set()

    async def blocks(
        self, opened: OpenedFile, rules: ColumnRules
    ) -> AsyncGenerator[CheckedBlock, None]:
        """Each block is decoded while the one before it is being delivered."""
        file, data, opened.data = opened.download.file, opened.data, None
        if data is not None:
            opened.fetched = file.size
            if len(data) <= _INLINE_BYTES and self._is_cheap_to_decode(file, rules):
                for block in read_blocks([data], file, opened.context, rules):
                    yield block
                return
        async with _Pipe(opened) if data is None else nullcontext([data]) as chunks:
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

    def _is_cheap_to_decode(self, file: ListedFile, rules: ColumnRules) -> bool:
        is_cheap_format = not rules.columns and decoder_of(self._settings).cheap_to_decode
        return is_cheap_format and self._is_plain(file.path)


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


class _Pipe:
    """Downloads in a task, one list of chunks ahead of the thread that iterates over it."""

    def __init__(self, opened: OpenedFile) -> None:
        self._opened = opened
        self._loop = asyncio.get_running_loop()
        self._queue: queue.SimpleQueue[list[bytes] | Exception | None] = queue.SimpleQueue()
        self._taken = asyncio.Semaphore(0)
        self._error: Exception | None = None

    async def __aenter__(self) -> Self:
        self._task = self._loop.create_task(self._download())
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _trace: object) -> None:
        download_error = self._error
        self._queue.put(ChangedError())  # wakes the thread, if it is waiting for chunks
        await cancel_and_wait([self._task])
        # Raise the download's own error, which a decoder may have reported as damaged data.
        if download_error and isinstance(error, Exception):
            raise download_error from None

    def __iter__(self) -> Iterator[bytes]:
        while (chunks := self._queue.get()) is not None:
            if isinstance(chunks, Exception):
                self._error = chunks
                raise chunks
            self._loop.call_soon_threadsafe(self._taken.release)
            self._opened.fetched += sum(map(len, chunks))
            yield from chunks

    async def _download(self) -> None:
        try:
            async with aclosing(self._opened.download.stream(self._opened.fetched)) as stream:
                async for chunks in stream:
                    self._queue.put(chunks)
                    await self._taken.acquire()
            self._queue.put(None)
        except Exception as error:  # noqa: BLE001 - raised again in the thread
            self._queue.put(error)
