"""Follows tailed files through rotation, also to names that `paths` does not match."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from ...config.source import SourceSettings
from ...errors import RemoteError
from ...remote.filesystem import FileSystem
from ..ack_tracker import CheckpointTracker
from ..download import ChangedError
from ..file_state import FileState, FileStateStore
from ..listing import ListedFile, Listing, concerns_server
from ..reader import BlockReader
from ..site import list_files
from .rotated_names import log_of, oldest_first
from .search import RotationSearch, file_at

_SEARCHES = 20
"""How often a search starts again because files were renamed while it ran."""


class LogRotation:
    def __init__(
        self,
        settings: SourceSettings,
        store: FileSystem,
        reader: BlockReader,
        marks: FileStateStore,
        checkpoints: CheckpointTracker,
        skip: Callable[[ListedFile], Awaitable[FileState]],
    ) -> None:
        """`skip` gives the mark of a file whose present content is not wanted."""
        self.copies: dict[str, str] = {}
        """New files that are so far a copy of a log, as before `copytruncate` empties that log."""
        self._settings = settings
        self._store = store
        self._reader = reader
        self._marks = marks
        self._checkpoints = checkpoints
        self._skip = skip

    async def list_files(self) -> Listing:
        """Lists the server and moves the marks. Rotated files come first, oldest first."""
        search = await self._look()
        for tries_left in reversed(range(_SEARCHES) if await search.is_needed() else ()):
            changed = [*search.lost, *search.short, *search.doubtful]
            if any(map(self._checkpoints.is_flying, changed)):
                await self._checkpoints.settle()
            search = await self._look()  # the first listing may be from before the rotation
            with suppress(ChangedError):
                await search.run(self.copies, strict=bool(tries_left))
                if not tries_left or await self._is_current(search):
                    self._apply(search)
                    break
        listing = search.listing
        await self._find_copies(search)
        await self._skip_earlier_files(search)
        rotated = [listing.files[p] for p, _ in self._rotated() if p in listing.files]
        listing.files = {f.path: f for f in sorted(rotated, key=oldest_first)} | listing.files
        return listing

    def _rotated(self) -> list[tuple[str, FileState]]:
        return [(path, mark) for path, mark in self._marks.items() if mark.moved_from]

    async def _look(self) -> RotationSearch:
        listing = await list_files(self._store, self._settings)
        logs: defaultdict[str | None, list[ListedFile]] = defaultdict(list)
        for path, mark in self._rotated():
            try:
                if path not in listing.files and (file := await file_at(self._store, path)):
                    logs[mark.moved_from].append(file)
            except RemoteError as error:
                if concerns_server(error):
                    raise
                listing.unreadable[path] = str(error)
        for files in logs.values():
            listing.files |= {file.path: file for file in files}
        unlisted = {file.path for files in logs.values() for file in files}
        known = self._checkpoints.heads()
        search = RotationSearch(self._settings, self._store, self._reader, listing, known, unlisted)
        await search.check_paths()
        # The newest stays, as its writer may not have reopened the log yet.
        for files in logs.values() if not search.lost else ():
            for file in sorted(files, key=oldest_first)[:-1]:
                mark = known[file.path]
                done = mark.covers(file) and mark.state != "failed"
                if done and not self._checkpoints.is_flying(file.path):
                    del listing.files[file.path]
                    self._marks.forget(file.path)
        return search

    async def _is_current(self, search: RotationSearch) -> bool:
        """Whether the logs were not rotated again while the search ran."""
        now = RotationSearch(self._settings, self._store, self._reader, Listing(), {}, set())
        return await now.rotated_files(search.logs) == await search.rotated_files(search.logs)

    def _apply(self, search: RotationSearch) -> None:
        for path in search.lost:
            self._marks.forget(path)
            if path in search.unlisted:
                search.listing.files.pop(path, None)
        for file, mark in search.found.values():
            self._marks.save(file.path, mark)
            search.listing.files[file.path] = file
            with suppress(ValueError):  # a log that was just renamed may not have been made again
                search.listing.missing.remove(mark.moved_from or "")

    async def _find_copies(self, search: RotationSearch) -> None:
        known, files, self.copies = self._checkpoints.heads(), search.listing.files, {}
        for file in map(files.__getitem__, files.keys() - known.keys()):
            log = log_of(file.path, self._settings)
            if log in known and log in files and await search.is_copy(file, files[log]):
                self.copies[file.path] = log

    async def _skip_earlier_files(self, search: RotationSearch) -> None:
        """Marks what was rotated just before a log was first seen, or it would look newer."""
        files = search.listing.files
        for log in sorted(files.keys() - self._checkpoints.heads().keys()):
            for file in (await search.earlier_files(files[log]))[-1:]:
                self._marks.save(file.path, replace(await self._skip(file), moved_from=log))
                files[file.path] = file
