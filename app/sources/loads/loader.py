"""Loads: a control file names data files, which are validated whole and then delivered."""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from ...config.source import ControlFiles, SourceSettings
from ...errors import ClientError, MalformedError, RemoteError, TooLargeError
from ...remote.filesystem import FileSystem
from ...state.file_state import FileState
from ...state.history import FileReport, LoadReport, RejectedRecord, escape_surrogates
from ...threads import WorkQueue
from ..blocks import CheckedBlock, rejected_records
from ..discovery import discover, move_to_folders
from ..download import ChangedError, Download
from ..glob import split
from ..listing import ListedFile, Listing
from ..pipeline import Target, TooManyErrorsError, refusal
from ..remote_calls import raise_if_server_failure
from ..strategy import Pass
from .control_file import MAX_BYTES, ControlKey, LoadRequest, is_control_file
from .resolve import DataFileResolver

_CONTROL_FILE_AGE_SECS = 2.0
"""A control file is written in an instant, but a partly written one could name other files."""


class Loads:
    """The `ReadStrategy` in which the `.ctl` files of `controlFiles.directory` are the triggers."""

    def __init__(self, settings: SourceSettings, loads: ControlFiles) -> None:
        days = loads.delete_after_days if settings.after_read == "keep" else 0
        self.minimum_age_secs = min(settings.minimum_age_secs, _CONTROL_FILE_AGE_SECS)
        self.retention_secs = (days or 0.0) * 86400
        self.defers_removal = True  # a load that has not finished still needs its files
        self._settings = settings
        self._loads = loads
        self._control_root = split(loads.directory)[0]

    async def list_files(self, fs: FileSystem) -> Listing:
        settings, folder = self._settings, self._loads.directory
        regex, skipped = settings.path_regex, move_to_folders(settings)

        def is_data(path: str) -> object:
            return not is_control_file(path) and (not regex or regex.search(path))

        # List control files first. The files that they name arrived earlier, so none is missed.
        controls = await discover(fs, [f"{folder}/*"], skipped, is_control_file)
        if self._control_root not in (split(pattern)[0] for pattern in settings.paths):
            skipped.append(folder)
        listing = await discover(fs, settings.paths, skipped, is_data)
        listing.files |= controls.files
        listing.unreadable |= controls.unreadable
        listing.missing += controls.missing
        listing.outside |= controls.outside
        return listing

    def triggers(self, listing: Listing) -> list[ListedFile]:
        return [file for file in listing.files.values() if is_control_file(file.path)]

    def data_files(self, listing: Listing) -> list[ListedFile]:
        return [file for file in listing.files.values() if not is_control_file(file.path)]

    def may_be_empty(self, listing: Listing) -> bool:
        """Having nothing to load is normal, and a sender makes the control folder on first use."""
        return set(listing.missing) <= {self._control_root}

    async def deliver(self, triggers: list[ListedFile], current: Pass) -> None:
        data_files = self.data_files(current.listing)
        resolver = DataFileResolver(self._settings, current.listing, data_files)
        await Loader(self._loads, resolver, current).load(triggers)


@dataclass
class _Load:
    """One control file, and the data files of it that have not been read."""

    control: Download
    report: LoadReport
    history_entry: int | None = None
    files: Sequence[ListedFile] = ()
    file_reports: list[FileReport] = field(default_factory=list)


