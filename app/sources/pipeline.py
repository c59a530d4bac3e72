"""Opens files ahead, and has each checked and then sent, in order."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import AsyncGenerator, Awaitable, Collection
from contextlib import aclosing

from msgspec.structs import replace

from ..config.columns import Column, ColumnRules
from ..decoding.base import ReadContext
from ..errors import ClientError, ConnectionLostError, RemoteError, SftpostError
from ..state.file_state import FileState
from ..state.history import ActiveRun
from ..tasks import cancel_and_wait
from .checking import FileCheck, WaitingForIdenticalError
from .context import SourceContext
from .listing import ListedFile
from .reader import WHOLE_BYTES, ChangedError, OpenedFile
from .readings import begin_reading, store_reading
from .remote_calls import raise_if_server_failure
from .sending import BlockSender
from .target import Target

__all__ = ["DownloadFailures", "FilePipeline", "Target"]

_MAX_FAILURES = 3
_PREFETCH_BYTES = 24 * 2**20
_Openings = AsyncGenerator[tuple[ListedFile, Awaitable[OpenedFile]], None]


class DownloadFailures:
    """Reports a refusal at once, and a lost connection or a change only if it is repeated."""

    def __init__(self, context: SourceContext) -> None:
        self._unreadable = context.unreadable
        self._counts: Counter[tuple[ListedFile, int]] = Counter()
        """How many passes in a row failed to download a file, by the offset where they did."""
        self._earlier = self._counts

    def start_pass(self) -> None:
        self._earlier, self._counts = self._counts, Counter()

    def record(self, file: ListedFile, offset: int, error: SftpostError, run: ActiveRun) -> None:
        """Raises `error` if the server has failed, rather than the file."""
        self._counts[file, offset] = count = self._earlier[file, offset] + 1
        cause, repeatedly = str(error), count >= _MAX_FAILURES
        if isinstance(error, ChangedError):
            if not repeatedly:
                return
            cause = f"the server lists {file.path}, but does not give that file when asked for it"
        elif not (repeatedly and isinstance(error, ConnectionLostError)):
            raise_if_server_failure(error)
        if self._unreadable.record_failure(file.path, cause):
            run.add_unusable(file.name, cause)


class FilePipeline:
    """Takes each file, or each load, from the server to the destination."""

    def __init__(self, context: SourceContext) -> None:
        self.context = context
        self._settings = context.settings
        self._reader = context.reader
        self._checkpoints = context.checkpoints
        self.failures = DownloadFailures(context)

    async def deliver(self, files: Collection[ListedFile], target: Target, run: ActiveRun) -> None:
        """Raises if the source's server or the destination fails, but not if one file does."""
        self.failures.start_pass()
        paths = {file.path for file in files}
        async with aclosing(self._open_all(files, target)) as downloads:
            async for file, opening in downloads:
                opened = None
                try:
                    opened = await opening
                    # Skip the file if a batch failed meanwhile, as it must then resume earlier.
                    if self._checkpoints.is_latest(file.path, opened.known):
                        async with BlockSender(self.context, target, opened, run) as sender:
                            await self._check_and_send(file, opened, sender, target)
                        self.context.unreadable.clear(file.path)
                except WaitingForIdenticalError as error:
                    if error.path not in paths:
                        self.failures.record(file, 0, error.as_refusal(), run)
                except (ChangedError, RemoteError) as error:
                    self.failures.record(file, opened.fetched if opened else 0, error, run)

    async def check_load(self, files: Collection[ListedFile], check: FileCheck) -> None:
        """Raises a `ClientError` that names the file, if the load must deliver nothing."""
        async with aclosing(self._open_all(files, check.target)) as downloads:
            async for file, opening in downloads:
                try:
                    await check.add(await opening)
                except ClientError as error:
                    error.reason = f"{file.name}: {error.reason}"
                    raise

    async def deliver_load(self, check: FileCheck, run: ActiveRun) -> None:
        await self._store([checked.opened for checked in check.files if not checked.same_as])
        for checked in check.files:
            if checked.same_as and not await check.delivered_as(checked.opened):
                continue  # the identical file of this load has failed
            async with BlockSender(self.context, check.target, checked.opened, run) as sender:
                check.target.reports.append(sender.report)
                await sender.send(checked.opened, check.blocks(checked), checked.same_as)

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

    async def _open_all(self, files: Collection[ListedFile], target: Target) -> _Openings:
        """Yields each file with the task that opens it, while `parallelFiles` such tasks run."""
        grows, in_flight = self._reader.grows, self._checkpoints.is_in_flight
        if any(in_flight(file.path) and not grows(file.path) for file in files):
            await self._checkpoints.settle()  # its checkpoints would overwrite the new reading's id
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

    async def _open(self, file: ListedFile, target: Target, slots: asyncio.Semaphore) -> OpenedFile:
        columns, originals = self._file_columns(target.rules), target.sink.needs_originals
        context = ReadContext(self._settings, target.default_prefix, columns, originals)
        context.prefix_ignored = None if self._settings.record_prefixes else threading.Event()
        async with slots:
            known, table = self._checkpoints.latest(file.path), target.record_type
            appends = self._checkpoints.unread_appends(file.path)
            opened = await self._reader.open(file, known, context, table, appends)
        begin_reading(opened, target)
        # Otherwise the check has yet to add the fingerprint or the digest to its state.
        is_identified = opened.data is not None and not self._settings.skip_identical
        if not target.control_path and (is_identified or not self._needs_check(opened)):
            await self._store([opened])  # now, so that the files that are opened ahead share a sync
        return opened

    async def _store(self, files: list[OpenedFile]) -> None:
        for opened in files:
            store_reading(opened, self.context)
        await self.context.states.sync()

    def _needs_check(self, opened: OpenedFile) -> bool:
        """A log is delivered as it is read, also once it has been rotated and compressed.

        A file that resumes after an outage is checked again only if it has a signature to verify.
        """
        if opened.is_tailed or opened.is_replay or opened.start.moved_from:
            return False
        return not opened.start.checked or bool(self._settings.decrypt)

    async def _check_and_send(
        self, file: ListedFile, opened: OpenedFile, sender: BlockSender, target: Target
    ) -> None:
        while opened.is_replay:
            await sender.send(opened, self._reader.blocks(opened, target.rules))
            opened = await self._open(file, target, asyncio.Semaphore())
        if not self._needs_check(opened):
            await sender.send(opened, self._reader.blocks(opened, target.rules))
            return
        async with aclosing(FileCheck(self.context, target)) as check:
            checked = await check.add(opened)
            if not (opened.is_stored or checked.same_as):
                await self._store([opened])
            await sender.send(opened, check.blocks(checked), checked.same_as)

    def _file_columns(self, rules: ColumnRules) -> list[Column] | None:
        return [c for c in rules.columns or () if c.field not in self._settings.add_fields] or None
