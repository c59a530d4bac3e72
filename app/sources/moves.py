"""Recognises a file that was read under another path, so that it is not read again."""

import posixpath
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from ..state.file_state import FileState, Version
from .context import SourceContext
from .download import ChangedError, is_same_file
from .links import Links
from .listing import ListedFile, Listing
from .remote_calls import unless_refused


class MoveTracker:
    """The `RenameTracker` outside `tail`, where a path changes with a link or a folder."""

    def __init__(
        self, context: SourceContext, list_files: Callable[[], Awaitable[Listing]]
    ) -> None:
        self._fs = context.fs
        self._states = context.states
        self._checkpoints = context.checkpoints
        self._list_files = list_files
        # Reopen the files that mode `tail` has read, as it leaves out a last line that has no end.
        for path, state in list(self._states.items()):
            if state.status == "read" and state.position:
                self._states.save(path, state.resumed_in(state.version, None, None))

    def is_live_log(self, path: str) -> bool:
        return False

    async def list_files(self) -> Listing:
        listing = await self._list_files()
        known, files = self._checkpoints.all_latest(), listing.files
        gone: defaultdict[Version, list[str]] = defaultdict(list)
        new = files.keys() - known.keys()
        for path, state in known.items() if new else ():
            if files[path].version != state.version if path in files else listing.lacks(path):
                gone[state.version].append(path)
        for file in (files[path] for path in sorted(new) if files[path].version in gone):
            for old in gone[file.version]:
                if await self._has_moved(old, known[old], file, listing):
                    if self._checkpoints.is_in_flight(old):
                        await self._checkpoints.settle()
                    if (saved := self._states.get(old)) and saved.version == file.version:
                        self._states.save(file.path, saved)
                    gone[file.version].remove(old)
                    break
        return listing

    async def _has_moved(
        self, old: str, state: FileState, file: ListedFile, listing: Listing
    ) -> bool:
        """The same content under a new name counts as a new file, unless a link leads to it."""
        same_name = posixpath.basename(old) == posixpath.basename(file.path)
        linked = file.path in listing.linked
        if not state.fingerprint:
            return same_name and linked
        if same_name or linked or await Links(self._fs).targets([file.path]):
            with suppress(ChangedError):
                return await unless_refused(is_same_file(self._fs, file, state), False)
        return False
