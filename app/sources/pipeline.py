"""Reads files in order and hands their records to a destination, ahead of its receipts."""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from .. import logs
from ..config.columns import Column, ColumnRules
from ..config.source import SourceSettings
from ..decoding.base import ReadContext
from ..errors import ClientError, ConnectionLostError, MalformedError, RemoteError, SftpostError
from ..receipts import Receipt, Sink
from ..records.base import Batch
from ..records.rejects import Rejects
from ..state.history import FileReport, RejectedRecord, escape_surrogates
from .ack_tracker import CheckpointTracker, DestinationUnavailableError, FileRead, PendingCheckpoint
from .blocks import CheckedBlock, rejected_records
from .download import ChangedError, ahead
from .file_state import FileState
from .listing import ListedFile, concerns_server
from .reader import BlockReader, OpenedFile
from .resuming import records_after
from .runs import ActiveRun, PathBackoff

_RECENT_SECS = 60
_STRIKES = 3
_PREFIX_IGNORED = (
    "__destination.prefix was ignored and left out of its records; "
    "to let this source's files choose folders, set recordPrefixes: true"
)

_Attempt = tuple[ListedFile, int]
"""A file as it was listed, and how far reading it came."""


@dataclass(frozen=True)
class Target:
    """Where a file's records go, and what they must look like."""

    source: SourceSettings
    sink: Sink
    rules: ColumnRules
    max_errors: int
    record_type: str = ""
    control_path: str | None = None

    def batch(self, block: CheckedBlock, errors_left: int) -> Batch:
        groups = {self.source.prefix + own: records for own, records in block.groups.items()}
        return Batch(groups, Rejects(max(self.sink.max_error_count, errors_left)), self.record_type)


class TooManyErrorsError(ClientError):
    def __init__(self, rows: list[RejectedRecord], limit: int) -> None:
        """The last of the rows is the one too many."""
        more = f" (more than maxErrorCount, {limit}, records are bad)" if limit else ""
        super().__init__(describe(rows[-1]) + more)
        self.rows = rows


def describe(row: RejectedRecord) -> str:
    place = f"line {row.line}" if row.line else f"record {row.record}" if row.record else ""
    place = "" if row.cause.startswith(f"{place} ") else place
    places = filter(None, [place, row.field and f"field {row.field!r}"])
    return ": ".join(filter(None, [", ".join(places), row.cause]))


def check_allowance(rows: list[RejectedRecord], before: int, limit: int) -> None:
    if rows and before + len(rows) > limit:
        raise TooManyErrorsError(rows[: max(0, limit - before) + 1], limit)


