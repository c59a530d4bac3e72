"""Where a destination's files go on the server, and how its folders come to exist."""

import posixpath
import re
from collections.abc import Awaitable, Callable
from typing import Literal, TypeVar

from ... import paths
from ...config.destination import SftpDestination
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ...remote.base import DirEntry, EntryType, RemoteNotFoundError, RemotePermissionError
from ...remote.sftp.session import SftpSession

T = TypeVar("T")

PERMISSION_REMEDY = (
    "Check that the user may create files and folders in directory and rename files there"
)
_STAGING_REMEDY = "Check that the user may create and rename files in tempDirectory"
_NO_FOLDERS_REMEDY = 'If the account may not make folders, set prefix: ""'
_POSIX_RENAME_TRIES = 3
"""If it has never worked, posix-rename is given up after this many refusals or lost connections."""
_ANOTHER_ROOT = re.compile(r"~|[A-Za-z]:")
"""At the start of a path, ProFTPD reads `~name` as that user's home, and Windows `C:` as a disk."""


class RemoteDirectory:
    """Paths are relative to `directory`, unless `tempDirectory` makes them absolute."""

    def __init__(self, settings: SftpDestination) -> None:
        self.settings = settings
        self.has_renamed = False
        self._posix_rename_works = False
        self._posix_rename_refusals = 0
        self._lost_in_posix_rename: set[SftpSession] = set()
        home_relative = settings.directory == "~" or settings.directory.startswith("~/")
        self._directory = settings.directory[2:] if home_relative else settings.directory

    @property
    def rename_remedy(self) -> str:
        if self.settings.temp_directory:
            return (
                "Check that tempDirectory is on the same disk as directory. If the server cannot "
                "rename, remove tempDirectory and set rename: false"
            )
        return "If the server cannot rename, set rename: false"

    def remote(self, path: str) -> str:
        if not self._directory and _ANOTHER_ROOT.match(path):
            return f"./{path}"
        return posixpath.join(self._directory, path)

    def temporary(self, path: str) -> str:
        folder, name = posixpath.split(path)
        return posixpath.join(self.settings.temp_directory or folder, paths.temporary_name(name))

    async def in_folder(
        self, session: SftpSession, path: str, action: Callable[[], Awaitable[T]]
    ) -> T:
        """Does `action` on `path`. If that is refused, makes its folders and does it again."""
        folder = "" if path.startswith("/") else posixpath.dirname(path)
        try:
            return await action()
        except RemoteError as error:
            if isinstance(error, ConnectionLostError) or not folder:
                raise
        refusals = await self._make_folders(session, folder)
        try:
            return await action()
        except RemoteNotFoundError:
            if not refusals:
                raise
        raise await self._why_no_folder(session, refusals)

    async def rename(self, session: SftpSession, old: str, new: str, *, is_random: bool) -> None:
        """Gives a random name by posix-rename where the server grants it, and others by rename.

        OpenSSH does a plain rename by link and unlink, so a partner's inotify watcher sees no move.
        But posix-rename replaces a file that exists, so it is safe only for a name nobody else has.
        """
        old, new = self.remote(old), self.remote(new)
        failures = self._posix_rename_refusals + len(self._lost_in_posix_rename)
        if is_random and (self._posix_rename_works or failures < _POSIX_RENAME_TRIES):
            try:
                await session.posix_rename(old, new)
            except RemoteError as error:
                if isinstance(error, ConnectionLostError) and not self._posix_rename_works:
                    self._lost_in_posix_rename.add(session)
                if isinstance(error, ConnectionLostError) or self._posix_rename_works:
                    raise
            else:
                self._posix_rename_works = True
                return
        await session.rename(old, new)
        self._posix_rename_refusals += is_random

    async def exists(self, session: SftpSession, path: str) -> bool | None:
        """None if the server will not say."""
        entry = await self.examine(session, path)
        return None if entry is None else bool(entry)

    async def examine(self, session: SftpSession, path: str) -> DirEntry | Literal[False] | None:
        """False if there is no such file, and None if the server will not say."""
        folder, name = posixpath.split(self.remote(path))

        async def by_stat() -> DirEntry | Literal[False]:
            return await session.stat(self.remote(path))

        async def by_listing() -> DirEntry | Literal[False]:
            found = [entry async for entry in session.list(folder) if entry.name == name]
            return found[0] if found else False

        for look in (by_stat, by_listing):
            try:
                return await look()
            except RemoteNotFoundError:
                return False
            except RemoteError as error:
                if isinstance(error, ConnectionLostError):
                    raise
        return None

    async def try_remove(self, session: SftpSession, path: str) -> bool:
        """Whether we removed the file. One that is missing may have been collected."""
        try:
            await session.remove(self.remote(path))
        except RemoteError:
            return False
        return True

    def with_remedy(self, error: RemoteError, path: str) -> RemoteError:
        if isinstance(error, RemoteNotFoundError):
            setting = "tempDirectory" if path.startswith("/") else "directory"
            folder = posixpath.dirname(path) if path.startswith("/") else self._directory
            return error.with_hint(f"Create {setting} on the server: {folder}")
        if isinstance(error, RemotePermissionError):
            staged = self.settings.temp_directory and paths.is_temporary_name(
                posixpath.basename(path)
            )
            return error.with_hint(_STAGING_REMEDY if staged else PERMISSION_REMEDY)
        return error

    def with_write_remedy(self, error: RemoteError, path: str) -> RemoteError:
        if error.cause is Cause.SERVER:
            return error.with_hint("Check the server's free space and quota")
        return self.with_remedy(error, path)

    def with_folder_remedy(self, error: RemoteError, path: str) -> RemoteError:
        """For a refusal to make the folder `path`."""
        if _is_within(self.settings.temp_directory, path):
            return error.with_hint("Create tempDirectory on the server")
        control = self.settings.control_file
        if control and _is_within(control.directory, path):
            return error.with_hint("Create controlFile.directory on the server, or correct it")
        return self.with_remedy(error, path).with_hint(_NO_FOLDERS_REMEDY)

    async def raise_if_a_file(self, session: SftpSession, folder: str) -> None:
        try:
            kind = (await session.stat(self.remote(folder))).type
        except RemoteError as error:
            if isinstance(error, ConnectionLostError):
                raise
            return
        if kind is EntryType.FILE:
            message = f"{self.remote(folder)} is a file, where the prefix needs a folder"
            raise ServerRefusalError(message, Cause.SERVER, permanent=True)

    async def _make_folders(self, session: SftpSession, folder: str) -> dict[str, RemoteError]:
        """Gives the refusals since the last folder made. Most only mean that the folder exists."""
        refusals: dict[str, RemoteError] = {}
        path = ""
        for part in folder.split("/"):
            path = posixpath.join(path, part)
            try:
                await session.make_folder(self.remote(path))
                refusals.clear()
            except RemoteError as error:
                if isinstance(error, ConnectionLostError):
                    raise
                if isinstance(error, RemoteNotFoundError):
                    return refusals
                refusals[path] = error
        return refusals

    async def _why_no_folder(
        self, session: SftpSession, refusals: dict[str, RemoteError]
    ) -> RemoteError:
        path, refusal = refusals.popitem()
        await self.raise_if_a_file(session, path)
        return self.with_folder_remedy(refusal, path)


def _is_within(folder: str | None, ancestor: str) -> bool:
    return folder is not None and f"{folder}/".startswith(f"{ancestor}/")
