"""Loads: a control file names data files, which are validated whole and then delivered."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from ..config.source import ControlFiles, SourceSettings
from ..errors import ClientError, MalformedError, RemoteError, ServerRefusalError, TooLargeError
from ..remote.filesystem import FileSystem
from ..remote.refusals import RemoteNotFoundError
from ..state.file_state import FileState
from ..state.history import ActiveRun, LoadReport, escape_surrogates
from .blocks import encoding_of
from .checking import FileCheck, WaitingForIdenticalError
from .discovery import Discovery
from .listing import Glob, ListedFile, Listing, components, is_within, split
from .load_request import ControlKey, LoadRequest
from .pipeline import FilePipeline
from .reader import ChangedError, Download
from .remote_calls import raise_if_server_failure
from .strategy import ReadStrategy
from .target import Target, TooManyErrorsError

_MAX_BYTES = 2**16
_CONTROL_FILE_AGE_SECS = 2.0
"""A control file is written in an instant, but a partly written one could name other files."""


def _is_control_file(path: str) -> bool:
    return path.lower().endswith(".ctl")


class DataFileResolver:
    """Looks names up among the data files of one listing. A control file can name nothing else."""

    def __init__(self, settings: SourceSettings, listing: Listing, files: list[ListedFile]) -> None:
        self._roots = [split(pattern)[0] for pattern in settings.paths]
        self._listing = listing
        self._by_name: defaultdict[str, list[ListedFile]] = defaultdict(list)
        self._by_short_name: defaultdict[str, list[ListedFile]] = defaultdict(list)
        """Senders may leave out a file's folder, or its `.gz`."""
        for file in files:
            name, base = file.name, posixpath.basename(file.name)
            relative = [name[len(r) :].lstrip("/") for r in self._roots if is_within(name, r)]
            for spelling in {name, *(path or base for path in relative)}:
                self._by_name[spelling].append(file)
            for spelling in {base, encoding_of(base, settings).inner_name}:
                self._by_short_name[spelling].append(file)

    def resolve(self, name: str) -> list[ListedFile]:
        """`name` is a path or a glob: absolute, or relative to the fixed part of one of `paths`."""
        parts = components(name)
        if ".." in parts or (name[0] == "/" and not any(is_within(name, r) for r in self._roots)):
            raise MalformedError("reaches outside the source's paths")
        plain = "/" * (name[0] == "/") + "/".join(parts)
        glob, unreadable = Glob(parts), self._listing.unreadable
        if plain not in self._by_name:  # the name may match files that were not listed too
            hiding = (path for path in unreadable if self._may_hide(path, glob, name))
            for path in [*self._listing.truncated, *hiding]:
                raise ServerRefusalError(unreadable[path])
        files = self._by_name.get(plain) or [
            file
            for spelling, files in self._by_name.items()
            if (spelling[0] == "/") == (name[0] == "/") and glob.matches(spelling)
            # `sales*` must not take all that is in a folder `sales_old`.
            if "**" in parts or spelling.count("/") == plain.count("/")
            for file in files
        ]
        if not files:
            files = self._by_short_name[plain]
            if not files and unreadable:  # a name without its folder may mean a file anywhere
                raise ServerRefusalError(next(iter(unreadable.values())))
            if len(files) != 1:
                ambiguous = f"could mean any of {len(files)} files; give its folder and ending"
                raise MalformedError(ambiguous if files else "matches no file")
        return sorted(set(files))

    def _may_hide(self, path: str, glob: Glob, name: str) -> bool:
        """Whether `glob` can match `path`, or something below it."""
        relative = [path[len(root) :] for root in self._roots if is_within(path, root)]
        return any(map(glob.state_at, [path] if name[0] == "/" else relative))

    async def check_links(self, files: Iterable[ListedFile], fs: FileSystem) -> None:
        for file in files:
            root = next((r for r in self._roots if is_within(file.path, r)), self._roots[-1])
            try:
                real_path, real_root = await fs.real_path(file.path), await fs.real_path(root)
            except RemoteNotFoundError:
                raise ChangedError from None
            if file.path in self._listing.outside or not is_within(real_path, real_root):
                raise MalformedError("reaches outside the source's paths, through a link")


