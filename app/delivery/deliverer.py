"""The entry point of delivery: a file in, a result out."""

import asyncio
import posixpath

from ..errors import RemoteError, SftpostError
from ..tasks import TaskSet
from .health import Health
from .retry import Retrier
from .uploader import DeliveryResult, FileStatus, Upload, Uploader

FAIL_FAST_SECS = 10.0
"""After a folder has refused a file, `fail_fast` raises that error for this long."""
_MAX_FAILING_FOLDERS = 4096


class Deliverer:
    """Adds upload slots, retries, a circuit breaker for folders, and metrics to an `Uploader`."""

    def __init__(
        self, uploader: Uploader, health: Health, *, parallel_files: int, retry_for_secs: float
    ) -> None:
        self.health = health
        self.name_growth = uploader.name_growth
        self.parallel_files = parallel_files
        self.recent_secs = 0.0
        """A moving average of how long a file takes to land."""
        self._uploader = uploader
        self._retrier = Retrier(parallel_files, retry_for_secs, health)
        self._now = asyncio.get_running_loop().time
        self._tasks = TaskSet()
        self._failing: dict[str, tuple[RemoteError, float]] = {}
        """By folder: its last error, and until when to fail fast. A success removes the entry."""

    @property
    def files_in_backoff(self) -> int:
        return self._retrier.in_backoff

    def start(self) -> None:
        self._tasks.start(self._uploader.maintain())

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
        started, metrics = self._now(), self.health.metrics
        try:
            await self._uploader.upload(upload, self._retrier)
        except SftpostError as error:
            if isinstance(error, RemoteError) and self._uploader.blames_folder(upload, error):
                self._mark_failing(posixpath.dirname(upload.path), error)
            return upload.result(error)
        finally:
            metrics.possible_duplicates.inc(upload.resends * upload.records)
        self._failing.pop(posixpath.dirname(upload.path), None)
        self.recent_secs += (self._now() - started - self.recent_secs) / 4
        self.health.record_landing(upload.records, upload.body.size)
        return upload.result()

    async def delete(self, path: str) -> FileStatus:
        """Tries once to delete a file whose status is `LANDED`, and returns its new status."""
        return await self._uploader.delete(path)

    def _mark_failing(self, folder: str, error: RemoteError) -> None:
        if folder not in self._failing or self._failing[folder][1] <= self._now():
            self._failing[folder] = error.copy(), self._now() + FAIL_FAST_SECS
        if len(self._failing) > _MAX_FAILING_FOLDERS:
            del self._failing[next(iter(self._failing))]
