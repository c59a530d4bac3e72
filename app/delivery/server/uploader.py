"""Delivers files to an SFTP or FTP server, over one session that it keeps open."""

import asyncio
import math
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakValueDictionary

from ...backoff import Backoff
from ...config.destination import AnyServerDestination
from ...errors import Cause, ConnectionLostError, RemoteError, SftpostError, is_unconfirmed
from ...remote.reconnect import ReconnectingSession
from ...remote.upload_session import UploadSession
from ...templates import FileInfo
from ...threads import Offload
from ..deliverer import Retrier
from ..health import Health
from ..upload import FileStatus, Upload
from .atomic_upload import AtomicUpload, UnconfirmedError
from .connect import OpenSession, credentials_hash
from .control_file import ControlFileTemplate, control_file_of
from .direct_upload import DirectUpload
from .directory import RemoteDirectory
from .orphans import Orphans

_MIN_CONNECT_SECS = 2.0
_MAX_RECONNECT_DELAY_SECS = 30.0
_SWEEP_INTERVAL_SECS = 3600.0
_SWEEP_RETRY_SECS = 60.0


@dataclass
class ServerUploader:
    """The `Uploader` for SFTP and FTP. It lands each file, and then any control file."""

    _settings: AnyServerDestination
    _health: Health
    _offload: Offload
    _open_session: OpenSession

    def __post_init__(self) -> None:
        settings, health = self._settings, self._health
        self.name_growth = len(settings.control_file.extension) if settings.control_file else 0
        self._connection = ReconnectingSession(self._connect, partial(credentials_hash, settings))
        self._directory = RemoteDirectory(settings)
        self._orphans = Orphans(self._directory, health)
        self._name_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._connected = asyncio.Event()
        self._next_sweep = math.inf if settings.orphans == "ignore" or not settings.rename else 0.0
        health.sweep = "pending" if self._next_sweep == 0 else "off"

    def check_file(self, file: FileInfo) -> None:
        if self._settings.control_file:
            control_file_of(self._settings.control_file, file)

    def fail_fast(self, prefix: str) -> None:
        self._connection.raise_if_auth_refused()

    async def upload(self, upload: Upload, retrier: Retrier) -> None:
        async with self._lock_name(upload.path, upload.name_is_random):
            if self._settings.control_file is None:
                return await self._land(self._transfer_for(upload), retrier)
            template = ControlFileTemplate(self._settings.control_file, upload)
            async with self._lock_name(template.file.path, upload.name_is_random):
                await self._land(self._transfer_for(upload, template.file.path), retrier)
                control = await template.render(self._offload)
                try:
                    await self._land(self._transfer_for(control, data=upload), retrier)
                finally:
                    upload.resends += control.resends  # a second one can load the data twice
                    if control.status is not FileStatus.ABSENT:
                        upload.status = FileStatus.COMMITTED  # the partner may be loading it

    def blames_folder(self, upload: Upload, error: RemoteError) -> bool:
        # If a client chose the name, the server may have refused the name and not the folder.
        refused = error.cause in (Cause.PERMISSION, Cause.SERVER) and upload.name_is_random
        connected = self._connection.current is not None
        return refused and connected and not isinstance(error, UnconfirmedError)

    async def delete(self, path: str) -> FileStatus:
        if (session := self._connection.current) is None:
            return FileStatus.COMMITTED
        if await self._directory.try_remove(session, path):
            return FileStatus.ABSENT
        return FileStatus.UNKNOWN if session.closed else FileStatus.COMMITTED

    async def maintain(self) -> None:
        """Stays connected, so that `up` is right while idle, and removes orphaned files."""
        now = asyncio.get_running_loop().time
        backoff = Backoff(first=1.5, cap=_MAX_RECONNECT_DELAY_SECS, factor=1.5)
        try:
            while True:
                started = now()
                try:
                    await self._sweep_until_closed(await self._connection.session())
                except RemoteError as error:
                    self._health.record_failure(error)
                if now() - started > _MAX_RECONNECT_DELAY_SECS:
                    backoff.reset()
                delay = backoff.next_delay()
                self._connected.clear()
                with suppress(TimeoutError):  # an upload may reconnect sooner
                    async with asyncio.timeout(0 if self._connection.current else delay):
                        await self._connected.wait()
        finally:
            await self._connection.aclose()

    async def _connect(self) -> UploadSession:
        session = await self._open_session(self._settings, self._health)
        self._health.mark_up()
        self._connected.set()
        return session

    async def _sweep_until_closed(self, session: UploadSession) -> None:
        now = asyncio.get_running_loop().time
        while not session.closed:
            await self._orphans.remove_all(session)
            if now() >= self._next_sweep:
                self._next_sweep = now() + _SWEEP_INTERVAL_SECS
                try:
                    await self._orphans.sweep(session)
                except RemoteError as error:
                    self._health.sweep = f"failed: {error}"
                    # A sweep that stalls delays the uploads too, so it is not retried early.
                    if error.cause is not Cause.STALL:
                        self._next_sweep = now() + _SWEEP_RETRY_SECS
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_SWEEP_INTERVAL_SECS, self._next_sweep - now())):
                    await session.wait_closed()

    def _lock_name(self, path: str, is_random: bool) -> AbstractAsyncContextManager[None]:
        """Uploads to one name run one after the other, so that the second finds the first file."""
        return nullcontext() if is_random else self._name_locks.setdefault(path, asyncio.Lock())

    def _transfer_for(
        self, upload: Upload, control_path: str | None = None, data: Upload | None = None
    ) -> DirectUpload:
        """For a data file, pass its control file's path. For a control file, pass its `data`."""
        where = self._directory, self._orphans
        if not self._settings.rename:
            return DirectUpload(upload, *where, control_path)
        if data is None:
            return AtomicUpload(upload, *where, control_path)
        resend = AtomicUpload(replace(data, status=FileStatus.ABSENT), *where, upload.path)
        return AtomicUpload(upload, *where, None, resend)

    async def _land(self, transfer: DirectUpload, retrier: Retrier) -> None:
        upload = transfer.upload
        try:
            try:
                await retrier.run(upload.path, partial(self._attempt, transfer))
            except SftpostError as error:
                await transfer.clean_up(self._connection.current)
                if not is_unconfirmed(error):
                    self._raise_if_unconfirmed(upload, f"given up after: {error}")
                raise
        except asyncio.CancelledError:  # also during the clean-up above
            await transfer.clean_up(None)
            self._raise_if_unconfirmed(upload, "sftpost shut down before it had the answer")
            raise

    def _raise_if_unconfirmed(self, upload: Upload, reason: str) -> None:
        """With `ifUnconfirmed: fail`, a file that may have landed never gets a retryable error."""
        if upload.status is FileStatus.UNKNOWN and self._settings.if_unconfirmed == "fail":
            error = UnconfirmedError(self._directory, upload.path, reason)
            self._health.record_failure(error, upload.path)
            raise error from None

    async def _attempt(self, transfer: DirectUpload, seconds_left: float) -> None:
        if session := self._connection.current:
            try:
                return await transfer.attempt(session)
            except ConnectionLostError as error:
                # A connection that died while idle does not count as this file's failed attempt.
                if error.cause is not Cause.CONNECTION or transfer.opened:
                    raise
        return await transfer.attempt(await self._session_within(seconds_left))

    async def _session_within(self, seconds: float) -> UploadSession:
        timeout = None if math.isinf(seconds) else max(seconds, _MIN_CONNECT_SECS)
        try:
            async with asyncio.timeout(timeout):
                return await self._connection.session()
        except TimeoutError:
            last = self._health.last_error
            if last and last.cause in (Cause.CONNECTION, Cause.STALL):
                raise ConnectionLostError(last.message, Cause(last.cause)) from None
            message = "no connection within retryForSecs"
            raise ConnectionLostError(message, Cause.CONNECTION) from None
