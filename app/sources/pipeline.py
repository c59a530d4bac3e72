"""Reads files in order and submits their records to a destination, ahead of its receipts."""

import asyncio
import threading
from bisect import bisect
from collections import Counter, deque
from collections.abc import AsyncGenerator, Awaitable, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from .. import logs
from ..config.columns import Column, ColumnRules
from ..config.source import SourceSettings
from ..decoding.base import ReadContext
from ..errors import ClientError, ConnectionLostError, MalformedError, RemoteError, SftpostError
from ..receipts import Sink
from ..records.arrow.records import ArrowRecords
from ..records.base import Batch, Lines, Records, Rejects
from ..records.json.records import JsonRecords
from ..state.file_state import FileState
from ..state.history import ActiveRun, FileReport, RejectedRecord, escape_surrogates
from ..tasks import cancel_and_wait
from .ack_tracker import DestinationUnavailableError, FileRead, PendingCheckpoint
from .blocks import CheckedBlock, rejected_records
from .context import SourceContext
from .listing import ListedFile
from .reader import WHOLE_BYTES, ChangedError, OpenedFile
from .remote_calls import raise_if_server_failure

_RECENT_SECS = 60
"""A log that was written this recently is checked once more: see `FileState.unsure`."""
_MAX_FAILURES = 3
_PREFETCH_BYTES = 24 * 2**20
_PREFIX_IGNORED = (
    "__destination.prefix was ignored and left out of its records; "
    "to let this source's files choose folders, set recordPrefixes: true"
)
_Openings = AsyncGenerator[tuple[ListedFile, Awaitable[OpenedFile]], None]


@dataclass(frozen=True)
class Target:
    """Where a file's records go, and what they must look like."""

    source: SourceSettings
    sink: Sink
    rules: ColumnRules
    max_errors: int
    record_type: str = ""
    control_path: str | None = None
    reports: list[FileReport] = field(default_factory=list)
    """For a load, one for each file that was begun; final once the checkpoints have settled."""

    def batch(self, block: CheckedBlock, errors_left: int) -> Batch:
        groups = {self.source.prefix + own: records for own, records in block.groups.items()}
        return Batch(groups, Rejects(max(self.sink.max_error_count, errors_left)), self.record_type)

    def check_error_count(self, rows: list[RejectedRecord], earlier: int) -> None:
        if rows and earlier + len(rows) > self.max_errors:
            raise TooManyErrorsError(rows[: max(0, self.max_errors - earlier) + 1], self.max_errors)


class TooManyErrorsError(ClientError):
    """A file has more than `limit` bad records. The last of `rows` is the one too many."""

    def __init__(self, rows: list[RejectedRecord], limit: int) -> None:
        more = f" (more than maxErrorCount, {limit}, records are bad)" if limit else ""
        super().__init__(rows[-1].describe() + more)
        self.rows = rows


