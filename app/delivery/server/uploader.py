"""Delivers files to a server or a local folder, over one session that it keeps open."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ...backoff import Backoff
from ...config.destination import AnyServerDestination
from ...errors import (
    Cause,
    ConnectionLostError,
    GeneratedNameTakenError,
    JournalDownError,
    NameTakenError,
    RemoteError,
    ServerRefusalError,
    SftpostError,
    SupersededError,
    is_unconfirmed,
)
from ...journal.destination import DestinationJournal
from ...journal.intents import SUPERSEDED, FileIntent
from ...remote.reconnect import ReconnectingSession
from ...remote.upload_session import UploadSession
from ...tasks import cancel_and_wait
from ...templates import FileInfo, NameOrigin
from ..deliverer import Retrier
from ..health import Health
from ..turns import Turn, Turns
from ..upload import FileStatus, Upload
from .atomic_upload import AtomicUpload, UnconfirmedError
from .connect import OpenSession, credentials_hash
from .control_file import ControlFileTemplate
from .direct_upload import DirectUpload
from .directory import RemoteDirectory
from .names import check_name, name_growth
from .orphans import Orphans
from .recovery import Recovery
from .replacement import Replacement, Replacements, ReplacingUpload

_MIN_CONNECT_SECS = 2.0
_MAX_RECONNECT_DELAY_SECS = 30.0
_SWEEP_INTERVAL_SECS = 3600.0
_SWEEP_RETRY_SECS = 60.0


@dataclass
class ServerUploader:
    """The `Uploader` for SFTP, FTP and folders. It lands each file, and then any control file."""

    _settings: AnyServerDestination
    _health: Health
    _journal: DestinationJournal
    _open_session: OpenSession
    directory_class = RemoteDirectory
    orphans_class = Orphans

    def __post_init__(self) -> None:
        settings, health = self._settings, self._health
        self.name_growth = name_growth(settings)
        self._connection = ReconnectingSession(self._connect, partial(credentials_hash, settings))
        self._directory = self.directory_class(settings)
        self._orphans = self.orphans_class(self._directory, health, self._journal)
        self._recovery = Recovery(self._directory, self._orphans, self._land_control_file)
        self._turns = Turns()
        self._replacements = Replacements()
        self._connected = asyncio.Event()
        self._next_sweep = math.inf if settings.orphans == "ignore" or not settings.rename else 0.0
        health.sweep = "pending" if self._next_sweep == 0 else "off"

    def check_file(self, file: FileInfo) -> None:
        check_name(self._settings, file)

    def fail_fast(self, prefix: str) -> None:
        self._connection.raise_if_auth_refused()

    async def upload(self, upload: Upload, retrier: Retrier) -> None:
        settings = self._settings.control_file
        control = ControlFileTemplate(settings, upload.file) if settings else None
        files = [upload.file, control.file] if control else [upload.file]
        names = {file.path for file in files if file.origin is not NameOrigin.RANDOM}
        upload.intent.entry.intent.control_path = control.file.path if control else None
        replacement = None
        if self._settings.replaces and upload.may_replace and names:
            upload.intent.take_turn()
            replacement = Replacement(self._directory, self._orphans, names)
        turn = self._turns.join(names, lambda: upload.body.is_arriving)
        try:
            try:
                await self._land_both(upload, control, turn, replacement, retrier)
            finally:
                if replacement:
                    replacement.status = upload.status
                    if upload.status is FileStatus.COMMITTED:
                        self._orphans.mark_replaced(names)
                    await self._replacements.end(replacement, self._session_to_clean_up())
        except NameTakenError as error:
            if upload.file.origin is NameOrigin.CLIENT:
                raise
            refusal = ServerRefusalError(str(error), Cause.SERVER)
            self._health.record_failure(refusal, upload.path)
            raise GeneratedNameTakenError(f"{error}; retry when its name is free") from None
        finally:
            self._turns.leave(turn, None if upload.status is FileStatus.ABSENT else upload.path)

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

    async def can_examine(self, *, connect: bool) -> bool:
        if connect:  # `maintain` may wait 30 s before it tries again
            with suppress(RemoteError):
                await self._connection.session()
        return self._connection.current is not None

    async def settle(self, intent: FileIntent) -> None:
        await self._recovery.settle(await self._connection.session(), intent)

    async def maintain(self) -> None:
        """Stays connected, so that `up` is right while idle, and removes orphaned files."""
        now = asyncio.get_running_loop().time
        backoff = Backoff(first=1.5, cap=_MAX_RECONNECT_DELAY_SECS, factor=1.5)
        settling = asyncio.create_task(self._replacements.keep_settling(self._connection))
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
            await cancel_and_wait([settling])
            await self._connection.aclose()

    async def _connect(self) -> UploadSession:
        session = await self._open_session(self._settings, self._health)
        self._health.mark_up()
        self._connected.set()
        return session

    async def _sweep_until_closed(self, session: UploadSession) -> None:
        now = asyncio.get_running_loop().time
        while not session.closed:
            await self._replacements.settle(session)
            await self._orphans.remove_all(session)
            if now() >= self._next_sweep:
                self._next_sweep = now() + _SWEEP_INTERVAL_SECS
                try:
                    await self._orphans.sweep(session)
                except (RemoteError, JournalDownError) as error:
                    self._health.sweep = f"failed: {error}"
                    # A sweep that stalls delays the uploads too, so it is not retried early.
                    if error.cause is not Cause.STALL:
                        self._next_sweep = now() + _SWEEP_RETRY_SECS
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_SWEEP_INTERVAL_SECS, self._next_sweep - now())):
                    await session.wait_closed()

    def _session_to_clean_up(self) -> UploadSession | None:
        """None for a cancelled task, which must not wait for the server."""
        task = asyncio.current_task()
        return None if task and task.cancelling() else self._connection.current

    async def _land_both(
        self,
        upload: Upload,
        control: ControlFileTemplate | None,
        turn: Turn,
        replacement: Replacement | None,
        retrier: Retrier,
    ) -> None:
        may_be_taken = control and control.file.path in turn.names
        control_path = control.file.path if control and may_be_taken else None
        transfer = partial(self._transfer_for, replacement)
        await self._land(transfer(upload, control_path), retrier, turn)
        if control:
            file = control.upload(upload.intent)
            resend = transfer(replace(upload, status=FileStatus.ABSENT), control_path)
            try:
                await self._land(transfer(file, None, resend), retrier)
            finally:
                upload.resends += file.resends  # a second one can load the data twice
                if file.status is not FileStatus.ABSENT:
                    upload.status = FileStatus.COMMITTED  # the partner may be loading it

    async def _land_control_file(self, session: UploadSession, upload: Upload) -> None:
        """One attempt, for a data file that an earlier upload has landed."""
        replacement = None
        if upload.intent.entry.turn:
            replacement = Replacement(self._directory, self._orphans, {upload.path})
        transfer = self._transfer_for(replacement, upload, None)
        try:
            await transfer.attempt(session)
        except SftpostError:
            await transfer.clean_up(self._connection.current)
            raise

    def _transfer_for(
        self,
        replacement: Replacement | None,
        upload: Upload,
        control_path: str | None,
        data_resend: DirectUpload | None = None,
    ) -> DirectUpload:
        """For a data file, pass its control file's path. For a control file, pass `data_resend`."""
        common = upload, self._directory, self._orphans, control_path
        if not self._settings.rename:
            direct = DirectUpload(*common)
            direct.replaces = replacement is not None
            return direct
        if replacement is None:
            return AtomicUpload(*common, data_resend)
        earlier = self._replacements
        return ReplacingUpload(*common, data_resend, replacement=replacement, earlier=earlier)

    async def _wait_for_body_and_turn(
        self, transfer: DirectUpload, retrier: Retrier, turn: Turn
    ) -> None:
        """Only a temporary file is written meanwhile, as the body may yet be refused."""
        upload = transfer.upload
        if upload.body.is_arriving and isinstance(transfer, AtomicUpload):
            attempt = partial(self._attempt, transfer, transfer.write_early)
            await retrier.run_while_arriving(upload, attempt)
        while upload.body.is_arriving:
            await upload.body.wait_for_more()
        await self._turns.wait(turn)
        if turn.superseded and transfer.replaces:
            raise SupersededError(f"{upload.path}: {SUPERSEDED}")

    async def _land(
        self, transfer: DirectUpload, retrier: Retrier, turn: Turn | None = None
    ) -> None:
        upload = transfer.upload
        try:
            try:
                if turn:
                    await self._wait_for_body_and_turn(transfer, retrier, turn)
                await retrier.run(upload, partial(self._attempt, transfer, transfer.attempt))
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

    async def _attempt(
        self,
        transfer: DirectUpload,
        step: Callable[[UploadSession], Awaitable[None]],
        seconds_left: float,
    ) -> None:
        if session := self._connection.current:
            try:
                return await step(session)
            except ConnectionLostError as error:
                # A connection that died while idle does not count as this file's failed attempt.
                if error.cause is not Cause.CONNECTION or transfer.opened:
                    raise
        return await step(await self._session_within(seconds_left))

    async def _session_within(self, seconds: float) -> UploadSession:
        timeout = None if math.isinf(seconds) else max(seconds, _MIN_CONNECT_SECS)
        try:
            async with asyncio.timeout(timeout):
                return await self._connection.session()
        except TimeoutError:
            last = self._health.shared_error
            if last and last.cause in (Cause.CONNECTION, Cause.STALL):
                raise ConnectionLostError(last.message, Cause(last.cause)) from None
            message = "no connection within retryForSecs"
            raise ConnectionLostError(message, Cause.CONNECTION) from None