class FilePipeline:
    def __init__(
        self,
        settings: SourceSettings,
        reader: BlockReader,
        checkpoints: CheckpointTracker,
        troubles: PathBackoff,
    ) -> None:
        self.settings = settings
        self.reader = reader
        self.checkpoints = checkpoints
        self.troubles = troubles
        self._strikes: Counter[_Attempt] = Counter()

    async def open(self, route: Target, file: ListedFile) -> OpenedFile:
        sink, columns = route.sink, self._in_file(route.rules)
        reading = ReadContext(self.settings, sink.default_prefix, columns, sink.needs_originals)
        reading.prefix_ignored = None if self.settings.record_prefixes else threading.Event()
        known = self.checkpoints.head(file.path)
        return await self.reader.open(file, known, reading, route.record_type)

    async def feed(
        self,
        files: Iterable[ListedFile],
        route: Target,
        run: ActiveRun,
        reports: list[FileReport] | None = None,
    ) -> None:
        """Raises if the source's server or the destination fails, but not if one file does.

        What it adds to `reports` is final once the checkpoints have settled.
        """
        strikes, self._strikes = self._strikes, Counter()
        fetches = ahead(files, partial(self.open, route), self.settings.parallel_files)
        async with aclosing(fetches):
            async for file, opening in fetches:
                opened = None
                try:
                    opened = await opening
                    # A batch that failed meanwhile has moved the place to go on from.
                    if opened.known is self.checkpoints.head(file.path):
                        growing = opened.reading.growing
                        flight = self.checkpoints.begin(file, run, opened.start, growing=growing)
                        flight.control_path = route.control_path
                        if reports is not None:
                            reports.append(flight.report)
                        await self._deliver(opened, flight, route)
                        self.troubles.cured(file.path)
                except (ChangedError, RemoteError) as error:
                    attempt = file, opened.fetched if opened else 0
                    self._set_aside(attempt, error, strikes[attempt] + 1, run)

    async def skip(self, file: ListedFile) -> FileState:
        """The mark of a file whose present content is not wanted."""
        mark = FileState(*file.version, "skipped")
        if not self.reader.grows(file):
            return mark
        # Only decoding finds the header, and where the last whole record ends.
        try:
            columns = self._in_file(self.settings)
            reading = ReadContext(self.settings, columns=columns, prefix_ignored=threading.Event())
            opened = await self.reader.open(file, None, reading)
            async with aclosing(self.reader.blocks(opened, ColumnRules())) as blocks:
                async for block in blocks:
                    mark = replace(opened.start, state="skipped", position=block.end)
        except (ChangedError, ClientError):
            pass
        except RemoteError as error:
            if concerns_server(error):
                raise
        return mark

    def _in_file(self, rules: ColumnRules) -> list[Column] | None:
        return [c for c in rules.columns or () if c.name not in self.settings.add_fields] or None

    def _set_aside(
        self, attempt: _Attempt, error: SftpostError, strikes: int, run: ActiveRun
    ) -> None:
        """A lost connection or a change is blamed on the file only if it keeps happening."""
        file, cause = attempt[0], str(error)
        self._strikes[attempt] = strikes
        if not isinstance(error, RemoteError):
            if strikes < _STRIKES:
                return
            cause = f"the server lists {file.path}, but does not give that file when asked for it"
        elif concerns_server(error) and (
            strikes < _STRIKES or not isinstance(error, ConnectionLostError)
        ):
            raise error
        if self.troubles.is_news(file.path, cause):
            run.unusable(file.name, cause)

    async def _deliver(self, opened: OpenedFile, flight: FileRead, route: Target) -> None:
        file, mark, checkpoints = flight.file, opened.start, self.checkpoints
        last = PendingCheckpoint(flight, None, last=True)
        any_good = mark.is_begun
        try:
            async with aclosing(self.reader.blocks(opened, route.rules)) as blocks:
                async for block in blocks:
                    await checkpoints.make_room()
                    if flight.doomed:
                        return
                    if (ignored := opened.reading.prefix_ignored) and ignored.is_set():
                        flight.run.warn(f"{file.name}: {_PREFIX_IGNORED}")
                    mark = await self._submit(
                        flight, block, mark, route, file.size - opened.fetched
                    )
                    any_good = any_good or bool(block.groups)
            if mark.rejected and not any_good and not opened.reading.growing:
                raise MalformedError("every record is bad; check format and columns")
            last.mark = _finished(mark, opened)
        except (ChangedError, RemoteError, DestinationUnavailableError):
            raise
        except SftpostError as error:
            flight.report.error = escape_surrogates(str(error))
            if isinstance(error, TooManyErrorsError):
                last.rejected = error.rows
        except Exception as error:  # noqa: BLE001 - one file must not stop the others
            logs.bug("could not read a file", error, source=self.settings.id, path=file.path)
            flight.report.error = "sftpost failed; its log has the details"
        finally:
            if flight.report.state != "failed" and flight.report.error:
                # With nothing delivered, a retry must look at the bad records again.
                last.mark = (mark if any_good or flight.growing else mark.at_start()).as_failed()
            checkpoints.add(last)

    async def _submit(
        self, flight: FileRead, block: CheckedBlock, mark: FileState, route: Target, left: int
    ) -> FileState:
        check_allowance(block.rejected, mark.rejected, route.max_errors)
        rejected, receipt = block.rejected, None
        numbers: Sequence[int] = ()
        if block.groups:
            flight.run.begin()
            batch = route.batch(block, route.max_errors - mark.rejected - len(rejected))
            if len(batch.groups) == 1:
                [(prefix, records)] = batch.groups.items()
                batch.groups[prefix] = records = records_after(
                    mark.delivered, records, batch.rejects
                )
                numbers = records.numbers
            receipt = await route.sink.submit(batch, flight.lane.series)
            _raise_if_refused(receipt, flight.file, block)
            rejected = rejected + rejected_records(batch.rejects.errors, flight.file, block.locate)
        count = mark.rejected + len(rejected)
        mark = replace(mark, position=block.end, rejected=count, delivered=0)
        step = PendingCheckpoint(flight, mark, receipt, rejected, left, numbers=numbers)
        self.checkpoints.add(step, block.weight)
        return mark


def _raise_if_refused(receipt: Receipt, file: ListedFile, block: CheckedBlock) -> None:
    """Most refusals come at once, while the block can still tell the line."""
    if receipt.outcome and isinstance(error := receipt.outcome.error, ClientError):
        raise refusal(error, file, block)


def refusal(error: ClientError, file: ListedFile, block: CheckedBlock) -> TooManyErrorsError:
    [row] = rejected_records([error], file, block.locate)
    row.cause = f"the destination refused it: {row.cause}"
    return TooManyErrorsError([row], 0)


def _finished(mark: FileState, opened: OpenedFile) -> FileState:
    now, file = time.time(), opened.download.file
    if not opened.reading.growing:
        return replace(mark, state="read", time=now).at_start()
    recent = now - (file.modified or now) < _RECENT_SECS
    confirmed = opened.known and opened.known.covers(file)
    return replace(mark, state="read", time=now, unsure=recent and not confirmed)
