"""Loads: a control file names data files, which are checked whole and then fed like any others."""

import time
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

from ...errors import ClientError, MalformedError, RemoteError, TooLargeError
from ...receipts import Sink
from ...remote.base import RemoteNotFoundError
from ...remote.filesystem import FileSystem
from ...state.history import FileReport, LoadReport, RejectedRecord, escape_surrogates
from ...threads import WorkQueue
from ..blocks import CheckedBlock, rejected_records
from ..download import ChangedError, Download, ahead
from ..file_state import FileState, FileStateStore
from ..listing import ListedFile, Listing, concerns_server, is_within
from ..pipeline import FilePipeline, Target, TooManyErrorsError, check_allowance, refusal
from ..runs import ActiveRun
from .control_file import MAX_BYTES, LoadRequest
from .resolve import DataFileResolver


@dataclass
class _Load:
    control: Download
    report: LoadReport
    entry: int | None = None
    """Its place in the history."""
    files: Sequence[ListedFile] = ()
    deliveries: list[FileReport] = field(default_factory=list)


class Loader:
    def __init__(
        self,
        feeder: FilePipeline,
        sinks: Mapping[str, Sink],
        store: FileSystem,
        marks: FileStateStore,
    ) -> None:
        self._feeder = feeder
        self._sinks = sinks
        self._store = store
        self._marks = marks
        self._settings = feeder.settings
        self._checkpoints = feeder.checkpoints
        self._troubles = feeder.troubles
        self._offload = WorkQueue()

    async def load(self, controls: Sequence[ListedFile], listing: Listing, run: ActiveRun) -> None:
        """Returns when each load has landed or failed, or has to be tried again."""
        uploads, started = DataFileResolver(self._settings, listing), []
        try:
            for control in controls:
                load = _Load(
                    Download(self._store, control), LoadReport(escape_surrogates(control.name))
                )
                started.append(load)
                await self._start(load, uploads, run)
            await self._checkpoints.settle()
        finally:
            for load in started:
                if load.entry:
                    self._checkpoints.once_idle(partial(self._conclude, load, run))

    async def _start(self, load: _Load, uploads: DataFileResolver, run: ActiveRun) -> None:
        report, control = load.report, load.control.file
        try:
            route, files = await self._plan(load, uploads)
            await self._validate(files, route, run)
        except ChangedError:
            return
        except ClientError as error:
            report.state, report.error = "failed", escape_surrogates(str(error))
            report.rejected = len(error.rows) if isinstance(error, TooManyErrorsError) else 0
            run.load(report)
            self._marks.save(control.path, FileState(*control.version, "failed"))
        except RemoteError as error:
            if concerns_server(error):
                raise
            report.state, report.error = "failed", escape_surrogates(str(error))
            if self._troubles.is_news(control.path, report.error):
                run.load(report)
            return
        else:
            run.hold()
            load.files, load.entry = files, run.load(report)
            await self._feeder.feed(files, route, run, load.deliveries)
        self._troubles.cured(control.path)

    async def _plan(
        self, load: _Load, uploads: DataFileResolver
    ) -> tuple[Target, list[ListedFile]]:
        loads = self._settings.control_files
        assert loads
        if load.control.file.size > MAX_BYTES:
            raise TooLargeError(f"a control file may hold at most {MAX_BYTES} bytes")
        control, report = (
            LoadRequest(await load.control.whole(0), loads.api_key.read()),
            load.report,
        )
        report.table = control.shown("targetTableName")
        report.upload_filename = control.shown("uploadFilename")
        report.run_task_job, report.user_name = (
            control.shown("runTaskJob"),
            control.shown("userName"),
        )
        control.check()
        names = {name.lower(): name for name in loads.tables}
        if not (name := names.get(control.fields["targetTableName"].lower())):
            known = ", ".join(loads.tables)
            raise MalformedError(
                f"targetTableName {report.table} is not one of the tables: {known}"
            )
        table = loads.tables[name]
        sink = self._sinks[table.destination or str(self._settings.destination)]
        max_errors = control.max_errors(table.max_error_count)
        route = Target(self._settings, sink, table, max_errors, name, load.control.file.path)
        try:
            files = [f for f in uploads.named(control.fields["uploadFilename"]) if self._is_new(f)]
            await self._check_links(files, uploads)
        except MalformedError as error:
            raise MalformedError(f"uploadFilename {report.upload_filename} {error}") from None
        report.files = [escape_surrogates(file.name) for file in files]
        return route, files

    def _is_new(self, file: ListedFile) -> bool:
        mark = self._checkpoints.head(file.path)
        return not (mark and mark.covers(file) and mark.state == "read")

    async def _check_links(self, files: Sequence[ListedFile], uploads: DataFileResolver) -> None:
        roots = uploads.roots
        for file in files:
            root = next(root for root in roots if is_within(file.path, root) or root is roots[-1])
            try:
                real, top = (
                    await self._store.real_path(file.path),
                    await self._store.real_path(root),
                )
            except RemoteNotFoundError:
                raise ChangedError from None
            if file.path in uploads.outside or not is_within(real, top):
                raise MalformedError("reaches outside the source's paths, through a link")

    async def _validate(self, files: Sequence[ListedFile], route: Target, run: ActiveRun) -> None:
        """Reads every row and delivers none. The limit on bad rows is for all the files."""
        bad: list[RejectedRecord] = []
        good = 0
        fetches = ahead(files, partial(self._feeder.open, route), self._settings.parallel_files)
        async with aclosing(fetches):
            async for file, opening in fetches:
                try:
                    async with aclosing(
                        self._feeder.reader.blocks(await opening, route.rules)
                    ) as blocks:
                        async for block in blocks:
                            rows = block.rejected + await self._offload(
                                partial(_unfit, file, block, route)
                            )
                            check_allowance(rows, len(bad), route.max_errors)
                            bad += rows
                            good += sum(len(records.numbers) for records in block.groups.values())
                            good -= len(rows) - len(block.rejected)
                except ClientError as error:
                    error.reason = f"{file.name}: {error.reason}"
                    if isinstance(error, TooManyErrorsError):
                        error.rows = bad + error.rows
                        run.rejected(error.rows)
                    raise
        if bad and not good:  # a wrong header or table, and the files must not count as loaded
            run.rejected(bad)
            refused = TooManyErrorsError(bad, 0)
            refused.reason = f"every row is bad; {bad[-1].file}: {refused.reason}"
            raise refused

    def _conclude(self, load: _Load, run: ActiveRun) -> None:
        report, control = load.report, load.control.file
        report.records = sum(file.records for file in load.deliveries)
        report.rejected = sum(file.rejected for file in load.deliveries)
        if failed := [file for file in load.deliveries if file.state == "failed"]:
            report.state, report.error = "failed", f"{failed[0].path}: {failed[0].error}"
            self._marks.save(control.path, FileState(*control.version, "failed"))
        elif not any(map(self._is_new, load.files)):
            report.state = "loaded"
            mark = FileState(
                *control.version, "read", time.time(), fingerprint=load.control.fingerprint
            )
            self._marks.save(control.path, mark)
        else:
            report.state = "interrupted"
        run.load(report, load.entry)
        run.release(cut_short=report.state == "interrupted" and run.summary.trigger == "poll")


def _unfit(file: ListedFile, block: CheckedBlock, route: Target) -> list[RejectedRecord]:
    """The rows that the destination would leave out."""
    batch = route.batch(block, route.max_errors)
    try:
        route.sink.validate(batch)
    except ClientError as error:
        if not batch.rejects.errors:
            raise refusal(error, file, block) from None
        batch.rejects.errors.append(error)
    return rejected_records(batch.rejects.errors, file, block.locate)
