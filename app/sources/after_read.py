"""Deletes or moves files that were delivered, and no others.

A server cannot be told to remove a file only if it is unchanged. So the file is first renamed to
a name that nobody else writes to, and examined there. If it turns out to be a newer one, or the
process dies, the next listing finds it under that name and treats it like any other file.
"""

import asyncio
import posixpath
import secrets
import time
from contextlib import suppress
from itertools import accumulate, count

from ..config.source import MoveTo, SourceSettings
from ..errors import ConnectionLostError, RemoteError, remote_error
from ..remote.base import RemoteNotFoundError
from ..remote.filesystem import FileSystem
from .ack_tracker import CheckpointTracker
from .download import ChangedError, Download
from .file_state import FileState, FileStateStore
from .listing import CLAIM, ListedFile, Listing, concerns_server, each
from .runs import ActiveRun, PathBackoff

_DAY_SECS = 86400


class AfterRead:
    def __init__(
        self,
        settings: SourceSettings,
        store: FileSystem,
        marks: FileStateStore,
        checkpoints: CheckpointTracker,
    ) -> None:
        self.troubles = PathBackoff()
        self._settings = settings
        self._store = store
        self._marks = marks
        self._checkpoints = checkpoints
        self._moving = asyncio.Lock()
        self._outside: set[str] = set()
        """The delivered files that have been reported as lying outside `paths`."""

    async def tidy(self, listing: Listing, run: ActiveRun) -> None:
        """Removes only files of the latest `listing`, which shows that they are within `paths`."""
        if not self._settings.removes_files:
            return
        loads = self._settings.control_files
        days = loads.delete_after_days if loads and self._settings.after_read == "keep" else 0
        latest = time.time() - (days or 0) * _DAY_SECS
        due = [
            (ListedFile(path, *mark.version), mark)
            for path, mark in self._marks.items()
            if mark.state == "read" and mark.time <= latest
            if path in listing.files and not self._checkpoints.is_flying(path)
        ]
        outside = {file.path for file, _ in due} & listing.outside
        for path in sorted(outside - self._outside):
            run.warn(f"{path} was delivered and stays, as a link leads from paths to it")
        self._outside = outside
        due = [(file, mark) for file, mark in due if file.path not in outside]
        self.troubles.keep_only(file.path for file, _ in due)

        async def attempt(job: tuple[ListedFile, FileState]) -> None:
            file, mark = job
            try:
                if not self.troubles.rests(file.path):
                    await self._dispose(file, mark)
            except RemoteError as error:
                if concerns_server(error):
                    raise
                cause = f"it was delivered, but stays: {error}"
                if self.troubles.is_news(file.path, cause):
                    run.unusable(file.name, cause)

        await each(attempt, due, min(len(due), self._settings.parallel_files))

    async def _dispose(self, file: ListedFile, mark: FileState) -> None:
        try:
            # Renaming a file that is being uploaded would upset the uploader.
            if await self._is_as_read(file, mark):
                claimed = file if file.path != file.name else await self._claim(file, mark)
                if claimed == file or await self._is_as_read(claimed, mark):
                    await self._remove(claimed, file)
                file = claimed
            self._marks.forget(file.path)
        except (RemoteNotFoundError, ChangedError):
            self._marks.forget(file.path)

    async def _claim(self, file: ListedFile, mark: FileState) -> ListedFile:
        folder, name = posixpath.split(file.path)
        claimed = file._replace(
            path=posixpath.join(folder, f"{CLAIM}{secrets.token_hex(4)}-{name}")
        )
        self._marks.save(claimed.path, mark)
        self._marks.commit()
        try:
            await self._store.rename(file.path, claimed.path)
        except RemoteError as error:
            if isinstance(error, ConnectionLostError):
                raise
            self._marks.forget(claimed.path)
            # The account may delete but not rename, or the name is too long.
            if not await Download(self._store, file).is_unchanged():
                raise ChangedError from None
            return file
        self._marks.forget(file.path)
        return claimed

    async def _is_as_read(self, file: ListedFile, mark: FileState) -> bool:
        download = Download(self._store, file)
        if mark.fingerprint and await download.sample(mark.size) != mark.fingerprint:
            return False
        return await download.is_unchanged()

    async def _remove(self, claimed: ListedFile, file: ListedFile) -> None:
        try:
            if isinstance(move := self._settings.after_read, MoveTo):
                await self._move(claimed, move.move_to)
            else:
                await self._store.remove(claimed.path)
        except RemoteError as error:
            if isinstance(error, ConnectionLostError) or not await self._exists(claimed.path):
                raise
            if claimed != file:
                await self._give_back(claimed, file)
            raise remote_error(str(error).replace(claimed.path, file.path), error.cause) from None

    async def _give_back(self, claimed: ListedFile, file: ListedFile) -> None:
        if (mark := self._marks.get(claimed.path)) and not await self._exists(file.path):
            self._marks.save(file.path, mark)
            await self._store.rename(claimed.path, file.path)
            self._marks.forget(claimed.path)

    async def _move(self, file: ListedFile, folder: str) -> None:
        """Never replaces a file: a second `a.csv.gz` becomes `a-2.csv.gz`."""
        stem, dot, ending = posixpath.basename(file.name).partition(".")
        async with self._moving:
            for number in count(1):
                mark = "" if number == 1 else f"-{number if number < 10 else secrets.token_hex(4)}"
                target = posixpath.join(folder, stem + mark + dot + ending)
                if not await self._exists(target):
                    break
            try:
                await self._store.rename(file.path, target)
            except RemoteError as error:
                if isinstance(error, ConnectionLostError) or await self._exists(folder):
                    raise
                await self._make(folder)
                await self._store.rename(file.path, target)

    async def _make(self, folder: str) -> None:
        *above, _ = filter(None, accumulate(folder.rstrip("/").split("/"), "{}/{}".format))
        for path in above:
            with suppress(RemoteError):
                await self._store.make_folder(path)
        await self._store.make_folder(folder)

    async def _exists(self, path: str) -> bool:
        try:
            await self._store.stat(path)
        except RemoteNotFoundError:
            return False
        return True
