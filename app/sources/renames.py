"""Moves a file's state when its path changes, so that the file is not read again."""

import math
import posixpath
from collections import defaultdict
from contextlib import suppress

from msgspec.structs import replace

from ..errors import RemoteError
from ..state.file_state import FileState, Version
from .discovery import link_targets
from .listing import ListedFile, Listing
from .pipeline import FilePipeline
from .reader import ChangedError, is_same_file
from .remote_calls import raise_if_server_failure, unless_refused
from .rotated_names import log_of, oldest_first
from .rotation_search import RotationSearch, file_at
from .strategy import ReadStrategy

_MAX_SEARCHES = 20
"""How often a search starts again because files were renamed while it ran."""


class MoveTracker:
    """Outside mode `tail`, follows a file whose path changes with a link or a folder."""

    def __init__(self, pipeline: FilePipeline, strategy: ReadStrategy) -> None:
        self._context = pipeline.context
        self._states = pipeline.context.states
        self._checkpoints = pipeline.context.checkpoints
        self._strategy = strategy
        # Reopen the files that mode `tail` has read, as it leaves out a last line that has no end.
        for path, state in list(self._states.items()):
            if state.status == "read" and state.position:
                self._states.save(path, state.resumed_in(state.version, None, None))

    def is_live_log(self, path: str) -> bool:
        return False

    async def list_files(self) -> Listing:
        listing = await self._strategy.list_files(self._context.fs)
        known, files = self._checkpoints.all_latest(), listing.files
        gone: defaultdict[Version, list[str]] = defaultdict(list)
        new = files.keys() - known.keys()
        for path, state in known.items() if new else ():
            if files[path].version != state.version if path in files else listing.lacks(path):
                gone[state.version].append(path)
        for file in (files[path] for path in sorted(new) if files[path].version in gone):
            for old in gone[file.version]:
                if await self._has_moved(old, known[old], file, file.path in listing.linked):
                    if self._checkpoints.is_in_flight(old):
                        await self._checkpoints.settle()
                    if (saved := self._states.get(old)) and saved.version == file.version:
                        self._states.save(file.path, saved)
                    gone[file.version].remove(old)
                    break
        return listing

    async def _has_moved(self, old: str, state: FileState, file: ListedFile, linked: bool) -> bool:
        """The same content under a new name counts as a new file, unless a link leads to it."""
        same_name = posixpath.basename(old) == posixpath.basename(file.path)
        if not state.fingerprint:
            return same_name and linked
        if same_name or linked or await link_targets(self._context.fs, [file.path]):
            with suppress(ChangedError):
                return await unless_refused(is_same_file(self._context.fs, file, state), False)
        return False


class LogRotation:
    """In mode `tail`, follows logs through rotation, also to names that `paths` does not match."""

    def __init__(self, pipeline: FilePipeline, strategy: ReadStrategy) -> None:
        self._context = pipeline.context
        self._states = pipeline.context.states
        self._checkpoints = pipeline.context.checkpoints
        self._strategy = strategy
        self._skip = pipeline.skip
        self._copies: set[str] = set()
        """New files that are so far a copy of a log, as before `copytruncate` empties that log."""

    def is_live_log(self, path: str) -> bool:
        """Whether the file is read while it is being written."""
        return self._context.reader.grows(path) and path not in self._copies

    async def list_files(self) -> Listing:
        """Lists the server and moves the states. Rotated files come first, oldest first."""
        search = await self._new_search()
        for tries_left in reversed(range(_MAX_SEARCHES) if await search.is_needed() else ()):
            changed = [*search.lost, *search.short_logs, *search.short_rotated]
            if any(map(self._checkpoints.is_in_flight, changed)):
                await self._checkpoints.settle()
            search = await self._new_search()  # the first listing may be from before the rotation
            with suppress(ChangedError):
                await search.run(self._copies, strict=bool(tries_left))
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
        return [(path, state) for path, state in self._states.items() if state.moved_from]

    async def _new_search(self) -> RotationSearch:
        listing = await self._strategy.list_files(self._context.fs)
        logs: defaultdict[str | None, list[ListedFile]] = defaultdict(list)
        for path, state in self._rotated():
            try:
                if path not in listing.files and (file := await file_at(self._context.fs, path)):
                    logs[state.moved_from].append(file)
            except RemoteError as error:
                raise_if_server_failure(error)
                listing.unreadable[path] = str(error)
        unlisted = {file.path: file for files in logs.values() for file in files}
        listing.files |= unlisted
        known = self._checkpoints.all_latest()
        search = RotationSearch(self._context, listing, known, set(unlisted))
        await search.check_paths()
        for log, files in logs.items() if not (search.lost or search.short_rotated) else ():
            for file in self._finished(log or "", files):
                del listing.files[file.path]
                self._states.forget(file.path)
        return search

    def _finished(self, log: str, rotated: list[ListedFile]) -> list[ListedFile]:
        """Those that can be forgotten. The newest stays, as the writer may still have it open.

        A later search takes a file without a state for unread, unless it is older than a saved
        state. So all stay until the newest is saved as read, and each until the log's is newer.
        """

        def is_saved(file: ListedFile) -> bool:
            state = self._states.get(file.path)
            covers = bool(state and state.covers(file.version))
            return covers and not self._checkpoints.is_in_flight(file.path)

        *older, newest = sorted(rotated, key=oldest_first)
        live = self._states.get(log)
        cutoff = live.modified if live and live.modified is not None else math.inf
        return [
            file
            for file in older
            if is_saved(newest) and is_saved(file) and (file.modified or 0) < cutoff
            if (state := self._states.get(file.path)) and state.status != "failed"
        ]

    async def _is_current(self, search: RotationSearch) -> bool:
        """Whether the logs were not rotated again while the search ran."""
        now = RotationSearch(self._context, Listing(), {}, set())
        logs = set(map(search.log_for, search.lost))
        return await now.rotated_files(logs) == await search.rotated_files(logs)

    def _apply(self, search: RotationSearch) -> None:
        for path in search.lost:
            self._states.forget(path)
            if path in search.unlisted:
                search.listing.files.pop(path, None)
        for file, state in search.found.values():
            self._states.save(file.path, state)
            search.listing.files[file.path] = file
            with suppress(ValueError):  # a log that was just renamed may not have been made again
                search.listing.missing.remove(state.moved_from or "")

    async def _find_copies(self, search: RotationSearch) -> None:
        known, files, self._copies = self._checkpoints.all_latest(), search.listing.files, set()
        for file in map(files.__getitem__, files.keys() - known.keys()):
            log = log_of(file.path, self._context.settings)
            if log in known and log in files and await search.is_copy(file, files[log]):
                self._copies.add(file.path)

    async def _skip_earlier_files(self, search: RotationSearch) -> None:
        """Skips the file that was rotated just before a log was first seen, as it looks new."""
        files = search.listing.files
        for log in sorted(files.keys() - self._checkpoints.all_latest().keys()):
            for file in (await search.earlier_files(files[log]))[-1:]:
                self._states.save(file.path, replace(await self._skip(file), moved_from=log))
                files[file.path] = file