class Loader:
    """Runs the loads of one pass."""

    def __init__(self, loads: ControlFiles, resolver: DataFileResolver, current: Pass) -> None:
        self._loads = loads
        self._resolver = resolver
        self._context = current.context
        self._pipeline = current.pipeline
        self._run = current.run
        self._offload = WorkQueue()

    async def load(self, controls: Sequence[ListedFile]) -> None:
        """Returns when each load has landed or failed, or has to be tried again."""
        fs, checkpoints = self._context.fs, self._context.checkpoints
        loads = [
            _Load(Download(fs, file), LoadReport(escape_surrogates(file.name))) for file in controls
        ]
        try:
            for load in loads:
                await self._start(load)
            await checkpoints.settle()
        finally:
            for load in loads:
                if load.history_entry:
                    checkpoints.when_idle(partial(self._finish, load))

    async def _start(self, load: _Load) -> None:
        report, control, run = load.report, load.control.file, self._run
        try:
            target = await self._resolve(load)
            await self._validate(load.files, target)
        except ChangedError:
            return
        except ClientError as error:
            report.state, report.error = "failed", escape_surrogates(str(error))
            report.rejected = len(error.rows) if isinstance(error, TooManyErrorsError) else 0
            run.add_load(report)
            self._context.states.save(control.path, FileState(*control.version, "failed"))
        except RemoteError as error:
            raise_if_server_failure(error)
            report.state, report.error = "failed", escape_surrogates(str(error))
            if self._context.unreadable.record_failure(control.path, report.error):
                run.add_load(report)
            return
        else:
            run.hold()
            load.history_entry = run.add_load(report)
            await self._pipeline.deliver(load.files, target, run, load.file_reports)
        self._context.unreadable.clear(control.path)

    async def _resolve(self, load: _Load) -> Target:
        """Reads the control file, fills in `load`, and returns where its records go."""
        report, settings, tables = load.report, self._context.settings, self._loads.tables
        if load.control.file.size > MAX_BYTES:
            raise TooLargeError(f"a control file may hold at most {MAX_BYTES} bytes")
        request = LoadRequest(await load.control.read_all(0), self._loads.api_key.read())
        report.table = request.redacted(ControlKey.TABLE)
        report.upload_filename = request.redacted(ControlKey.FILES)
        report.run_task_job = request.redacted(ControlKey.JOB)
        report.user_name = request.redacted(ControlKey.USER)
        request.check()
        names = {name.lower(): name for name in tables}
        if not (name := names.get(request.values[ControlKey.TABLE].lower())):
            reason = f"is not one of the tables: {', '.join(tables)}"
            raise MalformedError(f"{ControlKey.TABLE} {report.table} {reason}")
        table = tables[name]
        max_errors = request.max_errors(table.max_error_count)
        try:
            named = self._resolver.resolve(request.values[ControlKey.FILES])
            load.files = list(filter(self._is_unread, named))
            await self._resolver.check_links(load.files, self._context.fs)
        except MalformedError as error:
            raise MalformedError(f"{ControlKey.FILES} {report.upload_filename} {error}") from None
        report.files = [escape_surrogates(file.name) for file in load.files]
        sink = self._context.sinks[table.destination or str(settings.destination)]
        return Target(settings, sink, table, max_errors, name, load.control.file.path)

    def _is_unread(self, file: ListedFile) -> bool:
        state = self._context.checkpoints.latest(file.path)
        return not (state and state.covers(file.version) and state.status == "read")

    async def _validate(self, files: Sequence[ListedFile], target: Target) -> None:
        """Reads every row and delivers none. The limit on bad rows is for all the files."""
        bad: list[RejectedRecord] = []
        any_good, reader = False, self._context.reader
        async with self._pipeline.open_all(files, target) as downloads:
            async for file, opening in downloads:
                try:
                    async with aclosing(reader.blocks(await opening, target.rules)) as blocks:
                        async for block in blocks:
                            refused = await self._offload(partial(_refused, file, block, target))
                            target.check_error_count(block.rejected + refused, len(bad))
                            bad += block.rejected + refused
                            count = sum(len(records.numbers) for records in block.groups.values())
                            any_good |= count > len(refused)
                except ClientError as error:
                    error.reason = f"{file.name}: {error.reason}"
                    if isinstance(error, TooManyErrorsError):
                        error.rows = bad + error.rows
                        self._run.add_rejected(error.rows)
                    raise
        if bad and not any_good:  # the header or the table is wrong, so nothing may count as loaded
            self._run.add_rejected(bad)
            all_bad = TooManyErrorsError(bad, 0)
            all_bad.reason = f"every row is bad; {bad[-1].file}: {all_bad.reason}"
            raise all_bad

    def _finish(self, load: _Load) -> None:
        """Saves the control file's state, once the outcome of all its batches is known."""
        report, control, states = load.report, load.control.file, self._context.states
        report.records = sum(file.records for file in load.file_reports)
        report.rejected = sum(file.rejected for file in load.file_reports)
        if failed := [file for file in load.file_reports if file.state == "failed"]:
            report.state, report.error = "failed", f"{failed[0].path}: {failed[0].error}"
            state = FileState(*control.version, "failed")
            # A retry of the control file would send the unconfirmed records again.
            if any((data := states.get(f.path)) and data.is_unconfirmed for f in load.files):
                state = state.as_unconfirmed()
            states.save(control.path, state)
        elif any(map(self._is_unread, load.files)):
            report.state = "interrupted"
        else:
            report.state = "loaded"
            state = FileState(*control.version, "read", self._context.clock.time())
            states.save(control.path, replace(state, fingerprint=load.control.fingerprint))
        self._run.add_load(report, load.history_entry)
        self._run.release(interrupted=self._run.is_poll and report.state == "interrupted")


def _refused(file: ListedFile, block: CheckedBlock, target: Target) -> list[RejectedRecord]:
    """The rows that the destination would leave out."""
    batch = target.batch(block, target.max_errors)
    try:
        target.sink.validate(batch)
    except ClientError as error:
        if not batch.rejects.errors:
            raise refusal(error, file, block) from None
        batch.rejects.errors.append(error)
    return rejected_records(batch.rejects.errors, file, block.locate)
