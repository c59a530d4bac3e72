"""Lands files on an SFTP server, over one connection that it keeps up."""

import asyncio
import math
import posixpath
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial
from weakref import WeakValueDictionary

from ...config.destination import SftpDestination
from ...errors import (
    Cause,
    ConnectionLostError,
    RemoteError,
    SftpostError,
    is_unconfirmed,
    remote_error,
)
from ...remote.reconnect import ReconnectingSession
from ...remote.sftp.session import SftpSession
from ...remote.ssh import connect
from ...threads import Offload
from ..health import Health
from ..retry import Retrier
from ..uploader import FileStatus, Upload
from .atomic_upload import AtomicUpload, UnconfirmedError
from .control_file import control_parcel
from .direct_upload import DirectUpload
from .directory import RemoteDirectory
from .orphans import Orphans
from .sweep import sweep

CONNECT_SECS = 30
BAD_FOLDER_SECS = 10.0
SWEEP_EVERY_SECS = 3600.0
LONGEST_RECONNECT_PAUSE = 30.0
_LEAST_CONNECT_PATIENCE = 2.0

Dial = Callable[[], Awaitable[SftpSession]]


def dialler(settings: SftpDestination, health: Health) -> Dial:
    stall = settings.stall_after_secs
    return partial(connect.open_session, settings, min(CONNECT_SECS, stall), stall, health)


