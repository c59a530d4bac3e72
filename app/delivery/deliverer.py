"""The entry point of delivery: a file in, a result out, with upload slots and retries."""

import asyncio
import math
import posixpath
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from ..backoff import Backoff
from ..errors import (
    Cause,
    ConnectionLostError,
    JournalDownError,
    NotYetError,
    RemoteError,
    SftpostError,
)
from ..journal.destination import DestinationJournal
from ..journal.schema import Presence
from ..tasks import TaskSet
from ..templates import FileInfo
from .health import Health
from .settling import Examiner, Settler
from .upload import DeliveryResult, FileStatus, Upload

Attempt = Callable[[float], Awaitable[None]]
"""One attempt to upload a file. Its argument is how many seconds are left for retries."""
FAIL_FAST_SECS = 10.0
"""After a folder has refused a file, `fail_fast` raises that error for this long."""
_MAX_FAILING_FOLDERS = 4096


class Retrier:
    """Runs up to `slots` attempts at once, and retries each file for `retry_for_secs`.

    While the server does not respond, all files share one deadline. Otherwise each file that
    waits for a slot would start its own `retry_for_secs`, and the last would fail much later.
    """

    def __init__(self, slots: int, retry_for_secs: float, health: Health) -> None:
        self.in_backoff = 0
        """How many files are waiting for their next attempt. They hold no slot."""
        self._slots = asyncio.Semaphore(slots)
        self._stream_slots = slots // 2
        self._retry_for_secs = retry_for_secs
        self._health = health
        self._files = 0
        self._running: dict[Upload, int] = {}
        """The attempts in progress, each with its `farthest_read` at the last failure of any."""
        self._outage_deadline = math.inf
        self._expired_outage: RemoteError | None = None
        """Replaced when an outage reaches its deadline, which fails the files then waiting."""

    async def run_while_arriving(self, upload: Upload, attempt: Attempt) -> None:
        """Like `run`, but does nothing if the body is complete before a slot for streams is free.

        Streams get half of the slots, so that slow clients cannot delay complete files.
        """
        while upload.body.is_arriving and not self._stream_slots:
            await upload.body.wait_for_more()
        if upload.body.is_arriving:
            self._stream_slots -= 1
            try:
                await self.run(upload, attempt)
            finally:
                self._stream_slots += 1

    async def run(self, upload: Upload, attempt: Attempt) -> None:
        """Calls `attempt` until it succeeds, its error is permanent, or the time is up."""
        self._files += 1
        try:
            await self._retry(upload, attempt)
        finally:
            self._files -= 1
            if not self._files:
                self._outage_deadline = math.inf

    async def _retry(self, upload: Upload, attempt: Attempt) -> None:
        now = asyncio.get_running_loop().time
        earlier_outage = self._expired_outage
        deadline = waiting_since = math.inf
        backoff = Backoff(first=0.1, cap=4.0)
        while True:
            async with self._slots:
                if self._expired_outage and self._expired_outage is not earlier_outage:
                    raise self._expired_outage.copy()
                upload.body.raise_if_failed()
                farthest = self._running[upload] = upload.body.farthest_read
                try:
                    await attempt(min(deadline, self._outage_deadline) - now())
                except RemoteError as error:
                    self._health.record_failure(error, upload.path)
                    self._end_outage_if_any_got_further()
                    if upload.body.farthest_read > farthest and error.cause is not Cause.SERVER:
                        deadline = math.inf
                    deadline = min(deadline, now() + self._retry_for_secs)
                    seconds_left = self._seconds_left(error, deadline, now())
                    if error.permanent or seconds_left <= 0:
                        raise
                    self._health.metrics.retries[error.cause].inc()
                except NotYetError as error:
                    waiting_since = min(waiting_since, now())
                    if (seconds_left := waiting_since + error.patience_secs - now()) <= 0:
                        raise
                else:
                    self._outage_deadline = math.inf
                    return
                finally:
                    del self._running[upload]
            self.in_backoff += 1
            try:
                await asyncio.sleep(min(backoff.next_delay(), seconds_left))
            finally:
                self.in_backoff -= 1

    def _end_outage_if_any_got_further(self) -> None:
        """A long upload shows that the last outage has ended, although it has not landed yet."""
        for upload, seen in self._running.items():
            if upload.body.farthest_read > seen:
                self._running[upload], self._outage_deadline = upload.body.farthest_read, math.inf

    def _seconds_left(self, error: RemoteError, deadline: float, now: float) -> float:
        if not isinstance(error, ConnectionLostError):
            self._outage_deadline = math.inf  # a refusal shows that the server responds
            return deadline - now
        self._outage_deadline = min(self._outage_deadline, now + self._retry_for_secs)
        if now < self._outage_deadline - 0.001:
            return min(deadline, self._outage_deadline) - now
        self._outage_deadline, self._expired_outage = math.inf, error.copy()
        return 0