class Loads(ReadStrategy):
    """The strategy in which the `.ctl` files of `controlFiles.directory` are the triggers."""

    defers_removal = True  # a load that has not finished still needs its files

    def __init__(self, settings: SourceSettings, loads: ControlFiles) -> None:
        super().__init__(settings)
        days = loads.delete_after_days if settings.after_read == "keep" else 0
        self.minimum_age_secs = min(settings.minimum_age_secs, _CONTROL_FILE_AGE_SECS)
        self.retention_secs = (days or 0.0) * 86400
        self._loads = loads
        self._control_root = split(loads.directory)[0]

    async def list_files(self, fs: FileSystem) -> Listing:
        settings, folder = self._settings, self._loads.directory
        regex, skipped = settings.path_regex, self._skipped_folders
        discovery = partial(Discovery, fs, claims=False, confined=True, exclusions=self._exclusions)

        misplaced = []

        def is_data(path: str) -> object:
            if _is_control_file(path) and not is_within(path, self._control_root):
                misplaced.append(path)
            return not _is_control_file(path) and (not regex or regex.search(path))

        # List control files first. The files that they name arrived earlier, so none is missed.
        controls = await discovery(_is_control_file).list_files([f"{folder}/*"], skipped)
        if self._control_root not in (split(pattern)[0] for pattern in settings.paths):
            skipped = [*skipped, folder]
        listing = await discovery(is_data).list_files(settings.paths, skipped)
        listing.misplaced = misplaced
        listing.files |= controls.files
        listing.unreadable |= controls.unreadable
        listing.missing += controls.missing
        listing.outside |= controls.outside
        return listing

    def triggers(self, listing: Listing) -> list[ListedFile]:
        return [file for file in listing.files.values() if _is_control_file(file.path)]

    def data_files(self, listing: Listing) -> list[ListedFile]:
        return [file for file in listing.files.values() if not _is_control_file(file.path)]

    def may_be_empty(self, listing: Listing) -> bool:
        """Having nothing to load is normal, and a sender makes the control folder on first use."""
        return self._settings.allow_empty or set(listing.missing) <= {self._control_root}

    async def deliver(
        self, triggers: list[ListedFile], listing: Listing, pipeline: FilePipeline, run: ActiveRun
    ) -> None:
        """Returns when each load has landed or failed, or has to be tried again."""
        resolver = DataFileResolver(self._settings, listing, self.data_files(listing))
        checkpoints = pipeline.context.checkpoints
        loads = [_Load(file, self._loads, listing, pipeline, run) for file in triggers]
        try:
            for load in loads:
                await load.start(resolver)
            await checkpoints.settle()
        finally:
            for load in loads:
                if load.history_entry is not None:  # 0 if the database could not be written
                    checkpoints.when_idle(load.finish)


