"""Orphans: temporary files that a failed upload or a crash left on the server."""

import heapq
import posixpath
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from weakref import WeakValueDictionary

from ... import logs, paths
from ...errors import RemoteError, ServerRefusalError
from ...journal.destination import DestinationJournal
from ...remote.filesystem import DirEntry, EntryType
from ...remote.refusals import RemoteNotFoundError, RemotePermissionError, RemoteUnsupportedError
from ...remote.upload_session import UploadSession
from ..health import Health
from ..upload import MemoryBody
from .directory import RemoteDirectory

MAX_TRACKED = 10_000
MAX_SWEPT_FOLDERS = 1_000
MAX_SWEPT_ENTRIES = 200_000


class Orphans:
    """Remembers one destination's orphans, finds more by listing the server, and removes them."""

    def __init__(
        self, directory: RemoteDirectory, health: Health, journal: DestinationJournal
    ) -> None:
        self._journal = journal
        self._directory = directory
        self._health = health
        self._to_remove: dict[str, None] = {}
        self._known: set[str] = set()
        """Those that are known to be on the server. The metric counts only these."""
        self.in_use: WeakValueDictionary[str, object] = WeakValueDictionary()
        """This process's own temporary files. Some servers set a file's time only at its open."""
        self.replaced: dict[str, None] = {}
        """The names that this process has given a new file, and has not moved aside since."""

    def mark_replaced(self, names: Iterable[str]) -> None:
        for name in names:
            self.replaced.pop(name, None)
            self.replaced[name] = None
        while len(self.replaced) > MAX_TRACKED:
            del self.replaced[next(iter(self.replaced))]

    async def discard(self, session: UploadSession | None, path: str, *, certain: bool) -> None:
        """Removes our own temporary file now, or else remembers it for a later connection."""
        self.in_use.pop(path, None)
        try:
            if session:
                await session.remove(self._directory.remote(path))
                return
        except RemoteNotFoundError:
            return
        except RemoteError:
            pass
        self.track(path, certain=certain, remove=True)

    async def put_back(self, session: UploadSession, aside: str, path: str) -> bool:
        """Returns whether the old file at `aside` got its name back. If that is taken, it goes."""
        directory = self._directory
        is_aside = await directory.exists(session, aside)
        if is_aside and await directory.exists(session, path):
            await self.discard(session, aside, certain=True)
            return False
        try:
            await session.rename(directory.remote(aside), directory.remote(path))
        except ServerRefusalError as error:
            if await directory.is_gone(session, aside, error):
                return False
            raise
        return True

    def track(self, path: str, *, certain: bool, remove: bool) -> None:
        """`certain` says that the file is known to exist, and `remove` that it may be removed."""
        if remove and len(self._to_remove) < MAX_TRACKED:
            self._to_remove[path] = None
        if certain and path not in self._known and len(self._known) < MAX_TRACKED:
            self._known.add(path)
            self._health.orphans = len(self._known)
            destination = self._health.destination
            logs.warning(
                "a temporary file is left on the server", destination=destination, path=path
            )

    async def remove_all(self, session: UploadSession) -> None:
        for path in list(self._to_remove):
            try:
                await session.remove(self._directory.remote(path))
                self._health.metrics.orphans_removed.inc()
            except RemoteNotFoundError:
                pass
            except RemoteError:
                continue
            del self._to_remove[path]
            self._known.discard(path)
            self._health.orphans = len(self._known)

    async def sweep(self, session: UploadSession) -> None:
        """Lists the server, and removes or reports the temporary files older than `orphan_age`."""
        settings = self._directory.settings
        try:
            found = await self._list_temporary_files(session)
        except (RemotePermissionError, RemoteUnsupportedError):
            self._health.sweep = "off: the server forbids listing"
            return

        old_files = [path for path in found if self._parts_of(path)["old"]]
        for path in old_files:
            del found[path]  # its time is that of its own upload

        # A temporary file with an open intent shows whoever settles that it has not been renamed.
        needed = await self._journal.open_temporary_files() if found else []
        needed += map(self._directory.withdrawn_path, needed.copy())
        spared = {*map(posixpath.basename, needed)}

        def old_at(now: float) -> list[str]:
            since = now - settings.orphan_age
            old = [path for path, time in found.items() if time < since and path not in self.in_use]
            return [path for path in old if posixpath.basename(path) not in spared]

        old, server_time = old_at(time.time()), None
        if old and settings.orphans == "remove":
            # If the server's clock is behind ours, another replica's current upload looks old.
            server_time = await self._read_clock(session, posixpath.dirname(old[0]))
        if server_time is not None:
            old = old_at(server_time)
        for path in old:
            self.track(path, certain=True, remove=server_time is not None)
        unfinished = {self._parts_of(path)["tag"]: path in old for path in found}
        for path in old_files:
            if (crashed := unfinished.get(self._parts_of(path)["tag"])) is not False:
                old += await self._settle_old_file(session, path, crashed=bool(crashed))
        await self._end_sweep(session, old)

    async def _end_sweep(self, session: UploadSession, old: list[str]) -> None:
        self._known &= {*old, *self._to_remove}  # someone else has removed the others
        self._health.orphans = len(self._known)
        await self.remove_all(session)
        self._health.sweep = "on"
        self._health.metrics.last_sweep.set_to_current_time()

    def _parts_of(self, path: str) -> re.Match[str]:
        match = self._directory.match_temporary(path)
        assert match
        return match

    async def _settle_old_file(
        self, session: UploadSession, aside: str, *, crashed: bool
    ) -> list[str]:
        """For a file that a replacement moved aside. Returns its path if it has to stay.

        It is put back if no new file has had its name, and removed if another file has it now.
        Else it stays: the partner may have taken the new file, and must not get the old one.
        """
        settings = self._directory.settings
        path = posixpath.join(posixpath.dirname(aside), self._parts_of(aside)["name"])
        with suppress(ServerRefusalError):  # a path in `tempDirectory` does not show the folder
            if settings.orphans == "remove" and not settings.temp_directory:
                if await self._directory.exists(session, path):
                    await self.discard(session, aside, certain=True)
                    return []
                may_go_back = crashed and path not in self.replaced
                if may_go_back and await self.put_back(session, aside, path):
                    return []
        self.track(aside, certain=True, remove=False)
        return [aside]

    async def _list_temporary_files(self, session: UploadSession) -> dict[str, float]:
        """Returns their modification times by path. It lists the newest folders first.

        A folder's rank is the number of newer siblings that it and its parents have. So one
        tenant's many old folders cannot use up the limits before another's newest is listed.
        """
        root = self._directory.settings.temp_directory or ""
        found: dict[str, float] = {}
        queue = [(0, root)]
        entries = 0
        for _ in range(MAX_SWEPT_FOLDERS):
            if not queue or entries >= MAX_SWEPT_ENTRIES:
                break
            rank, folder = heapq.heappop(queue)
            subfolders: list[DirEntry] = []
            try:
                async for entry in session.list(self._directory.remote(folder)):
                    if entry.type is EntryType.FOLDER and "/" not in entry.name:
                        subfolders.append(entry)
                    elif self._is_temporary_file(entry) and entry.modified:
                        found[posixpath.join(folder, entry.name)] = entry.modified
                    if (entries := entries + 1) >= MAX_SWEPT_ENTRIES:
                        break
            except ServerRefusalError:
                if folder == root:
                    raise
            subfolders.sort(key=lambda entry: (entry.modified or 0, entry.name), reverse=True)
            for newer, entry in enumerate(subfolders):
                heapq.heappush(queue, (rank + newer, posixpath.join(folder, entry.name)))
        return found

    async def _read_clock(self, session: UploadSession, folder: str) -> float | None:
        """Returns the earlier of our time and that which the server gives a new empty file."""
        path = posixpath.join(
            folder, paths.temporary_name("clock", self._directory.settings.temp_extension)
        )
        handle = None
        try:
            handle = await session.create(self._directory.remote(path))
            await session.write_and_close(handle, MemoryBody([]).read(), 1)
            modified = (await session.stat(self._directory.remote(path))).modified
        except ServerRefusalError:
            return None
        finally:
            if handle:
                await self.discard(session, path, certain=True)
        return None if modified is None else min(modified, time.time())

    def _is_temporary_file(self, entry: DirEntry) -> bool:
        is_file = entry.type is EntryType.FILE and "/" not in entry.name
        return is_file and bool(self._directory.match_temporary(entry.name))
