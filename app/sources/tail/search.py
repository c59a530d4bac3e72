"""Finds where a tailed file's bytes are after a rotation.

A file has moved when its path no longer holds the bytes that were read and another file does. Few
bytes prove little, as logs may start with the same lines, so then the other's name must fit too.
"""

import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

from msgspec.structs import replace

from ...config.source import SourceSettings
from ...errors import ClientError, RemoteError
from ...remote.base import DirEntry, EntryType, RemoteNotFoundError, TruncatedListingError
from ...remote.filesystem import FileSystem
from ..download import ChangedError, Download
from ..file_state import FileState
from ..listing import ListedFile, Listing, concerns_server, each, unless_refused
from ..moves import is_same_file
from ..reader import BlockReader
from ..unpacking import encoding_of
from .rotated_names import Age, log_of, oldest_first

_DISTINCT_BYTES = 1024
"""Fewer bytes than this may be a header that other logs have too."""


class RotationSearch:
    """Works out, for one listing, where the bytes of each mark are now. It saves nothing."""

    def __init__(
        self,
        settings: SourceSettings,
        store: FileSystem,
        reader: BlockReader,
        listing: Listing,
        known: dict[str, FileState],
        unlisted: set[str],
    ) -> None:
        self.listing = listing
        self.unlisted = unlisted
        """The rotated files that `paths` does not match, and that were added to the listing."""
        self.lost: set[str] = set()
        """The paths that no longer hold the bytes that were read there."""
        self.short: list[str] = []
        """Logs that changed, and of which so little was read that a new file could start alike."""
        self.doubtful: set[str] = set()
        """The same, for rotated files: each may have grown, or been replaced by the next."""
        self.found: dict[str, tuple[ListedFile, FileState]] = {}
        self._settings = settings
        self._store = store
        self._reader = reader
        self._known = known
        self._folders: dict[str, dict[str, DirEntry]] = {}
        self._rotated: defaultdict[str | None, list[str]] = defaultdict(list)
        """The rotated files of each log in those folders."""
        self._strict = False

    async def check_paths(self) -> None:
        known, files = self._known, self.listing.files
        self.lost = set(filter(self.listing.lacks, known.keys() - files.keys()))
        # A rename keeps size and time, so a file that looks unchanged may have replaced another.
        versions = {known[path].version for path in self.lost}
        for path, file in files.items():
            if not (mark := known.get(path)) or not mark.covers(file) or mark.unsure:
                versions |= {file.version, mark.version if mark else file.version}
        # The same holds for a rotated file from the same second as a file that changed.
        seconds = {modified for _, modified in versions}
        versions |= {m.version for m in known.values() if m.moved_from and m.modified in seconds}

        async def check(file: ListedFile) -> None:
            mark = known[file.path]
            is_settled = mark.covers(file) and not mark.unsure
            if is_settled and self._reader.grows(file) and not mark.is_begun:
                return  # it is empty, or `watch` read it and made another kind of fingerprint
            if not await self._is_in_place(file, mark):
                self.lost.add(file.path)
            elif mark.size >= _DISTINCT_BYTES or is_settled:
                return
            elif self._log(file.path) == file.path:
                self.short.append(file.path)
            elif not mark.covers(file):
                self.doubtful.add(file.path)

        suspects = [f for f in files.values() if f.version in versions and f.path in known]
        await each(check, suspects, min(len(suspects), self._settings.parallel_files))

    async def is_needed(self) -> bool:
        if self.lost or self.doubtful:
            return True
        return any([await self._since_read(path) for path in self.short])

    async def run(self, copies: dict[str, str], *, strict: bool) -> None:
        """If `strict`, raises `ChangedError` when a file is not what the listing said."""
        self._strict = strict
        known = self._known
        for path in sorted(self.doubtful):  # a rename keeps the size and the time
            others = await self._files(await self._rotated_names(self._log(path)))
            same = [file.path for file in others if file.version == known[path].version]
            if await self._find(path, same):
                self.lost.add(path)
        # Older and longer files choose first, as a short one's bytes may be the start of theirs.
        order = {p: (not known[p].size, self._log(p) == p, -known[p].size) for p in self.lost}
        for path in sorted(self.lost, key=lambda p: (order[p], p)):
            moved = await self._find(path, await self._rotated_names(self._log(path)))
            moved = moved or await self._find(path, await self._other_names(path))
            await self._relocate(path, moved, copies)
        for path in self.short:
            live, newer = self.listing.files[path], await self._since_read(path)
            others = [f for f in newer if f.size > live.size or not await self.is_copy(f, live)]
            if others and await self._matches(others[0], path):
                self.lost.add(path)
                await self._relocate(path, others[0], copies)

    async def earlier_files(self, log: ListedFile) -> list[ListedFile]:
        """For a new log: its unlisted rotated files that are not older by their time."""
        files = await self._newer(log.path, _since(FileState(*log.version, "partial")))
        return [file for file in files if file.path not in self.listing.files]

    async def rotated_files(self, logs: Iterable[str]) -> set[ListedFile]:
        """As this search sees them."""
        return set(await self._files([p for log in logs for p in await self._rotated_names(log)]))

    @property
    def logs(self) -> set[str]:
        return set(map(self._log, self.lost))

    async def is_copy(self, file: ListedFile, log: ListedFile) -> bool:
        """Whether one of the two files is the start of the other."""

        async def sample(one: ListedFile) -> bytes:
            return await Download(self._store, one, growing=True).sample(min(file.size, log.size))

        with suppress(ChangedError):
            if self._reader.grows(file) and (own := await unless_refused(sample(file), b"")):
                return own == await unless_refused(sample(log), b"")
        return False

    async def _relocate(self, path: str, moved: ListedFile | None, copies: dict[str, str]) -> None:
        mark, log = self._known[path], self._log(path)
        before = await self._newest_known(log)
        if moved and moved.version == mark.version and self._grows(moved.path) == self._grows(path):
            self.found[moved.path] = moved, replace(mark, moved_from=log)
        elif moved:  # all its bytes identify it better than those that were read
            fingerprint = (await self._unread(moved, log)).fingerprint
            self.found[moved.path] = moved, mark.resumed_in(moved, fingerprint, log)
        if log != path:
            return
        # With several rotations between two listings, some files were never seen as the log.
        unseen = await self._newer(log, oldest_first(moved) if moved else _after(mark))
        between = [file for file in await self._newer(log, before) if file not in unseen]
        if moved and before[0] >= 0:
            unseen += between
        elif not moved and between and mark.state == "read":
            # copytruncate made it before the last lines that were read, so it holds nothing new.
            copy = between[-1]
            if copy.size <= mark.size and (copy.path in copies or not self._is_listed(copy.path)):
                self.found[copy.path] = copy, FileState(*copy.version, "skipped", moved_from=log)
        for file in unseen:
            self.found[file.path] = file, await self._unread(file, log)
        if (live := self.listing.files.get(log)) and log not in self.found and self._grows(log):
            # It may be rotated again before it is opened.
            empty = await self._unread(ListedFile(log, 0, mark.modified), None)
            self.found[log] = live, empty

    async def _unread(self, file: ListedFile, log: str | None) -> FileState:
        download = Download(self._store, file, growing=self._grows(file.path))
        try:
            await unless_refused(download.identify(), None)
        except ChangedError:
            if self._strict:
                raise
        return FileState(*file.version, "partial", fingerprint=download.fingerprint, moved_from=log)

    async def _find(self, path: str, candidates: list[str]) -> ListedFile | None:
        """The likeliest of the candidates that holds what was read at `path`."""
        mark = self._known[path]
        files = await self._files([p for p in candidates if p != path and self._is_free(p, mark)])
        if mark.size < _DISTINCT_BYTES and self._log(path) == path:  # older files may start alike
            newest = await self._newest_known(path)
            files = [file for file in files if oldest_first(file) > newest]
        elif not mark.size:  # any file would match, but the newer ones were the log
            newest = await self._newest_known(self._log(path))
            files = [file for file in files if not file.size or oldest_first(file) < newest]
        files.sort(
            key=lambda f: (not self._grows(f.path), f.version != mark.version, oldest_first(f))
        )
        for file in files:
            is_proof = mark.size >= _DISTINCT_BYTES and self._grows(file.path)
            is_recent = (file.modified or 0) >= (mark.modified or 0)
            if (is_proof or is_recent) and await self._matches(file, path):
                return file
        return None

    async def _other_names(self, path: str) -> list[str]:
        """What `path` may be called now. The less was read, the more the name must resemble it."""
        mark, files = self._known[path], self.listing.files
        log = self._log(path)
        name = posixpath.basename(log)
        stem, ending = map(re.escape, posixpath.splitext(name))
        variant = re.compile(rf"{stem}[-_.\d]+(old|bak|prev)?({ending})?(\.\w+)?")
        is_distinct = mark.size >= _DISTINCT_BYTES
        has_lines = is_distinct or bool(mark.position and mark.position.line > 2)

        def fits(other: str) -> bool:
            other_name = posixpath.basename(other)
            is_listed = self._is_listed(other)
            if other_name.startswith(name) or (has_lines and variant.fullmatch(other_name)):
                return True
            if self._grows(other) != self._grows(path):  # unpacking a file to compare it is costly
                family = log_of(path, self._settings)
                return is_listed and bool(family) and log_of(other, self._settings) == family
            return (has_lines or files[other].version == mark.version) if is_listed else is_distinct

        paths = {*files, *await self._folder_of(log)}.difference(await self._rotated_names(log))
        return sorted(filter(fits, filter(self._is_free, paths))) if mark.size else []

    async def _newer(self, log: str, age: Age) -> list[ListedFile]:
        """The log's rotated files that have no mark and are newer than `age`, oldest first."""
        files = await self._files(list(filter(self._is_free, await self._rotated_names(log))))
        files = sorted((file for file in files if oldest_first(file) > age), key=oldest_first)
        return files[:-1] if files and await self._is_live(files[-1], log) else files

    async def _is_live(self, file: ListedFile, log: str) -> bool:
        """Whether it is the log under a second name, as when app.log is a link to today's file."""
        listed = self.listing.files.get(log)
        if not listed or file.size < listed.size:
            return False
        now = await unless_refused(file_at(self._store, log), None)
        return bool(now and file.size <= now.size and await self.is_copy(file, now))

    async def _since_read(self, log: str) -> list[ListedFile]:
        return await self._newer(log, max(await self._newest_known(log), _since(self._known[log])))

    async def _newest_known(self, log: str) -> Age:
        """Empty files do not count, as one cannot be told from the next."""
        names = await self._rotated_names(log)
        sure = [p for p in names if p in self.found or not (self._is_free(p) or p in self.doubtful)]
        files = [file for file in await self._files(sure) if file.size]
        return max(map(oldest_first, files), default=(-math.inf, []))

    async def _rotated_names(self, log: str) -> list[str]:
        await self._folder_of(log)
        return self._rotated[log]

    async def _folder_of(self, path: str) -> dict[str, DirEntry]:
        if (folder := posixpath.dirname(path)) not in self._folders:
            try:
                entries = await self._store.entries(folder)
            except RemoteError as error:
                if concerns_server(error):
                    raise
                entries = error.entries if isinstance(error, TruncatedListingError) else []
            wanted = (one for one in entries if "/" not in one.name and not one.is_link)
            self._folders[folder] = held = {posixpath.join(folder, e.name): e for e in wanted}
            for other in held:
                # While app.log.1 is there, app.log.1.gz is still being written.
                inner = encoding_of(other, self._settings).inner_name
                if inner == other or inner not in held:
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
                    file = await unless_refused(file_at(self._store, path), None)
            files += [file] if file else []
        return files

    def _is_listed(self, path: str) -> bool:
        return path in self.listing.files and path not in self.unlisted

    def _is_free(self, path: str, longer: FileState | None = None) -> bool:
        """Whether no mark belongs to the file. A doubtful mark gives way to a `longer` one."""
        if path in self.found:
            return False
        if longer and path in self.doubtful and longer.size > self._known[path].size:
            return True
        return path not in self._known or path in self.lost

    def _log(self, path: str) -> str:
        """The log that the file with this mark was rotated from, or else the path itself."""
        log = self._known[path].moved_from
        if not log and (named := log_of(path, self._settings)) in self._known:
            log = named
        return log or path

    def _grows(self, path: str) -> bool:
        return self._reader.grows(ListedFile(path, 0, None))

    async def _is_in_place(self, file: ListedFile, mark: FileState) -> bool:
        """True if it cannot be told. Reading the file then fails too, and blocks no other file."""
        for _ in range(2):  # the first try may have met a lost connection
            with suppress(ChangedError, RemoteError):
                return await self._holds(file, mark, file.path)
        return True

    async def _matches(self, file: ListedFile, path: str) -> bool:
        try:
            return await unless_refused(self._holds(file, self._known[path], path), False)
        except ChangedError:
            if self._strict:
                raise
            return False

    async def _holds(self, file: ListedFile, mark: FileState, path: str) -> bool:
        """Whether the file starts with the bytes that `mark` was made from, at `path`."""
        grew, grows = self._grows(path), self._reader.grows(file)
        if not (grew and mark.fingerprint):
            return grew == grows and await is_same_file(self._store, file, mark)
        if not grows:
            with suppress(ClientError):
                return await self._reader.unpacked_sample(file, mark.size) == mark.fingerprint
            return False
        download = Download(self._store, file, growing=True)
        return file.size >= mark.size and await download.sample(mark.size) == mark.fingerprint


def _since(mark: FileState) -> Age:
    """Before every file of the same second as the mark."""
    return math.nextafter(mark.modified or 0, -math.inf), []


def _after(mark: FileState) -> Age:
    """Past the whole second of the mark's time, within which nothing tells the order."""
    return mark.modified or 0, [2**63]


async def file_at(store: FileSystem, path: str) -> ListedFile | None:
    with suppress(RemoteNotFoundError):
        if (entry := await store.stat(path)).type is EntryType.FILE and entry.size is not None:
            return ListedFile(path, entry.size, entry.modified)
    return None