class Uploader(Examiner, Protocol):
    """Puts files in place over one protocol, such as SFTP or HTTP."""

    name_growth: int
    """How many more bytes than usual it appends to a name, as for a control file."""

    def check_file(self, file: FileInfo) -> None:
        """Raises a `ClientError` if no file can have this name and record type. Thread-safe."""

    def fail_fast(self, prefix: str) -> None:
        """Raises if a file under `prefix` is known to fail right now."""

    async def upload(self, upload: Upload, retrier: Retrier) -> None:
        """Makes its attempts through `retrier`. Returns once the file has landed, or raises."""

    def blames_folder(self, upload: Upload, error: RemoteError) -> bool:
        """Whether other files in the folder of `upload` are likely to fail with `error` too."""

    async def delete(self, path: str) -> FileStatus:
        """Tries to delete a file that has landed. Returns `ABSENT`, `COMMITTED` or `UNKNOWN`."""

    async def maintain(self) -> None:
        """Keeps the health up to date while no file is uploaded. Runs until it is cancelled."""


@dataclass
class Deliverer:
    """Adds upload slots, retries, a circuit breaker for folders, and metrics to an `Uploader`."""

    _uploader: Uploader
    health: Health
    journal: DestinationJournal
    parallel_files: int
    retry_for_secs: float

    def __post_init__(self) -> None:
        self.name_growth = self._uploader.name_growth
        self.check_file = self._uploader.check_file
        self.can_reach = partial(self._uploader.can_examine, connect=True)
        self.retrier = Retrier(self.parallel_files, self.retry_for_secs, self.health)
        self._now = asyncio.get_running_loop().time
        self._tasks = TaskSet()
        self._failing: dict[str, tuple[RemoteError, float]] = {}
        """By folder: its last error, and until when to fail fast. A success removes the entry."""

    def start(self) -> None:
        self._tasks.start(self._uploader.maintain())
        self._tasks.start(Settler(self._uploader, self.journal, self.health).run())

    async def stop(self) -> None:
        """Closes the connection. Call it after all calls of `deliver` have ended."""
        await self._tasks.cancel_and_wait()

    def is_failing(self, prefix: str) -> bool:
        """Whether the folder of `prefix` has refused a file, and has taken none since."""
        return bool(self._failing) and posixpath.dirname(prefix) in self._failing

    def fail_fast(self, prefix: str) -> None:
        """Raises the error that a file under `prefix` is known to get right now, if any."""
        if self.is_failing(prefix):
            error, until = self._failing[posixpath.dirname(prefix)]
            if self._now() < until:
                raise error.copy()
        self._uploader.fail_fast(prefix)

    async def deliver(self, upload: Upload) -> DeliveryResult:
        """Returns when the file has landed or its retries have run out.

        If this call is cancelled, `upload.result()` says what is known of the file.
        """
        try:
            await self._uploader.upload(upload, self.retrier)
        except SftpostError as error:
            if isinstance(error, RemoteError) and self._uploader.blames_folder(upload, error):
                self._mark_failing(posixpath.dirname(upload.path), error)
            return upload.result(error)
        finally:
            entry = upload.intent.entry
            if entry.intent.has_landed and entry.state is not Presence.LANDED:
                self.health.record_missing_control_file(entry)
            upload.intent.end(may_have_landed=upload.status is FileStatus.UNKNOWN)
            self.health.metrics.possible_duplicates.inc(upload.resends * (upload.records or 1))
        self._failing.pop(posixpath.dirname(upload.path), None)
        self.health.record_landing(entry)
        return upload.result()

    async def delete(self, file: DeliveryResult) -> FileStatus:
        """Tries once to delete a file whose status is `LANDED`, and returns its new status."""
        assert file.intent
        intent, state = file.intent, file.intent.entry.state
        intent.close(Presence.UNCONFIRMED)  # so it stays if the process is killed meanwhile
        with suppress(JournalDownError):
            await intent.journal.commit()
        status = await self._uploader.delete(file.path)
        if status is not FileStatus.UNKNOWN:
            intent.close(Presence.ABSENT if status is FileStatus.ABSENT else state)
        return status

    def _mark_failing(self, folder: str, error: RemoteError) -> None:
        if folder not in self._failing or self._failing[folder][1] <= self._now():
            self._failing[folder] = error.copy(), self._now() + FAIL_FAST_SECS
        if len(self._failing) > _MAX_FAILING_FOLDERS:
            del self._failing[next(iter(self._failing))]
