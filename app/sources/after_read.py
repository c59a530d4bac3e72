"""Deletes or moves files that were delivered, and no others.

A server cannot be told to remove a file only if it is unchanged. So the file is first claimed:
renamed to a name that nobody else writes to, and examined there. If it turns out to be a newer
one, or the process dies, the next listing finds it under that name and treats it like any other.
"""

import asyncio
import posixpath
import secrets
from itertools import count

from ..config.source import MoveTo
from ..errors import RemoteError, ServerRefusalError
from ..remote.filesystem import exists, make_folders
from ..remote.refusals import RemoteNotFoundError
from ..state.file_state import FileState
from ..state.history import ActiveRun
from .context import PathBackoff, SourceContext
from .listing import CLAIM, ListedFile, Listing
from .reader import ChangedError, Download, is_same_file
from .remote_calls import for_each, raise_if_server_failure


class AfterRead:
    """Applies `afterRead` to each file `retention_secs` after it was delivered."""

    def __init__(self, context: SourceContext, retention_secs: float) -> None:
        self.unremovable = PathBackoff(context.clock)
        self._context = context
        self._settings = context.settings
        self._fs = context.fs
        self._states = context.states
        self._retention_secs = retention_secs
        self._move_lock = asyncio.Lock()
        self._outside: set[str] = set()
        """The delivered files that have been reported as lying outside `paths`."""

    async def remove_delivered(self, listing: Listing, run: ActiveRun) -> None:
        """Removes only files of the latest `listing`, which shows that they are within `paths`."""
        if not self._settings.removes_files:
            return
        cutoff = self._context.clock.time() - self._retention_secs
        due = {
            path: state
            for path, state in self._states.items()
            if state.status == "read" and state.time <= cutoff
            if path in listing.files and not self._context.checkpoints.is_in_flight(path)
        }
        outside = due.keys() & listing.outside
        for path in sorted(outside - self._outside):
            run.warn(f"{path} was delivered and stays, as a link leads from paths to it")
        self._outside = outside
        paths = [path for path in due if path not in outside]
        self.unremovable.keep_only(paths)

        async def attempt(path: str) -> None:
            file = ListedFile(path, *due[path].version)
            try:
                if not self.unremovable.in_backoff(path):
                    await self._remove_if_unchanged(file, due[path])
            except (RemoteNotFoundError, ChangedError):
                self._states.forget(path)
            except RemoteError as error:
                raise_if_server_failure(error)
                cause = f"it was delivered, but stays: {error}"
                if self.unremovable.record_failure(path, cause):
                    run.add_unusable(file.name, cause)

        await for_each(attempt, paths, self._settings.parallel_files)

    async def _remove_if_unchanged(self, file: ListedFile, state: FileState) -> None:
        # Check before the claim too, as renaming a file would break an upload that is replacing it.
        if await self._is_unchanged(file, state):
            claimed = file if file.path != file.name else await self._claim(file, state)
            if claimed == file or await self._is_unchanged(claimed, state):
                await self._remove(claimed, file)
            file = claimed
        self._states.forget(file.path)

    async def _claim(self, file: ListedFile, state: FileState) -> ListedFile:
        folder, name = posixpath.split(file.path)
        path = posixpath.join(folder, f"{CLAIM}{secrets.token_hex(4)}-{name}")
        self._states.save(path, state)
        self._states.commit()
        try:
            await self._fs.rename(file.path, path)
        except ServerRefusalError:
            # Go on without a claim: the account may not rename, or the name is too long.
            self._states.forget(path)
            if not await Download(self._fs, file).is_unchanged():
                raise ChangedError from None
            return file
        self._states.forget(file.path)
        return file._replace(path=path)

    async def _is_unchanged(self, file: ListedFile, state: FileState) -> bool:
        has_same_content = await is_same_file(self._fs, file, state)
        return has_same_content and await Download(self._fs, file).is_unchanged()

    async def _remove(self, claimed: ListedFile, file: ListedFile) -> None:
        try:
            if isinstance(move := self._settings.after_read, MoveTo):
                await self._move(claimed, move.move_to)
            else:
                await self._fs.remove(claimed.path)
        except ServerRefusalError as error:
            if not await exists(self._fs, claimed.path):
                raise
            state = self._states.get(claimed.path)
            if claimed != file and state and not await exists(self._fs, file.path):
                self._states.save(file.path, state)  # give the file its own name back
                await self._fs.rename(claimed.path, file.path)
                self._states.forget(claimed.path)
            message = str(error).replace(claimed.path, file.path)
            raise ServerRefusalError(message, error.cause) from None

    async def _move(self, file: ListedFile, folder: str) -> None:
        """Never replaces a file: a second `a.csv.gz` becomes `a-2.csv.gz`."""
        fs = self._fs
        stem, dot, ending = posixpath.basename(file.name).partition(".")
        async with self._move_lock:
            for n in count(1):
                suffix = "" if n == 1 else f"-{n if n < 10 else secrets.token_hex(4)}"
                target = posixpath.join(folder, stem + suffix + dot + ending)
                if not await exists(fs, target):
                    break
            try:
                await fs.rename(file.path, target)
            except ServerRefusalError:
                if await exists(fs, folder):
                    raise
                if refusals := await make_folders(fs.make_folder, folder):
                    raise refusals.popitem()[1] from None
                await fs.rename(file.path, target)
