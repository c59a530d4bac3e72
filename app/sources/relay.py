"""`format: file`: the strategy that hands whole files to a destination, several at once."""

import asyncio
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field

from ..config.source import SourceSettings
from ..errors import RemoteError, RetryableError, SftpostError
from ..receipts import FileSink
from ..state.history import ActiveRun
from ..tasks import TaskSet
from .listing import ListedFile, Listing, split
from .pipeline import FilePipeline
from .reader import WHOLE_BYTES, ChangedError
from .relay_file import FileRelay, Refusals, path_below
from .strategy import ReadStrategy

_LOCAL_COPIES = 2
"""How many files may be in `stateDir` at once: one is made while the other is uploaded."""
_FILES_PER_DOWNLOAD = 8
"""Files that have been downloaded wait for the same syncs and commits, so more are in progress."""


class Relay(ReadStrategy):
    """Reads each file as it appears, and delivers it whole."""

    def __init__(self, settings: SourceSettings, sink: FileSink) -> None:
        super().__init__(settings)
        self._sink = sink

    async def deliver(
        self, triggers: list[ListedFile], listing: Listing, pipeline: FilePipeline, run: ActiveRun
    ) -> None:
        """Returns when each file has landed or failed, or has to be tried again."""
        await _RelayPass(pipeline, self._sink, run).relay_all(triggers, listing)


@dataclass(eq=False)
class _FileJob:
    """A file's place among the others of its pass."""

    relay: FileRelay
    earlier: list["_FileJob"] = field(default_factory=list)
    """The last jobs before it that may have the same name at the destination, or content."""
    is_open: asyncio.Event = field(default_factory=asyncio.Event)
    """Set in the order of the files, also if it could not be opened."""
    has_ended: asyncio.Event = field(default_factory=asyncio.Event)
    """Set after those of `earlier`, also if it failed without waiting for them."""
    lets_later_go: bool = False
    """Whether it and all of `earlier` are finished, so that none can land after a later job."""


