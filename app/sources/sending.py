"""Submits one file's blocks to a destination, ahead of its receipts, with a checkpoint for each."""

from bisect import bisect
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Self

from msgspec.structs import replace

from .. import logs
from ..errors import ClientError, MalformedError, RetryableError, SftpostError
from ..records.arrow.records import ArrowRecords
from ..records.base import Lines, Records, Rejects
from ..records.json.records import JsonRecords
from ..state.file_state import FileState
from ..state.history import ActiveRun, escape_surrogates
from .ack_tracker import DestinationUnavailableError, PendingCheckpoint
from .blocks import CheckedBlock, rejected_records
from .context import SourceContext
from .reader import ChangedError, OpenedFile
from .readings import key_for
from .target import Target, TooManyErrorsError, refusal

_RECENT_SECS = 60
"""A log that was written this recently is checked once more: see `FileState.unsure`."""
_PREFIX_IGNORED = (
    "__destination.prefix was ignored and left out of its records; "
    "to let this source's files choose folders, set recordPrefixes: true"
)
_RECORD_SKIPPED = (
    "skipLastLines left out a line that looks like a record; "
    "check whether the file was cut off or lacks its trailer"
)


class _BatchFailedError(Exception):
    """An earlier batch of the file has failed, which the checkpoints have dealt with."""


class BlockSender:
    """One read of a file. An error in its `async with` fails the file, unless a retry may help."""

    def __init__(
        self, context: SourceContext, target: Target, opened: OpenedFile, run: ActiveRun
    ) -> None:
        self._context, self._checkpoints, self._target = context, context.checkpoints, target
        self._read = context.checkpoints.begin(opened, run, target.control_path)
        self.report = self._read.report
        self._last = PendingCheckpoint(self._read, None, is_last=True)
        self._state = opened.start
        self._any_good = opened.start.is_begun
        self._may_have_landed = not opened.is_new

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> bool:
        is_retried = isinstance(error, ChangedError | RetryableError | DestinationUnavailableError)
        is_handled = isinstance(error, Exception) and not is_retried
        if is_handled and self.report.state != "failed":
            self._fail(error)
        self._checkpoints.add(self._last)
        return is_handled

    async def send(
        self,
        opened: OpenedFile,
        blocks: AsyncGenerator[CheckedBlock, None],
        same_as: str | None = None,
    ) -> None:
        """Sends the rest of the file, or one stored append of it."""
        read, self._state = self._read, opened.start
        async with aclosing(blocks):
            async for block in blocks:
                await self._checkpoints.wait_for_capacity()
                if read.queue.error:
                    raise _BatchFailedError
                if (ignored := opened.context.prefix_ignored) and ignored.is_set():
                    read.run.warn(f"{read.file.name}: {_PREFIX_IGNORED}")
                await self._submit(opened, block)
        if opened.context.skipped_record.is_set():
            read.run.warn(f"{read.file.name}: {_RECORD_SKIPPED}")
        state = self._state
        if opened.is_replay:
            bytes_left = max(0, state.size - opened.fetched)
            end = PendingCheckpoint(read, state, bytes_left=bytes_left, ends=opened.append)
            self._checkpoints.add(end)
            if read.queue.error:
                raise _BatchFailedError
            return
        if state.rejected and not (self._any_good or read.growing or same_as):
            raise MalformedError("every record is bad; check format and columns")
        self.report.same_as = same_as and escape_surrogates(same_as)
        self._last.state = _as_read(state, opened, self._context.clock.time())
        self._last.ends = opened.append

    async def _submit(self, opened: OpenedFile, block: CheckedBlock) -> None:
        read, state, target = self._read, self._state, self._target
        target.check_error_count(block.rejected, state.rejected)
        rejected, receipt, release = block.rejected, None, None
        numbers: Sequence[int] = ()
        if block.groups:
            read.run.begin()
            batch = target.batch(block, target.max_errors - state.rejected - len(rejected))
            if len(batch.groups) == 1:
                [(prefix, records)] = batch.groups.items()
                batch.groups[prefix] = _records_after(state.delivered, records, batch.rejects)
                numbers = batch.groups[prefix].numbers
            key = key_for(opened, state, block.end)
            receipt = await target.sink.submit(batch, read.queue.series, key)
            # Most refusals come at once. Raise them here, where `block` can still give the line.
            if receipt.outcome and isinstance(error := receipt.outcome.error, ClientError):
                raise refusal(error, read.file, block)
            rejected = rejected + rejected_records(batch.rejects.errors, read.file, block.locate)
            release, self._any_good = partial(target.sink.release_key, key.text), True
        count = state.rejected + len(rejected)
        self._state = replace(state, position=block.end, rejected=count, delivered=0)
        bytes_left = state.size - opened.fetched
        checkpoint = PendingCheckpoint(read, self._state, receipt, rejected, bytes_left)
        checkpoint.numbers, checkpoint.on_synced = numbers, release
        self._checkpoints.add(checkpoint, block.weight)

    def _fail(self, error: BaseException | None) -> None:
        if isinstance(error, _BatchFailedError):
            return
        if isinstance(error, SftpostError):
            self.report.error = escape_surrogates(str(error))
            self._last.rejected = error.rows if isinstance(error, TooManyErrorsError) else ()
        elif isinstance(error, Exception):  # one file must not stop the others
            fields = {"source": self._context.settings.id, "path": self._read.file.path}
            logs.bug("could not read a file", error, **fields)
            self.report.error = "sftpost failed; its log has the details"
        state = self._state
        if not (self._any_good or self._read.growing):
            # Nothing was delivered, so a retry starts over and counts the bad records again.
            reading = state.reading if self._may_have_landed else ""
            state = replace(state.at_start(), reading=reading)
        self._last.state = state.as_failed(self._context.clock.time())


def _records_after(number: int, records: Records, rejects: Rejects) -> Records:
    """Drops the records up to `number`, which an `http` destination took before it refused one."""
    if not (start := bisect(records.numbers, number)):
        return records
    if isinstance(records, ArrowRecords):
        return records.slice(start, len(records.numbers) - start)
    blocks = [(block, bisect(block.numbers, number)) for block in records.json_lines(rejects)]
    rest = [Lines.of(block.values()[at:], block.numbers[at:]) for block, at in blocks]
    return JsonRecords([block for block in rest if block.count])


def _as_read(state: FileState, opened: OpenedFile, now: float) -> FileState:
    if not opened.is_tailed:
        return replace(state.at_start(), status="read", time=now, content=state.content)
    is_recent = now - (state.modified or now) < _RECENT_SECS
    is_second_read = opened.known and opened.known.covers(state.version)
    return replace(state, status="read", time=now, unsure=is_recent and not is_second_read)
