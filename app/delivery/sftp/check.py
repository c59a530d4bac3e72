"""Proves a destination without delivering anything."""

import posixpath
from contextlib import closing, suppress

from ...config.destination import SftpDestination
from ...config.http_destination import AnyDestination, HttpDestination
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ...remote.base import NullObserver, RemoteNotFoundError
from ...remote.sftp.session import SftpSession, UploadHandle
from ...remote.ssh import connect
from .directory import RemoteDirectory
from .uploader import CONNECT_SECS

_TEXT = b"A test by sftpost check. It is safe to delete.\n"


async def probe(settings: AnyDestination) -> str:
    """Says what worked, or raises a `RemoteError` with the remedy."""
    if isinstance(settings, HttpDestination):
        from ...remote.http import HttpEndpoint  # httpx is slow to import

        endpoint = HttpEndpoint(settings.url, settings.ca_file, settings.stall_after_secs)
        await endpoint.connect()
        return f"connected to {endpoint.name}; posted nothing, so path and token are not proven"
    stall = settings.stall_after_secs
    with closing(
        await connect.open_session(settings, min(CONNECT_SECS, stall), stall, NullObserver())
    ) as link:
        return await _WriteCheck(settings, link).run()


class _WriteCheck:
    """Goes through a landing's steps under temporary names, and only in tempDirectory if set."""

    def __init__(self, settings: SftpDestination, session: SftpSession) -> None:
        self._settings = settings
        self._session = session
        self._site = RemoteDirectory(settings)
        self._made: list[str] = []
        self._left: list[str] = []

    async def run(self) -> str:
        try:
            notes = await (self._stage() if self._settings.temp_directory else self._go_direct())
        finally:
            for path in self._made:
                await self._remove(path)
        steps = ["signed in", "wrote"] + ["renamed"] * self._settings.rename
        if self._left:
            notes.append(f"the account may not delete, so it keeps {', '.join(self._left)}")
        else:
            steps.append("deleted")
        return "; ".join([", ".join(steps), *notes])

    async def _stage(self) -> list[str]:
        await self._land_in("")
        if await self._site.exists(self._session, ".") is False:
            raise self._site.with_remedy(
                RemoteNotFoundError("examining directory: file not found"), ""
            )
        if await self._is_on_two_disks():
            raise ServerRefusalError(
                "no file can be renamed into directory, which is on another disk than "
                "tempDirectory. Choose a tempDirectory on the same disk",
                Cause.SERVER,
            )
        return ["all in tempDirectory, so the move into directory is not proven"]

    async def _is_on_two_disks(self) -> bool:
        folders = map(self._site.remote, (".", self._settings.temp_directory or "."))
        try:
            return len({await self._session.filesystem_id(path) for path in folders}) > 1
        except RemoteError:
            return False

    async def _go_direct(self) -> list[str]:
        """Works in the deepest of the prefix's folders that exists, as it may make no others."""
        wanted = posixpath.dirname(self._settings.prefix)
        folder = posixpath.dirname(self._settings.prefix.partition("%")[0])
        while not await self._land_if_there(folder):
            folder = posixpath.dirname(folder)
        if folder != wanted:
            await self._make_folder_in(folder, wanted)
        control = self._settings.control_file
        if control and control.directory and not await self._land_if_there(control.directory):
            await self._make_folder_in("", control.directory)
            return [f"controlFile.directory {control.directory} is missing, and will be made"]
        return []

    async def _land_if_there(self, folder: str) -> bool:
        try:
            await self._land_in(folder)
        except _NoFolderError:
            return False
        return True

    async def _land_in(self, folder: str) -> None:
        first = await self._open(folder)
        try:
            if self._settings.parallel_files > 1:
                await self._write(*await self._open(folder))
        finally:
            await self._write(*first)
        if self._settings.rename:
            await self._rename(first[0], self._name_in(folder))

    async def _open(self, folder: str) -> tuple[str, UploadHandle]:
        path = self._name_in(folder)

        async def create() -> UploadHandle:
            return await self._session.create(self._site.remote(path))

        try:
            if self._settings.temp_directory:
                handle = await self._site.in_folder(self._session, path, create)
            else:
                handle = await create()
        except RemoteError as error:
            if folder and isinstance(error, RemoteNotFoundError):
                await self._site.raise_if_a_file(self._session, folder.removesuffix("/"))
                raise _NoFolderError from None
            raise self._site.with_remedy(error, path) from None
        self._made.append(path)
        return path, handle

    async def _write(self, path: str, handle: UploadHandle) -> None:
        # A server that needs rename: false may take any file as it closes, so leave it none.
        gone = not self._settings.rename and await self._site.try_remove(self._session, path)
        try:
            await self._session.write_and_close(handle, [_TEXT], len(_TEXT))
        except RemoteError as error:
            if not (gone and isinstance(error, RemoteNotFoundError)):
                raise self._site.with_write_remedy(error, path) from None

    async def _rename(self, old: str, new: str) -> None:
        try:
            await self._site.rename(self._session, old, new, is_random=True)
        except RemoteNotFoundError as error:
            raise error.with_hint(
                "If the partner collects hidden files too, set tempDirectory; if the server "
                "takes a file when it is closed, set rename: false"
            ) from None
        except RemoteError as error:
            if isinstance(error, ConnectionLostError):
                raise
            raise self._site.with_remedy(error, old).with_hint(self._site.rename_remedy) from None
        self._made[self._made.index(old)] = new

    async def _make_folder_in(self, folder: str, wanted: str) -> None:
        path = self._name_in(folder)
        try:
            await self._session.make_folder(self._site.remote(path))
        except RemoteError as error:
            if isinstance(error, ConnectionLostError):
                raise
            raise self._site.with_folder_remedy(error, wanted.removesuffix("/")) from None
        try:
            await self._session.remove_folder(self._site.remote(path))
        except RemoteError:
            self._left.append(path)

    async def _remove(self, path: str) -> None:
        try:
            with suppress(RemoteNotFoundError):
                await self._session.remove(self._site.remote(path))
        except RemoteError:
            self._left.append(path)

    def _name_in(self, folder: str) -> str:
        return self._site.temporary(posixpath.join(folder, "sftpost-check"))


class _NoFolderError(Exception):
    """A folder under `directory` is not there yet."""