class _RelayPass:
    """Starts files in order. It starts no more once the server or the destination has failed."""

    def __init__(self, pipeline: FilePipeline, sink: FileSink, run: ActiveRun) -> None:
        self._context = context = pipeline.context
        self._failures, self._run, self._settings = pipeline.failures, run, context.settings
        self._sink, self._refusals = sink, Refusals(context, run)
        limit = context.settings.parallel_files
        self._max_jobs = limit if limit == 1 else _FILES_PER_DOWNLOAD * limit
        self._downloads, self._streams = asyncio.Semaphore(limit), asyncio.Semaphore(limit)
        self._copies = asyncio.Semaphore(_LOCAL_COPIES)
        self._jobs = self._bytes = 0
        self._job_ended = asyncio.Event()
        self._by_name: dict[object, _FileJob] = {}
        self._by_content: dict[bytes, _FileJob] = {}
        self._begun: dict[bytes, ListedFile] = {}
        """With `skipIdentical`: the files that an earlier pass may have landed, by digest."""
        self._error: SftpostError | None = None

    async def relay_all(self, files: list[ListedFile], listing: Listing) -> None:
        context, tasks, previous = self._context, TaskSet(), None
        globs = [split(pattern) for pattern in self._settings.paths]
        self._failures.start_pass()
        if self._settings.skip_identical:
            self._find_begun(files, listing)
        try:
            for file in _claimed_first(files):
                await self._wait_for_room(file)
                if self._is_stopping:
                    break
                path = path_below(globs, file.name)
                job = _FileJob(FileRelay(context, self._sink, self._run, file, path))
                name = self._sink.order_key(job.relay.path)
                job.earlier += filter(None, [self._by_name.get(name)])
                self._by_name[name] = job
                tasks.start(self._work(job, previous, name))
                previous = job.is_open
            await tasks.wait()
        finally:
            await tasks.cancel_and_wait()
        if self._error:
            raise self._error
        context.checkpoints.raise_if_failed()

    def _find_begun(self, files: list[ListedFile], listing: Listing) -> None:
        """Includes a file that is not in this pass as it was just uploaded again, and must age."""
        context = self._context
        aging = [file for file in listing.files.values() if file.path not in context.unreadable]
        for file in (*aging, *files):
            state = context.states.get(file.path)
            if state and state.content and state.reading and not state.covers(file.version):
                self._begun[state.content] = file

    @property
    def _is_stopping(self) -> bool:
        return bool(self._error) or self._context.checkpoints.has_failed

    async def _wait_for_room(self, file: ListedFile) -> None:
        size, limit = min(file.size, WHOLE_BYTES), self._settings.read_ahead_bytes
        while self._jobs and (self._jobs >= self._max_jobs or self._bytes + size > limit):
            self._job_ended.clear()
            await self._job_ended.wait()
        self._jobs, self._bytes = self._jobs + 1, self._bytes + size

    async def _work(self, job: _FileJob, previous: asyncio.Event | None, name: object) -> None:
        relay = job.relay
        try:
            await self._relay(job, previous)
            job.is_open.set()
            job.lets_later_go = await _wait_for_earlier(job) and relay.is_finished
        finally:
            job.is_open.set()
            job.has_ended.set()
            job.earlier.clear()
            if job.lets_later_go and self._by_name.get(name) is job:
                del self._by_name[name]
            if job.lets_later_go and relay.digest and self._by_content.get(relay.digest) is job:
                del self._by_content[relay.digest]
            self._jobs -= 1
            self._bytes -= min(relay.file.size, WHOLE_BYTES)
            self._job_ended.set()

    async def _relay(self, job: _FileJob, previous: asyncio.Event | None) -> None:
        relay = job.relay
        try:
            async with AsyncExitStack() as stack:
                if relay.needs_copy(WHOLE_BYTES):
                    await stack.enter_async_context(self._copies)
                await stack.enter_async_context(aclosing(relay))
                if await self._open(job, previous):
                    await self._deliver(job)
        except (ChangedError, RemoteError) as error:
            try:
                self._failures.record(relay.file, relay.offset, error, self._run)
            except RemoteError:
                self._error = self._error or error
        except RetryableError as error:  # the state cannot be saved
            self._error = self._error or error
        except Exception as error:  # noqa: BLE001 - one file must not stop the others
            relay.fail(error)

    async def _open(self, job: _FileJob, previous: asyncio.Event | None) -> bool:
        """Returns after the files before it are open. False if the file waits for a later pass."""
        relay = job.relay
        try:
            async with self._downloads:
                if self._is_stopping:
                    return False
                await relay.open()
        except Exception:
            await _wait(previous)
            raise
        await _wait(previous)
        if digest := relay.digest:
            # A later file with this content may have landed, which only its own key can show.
            if digest not in self._by_content and self._begun.get(digest, relay.file) != relay.file:
                return False
            self._begun.pop(digest, None)
            job.earlier += filter(None, [self._by_content.get(digest)])
            self._by_content[digest] = job
        job.is_open.set()
        return True

    async def _deliver(self, job: _FileJob) -> None:
        relay = job.relay
        if not await _wait_for_earlier(job):
            return
        if same_as := relay.digest and self._context.states.contents.find(relay.digest):
            relay.skip(same_as)
        elif relay.file.size > WHOLE_BYTES:
            async with self._streams:
                await self._send(relay)
        else:
            await self._send(relay)

    async def _send(self, relay: FileRelay) -> None:
        if not self._is_stopping:
            await relay.send(self._refusals)


async def _wait(event: asyncio.Event | None) -> None:
    if event:
        await event.wait()


async def _wait_for_earlier(job: _FileJob) -> bool:
    """False if one of them waits for a later pass, so that `job` has to as well."""
    for earlier in job.earlier:
        await earlier.has_ended.wait()
    return all(earlier.lets_later_go for earlier in job.earlier)


def _claimed_first(files: list[ListedFile]) -> list[ListedFile]:
    """A file that `afterRead` has renamed is older than the one that has its name now."""
    paths = {file.path for file in files}
    return sorted(files, key=lambda file: file.path == file.name or file.name not in paths)
