"""Recognises a file that was read under another path, so that it is not read again."""

import posixpath
from collections import defaultdict
from contextlib import suppress

from ..remote.filesystem import FileSystem
from .ack_tracker import CheckpointTracker
from .download import ChangedError, Download
from .file_state import FileState, FileStateStore
from .links import Links
from .listing import ListedFile, Listing, Version, unless_refused


async def is_same_file(store: FileSystem, file: ListedFile, mark: FileState) -> bool:
    """For files that do not grow: the same size, time and, if the mark has one, fingerprint."""
    if file.version != mark.version:
        return False
    return not mark.fingerprint or await Download(store, file).sample(file.size) == mark.fingerprint


class Moves:
    """Outside `tail`. A file's path changes with the links that lead to it, or with its folder."""

    def __init__(
        self, store: FileSystem, marks: FileStateStore, checkpoints: CheckpointTracker
    ) -> None:
        self._store = store
        self._marks = marks
        self._checkpoints = checkpoints

    async def follow(self, listing: Listing) -> None:
        known, files = self._checkpoints.heads(), listing.files
        left: defaultdict[Version, list[str]] = defaultdict(list)
        new = files.keys() - known.keys()
        for path, mark in known.items() if new else ():
            if files[path].version != mark.version if path in files else listing.lacks(path):
                left[mark.version].append(path)
        for file in (files[path] for path in sorted(new) if files[path].version in left):
            for old in left[file.version]:
                if await self._has_moved(old, known[old], file, listing):
                    if self._checkpoints.is_flying(old):
                        await self._checkpoints.settle()
                    if (saved := self._marks.get(old)) and saved.version == file.version:
                        self._marks.save(file.path, saved)
                    left[file.version].remove(old)
                    break

    async def _has_moved(
        self, old: str, mark: FileState, file: ListedFile, listing: Listing
    ) -> bool:
        """An equal file under a new name is a new delivery, unless a link leads to it."""
        same_name = posixpath.basename(old) == posixpath.basename(file.path)
        linked = file.path in listing.linked
        if not mark.fingerprint:
            return same_name and linked
        if same_name or linked or await Links(self._store).targets([file.path]):
            with suppress(ChangedError):
                return await unless_refused(is_same_file(self._store, file, mark), False)
        return False
