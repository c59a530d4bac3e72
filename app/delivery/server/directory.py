"""A destination's directory on the server, and the file operations that uploads do in it."""

import posixpath
import re
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Literal, TypeVar

from ... import paths
from ...config.destination import ServerDestination
from ...errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from ...remote.filesystem import DirEntry, EntryType, make_folders
from ...remote.refusals import RemoteNotFoundError
from ...remote.upload_session import UploadHandle, UploadSession
from ...templates import FileInfo, NameOrigin
from ...units import MIB
from ..upload import MemoryBody
from .hints import Hints

T = TypeVar("T")

_POSIX_RENAME_TRIES = 3
"""If it has never worked, posix-rename is given up after this many refusals or lost connections."""
_ANOTHER_ROOT = re.compile(r"~|[A-Za-z]:")
"""At the start of a path, ProFTPD reads `~name` as that user's home, and Windows `C:` as a disk."""
_PROCESS_ID = re.compile(r"(?s)(.*\.)\d+(?=-\d+-\d{9}\.)")


class RemoteDirectory:
    """The `directory` setting. Paths are relative to it, unless `tempDirectory` is absolute."""

    def __init__(self, settings: ServerDestination) -> None:
        home_relative = settings.directory == "~" or settings.directory.startswith("~/")
        self._root = settings.directory[2:] if home_relative else settings.directory
        self.settings = settings
        self.hints = Hints(settings, self._root)
        self.has_renamed = False
        """Whether any upload has been renamed to its final name."""
        self.replaces_in_two_steps = False
        """Whether an old file has had to be moved aside."""
        self.posix_rename_works = False
        self._posix_rename_refusals = 0
        self._lost_in_posix_rename: set[UploadSession] = set()

    def remote(self, path: str) -> str:
        """The path to send to the server."""
        if not self._root and _ANOTHER_ROOT.match(path):
            return f"./{path}"
        return posixpath.join(self._root, path)

    def temporary_path(self, path: str, tag: str | None = None) -> str:
        folder, name = posixpath.split(path)
        name = paths.temporary_name(name, self.settings.temp_extension, tag)
        return posixpath.join(self.settings.temp_directory or folder, name)

    def aside_path(self, path: str, replacement: str) -> str:
        """Where the file at `path` waits. It shares the tag of the temporary file `replacement`."""
        match = self.match_temporary(replacement)
        assert match
        return self.temporary_path(path, match["tag"] + paths.OLD_FILE_MARK)

    def withdrawn_path(self, temporary: str) -> str:
        """Where `withdraw` moves a temporary file. Its tag has 0 for the process's id."""
        folder, name = posixpath.split(temporary)
        return posixpath.join(folder, _PROCESS_ID.sub(r"\g<1>0", name, count=1))

    def match_temporary(self, path: str) -> re.Match[str] | None:
        return paths.match_temporary_name(posixpath.basename(path), self.settings.temp_extension)

    async def create(
        self, session: UploadSession, path: str, *, exclusive: bool = False
    ) -> UploadHandle:
        """Opens a file for `write`, and makes its folders if they are missing."""
        create = partial(session.create, self.remote(path), exclusive=exclusive)
        try:
            return await self.with_folders(session, path, create)
        except RemoteError as error:
            raise self.hints.for_path(error, path) from None

    async def write(
        self, session: UploadSession, handle: UploadHandle, path: str, chunks: AsyncIterable[bytes]
    ) -> None:
        """Writes, syncs and closes. `path` chooses the hint of an error."""
        mode = None if self.settings.file_mode is None else int(self.settings.file_mode, 8)
        try:
            await session.write_and_close(handle, chunks, self.settings.in_flight * MIB, mode)
        except RemoteError as error:
            raise self.hints.for_write(error, path) from None

    async def with_folders(
        self, session: UploadSession, path: str, action: Callable[[], Awaitable[T]]
    ) -> T:
        """Calls `action`. If the server refuses, makes the folders of `path` and calls it again."""
        folder = "" if path.startswith("/") else posixpath.dirname(path)
        try:
            return await action()
        except ServerRefusalError:
            if not folder:
                raise
        refusals = await make_folders(lambda each: session.make_folder(self.remote(each)), folder)
        try:
            return await action()
        except RemoteNotFoundError:
            refused = [f for f, error in refusals.items() if error.cause is not Cause.NO_DIRECTORY]
            if not refused:
                raise
        await self.raise_if_a_file(session, refused[-1])
        raise self.hints.for_mkdir(refusals[refused[-1]], refused[-1])

    async def rename(
        self, session: UploadSession, old: str, new: str, *, may_replace: bool
    ) -> None:
        """With `may_replace`, uses posix-rename if the server allows it. Else the plain rename.

        OpenSSH does a plain rename by link and unlink, so a partner's inotify watcher sees no move.
        But posix-rename replaces a file that exists, so a name that may be taken cannot use it.
        """
        old, new = self.remote(old), self.remote(new)
        failures = self._posix_rename_refusals + len(self._lost_in_posix_rename)
        if may_replace and (self.posix_rename_works or failures < _POSIX_RENAME_TRIES):
            try:
                await session.posix_rename(old, new)
            except ConnectionLostError:
                if not self.posix_rename_works:
                    self._lost_in_posix_rename.add(session)
                raise
            except ServerRefusalError:
                if self.posix_rename_works:
                    raise
            else:
                self.posix_rename_works = True
                return
        await session.rename(old, new)
        self._posix_rename_refusals += may_replace

    async def withdraw(self, session: UploadSession, temporary: str) -> bool:
        """Takes a temporary file away from a rename that may yet run. False if it is gone.

        It is moved and not removed, so that a second call, by any process, gives the same answer.
        """
        withdrawn = self.withdrawn_path(temporary)
        try:
            await session.rename(self.remote(temporary), self.remote(withdrawn))
        except ServerRefusalError as error:
            if await self.is_gone(session, temporary, error):
                exists = await self.exists(session, withdrawn)
                return await self.try_remove(session, withdrawn) if exists is None else exists
            if not await self.exists(session, withdrawn):
                raise
            await session.remove(self.remote(temporary))  # a link and unlink stopped halfway
        return True

    async def holds(
        self, session: UploadSession, file: FileInfo, size: int, sha256: str, *, was_free: bool
    ) -> bool | None:
        """Whether the file is under its final name. None if the server refuses to say.

        `was_free` says that the name was free, and that the temporary file is gone. The size is
        then enough for a random name, or if we may not read. Another writer may use other names.
        """
        if not (entry := await self.stat(session, file.path)):
            return None if entry is None else False
        if entry.type is EntryType.FOLDER or entry.size != size:
            return False
        try:
            await session.sync_name(self.remote(file.path))  # its rename may not have got so far
            if was_free and file.origin is NameOrigin.RANDOM:
                return True
            return await session.sha256(self.remote(file.path), size) == sha256
        except ServerRefusalError:
            return was_free or None

    async def exists(self, session: UploadSession, path: str) -> bool | None:
        """None if the server refuses to say."""
        entry = await self.stat(session, path)
        return None if entry is None else bool(entry)

    async def stat(self, session: UploadSession, path: str) -> DirEntry | Literal[False] | None:
        """False if there is no such file, and None if the server refuses to say."""
        try:
            return await session.find(self.remote(path)) or False
        except ServerRefusalError:
            return None

    async def is_gone(self, session: UploadSession, path: str, refusal: RemoteError) -> bool:
        """Whether `path` is missing, and not only `directory`, as while a disk is remounted."""
        if await self.exists(session, ".") is False:
            return False
        exists = await self.exists(session, path)
        return isinstance(refusal, RemoteNotFoundError) if exists is None else not exists

    async def raise_if_missing(self, session: UploadSession) -> None:
        if await self.exists(session, ".") is False:
            raise self.hints.for_path(
                RemoteNotFoundError("examining directory: file not found"), ""
            )

    async def takes_files(self, session: UploadSession, path: str) -> bool:
        """Whether `path` is a folder, for an account that may neither `stat` nor list."""
        probe = self.remote(posixpath.join(path, paths.temporary_name("x")))
        try:
            handle = await session.create(probe)
        except ServerRefusalError:
            return False
        with suppress(ServerRefusalError):
            await session.write_and_close(handle, MemoryBody([]).read(), 1)
            await session.remove(probe)
        return True

    async def try_remove(self, session: UploadSession, path: str) -> bool:
        """Whether we removed the file. False if it is missing: the partner may have taken it."""
        try:
            await session.remove(self.remote(path))
        except RemoteError:
            return False
        return True

    async def raise_if_a_file(self, session: UploadSession, folder: str) -> None:
        try:
            entry = await session.stat(self.remote(folder))
        except ServerRefusalError:
            return
        if entry.type is EntryType.FILE:
            message = f"{self.remote(folder)} is a file, where the prefix needs a folder"
            raise ServerRefusalError(message, Cause.SERVER, permanent=True)