class SftpUploader:
    def __init__(
        self, settings: SftpDestination, health: Health, dial: Dial, offload: Offload
    ) -> None:
        self.name_growth = len(settings.control_file.extension) if settings.control_file else 0
        self._settings = settings
        self._health = health
        self._dial = dial
        self._offload = offload
        self._link = ReconnectingSession(self._connect, partial(connect.credentials_hash, settings))
        self._site = RemoteDirectory(settings)
        self._orphans = Orphans(self._site, health)
        self._retrier = Retrier(settings.parallel_files, settings.retry_for_secs, health)
        self._bad_folders: dict[str, RemoteError] = {}
        self._names_in_use: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._connected = asyncio.Event()
        self._sweep_at = math.inf if settings.orphans == "ignore" or not settings.rename else 0.0
        health.sweep = "pending" if self._sweep_at == 0 else "off"

    def raise_if_hopeless(self, prefix: str) -> None:
        if self._bad_folders and (error := self._bad_folders.get(posixpath.dirname(prefix))):
            raise error.copy()
        self._link.raise_if_auth_refused()

    async def land(self, parcel: Upload) -> None:
        async with self._turn_at_name(parcel):
            try:
                await self._land_with_control_file(parcel)
            except UnconfirmedError:
                raise
            except RemoteError as error:
                # A caller's own name may be what was refused, which says nothing of its folder.
                refused = error.cause in (Cause.PERMISSION, Cause.SERVER) and not parcel.named
                if refused and self._link.current:
                    self._remember_bad_folder(parcel.path, error)
                raise
            finally:
                self._health.metrics.possible_duplicates.inc(
                    parcel.resends * parcel.content.records
                )
        self._health.trust(parcel.path)

    async def delete(self, path: str) -> bool | None:
        if (session := self._link.current) is None:
            return False
        return await self._site.try_remove(session, path) or (None if session.closed else False)

    async def run(self) -> None:
        """Stays connected, so that `up` is true while idle, and tidies up on each connection."""
        loop = asyncio.get_running_loop()
        pause = 1.0
        try:
            while True:
                started = loop.time()
                try:
                    await self._tend(await self._link.session())
                except RemoteError as error:
                    self._health.failed(error)
                lasted = loop.time() - started > LONGEST_RECONNECT_PAUSE
                pause = 1.0 if lasted else min(1.5 * pause, LONGEST_RECONNECT_PAUSE)
                self._connected.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(0 if self._link.current else pause):
                        await self._connected.wait()
        finally:
            await self._link.aclose()

    async def _connect(self) -> SftpSession:
        session = await self._dial()
        self._health.reached()
        self._connected.set()
        return session

    async def _tend(self, session: SftpSession) -> None:
        loop = asyncio.get_running_loop()
        while not session.closed:
            await self._orphans.remove_all(session)
            if loop.time() >= self._sweep_at:
                self._sweep_at = loop.time() + SWEEP_EVERY_SECS
                try:
                    await sweep(session, self._site, self._orphans, self._health)
                except RemoteError as error:
                    self._health.sweep = f"failed: {error}"
                    if error.cause is not Cause.STALL:  # a stall holds up the landings too
                        self._sweep_at = loop.time() + SWEEP_EVERY_SECS / 60
            with suppress(TimeoutError):
                async with asyncio.timeout(min(SWEEP_EVERY_SECS, self._sweep_at - loop.time())):
                    await session.wait_closed()

    async def _land_with_control_file(self, parcel: Upload) -> None:
        if self._settings.control_file is None:
            await self._land_one(parcel)
            return
        control = await self._offload(partial(control_parcel, self._settings.control_file, parcel))
        parcel.control_path = control.path
        async with self._turn_at_name(control):
            await self._land_one(parcel)
            try:
                await self._land_one(control, data_file=parcel)
            finally:
                parcel.resends += control.resends  # a second trigger can load the data twice
                if control.fate is not FileStatus.ABSENT:
                    parcel.fate = FileStatus.COMMITTED  # the partner may already be loading it

    def _turn_at_name(self, parcel: Upload) -> AbstractAsyncContextManager[None]:
        """Two files with one name take turns, so that the second finds the first."""
        if not parcel.named:
            return nullcontext()
        return self._names_in_use.setdefault(parcel.path, asyncio.Lock())

    async def _land_one(self, parcel: Upload, data_file: Upload | None = None) -> None:
        if self._settings.rename:
            landing: DirectUpload = AtomicUpload(parcel, self._site, self._orphans, data_file)
        else:
            landing = DirectUpload(parcel, self._site, self._orphans)
        try:
            await self._retrier.run(parcel.path, partial(self._attempt, landing))
        except SftpostError as error:
            await landing.give_up(self._link.current)
            if not is_unconfirmed(error):
                self._raise_if_left_to_a_person(parcel, f"given up after: {error}")
            raise
        except asyncio.CancelledError:
            await landing.give_up(None)
            self._raise_if_left_to_a_person(parcel, "sftpost shut down before it had the answer")
            raise

    def _raise_if_left_to_a_person(self, parcel: Upload, reason: str) -> None:
        """With `ifUnconfirmed: fail`, no error invites a retry of a file that may have landed."""
        if parcel.fate is FileStatus.UNKNOWN and self._settings.if_unconfirmed == "fail":
            error = UnconfirmedError(self._site, parcel.path, reason)
            self._health.failed(error, parcel.path)
            raise error from None

    async def _attempt(self, landing: DirectUpload, time_left: float) -> None:
        if session := self._link.current:
            try:
                return await landing.attempt(session)
            except RemoteError as error:
                # A connection that died while idle is not this file's failure.
                if error.cause is not Cause.CONNECTION or landing.opened:
                    raise
        return await landing.attempt(await self._session_within(time_left))

    async def _session_within(self, seconds: float) -> SftpSession:
        patience = None if math.isinf(seconds) else max(seconds, _LEAST_CONNECT_PATIENCE)
        try:
            async with asyncio.timeout(patience):
                return await self._link.session()
        except TimeoutError:
            last = self._health.last_error
            if last and last.cause in (Cause.CONNECTION, Cause.STALL):
                raise remote_error(last.message, last.cause) from None
            raise ConnectionLostError(
                "no connection within retryForSecs", Cause.CONNECTION
            ) from None

    def _remember_bad_folder(self, path: str, error: RemoteError) -> None:
        self._health.doubt(path)
        folder = posixpath.dirname(path)
        if folder not in self._bad_folders:
            self._bad_folders[folder] = error.copy()
            asyncio.get_running_loop().call_later(BAD_FOLDER_SECS, self._bad_folders.pop, folder)