@dataclass
class _Load:
    """The load of one control file."""

    control: ListedFile
    settings: ControlFiles
    listing: Listing
    pipeline: FilePipeline
    run: ActiveRun
    history_entry: int | None = None
    """Set when delivery starts. `finish` must then be called."""

    def __post_init__(self) -> None:
        self._context = self.pipeline.context
        self._download = Download(self._context.fs, self.control)
        self._report = LoadReport(escape_surrogates(self.control.name))
        self._files: list[ListedFile] = []
        """The data files that the control file names, and that have not been read."""
        self._in_flight: list[ListedFile] = []
        """Those that an earlier load or pass has submitted, and which may yet fail."""

    async def start(self, resolver: DataFileResolver) -> None:
        report, control, run = self._report, self.control, self.run
        async with AsyncExitStack() as stack:
            try:
                self._target = await self._resolve(resolver)
                check = await self._checked(stack)
                run.hold()
                self.history_entry = run.add_load(report)
                await self.pipeline.deliver_load(check, run)
            except ChangedError:
                return
            except ClientError as error:
                report.state, report.error = "failed", escape_surrogates(str(error))
                run.add_load(report)
                self._context.states.save(control.path, FileState(*control.version, "failed"))
            except RemoteError as error:
                raise_if_server_failure(error)
                cause = escape_surrogates(str(error))
                if self._context.unreadable.record_failure(control.path, cause):
                    run.add_load(replace(report, state="failed", error=cause))
                return
        self._context.unreadable.clear(control.path)

    async def _resolve(self, resolver: DataFileResolver) -> Target:
        """Reads the control file, fills in the report and `_files`, and returns the target."""
        report, source, tables = self._report, self._context.settings, self.settings.tables
        if self.control.size > _MAX_BYTES:
            raise TooLargeError(f"a control file may hold at most {_MAX_BYTES} bytes")
        request = LoadRequest(await self._download.read_all(0), self.settings.api_key.read())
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
            named = resolver.resolve(request.values[ControlKey.FILES])
            self._files = list(filter(self._is_unread, named))
            is_in_flight = self._context.checkpoints.is_in_flight
            self._in_flight = [file for file in named if is_in_flight(file.path)]
            await resolver.check_links(self._files, self._context.fs)
        except MalformedError as error:
            raise MalformedError(f"{ControlKey.FILES} {report.upload_filename} {error}") from None
        if source.skip_identical:  # a file that may be partly delivered goes before its copies
            self._files.sort(key=lambda file: not self._has_reading(file))
        report.files = [escape_surrogates(file.name) for file in self._files]
        sink = self._context.sinks[table.destination or str(source.destination)]
        return Target(source, sink, table, max_errors, name, self.control.path)

    def _is_unread(self, file: ListedFile) -> bool:
        state = self._context.checkpoints.latest(file.path)
        return not (state and state.covers(file.version) and state.status == "read")

    def _has_reading(self, file: ListedFile) -> bool:
        return bool((state := self._context.states.get(file.path)) and state.reading)

    async def _checked(self, stack: AsyncExitStack) -> FileCheck:
        """With `skipIdentical`, it adds a partly delivered file of which the load names a copy.

        That file's own control file may be gone, and only its keys show what has landed.
        """
        while True:
            check = await stack.enter_async_context(
                aclosing(FileCheck(self._context, self._target))
            )
            try:
                await self._check(check)
            except WaitingForIdenticalError as error:
                await check.aclose()
                self._add_original(error)
            else:
                return check

    def _add_original(self, error: WaitingForIdenticalError) -> None:
        states, file = self._context.states, self.listing.files.get(error.path)
        if not (file and (state := states.get(file.path))):
            raise error.as_refusal()
        if state.version != file.version or file in self._files:  # it has other content now
            states.save(file.path, structs.replace(state, content=None))
        else:
            self._files.insert(0, file)
            self._report.files.insert(0, escape_surrogates(file.name))

    async def _check(self, check: FileCheck) -> None:
        """Reads every row and delivers none. The limit on bad rows is for all the files."""
        try:
            await self.pipeline.check_load(self._files, check)
        except TooManyErrorsError as error:
            error.rows = error.rows if error.rows is check.bad else check.bad + error.rows
            self.run.add_rejected(error.rows)
            counted = min(check.bad_count, check.target.max_errors + 1)
            self._report.rejected = max(counted, len(error.rows))
            raise
        if check.bad and not check.any_good:  # the header or the table is wrong
            self.run.add_rejected(check.bad)
            self._report.rejected = check.bad_count
            all_bad = TooManyErrorsError(check.bad, 0)
            all_bad.reason = f"every row is bad; {check.bad[-1].file}: {all_bad.reason}"
            raise all_bad

    def finish(self) -> None:
        """Saves the control file's state, once the outcome of all its batches is known."""
        report, control, states = self._report, self.control, self._context.states
        report.records = sum(file.records for file in self._target.reports)
        report.rejected = sum(file.rejected for file in self._target.reports)
        if failed := [file for file in self._target.reports if file.state == "failed"]:
            report.state, report.error = "failed", f"{failed[0].path}: {failed[0].error}"
            state = FileState(*control.version, "failed")
            # A retry of the control file would send the unconfirmed records again.
            if any((data := states.get(f.path)) and data.is_unconfirmed for f in self._files):
                state = state.as_unconfirmed()
            states.save(control.path, state)
        elif any(map(self._is_unread, self._files + self._in_flight)):
            report.state = "interrupted"
        else:
            report.state = "loaded"
            now, digest = self._context.clock.time(), self._download.fingerprint
            states.save(control.path, FileState(*control.version, "read", now, fingerprint=digest))
        self.run.add_load(report, self.history_entry)
        self.run.release(interrupted=self.run.is_poll and report.state == "interrupted")
