"""Writes a job's file into the spool, with no more than a few pages of it in memory.

A file's size and columns are known only at its end. So it is written on trial, and again if it
proves too large, too small, or to need other columns. Usually the first trial is the file.
"""

import asyncio
import math
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from ...compression.writing import Compressor
from ...config.output import NO_LIMIT
from ...delivery.spool import Spool, SpooledBody
from ...errors import TooLargeError
from ...formats.encryption import Encryptor
from ...formats.pipeline import OutputPipeline
from ...formats.table.encoder import FilePlan
from ...formats.table.widening import WideningColumns
from ...formats.whole_file import WholeFileEncoder, WholeFileFormat
from ...journal.database import Database
from ...journal.queue.jobs import QueueJob
from ...tasks import cancel_and_wait
from ...templates import FileInfo
from ...threads import Offload
from ...units import GIB, MIB
from .content import FilePart, unpack
from .encoding import RecordEncoder, UnfitError, prepare_page
from .pages import Page, blocks_in, pages

T = TypeVar("T")

_MIN_FILL, _TARGET_FILL = 0.85, 0.94
_PAGES_AHEAD = 3
_LARGE_ITEM_BYTES = 8 * MIB
_SMALL_ARCHIVE_BYTES = 3 * GIB
"""Up to this size a zip archive is written without zip64, which old tools lack."""
_RECORD_TOO_LARGE = "one record is larger than maxObjectBytes (for http, maxBatchBytes); raise that"


@dataclass
class BuiltFile:
    """A file in the spool, and the items that it holds. Close `body` after use."""

    body: SpooledBody
    records: int = 0
    first_delivery: int = 0
    end: tuple[int, int] = (0, 0)
    """As `Page.end`."""
    is_all: bool = False
    """Whether nothing of the job is left."""
    overflow: TooLargeError | None = None
    """Set if `records` are too many for one file, which is then incomplete."""

    def add(self, page: Page) -> None:
        self.first_delivery = self.first_delivery or page.items[0].delivery
        self.records, self.end, self.is_all = self.records + page.records, page.end, page.is_last


@dataclass
class _Trial:
    """What the trials of one file have in common."""

    job: QueueJob
    file: FileInfo
    output: OutputPipeline
    limit: int
    counts_first: bool
    max_plain_bytes: int
    minimal: bool = False


@dataclass
class _CountSearch:
    """Finds a number of records that fills a file to at least 85%."""

    count: int | None
    """The next to try, or None for all."""
    is_done: bool = False
    _fits: int = 0
    _too_many: float = math.inf
    _trials: int = 0

    def learn(self, built: BuiltFile, fill: float) -> None:
        if built.overflow:
            self._too_many = built.records
        else:
            self._fits = built.records
        fits, too_many, self._trials = self._fits, self._too_many, self._trials + 1
        is_full = not built.overflow and (built.is_all or fill >= _MIN_FILL)
        self.is_done = is_full or fits >= min(_MIN_FILL * too_many, too_many - 1)
        # Scale the count in proportion. That can fail for uneven records, so later bisect.
        guess = built.records * _TARGET_FILL / max(fill, 0.001)
        if too_many < math.inf and (self._trials > 3 or guess >= too_many):
            guess = (fits + too_many) / 2
        self.count = int(max(min(guess, too_many - 1), fits + 1))