class FilePipeline:
    """Downloads, decodes and submits files, and adds a checkpoint for each block."""

    def __init__(self, context: SourceContext) -> None:
        self.context = context
        self._settings = context.settings
        self._reader = context.reader
        self._checkpoints = context.checkpoints
        self._failures: Counter[tuple[ListedFile, int]] = Counter()
        """How many passes in a row failed to download a file, by the offset where they did."""

    async def open_all(self, files: Iterable[ListedFile], target: Target) -> _Openings:
        """Yields each file with the task that opens it, while `parallelFiles` such tasks run."""
        started: deque[tuple[ListedFile, asyncio.Task[OpenedFile]]] = deque()
        limit = self._settings.parallel_files
        # With a limit of 1, prefetch nothing, as a large file may be streaming.
        max_started = limit if limit == 1 else 4 * limit
        buffered, slots = 0, asyncio.Semaphore(limit)
        try:
            for file in files:
                buffered += min(file.size, WHOLE_BYTES)
                while started and (len(started) >= max_started or buffered > _PREFETCH_BYTES):
                    yield started[0]
                    buffered -= min(started.popleft()[0].size, WHOLE_BYTES)
                started.append((file, asyncio.create_task(self._open(file, target, slots))))
            while started:
                yield started[0]
                started.popleft()
        finally:
            await cancel_and_wait([task for _, task in started])

    async def deliver(self, files: Iterable[ListedFile], target: Target, run: ActiveRun) -> None:
        """Raises if the source's server or the destination fails, but not if one file does."""
        earlier_failures, self._failures = self._failures, Counter()
        async with aclosing(self.open_all(files, target)) as downloads:
            async for file, opening in downloads:
                opened = None
                try:
                    opened = await opening
                    # Skip the file if a batch failed meanwhile, as it must then resume earlier.
                    if opened.known is self._checkpoints.latest(file.path):
                        read = self._checkpoints.begin(opened, run, target.control_path)
                        if target.control_path:
                            target.reports.append(read.report)
                        await self._deliver_file(opened, read, target)
                        self.context.unreadable.clear(file.path)
                except (ChangedError, RemoteError) as error:
                    place = file, opened.fetched if opened else 0
                    self._failures[place] = count = earlier_failures[place] + 1
                    self._download_failed(file, error, run, repeatedly=count >= _MAX_FAILURES)

    async def skip(self, file: ListedFile) -> FileState:
        """Returns the state that leaves out all that the file holds now."""
        state = FileState(*file.version, "skipped")
        if not self._reader.grows(file.path):
            return state
        # Decode a log, to find its header and the end of its last whole record.
        try:
            columns = self._file_columns(self._settings)
            context = ReadContext(self._settings, columns=columns, prefix_ignored=threading.Event())
            opened = await self._reader.open(file, None, context)
            async with aclosing(self._reader.blocks(opened, ColumnRules())) as blocks:
                async for block in blocks:
                    state = replace(opened.start, status="skipped", position=block.end)
        except (ChangedError, ClientError, RemoteError) as error:
            raise_if_server_failure(error)
        return state

    async def _open(self, file: ListedFile, target: Target, slots: asyncio.Semaphore) -> OpenedFile:
        sink, columns = target.sink, self._file_columns(target.rules)
        prefix = partial(sink.default_prefix, target.record_type)
        context = ReadContext(self._settings, prefix, columns, sink.needs_originals)
        context.prefix_ignored = None if self._settings.record_prefixes else threading.Event()
        async with slots:
            known = self._checkpoints.latest(file.path)
            return await self._reader.open(file, known, context, target.record_type)

    def _file_columns(self, rules: ColumnRules) -> list[Column] | None:
        return [c for c in rules.columns or () if c.field not in self._settings.add_fields] or None

    def _download_failed(
        self, file: ListedFile, error: SftpostError, run: ActiveRun, *, repeatedly: bool
    ) -> None:
        """Reports a refusal at once, and a lost connection or a change only if it is repeated."""
        cause = str(error)
        if isinstance(error, ChangedError):
            if not repeatedly:
                return
            cause = f"the server lists {file.path}, but does not give that file when asked for it"
        elif not (repeatedly and isinstance(error, ConnectionLostError)):
            raise_if_server_failure(error)
        if self.context.unreadable.record_failure(file.path, cause):
            run.add_unusable(file.name, cause)

    async def _deliver_file(self, opened: OpenedFile, read: FileRead, target: Target) -> None:
        file, state = read.file, opened.start
        last = PendingCheckpoint(read, None, is_last=True)
        any_good = state.is_begun
        try:
            async with aclosing(self._reader.blocks(opened, target.rules)) as blocks:
                async for block in blocks:
                    await self._checkpoints.wait_for_capacity()
                    if read.queue.error:
                        return
                    if (ignored := opened.context.prefix_ignored) and ignored.is_set():
                        read.run.warn(f"{file.name}: {_PREFIX_IGNORED}")
                    bytes_left = file.size - opened.fetched
                    state = await self._submit(read, block, state, target, bytes_left)
                    any_good = any_good or bool(block.groups)
            if state.rejected and not any_good and not read.growing:
                raise MalformedError("every record is bad; check format and columns")
            last.state = _as_read(state, opened, self.context.clock.time())
        except (ChangedError, RemoteError, DestinationUnavailableError):
            raise
        except SftpostError as error:
            read.report.error = escape_surrogates(str(error))
            last.rejected = error.rows if isinstance(error, TooManyErrorsError) else ()
        except Exception as error:  # noqa: BLE001 - one file must not stop the others
            logs.bug("could not read a file", error, source=self._settings.id, path=file.path)
            read.report.error = "sftpost failed; its log has the details"
        finally:
            if read.report.state != "failed" and read.report.error:
                # If nothing was delivered, a retry starts over and counts the bad records again.
                state = state if any_good or read.growing else state.at_start()
                last.state = state.as_failed(self.context.clock.time())
            self._checkpoints.add(last)

    async def _submit(
        self, read: FileRead, block: CheckedBlock, state: FileState, target: Target, bytes_left: int
    ) -> FileState:
        """Returns the state after the block."""
        target.check_error_count(block.rejected, state.rejected)
        rejected, receipt = block.rejected, None
        numbers: Sequence[int] = ()
        if block.groups:
            read.run.begin()
            batch = target.batch(block, target.max_errors - state.rejected - len(rejected))
            if len(batch.groups) == 1:
                [(prefix, records)] = batch.groups.items()
                batch.groups[prefix] = _records_after(state.delivered, records, batch.rejects)
                numbers = batch.groups[prefix].numbers
            receipt = await target.sink.submit(batch, read.queue.series)
            # Most refusals come at once. Raise them here, where `block` can still give the line.
            if receipt.outcome and isinstance(error := receipt.outcome.error, ClientError):
                raise refusal(error, read.file, block)
            rejected = rejected + rejected_records(batch.rejects.errors, read.file, block.locate)
        count = state.rejected + len(rejected)
        state = replace(state, position=block.end, rejected=count, delivered=0)
        checkpoint = PendingCheckpoint(read, state, receipt, rejected, bytes_left, numbers=numbers)
        self._checkpoints.add(checkpoint, block.weight)
        return state


def refusal(error: ClientError, file: ListedFile, block: CheckedBlock) -> TooManyErrorsError:
    """The destination's refusal of a block, with the bad record's place in the file."""
    [row] = rejected_records([error], file, block.locate)
    row.cause = f"the destination refused it: {row.cause}"
    return TooManyErrorsError([row], 0)


def _records_after(number: int, records: Records, rejects: Rejects) -> Records:
    """Drops the records up to `number`, which an `http` destination took before it failed."""
    if not (start := bisect(records.numbers, number)):
        return records
    if isinstance(records, ArrowRecords):
        return records.slice(start, len(records.numbers) - start)
    blocks = [(block, bisect(block.numbers, number)) for block in records.json_lines(rejects)]
    rest = [Lines.of(block.values()[at:], block.numbers[at:]) for block, at in blocks]
    return JsonRecords([block for block in rest if block.count])


def _as_read(state: FileState, opened: OpenedFile, now: float) -> FileState:
    if not opened.context.growing:
        return replace(state, status="read", time=now).at_start()
    is_recent = now - (state.modified or now) < _RECENT_SECS
    is_second_read = opened.known and opened.known.covers(state.version)
    return replace(state, status="read", time=now, unsure=is_recent and not is_second_read)
