"""Finds where a tailed file's bytes are after a rotation.

A file has moved when its path no longer holds the bytes that were read and another file does. If
under 1 KiB was read, the other file's name must fit too, as logs may start with the same lines.
"""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from ..errors import ClientError, RemoteError
from ..remote.filesystem import DirEntry, EntryType, FileSystem, TruncatedListingError
from ..remote.refusals import RemoteNotFoundError
from ..state.file_state import FileState
from .blocks import encoding_of
from .context import SourceContext
from .listing import ListedFile, Listing
from .reader import ChangedError, Download, is_same_file
from .remote_calls import for_each, raise_if_server_failure, retry_if_refused, unless_refused
from .rotated_names import Age, just_before, log_of, oldest_first

_DISTINCT_BYTES = 1024
"""Fewer bytes than this may be a header that other logs have too."""


@dataclass
class RotationSearch:
    """Works out, for one listing, which file now holds the bytes that were read at each path."""

    context: SourceContext
    listing: Listing
    known: dict[str, FileState]
    unlisted: set[str]
    """The rotated files that `paths` does not match, and that were added to the listing."""

    def __post_init__(self) -> None:
        self.lost: set[str] = set()
        """The paths that no longer hold the bytes that were read there."""
        self.short_logs: list[str] = []
        """Changed logs of which under 1 KiB was read, so that a new file may start alike."""
        self.short_rotated: set[str] = set()
        """The same, for rotated files: each may have grown, or been replaced by the next."""
        self.found: dict[str, tuple[ListedFile, FileState]] = {}
        """The result: the state to save at each path. The search itself saves nothing."""
        self._settings = self.context.settings
        self._fs = self.context.fs
        self._grows = self.context.reader.grows
        self._folders: dict[str, dict[str, DirEntry]] = {}
        self._rotated: defaultdict[str | None, list[str]] = defaultdict(list)
        """The rotated files of each log in those folders."""
        self._ignored_errors: list[type[Exception]] = [ChangedError]

    async def check_paths(self) -> None:
        """Fills in `lost`, `short_logs` and `short_rotated`."""
        known, files = self.known, self.listing.files
        self.lost = set(filter(self.listing.lacks, known.keys() - files.keys()))
        # A rename keeps size and time, so a file that looks unchanged may have replaced another.
        versions = {known[path].version for path in self.lost}
        for path, file in files.items():
            if not (state := known.get(path)) or not state.covers(file.version) or state.unsure:
                versions |= {file.version, state.version if state else file.version}
        # The same holds for a rotated file from the same second as a file that changed.
        seconds = {modified for _, modified in versions}
        versions |= {s.version for s in known.values() if s.moved_from and s.modified in seconds}

        async def check(file: ListedFile) -> None:
            state = known[file.path]
            is_settled = state.covers(file.version) and not state.unsure
            if is_settled and self._grows(file.path) and not state.is_begun:
                return  # it is empty, or `watch` read it and made another kind of fingerprint
            if not await self._is_in_place(file):
                self.lost.add(file.path)
            elif state.size >= _DISTINCT_BYTES or is_settled:
                return
            elif self.log_for(file.path) == file.path:
                self.short_logs.append(file.path)
            elif not state.covers(file.version):
                self.short_rotated.add(file.path)

        suspects = [f for f in files.values() if f.version in versions and f.path in known]
        await for_each(check, suspects, self._settings.parallel_files)

    async def is_needed(self) -> bool:
        if self.lost or self.short_rotated:
            return True
        logs = [*self.short_logs, *filter(self.listing.files.get, self._logs_without_state())]
        return any([await self._rotated_since_read(log) for log in logs])

    async def run(self, copies: set[str], *, strict: bool) -> None:
        """If `strict`, raises `ChangedError` when a file is not what the listing said."""
        self._ignored_errors = [] if strict else [ChangedError]
        known = self.known
        for path in sorted(self.short_rotated):  # a rename keeps the size and the time
            others = await self._files(await self._rotated_names(self.log_for(path)))
            same = [file.path for file in others if file.version == known[path].version]
            if await self._find(path, same):
                self.lost.add(path)
        # Match older and longer files first, as a short one's bytes may be the start of theirs.
        order = {p: (not known[p].size, self.log_for(p) == p, -known[p].size) for p in self.lost}
        for path in sorted(self.lost, key=lambda p: (order[p], p)):
            moved = await self._find(path, await self._rotated_names(self.log_for(path)))
            moved = moved or await self._find(path, await self._other_names(path))
            await self._relocate(path, moved, copies)
        for path in self.short_logs:
            live, newer = self.listing.files[path], await self._rotated_since_read(path)
            others = [f for f in newer if f.size > live.size or not await self.is_copy(f, live)]
            if others and await self._matches(others[0], path):
                self.lost.add(path)
                await self._relocate(path, others[0], copies)
            else:  # it was rotated between a listing and the read, which then got the new log
                for file in (file for file in others if self._grows(file.path)):
                    self.found[file.path] = file, await self._unread_state(file, path)
        for log in self._logs_without_state():
            for file in await self._rotated_since_read(log):
                self.found[file.path] = file, await self._unread_state(file, log)

    async def earlier_files(self, log: ListedFile) -> list[ListedFile]:
        """For a new log: its unlisted rotated files that are not older by their time."""
        files = await self._newer(log.path, just_before(log.modified))
        return [file for file in files if file.path not in self.listing.files]

    async def rotated_files(self, logs: Iterable[str]) -> set[ListedFile]:
        return set(await self._files([p for log in logs for p in await self._rotated_names(log)]))

    async def is_copy(self, file: ListedFile, log: ListedFile) -> bool:
        """Whether one of the two files is the start of the other."""
        if not self._grows(file.path):
            return False
        size = min(file.size, log.size)
        with suppress(ChangedError):
            own = await unless_refused(self._sample(file, size), b"")
            return bool(own) and own == await unless_refused(self._sample(log, size), b"")
        return False

    async def _relocate(self, path: str, moved: ListedFile | None, copies: set[str]) -> None:
        state, log = self.known[path], self.log_for(path)
        before = await self._newest_known(log)
        is_unchanged = moved and moved.version == state.version
        if moved and is_unchanged and self._grows(moved.path) == self._grows(path):
            self.found[moved.path] = moved, replace(state, moved_from=log)
        elif moved:  # fingerprint all of it, which is more distinct than the part that was read
            fingerprint = (await self._unread_state(moved, log)).fingerprint
            self.found[moved.path] = moved, state.resumed_in(moved.version, fingerprint, log)
        if log != path:
            return
        # With several rotations between two listings, some files were never seen as the log.
        after_last_read = state.modified or 0, [2**63]  # newer than all files of that second
        unseen = await self._newer(log, oldest_first(moved) if moved else after_last_read)
        between = [file for file in await self._newer(log, before) if file not in unseen]
        if moved and before[0] >= 0:
            unseen += between
        elif not moved and between and state.status == "read":
            # Skip copytruncate's copy if it was made before the last lines that were read.
            copy = between[-1]
            if copy.size <= state.size and (copy.path in copies or not self._is_listed(copy.path)):
                self.found[copy.path] = copy, FileState(*copy.version, "skipped", moved_from=log)
        for file in unseen:
            self.found[file.path] = file, await self._unread_state(file, log)
        if (live := self.listing.files.get(log)) and log not in self.found and self._grows(log):
            # Give the new log a state now, as it may be rotated again before it is opened.
            empty = await self._unread_state(ListedFile(log, 0, state.modified), None)
            self.found[log] = live, empty

    async def _unread_state(self, file: ListedFile, log: str | None) -> FileState:
        download = Download(self._fs, file, growing=self._grows(file.path))
        with suppress(*self._ignored_errors):
            await unless_refused(download.identify(), None)
        return FileState(*file.version, "partial", fingerprint=download.fingerprint, moved_from=log)

    async def _find(self, path: str, candidates: list[str]) -> ListedFile | None:
        """The likeliest of the candidates that holds what was read at `path`."""
        state = self.known[path]
        files = await self._files([p for p in candidates if p != path and self._is_free(p, state)])
        if state.size < _DISTINCT_BYTES and self.log_for(path) == path:
            # Leave out older rotated files, which may start with the same few bytes.
            newest = await self._newest_known(path)
            files = [file for file in files if oldest_first(file) > newest]
        elif not state.size:
            # Any file matches an empty one. Leave out the newer ones, which were the log itself.
            newest = await self._newest_known(self.log_for(path))
            files = [file for file in files if not file.size or oldest_first(file) < newest]
        files.sort(key=oldest_first)
        files.sort(key=lambda file: (not self._grows(file.path), file.version != state.version))
        for file in files:
            is_proof = state.size >= _DISTINCT_BYTES and self._grows(file.path)
            is_recent = (file.modified or 0) >= (state.modified or 0)
            if (is_proof or is_recent) and await self._matches(file, path):
                return file
        return None

    async def _other_names(self, path: str) -> list[str]:
        """What `path` may be called now. The less was read, the more the name must resemble it."""
        state, files = self.known[path], self.listing.files
        log = self.log_for(path)
        name = posixpath.basename(log)
        stem, ending = map(re.escape, posixpath.splitext(name))
        variant = re.compile(rf"{stem}[-_.\d]+(old|bak|prev)?({ending})?(\.\w+)?")
        is_distinct = state.size >= _DISTINCT_BYTES
        has_lines = is_distinct or bool(state.position and state.position.line > 2)

        def fits(other: str) -> bool:
            other_name = posixpath.basename(other)
            is_listed = self._is_listed(other)
            if other_name.startswith(name) or (has_lines and variant.fullmatch(other_name)):
                return True
            if self._grows(other) != self._grows(path):  # decompressing a file to compare is slow
                family = log_of(path, self._settings)
                return is_listed and bool(family) and log_of(other, self._settings) == family
            return has_lines or files[other].version == state.version if is_listed else is_distinct

        paths = {*files, *await self._folder_of(log)}.difference(await self._rotated_names(log))
        return sorted(filter(fits, filter(self._is_free, paths))) if state.size else []

    async def _newer(self, log: str, age: Age) -> list[ListedFile]:
        """The log's rotated files that have no state and are newer than `age`, oldest first."""
        files = await self._files(list(filter(self._is_free, await self._rotated_names(log))))
        files = sorted((file for file in files if oldest_first(file) > age), key=oldest_first)
        return files[:-1] if files and await self._is_live(files[-1], log) else files

    async def _is_live(self, file: ListedFile, log: str) -> bool:
        """Whether it is the log under a second name, as when app.log is a link to today's file."""
        listed = self.listing.files.get(log)
        if not listed or file.size < listed.size:
            return False
        now = await unless_refused(file_at(self._fs, log), None)
        return bool(now and file.size <= now.size and await self.is_copy(file, now))

    async def _rotated_since_read(self, log: str) -> list[ListedFile]:
        own = [s for s in self.known.values() if s.moved_from == log]
        modified = max(s.modified or 0 for s in ([self.known[log]] if log in self.known else own))
        return await self._newer(log, max(await self._newest_known(log), just_before(modified)))

    def _logs_without_state(self) -> list[str]:
        """Those that were missing after a rotation. They may have been made and rotated since."""
        return sorted({s.moved_from for s in self.known.values() if s.moved_from} - {*self.known})

    async def _newest_known(self, log: str) -> Age:
        """The age of the newest rotated file with a state. Empty ones are alike, so none counts."""
        names = await self._rotated_names(log)
        certain = {p for p in names if not self._is_free(p)} - self.short_rotated
        assigned = [p for p in names if p in certain or p in self.found]
        files = [file for file in await self._files(assigned) if file.size]
        return max(map(oldest_first, files), default=(-math.inf, []))

    async def _rotated_names(self, log: str) -> list[str]:
        await self._folder_of(log)
        return self._rotated[log]

    async def _folder_of(self, path: str) -> dict[str, DirEntry]:
        if (folder := posixpath.dirname(path)) not in self._folders:
            try:
                entries = await retry_if_refused(partial(self._fs.entries, folder))
            except RemoteError as error:
                raise_if_server_failure(error)
                entries = error.entries if isinstance(error, TruncatedListingError) else []
            wanted = (one for one in entries if "/" not in one.name and not one.is_link)
            self._folders[folder] = by_path = {posixpath.join(folder, e.name): e for e in wanted}
            for other in by_path:
                # While app.log.1 is there, app.log.1.gz is still being written.
                inner = encoding_of(other, self._settings).inner_name
                if inner == other or inner not in by_path:
                    self._rotated[log_of(other, self._settings)].append(other)
        return self._folders[folder]

    async def _files(self, paths: list[str]) -> list[ListedFile]:
        files = []
        for path in paths:
            if not (file := self.listing.files.get(path)):
                entry = (await self._folder_of(path))[path]
                if entry.type is EntryType.FILE and entry.size is not None:
                    file = ListedFile(path, entry.size, entry.modified)
                elif entry.type in (EntryType.FILE, EntryType.OTHER):
                    file = await unless_refused(file_at(self._fs, path), None)
            files += [file] if file else []
        return files

    def _is_listed(self, path: str) -> bool:
        return path in self.listing.files and path not in self.unlisted

    def _is_free(self, path: str, longer: FileState | None = None) -> bool:
        """Whether the file has no state, or a `short_rotated` one with less read than `longer`."""
        if path in self.found:
            return False
        if longer and path in self.short_rotated and longer.size > self.known[path].size:
            return True
        return path not in self.known or path in self.lost

    def log_for(self, path: str) -> str:
        """The log that the file at `path` was rotated from, or else the path itself."""
        if moved_from := self.known[path].moved_from:
            return moved_from
        return log if (log := log_of(path, self._settings)) and log in self.known else path

    async def _is_in_place(self, file: ListedFile) -> bool:
        """Returns True after an error. The read then fails too, without blocking other files."""
        for _ in range(2):  # the first try may have met a lost connection
            with suppress(ChangedError, RemoteError):
                return await self._has_content(file, file.path)
        return True

    async def _matches(self, file: ListedFile, path: str) -> bool:
        with suppress(*self._ignored_errors):
            return await unless_refused(self._has_content(file, path), False)
        return False

    async def _has_content(self, file: ListedFile, path: str) -> bool:
        """Whether the file starts with the bytes that were read at `path`."""
        state, grew, grows = self.known[path], self._grows(path), self._grows(file.path)
        if not (grew and state.fingerprint):
            return grew == grows and await is_same_file(self._fs, file, state)
        if not grows:
            with suppress(ClientError):
                unpacked = await self.context.reader.unpacked_sample(file, state.size)
                return unpacked == state.fingerprint
            return False
        return file.size >= state.size and await self._sample(file, state.size) == state.fingerprint

    async def _sample(self, file: ListedFile, size: int) -> bytes:
        return await Download(self._fs, file, growing=True).sample(size)


async def file_at(fs: FileSystem, path: str) -> ListedFile | None:
    with suppress(RemoteNotFoundError):
        if (entry := await fs.stat(path)).type is EntryType.FILE and entry.size is not None:
            return ListedFile(path, entry.size, entry.modified)
    return None