@dataclass
class FileBuilder:
    """Makes one destination's files, one at a time."""

    _database: Database
    _spool: Spool
    _offload: Offload
    _disk: Offload
    _records_per_file: int | None = None
    """How many filled the last file that was split off."""

    async def whole_file(
        self, job: QueueJob, file: FileInfo, format_: WholeFileFormat
    ) -> BuiltFile:
        size = sum([item.bytes async for p in pages(self._database, job, None) for item in p.items])
        compressor = format_.compressor(file, job.partition.incoming or "", size)
        async with self._output(compressor, format_.encryptor) as (built, encoder):
            async with aclosing(self._converted(job, None, _file_bytes)) as converted:
                async for page, parts in converted:
                    built.add(page)
                    await encoder.write(parts, last=page.is_last)
            return built

    async def record_file(
        self,
        job: QueueJob,
        file: FileInfo,
        output: OutputPipeline,
        limit: int | None,
        *,
        counts_first: bool,
    ) -> BuiltFile:
        """Without a `limit` the file has all of the job. `counts_first` is for a preamble."""
        trial = _Trial(job, file, output, limit or NO_LIMIT, counts_first, _SMALL_ARCHIVE_BYTES)
        if limit:
            return await self._fill(trial)
        built = await self._write(trial, None)
        if built.overflow:
            await built.body.close()
            raise built.overflow
        return built

    async def _fill(self, trial: _Trial) -> BuiltFile:
        search = _CountSearch(self._records_per_file if trial.job.last_records is None else None)
        best: BuiltFile | None = None
        try:
            while not (best and search.is_done):
                built = await self._write(trial, search.count)
                search.learn(built, built.body.size / trial.limit)
                unwanted, best = (built, best) if built.overflow else (best, built)
                if unwanted:
                    await unwanted.body.close()
                if built.overflow and built.records <= 1:
                    if trial.minimal:
                        raise built.overflow
                    trial.minimal = True
        except BaseException:
            if best:
                await best.body.close()
            raise
        if not best.is_all:
            self._records_per_file = best.records
        return best

    async def _write(self, trial: _Trial, most_records: int | None) -> BuiltFile:
        total, columns = 0, WideningColumns()  # not shared: fewer records may have fewer columns
        if trial.counts_first:
            total = sum(
                [page.records async for page in pages(self._database, trial.job, most_records)]
            )
        while True:
            compressor = trial.output.compressor(trial.file, trial.max_plain_bytes)
            async with self._output(compressor, trial.output.encryptor) as (built, output):
                plan = FilePlan(trial.file, total, trial.minimal)
                encoder = RecordEncoder(trial.output.plain, trial.file, plan, columns)
                try:
                    is_final = await self._encode(trial, most_records, encoder, built, output)
                except TooLargeError as error:  # a count or a total is too wide, or the columns
                    built.overflow, built.records = (
                        error.with_traceback(None),
                        total or built.records,
                    )
                    return built
            if is_final:
                return built
            await built.body.close()

    async def _encode(
        self,
        trial: _Trial,
        most_records: int | None,
        encoder: RecordEncoder,
        built: BuiltFile,
        output: WholeFileEncoder,
    ) -> bool:
        """False if it must be done again with more columns or with zip64."""
        prepare, size = partial(prepare_page, trial.output.plain), 0
        async with aclosing(self._converted(trial.job, most_records, prepare)) as converted:
            async for page, prepared in converted:
                built.add(page)
                parts = await self._offload(partial(encoder.write, prepared))
                if page.is_last or built.records == most_records:
                    if encoder.has_new_columns:
                        return False
                    parts += await self._offload(encoder.finish)
                size += sum(map(len, parts))
                if size > trial.max_plain_bytes and trial.output.compression == "zip":
                    trial.max_plain_bytes = NO_LIMIT
                    return False
                await output.write(parts, last=page.is_last or built.records == most_records)
                if built.body.size > trial.limit:
                    built.overflow = TooLargeError(_RECORD_TOO_LARGE)
                    break
        return True

    @asynccontextmanager
    async def _output(
        self, compressor: Compressor | None, encryptor: Encryptor | None
    ) -> AsyncIterator[tuple[BuiltFile, WholeFileEncoder]]:
        """It closes the file only after an error."""
        body = SpooledBody(self._spool, self._disk)
        encoder = WholeFileEncoder(
            None, self._offload, self._disk, compressor, encryptor, body.append
        )
        try:
            try:
                yield BuiltFile(body), encoder
            finally:
                await encoder.close()
        except BaseException:
            await body.close()
            raise
        body.complete(encoder.stored_sha256)

    async def _converted(
        self,
        job: QueueJob,
        most_records: int | None,
        convert: Callable[[Page, dict[int, bytes]], T],
    ) -> AsyncGenerator[tuple[Page, T], None]:
        """Reads and converts the next pages while the caller writes one."""

        async def load(page: Page) -> tuple[Page, T]:
            blocks = await blocks_in(self._database, page)
            return page, await self._offload(partial(convert, page, blocks))

        started: deque[asyncio.Task[tuple[Page, T]]] = deque()
        try:
            async with aclosing(pages(self._database, job, most_records)) as every:
                async for page in every:
                    started.append(asyncio.create_task(load(page)))
                    is_large = page.items[0].bytes > _LARGE_ITEM_BYTES
                    while len(started) > (0 if is_large else _PAGES_AHEAD - 1):
                        yield await started.popleft()
            while started:
                yield await started.popleft()
        finally:
            await cancel_and_wait(started)


def _file_bytes(page: Page, blocks: dict[int, bytes]) -> list[bytes]:
    parts = []
    for item in page.items:
        if not isinstance(content := unpack(blocks[item.position]), FilePart):
            raise UnfitError.of(item.delivery, "has records, and the destination takes whole files")
        parts.append(content.data)
    return parts
