"""The base of sessions whose calls block, and may never return."""

import asyncio
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from ..errors import Cause, ConnectionLostError, RemoteError
from .sftp.watchdog import CallObserver
from .upload_session import UploadSession, describe

T = TypeVar("T")
_Job = tuple[Callable[[], Any], asyncio.Future[Any] | None]

_IDLE_SECS = 5.0
_PROBE_SECS = 60.0


class OwnThreads:
    """Up to `limit` threads for one destination, over all its sessions.

    They are daemons, as Python would wait at exit for a `ThreadPoolExecutor` on a hung mount.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._changed = threading.Condition(threading.Lock())
        self._jobs: deque[_Job] = deque()
        self._threads = self._idle = 0

    def submit(self, work: Callable[[], Any], future: asyncio.Future[Any] | None = None) -> None:
        """`future` gets the outcome. If it is done before a thread is free, `work` never runs."""
        with self._changed:
            if len(self._jobs) > self.limit:
                self._jobs = deque(job for job in self._jobs if not (job[1] and job[1].done()))
            self._jobs.append((work, future))
            self._changed.notify()
            if len(self._jobs) <= self._idle or self._threads == self.limit:
                return
            self._threads += 1
        threading.Thread(target=self._serve, name="storage", daemon=True).start()

    def _serve(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._changed:
            self._idle += 1
            self._changed.wait_for(lambda: self._jobs, _IDLE_SECS)
            self._idle -= 1
            if not self._jobs:
                self._threads -= 1
                return False
            work, future = self._jobs.popleft()
        if not (future and future.done()):
            try:
                _report(future, work(), None)
            except BaseException as error:  # noqa: BLE001 - raised where the future is awaited
                _report(future, None, error)
        del work, future  # an error's traceback keeps this frame
        return True


def _report(future: asyncio.Future[Any] | None, result: Any, error: BaseException | None) -> None:
    if future:
        with suppress(RuntimeError):  # the loop has been closed
            future.get_loop().call_soon_threadsafe(_finish, future, result, error)


def _finish(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.done():
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(result)


class ThreadedSession(UploadSession):
    """Runs each call in a thread, with a time limit. Pending calls go on when it is closed."""

    stall_hint: str

    def __init__(self, threads: OwnThreads, stall_after: float, observer: CallObserver) -> None:
        self._threads = threads
        self._stall_after = stall_after
        self._observer = observer
        self._closed = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._lost: RemoteError | None = None

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def close(self) -> None:
        self._closed.set()

    async def wait_closed(self) -> None:
        """Meanwhile it probes once a minute, as no connection breaks to show an outage."""
        while not self.closed:
            with suppress(TimeoutError):
                async with asyncio.timeout(_PROBE_SECS):
                    await self._closed.wait()
            try:
                await self.probe()
            except RemoteError:
                self.close()

    @abstractmethod
    async def probe(self) -> None:
        """Raises unless the folder or bucket can be reached."""

    @abstractmethod
    def convert(self, error: Exception, operation: str, action: str) -> RemoteError | None:
        """Words the error of a call, with `action` first. None if it is a bug."""

    def ends_session(self, error: RemoteError, operation: str) -> bool:
        return error.cause in (Cause.CONNECTION, Cause.STALL)

    def action(self, operation: str, path: str) -> str:
        return describe(operation, path)

    def stall_error(self, action: str) -> RemoteError:
        message = f"{action}: no answer within {self._stall_after:g}s. {self.stall_hint}"
        return ConnectionLostError(message, Cause.STALL)

    async def call(
        self, operation: str, path: str, work: Callable[[], T], extra_secs: float = 0
    ) -> T:
        """`operation` is as in the metrics. It may take `extra_secs` more than `stallAfterSecs`."""
        if self.closed:
            raise self._lost.copy() if self._lost else ConnectionLostError("the session is closed")
        future: asyncio.Future[T] = self._loop.create_future()
        started, limit = self._loop.time(), self._stall_after + extra_secs
        timer = self._loop.call_later(limit, self._time_out, future, operation, path)
        try:
            self._threads.submit(work, future)
            result = await future
        except RemoteError as error:
            self._close_if_lost(error, operation)
            raise
        except Exception as error:
            if (converted := self.convert(error, operation, self.action(operation, path))) is None:
                raise
            raise self._close_if_lost(converted, operation) from None
        finally:
            timer.cancel()
            del future, work  # else an error's traceback makes a cycle that holds the bytes
        self._observer.on_response(operation, self._loop.time() - started)
        return result

    def _time_out(self, future: asyncio.Future[Any], operation: str, path: str) -> None:
        _finish(future, None, self.stall_error(self.action(operation, path)))

    def _close_if_lost(self, error: RemoteError, operation: str) -> RemoteError:
        if error.cause is Cause.STALL and not self.closed:
            self._observer.on_stall(operation)
        if self.ends_session(error, operation):
            # It names no file, as the uploads that get it may be those of other clients.
            stall = f"had no answer. {self.stall_hint}"
            reason = stall if error.cause is Cause.STALL else "lost the connection"
            self._lost = ConnectionLostError(f"an earlier call {reason}", error.cause)
            self.close()
        return error
