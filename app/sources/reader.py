"""Opens a file where its reading goes on, and decodes it in a thread while it downloads."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.columns import ColumnRules
from ..config.source import SourceSettings
from ..decoding.base import ReadContext
from ..decoding.registry import decoder_of
from ..decoding.streams import without_first
from ..errors import Cause, ClientError, ServerRefusalError
from ..remote.filesystem import FileSystem
from ..state.file_state import Append, FileState
from ..subprocess_job import ChildError
from ..tasks import cancel_and_wait
from .block_spool import disk_errors
from .blocks import CheckedBlock, encoding_of, first_byte, read_blocks, unpack
from .download import ChangedError, Download, is_same_file
from .listing import ListedFile, unclaimed

__all__ = ["WHOLE_BYTES", "BlockReader", "ChangedError", "Download", "OpenedFile", "is_same_file"]

WHOLE_BYTES = 4 * 2**20
"""Files up to this size are prefetched whole. Larger ones are streamed as they are decoded."""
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
    is_tailed: bool = False
    is_resumed: bool = False
    """Whether `start` comes from `known`."""
    append: Append | None = None
    """The part of a tailed file that is read, or of a log that has been compressed since."""
    is_replay: bool = False
    """Whether an earlier read stored `append`. More of the file may then follow it."""
    is_new: bool = False
    """Whether its id was made for this read, so that nothing has been sent under it."""
    is_stored: bool = False


class BlockReader:
    """Opens a source's files and decodes them, one at a time, in a thread of its own."""

    def __init__(self, settings: SourceSettings, fs: FileSystem, spool: Path | None) -> None:
        self._settings = settings
        self._fs = fs
        self.spool = spool
        self._tails = settings.mode == "tail"
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="source")

    def grows(self, path: str) -> bool:
        """Whether the file is tailed. A compressed or encrypted one cannot be."""
        return self._tails and self._is_plain(path)

    async def open(
        self,
        file: ListedFile,
        known: FileState | None,
        context: ReadContext,
        table: str = "",
        appends: Sequence[Append] = (),
    ) -> OpenedFile:
        """`table` is that of the load which names the file.

        It opens the file up to the end of the first of `appends` that the file still holds.
        """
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
        append = await self._first_held(file, appends) if resumed else None
        fingerprint = download.fingerprint or earlier.fingerprint
        if append and self._is_plain(file.path):
            part = ListedFile(file.path, append.size, append.modified)
            download = Download(self._fs, part, growing=True)
            download.fingerprint = append.fingerprint
        may_grow = growing or bool(append)
        context = replace(context, growing=may_grow, resume=earlier.position, spool=self.spool)
        first = first_byte(file, context)
        is_small = download.file.size - first <= WHOLE_BYTES
        data = await download.read_all(first) if is_small else None
        moved_from = known.moved_from if known else None
        fingerprint = fingerprint or (None if append else download.fingerprint)
        start = earlier.resumed_in(file.version, fingerprint, moved_from, table)
        opened = OpenedFile(download, context, known, start, data, first, growing, bool(resumed))
        opened.append, opened.is_replay = append, bool(append)
        return opened

    async def unpacked_sample(self, file: ListedFile, size: int) -> bytes | None:
        """The fingerprint that a log had at `size` bytes, if this file is that log compressed."""
        context = ReadContext(self._settings, spool=self.spool)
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
                for block in self._decode([data], opened, rules):
                    yield block
                return
        async with _stream_to_thread(opened) if data is None else nullcontext([data]) as chunks:
            blocks = self._decode(chunks, opened, rules)
            decoding = self._thread.submit(_next, blocks, file)
            try:
                while decoded := await asyncio.wrap_future(decoding):
                    decoding = self._thread.submit(_next, blocks, file)
                    yield decoded
            finally:
                opened.context.abandoned.set()
                self._thread.submit(blocks.close)

    async def rewind(self, opened: OpenedFile) -> None:
        """Lets `blocks` download and decode the file a second time."""
        file = opened.download.file
        if not await is_same_file(self._fs, file, opened.start):
            raise ChangedError
        opened.context = replace(opened.context, abandoned=threading.Event(), on_content=None)
        opened.fetched = first_byte(file, opened.context)

    async def aclose(self) -> None:
        """Joins the thread, which has at most one abandoned block to finish."""
        await asyncio.to_thread(self._thread.shutdown)

    async def _first_held(self, file: ListedFile, appends: Sequence[Append]) -> Append | None:
        for append in appends:
            if not self._is_plain(file.path):
                with suppress(ClientError):  # reading the file reports it
                    if await self.unpacked_sample(file, append.size) == append.fingerprint:
                        return append
            elif append.size <= file.size:
                log = Download(self._fs, file, growing=True)
                if await log.sample(append.size) == append.fingerprint:
                    return append
        return None

    def _decode(
        self, chunks: Iterable[bytes], opened: OpenedFile, rules: ColumnRules
    ) -> Generator[CheckedBlock, None, None]:
        """Decodes an append as the file that it was first read from, for `addFields`."""
        file, context = opened.download.file, opened.context
        if opened.is_replay and (append := opened.append):
            if not self._is_plain(file.path):
                log = _first_bytes(append.size, unpack(chunks, file.name, context))
                chunks = without_first(context.first_byte, log)
            file = ListedFile(append.name, append.size, append.modified)
        yield from read_blocks(chunks, file, context, rules)

    def _is_plain(self, path: str) -> bool:
        return encoding_of(unclaimed(path), self._settings).is_plain


def _may_resume(state: FileState, file: ListedFile, table: str, *, growing: bool) -> bool:
    if growing:
        return bool(state.fingerprint and file.size >= state.size)
    # A failed file is opened only when a load names it again. Another table needs all its rows.
    may_be_sent = state.is_begun or bool(state.reading or state.appends)
    is_unfinished = may_be_sent and state.status in ("partial", "failed")
    return is_unfinished and state.version == file.version and state.table in ("", table)


def _first_bytes(size: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk[:size]
        if (size := size - len(chunk)) <= 0:
            return


def _next(blocks: Generator[CheckedBlock, None, None], file: ListedFile) -> CheckedBlock | None:
    try:
        with disk_errors(file.path):
            return next(blocks, None)
    except ChildError as error:
        raise ServerRefusalError(f"could not decode {file.path}: {error}", Cause.SERVER) from None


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
