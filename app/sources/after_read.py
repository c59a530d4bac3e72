"""Deletes or moves files that were delivered or have failed, with their markers, and no others.

A server cannot be told to remove a file only if it is unchanged. So the file is first claimed:
renamed to a name that nobody else writes to, and examined there. If it turns out to be a newer
one, or the process dies, the next listing finds it under that name and treats it like any other.
"""

import asyncio
import posixpath
import secrets
from collections.abc import Awaitable, Callable
from datetime import datetime
from functools import partial
from itertools import count
from zoneinfo import ZoneInfo

from ..config.arrivals import MoveTo
from ..errors import RemoteError, ServerRefusalError
from ..remote.filesystem import exists, make_folders
from ..remote.refusals import RemoteNotFoundError
from ..state.file_state import FileState
from ..state.history import ActiveRun
from .context import PathBackoff, SourceContext
from .exclusions import folder_at
from .listing import CLAIM, ListedFile, Listing
from .markers import Markers
from .reader import ChangedError, Download, is_same_file
from .remote_calls import for_each, raise_if_server_failure, retry_if_refused

_OUTCOMES = {"read": "was delivered", "failed": "failed"}
_LINKED = "as a link leads from paths to it"


class AfterRead:
    """Applies `afterRead` to each file `retention_secs` after it was delivered, and `onFailure`."""

    def __init__(
        self, context: SourceContext, retention_secs: float, markers: Markers | None
    ) -> None:
        self.unremovable = PathBackoff(context.clock)
        self._context = context
        self._settings = context.settings
        self._fs = context.fs
        self._states = context.states
        self._retention_secs = retention_secs
        self._markers = markers
        self._move_lock = asyncio.Lock()
        self._outside: set[str] = set()
        """The files that have been reported as lying outside `paths`."""

    async def remove_finished(self, listing: Listing, run: ActiveRun) -> None:
        """Removes only files of the latest `listing`, which shows that they are within `paths`."""
        if not self._settings.removes_files:
            return
        now = self._context.clock.time()
        folders, cutoff = self._folders_at(now), now - self._retention_secs
        due = {
            path: state
            for path, state in self._states.items()
            if state.status in folders and (state.status == "failed" or state.time <= cutoff)
            if path in listing.files and not self._context.checkpoints.is_in_flight(path)
        }
        outside = due.keys() & listing.outside
        for path in sorted(outside - self._outside):
            run.warn(f"{path} {_OUTCOMES[due[path].status]} and stays, {_LINKED}")
        self._outside = outside
        paths, removed = [path for path in due if path not in outside], set[str]()
        self.unremovable.keep_only([*paths, *listing.markers])

        async def remove(path: str) -> None:
            state, folder = due[path], folders[due[path].status]
            file, outcome = ListedFile(path, *state.version), _OUTCOMES[state.status]
            if self._markers:
                self._markers.follow(path, folder)
            removal = partial(self._remove_if_unchanged, file, state, folder)
            if await self._attempt(file, removal, f"it {outcome}", run):
                removed.add(path)
                if state.status == "failed":
                    run.warn(f"{file.name} failed, and was moved to {folder}")

        await for_each(remove, paths, self._settings.parallel_files)
        if self._markers:
            await self._remove_markers(self._markers, listing, removed, run)

    def _folders_at(self, now: float) -> dict[str, str]:
        """For each status whose files are removed: the folder that they move to, or ""."""
        settings = self._settings
        time = datetime.fromtimestamp(now, ZoneInfo(settings.timezone))
        folders = {"read": ""} if settings.removes_delivered else {}
        for status, action in ("read", settings.after_read), ("failed", settings.on_failure):
            if isinstance(action, MoveTo):
                folders[status] = folder_at(action.move_to, time)
        return folders

    async def _remove_markers(
        self, markers: Markers, listing: Listing, removed: set[str], run: ActiveRun
    ) -> None:
        """A marker goes after its files, so that whoever waits for it in `moveTo` finds them."""
        folders, gone = markers.left_behind(listing, removed), []

        async def remove_if_unchanged(marker: ListedFile) -> bool:
            if is_unchanged := await Download(self._fs, marker).is_unchanged():
                await self._remove(marker, marker, folders[marker])
            return is_unchanged

        async def remove(marker: ListedFile) -> None:
            removal = partial(remove_if_unchanged, marker)
            if await self._attempt(marker, removal, "it is the marker of a removed file", run):
                gone.append(marker.path)

        try:
            await for_each(remove, folders.keys(), self._settings.parallel_files)
        finally:
            markers.forget(gone)

    async def _attempt(
        self, file: ListedFile, removal: Callable[[], Awaitable[bool]], why: str, run: ActiveRun
    ) -> bool:
        """Returns whether `removal` removed the file. Reports a refusal, and backs off after it."""
        try:
            return not self.unremovable.in_backoff(file.path) and await removal()
        except (RemoteNotFoundError, ChangedError):
            self._states.forget(file.path)
        except RemoteError as error:
            raise_if_server_failure(error)
            cause = f"{why}, but stays: {error}"
            if self.unremovable.record_failure(file.path, cause):
                run.add_unusable(file.name, cause)
        return False

    async def _remove_if_unchanged(self, file: ListedFile, state: FileState, folder: str) -> bool:
        # Check before the claim too, as renaming a file would break an upload that is replacing it.
        if is_unchanged := await self._is_unchanged(file, state):
            claimed = file if file.path != file.name else await self._claim(file, state)
            if is_unchanged := claimed == file or await self._is_unchanged(claimed, state):
                await self._remove(claimed, file, folder)
            file = claimed
        self._states.forget(file.path)
        return is_unchanged

    async def _claim(self, file: ListedFile, state: FileState) -> ListedFile:
        folder, name = posixpath.split(file.path)
        path = posixpath.join(folder, f"{CLAIM}{secrets.token_hex(4)}-{name}")
        self._states.save(path, state)
        await self._states.sync()
        try:
            # Without a claim, an upload that replaces the file just now is at risk.
            await retry_if_refused(partial(self._fs.rename, file.path, path))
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

    async def _remove(self, claimed: ListedFile, file: ListedFile, folder: str) -> None:
        try:
            if folder:
                await self._move(claimed, folder)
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
