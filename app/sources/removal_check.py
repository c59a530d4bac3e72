"""Finds out for `sftpost check` whether the server would refuse `afterRead` or `onFailure`.

It creates an empty file of its own beside the partner's files, and deletes or moves that. The file
is hidden and ends in `.tmp`, so no source reads it. No call names one of the partner's files. The
folders that it makes for `moveTo` are removed again.
"""

import posixpath
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from zoneinfo import ZoneInfo

from .. import paths
from ..config.arrivals import MoveTo
from ..config.destination import FtpDestination, FtpsDestination
from ..config.source import FtpSource, FtpsSource, SftpSource
from ..errors import ServerRefusalError, SftpostError
from ..remote.filesystem import make_folders
from ..remote.refusals import RemoteNotFoundError, RemotePermissionError, RemoteUnsupportedError
from ..remote.sftp.session import SftpSession
from ..remote.sftp.watchdog import CallObserver
from ..remote.ssh import connect
from ..remote.upload_session import UploadSession
from .exclusions import folder_at
from .listing import Listing, split

PolledSource = SftpSource | FtpSource | FtpsSource

_MAX_FOLDERS = 10
_NOT_WRITABLE = "'553 Could not create file"  # vsftpd, when the system refuses and not its settings
_FTP_BAN = re.compile(r"550 (Permission denied\.|.*: Operation not permitted)")  # vsftpd; ProFTPD
_HINT = "Have the account's rights checked"


class _UntestableError(SftpostError):
    """The server's answers do not show whether it would refuse."""


async def check_removal(settings: PolledSource, listing: Listing) -> list[str]:
    """Raises if a setting would be refused. Otherwise returns what was found for each."""
    actions: dict[str, object] = {}
    if settings.removes_delivered:
        setting = "deleteAfterDays" if settings.after_read == "keep" else "afterRead"
        actions[setting] = settings.after_read
    if settings.on_failure != "keep":
        actions["onFailure"] = settings.on_failure
    if not actions or not (folders := _folders(listing)):
        return []
    now, results = datetime.now(ZoneInfo(settings.timezone)), []
    async with _session(settings) as session:
        for setting, action in actions.items():
            target = folder_at(action.move_to, now) if isinstance(action, MoveTo) else None
            try:
                async with _removing_new_folders(session, target or ""):
                    for folder in folders:
                        await _try_in(session, folder, target)
                results.append(f"{setting} works")
            except _UntestableError as error:
                results.append(f"{setting} may be refused: {error}")
            except ServerRefusalError as error:
                raise SftpostError(f"{setting} would be refused: {error}. {_HINT}") from None
    return results


def _folders(listing: Listing) -> list[str]:
    """The first folders that hold files now, and those that the other globs start from."""
    folders = [posixpath.dirname(path) for path in listing.files if path not in listing.outside]
    for root, glob in map(split, listing.unmatched):
        if glob.takes_files_at_start:
            folders.append(root)
    return list(dict.fromkeys(folders))[:_MAX_FOLDERS]


@asynccontextmanager
async def _session(settings: PolledSource) -> AsyncIterator[UploadSession]:
    session: UploadSession
    if settings.type == "sftp":
        timeouts = settings.connect_timeout_secs, settings.stall_after_secs
        session = await connect.open_session(settings, *timeouts, CallObserver())
    else:
        from ..remote.ftp.session import FtpSession

        cls = FtpDestination if settings.type == "ftp" else FtpsDestination
        account = {name: value for name, value in settings if name in cls.model_fields}
        account |= {"rename": False, "parallel_files": 1}
        session = await FtpSession(cls.model_construct(**account), CallObserver()).open()
    try:
        yield session
    finally:
        session.close()
        await session.wait_closed()


@asynccontextmanager
async def _removing_new_folders(session: UploadSession, folder: str) -> AsyncIterator[None]:
    """Afterwards removes `folder` and its parents, if they were missing and are empty."""
    missing, folder = [], folder.rstrip("/")
    with suppress(ServerRefusalError):
        while posixpath.basename(folder) not in ("", "..") and not await session.find(folder):
            missing += [] if posixpath.basename(folder) == "." else [folder]
            folder = posixpath.dirname(folder)
    try:
        yield
    finally:
        for path in () if session.closed else missing:
            with suppress(ServerRefusalError):  # list first, as some servers remove a full folder
                if not [entry async for entry in session.list(path)]:
                    await session.remove_folder(path)


async def _try_in(session: UploadSession, folder: str, target: str | None) -> None:
    """Makes a file in `folder`, and moves it to `target` or, without one, deletes it."""
    name = paths.temporary_name("sftpost-check")
    path = posixpath.join(folder, name)
    await _require_deletion(session, path, is_needed=not target)
    await _create(session, path)
    try:
        if target:
            await _move(session, path, moved := posixpath.join(target, name))
            path = moved
    except ServerRefusalError:
        with suppress(ServerRefusalError):
            await session.remove(path)
        raise
    try:
        await session.remove(path)
    except RemoteNotFoundError:
        pass
    except ServerRefusalError as error:
        left = f"The empty test file {path} stays; have it deleted"
        if target:
            raise _UntestableError(f"a move worked, but not this: {error}. {left}") from None
        raise ServerRefusalError(f"{error}. {left}") from None


async def _require_deletion(session: UploadSession, path: str, *, is_needed: bool) -> None:
    """Deletes a file that does not exist, which shows a ban without leaving a file behind."""
    try:
        await session.remove(path)
    except ServerRefusalError as error:
        # An FTP session reports any 550 for a missing file as "not found", so read the reply.
        is_ftp_ban = _FTP_BAN.fullmatch(str(error.__context__))
        if not (is_ftp_ban or isinstance(error, RemotePermissionError | RemoteUnsupportedError)):
            return
        with suppress(RemotePermissionError):  # some servers deny every call on a missing file
            try:
                await session.stat(path)
            except RemoteNotFoundError:
                reason = f"the account may not delete files in {posixpath.dirname(path) or '.'}"
                if is_needed:
                    raise ServerRefusalError(reason) from None
                raise _UntestableError(f"it was not tested, as {reason}") from None


async def _create(session: UploadSession, path: str) -> None:
    async def no_bytes() -> AsyncIterator[bytes]:
        yield b""

    try:
        await session.write_and_close(await session.create(path, exclusive=True), no_bytes(), 1)
    except ServerRefusalError as error:
        with suppress(ServerRefusalError):  # a server may make the file and refuse only the close
            await session.remove(path)
        folder = posixpath.dirname(path) or "."
        if isinstance(error, RemotePermissionError) and _has_unix_rights(session, error):
            raise ServerRefusalError(f"the account may not change the folder {folder}") from None
        reason = f"the account cannot create a test file in {folder}"
        raise _UntestableError(f"{reason}, and on most servers then removes none") from None


def _has_unix_rights(session: UploadSession, error: ServerRefusalError) -> bool:
    """Whether removing a file takes the same right as creating one. Other servers have two."""
    is_openssh = isinstance(session, SftpSession) and "OpenSSH" in session.server_version
    return is_openssh or _NOT_WRITABLE in str(error)


async def _move(session: UploadSession, path: str, target: str) -> None:
    folder = posixpath.dirname(target)
    if not await session.find(folder):
        refusals = await make_folders(session.make_folder, folder)
        if refusals and not await session.find(folder):
            raise refusals.popitem()[1]
    await session.rename(path, target)
