"""`sftpost check` for a server: tries an upload's steps without delivering a file."""

import posixpath
from contextlib import closing, suppress
from itertools import takewhile

from ... import paths
from ...config.destination import AnyServerDestination
from ...errors import Cause, RemoteError, ServerRefusalError
from ...remote.refusals import RemoteNotFoundError
from ...remote.sftp.watchdog import CallObserver
from ...remote.upload_session import UploadHandle, UploadSession
from ..upload import MemoryBody
from .connect import open_session
from .directory import RemoteDirectory
from .hints import TEMPORARY_FILE_TAKEN

_NAME = "sftpost-check"
_BODY = MemoryBody([b"A test by sftpost check. It is safe to delete.\n"])


async def check_server(settings: AnyServerDestination) -> str:
    """Says what worked, or raises a `RemoteError` with a hint."""
    with closing(await open_session(settings, CallObserver())) as session:
        return await _WriteCheck(settings, session).run()


class _NoFolderError(Exception):
    """A folder under `directory` does not exist yet."""


class _WriteCheck:
    """Writes, renames and deletes files with temporary names; only in `tempDirectory`, if set."""

    def __init__(self, settings: AnyServerDestination, session: UploadSession) -> None:
        self._settings = settings
        self._session = session
        self._directory = RemoteDirectory(settings)
        self._hints = self._directory.hints
        self._created: list[str] = []
        self._not_removed: list[str] = []
        self._sees_size = True
        self._hides_names = True

    async def run(self) -> str:
        try:
            if self._settings.temp_directory:
                notes = await self._check_temp_directory()
            else:
                notes = await self._check_prefix()
        finally:
            for path in self._created:
                await self._remove(path)
        steps = ["signed in"] * (self._settings.type != "directory")
        steps += ["wrote"] + ["renamed"] * self._settings.rename
        if self._settings.rename and not self._sees_size:
            notes.append("the account may not see sizes, so the stored size cannot be checked")
        if self._not_removed:
            notes.append(f"the account may not delete, so it keeps {', '.join(self._not_removed)}")
        else:
            steps.append("deleted")
        return "; ".join([", ".join(steps), *notes])

    async def _check_temp_directory(self) -> list[str]:
        await self._upload_in("")
        await self._directory.raise_if_missing(self._session)
        if await self._is_on_two_disks():
            raise ServerRefusalError(
                "no file can be renamed into directory, which is on another disk than "
                "tempDirectory. Choose a tempDirectory on the same disk",
                Cause.SERVER,
            )
        return ["all in tempDirectory, so the move into directory is not proven"]

    async def _is_on_two_disks(self) -> bool:
        folders = map(self._directory.remote, (".", self._settings.temp_directory or "."))
        try:
            return len({await self._session.filesystem_id(path) for path in folders}) > 1
        except RemoteError:
            return False

    async def _check_prefix(self) -> list[str]:
        """Uses the deepest folder of `prefix` that exists, so that the check leaves no folder."""
        template = self._settings.prefix_template
        fixed = "".join(map(str, takewhile(lambda part: isinstance(part, str), template.parts)))
        wanted, folder = posixpath.dirname(template.text), posixpath.dirname(fixed)
        while not await self._upload_if_folder_exists(folder):
            folder = posixpath.dirname(folder)
        if folder != wanted:
            await self._check_mkdir(folder, wanted)
        control = self._settings.control_file and self._settings.control_file.directory
        if control and not await self._upload_if_folder_exists(control):
            await self._check_mkdir("", control)
            return [f"controlFile.directory {control} is missing, and will be made"]
        return []

    async def _upload_if_folder_exists(self, folder: str) -> bool:
        try:
            await self._upload_in(folder)
        except _NoFolderError:
            return False
        return True

    async def _upload_in(self, folder: str) -> None:
        path, handle = await self._create(folder)
        try:
            # Some SFTP servers allow only one open file. FTP uses as many connections as it gets.
            if self._settings.parallel_files > 1 and self._settings.type == "sftp":
                await self._write(*await self._create(folder))
        finally:
            await self._write(path, handle)
        if self._settings.type != "sftp":
            entry = await self._directory.stat(self._session, path)
            self._sees_size = bool(entry and entry.size is not None)
        if self._settings.rename:
            await self._rename(path, self._new_path(folder))

    async def _create(self, folder: str) -> tuple[str, UploadHandle]:
        path = self._new_path(folder)
        if self._settings.temp_directory:
            handle = await self._directory.create(self._session, path)
        else:
            try:
                handle = await self._session.create(self._directory.remote(path))
            except ServerRefusalError as error:
                if folder and isinstance(error, RemoteNotFoundError):
                    await self._directory.raise_if_a_file(self._session, folder.removesuffix("/"))
                    raise _NoFolderError from None
                if self._hides_names and not (self._settings.rename or self._created):
                    self._hides_names = False  # such a destination needs no names with a dot first
                    return await self._create(folder)
                raise self._hints.for_path(error, path) from None
        self._created.append(path)
        return path, handle

    async def _write(self, path: str, handle: UploadHandle) -> None:
        # A server that needs `rename: false` may import any file at its close, so remove it first.
        gone = not self._settings.rename and await self._directory.try_remove(self._session, path)
        try:
            await self._directory.write(self._session, handle, path, _BODY.read())
        except ServerRefusalError as error:
            if not (gone and error.cause is Cause.NO_DIRECTORY):
                raise

    async def _rename(self, old: str, new: str) -> None:
        try:
            await self._directory.rename(self._session, old, new, may_replace=True)
        except RemoteNotFoundError as error:
            raise error.with_hint(TEMPORARY_FILE_TAKEN) from None
        except ServerRefusalError as error:
            raise self._hints.for_path(error, old).with_hint(self._hints.cannot_rename) from None
        self._created[self._created.index(old)] = new

    async def _check_mkdir(self, parent: str, wanted: str) -> None:
        path = self._new_path(parent)
        try:
            await self._session.make_folder(self._directory.remote(path))
        except ServerRefusalError as error:
            raise self._hints.for_mkdir(error, wanted.removesuffix("/")) from None
        try:
            await self._session.remove_folder(self._directory.remote(path))
        except RemoteError:
            self._not_removed.append(path)

    async def _remove(self, path: str) -> None:
        try:
            with suppress(RemoteNotFoundError):
                await self._session.remove(self._directory.remote(path))
        except RemoteError:
            self._not_removed.append(path)

    def _new_path(self, folder: str) -> str:
        if self._hides_names:
            return self._directory.temporary_path(posixpath.join(folder, _NAME))
        return posixpath.join(folder, paths.temporary_name(_NAME, paths.TEMPORARY_EXTENSION))
