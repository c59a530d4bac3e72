"""Orphans: temporary files that a failed upload or a crash left on the server."""

import heapq
import posixpath
import time

from ... import logs, paths
from ...errors import RemoteError, ServerRefusalError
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

    def __init__(self, directory: RemoteDirectory, health: Health) -> None:
        self._directory = directory
        self._health = health
        self._to_remove: dict[str, None] = {}
        self._known: set[str] = set()
        """Those that are known to be on the server. The metric counts only these."""

    async def discard(self, session: UploadSession | None, path: str, *, certain: bool) -> None:
        """Removes our own temporary file now, or else remembers it for a later connection."""
        try:
            if session:
                await session.remove(self._directory.remote(path))
                return
        except RemoteNotFoundError:
            return
        except RemoteError:
            pass
        self.track(path, certain=certain, remove=True)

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

        def old_at(now: float) -> list[str]:
            return [path for path in found if found[path] < now - settings.orphan_age]

        old, server_time = old_at(time.time()), None
        if old and settings.orphans == "remove":
            # If the server's clock is behind ours, another replica's current upload looks old.
            server_time = await self._read_clock(session, posixpath.dirname(old[0]))
        if server_time is not None:
            old = old_at(server_time)
        for path in old:
            self.track(path, certain=True, remove=server_time is not None)
        self._known &= {*old, *self._to_remove}  # someone else has removed the others
        self._health.orphans = len(self._known)
        await self.remove_all(session)
        self._health.sweep = "on"
        self._health.metrics.last_sweep.set_to_current_time()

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
                    elif _is_temporary_file(entry) and entry.modified:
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
        path = posixpath.join(folder, paths.temporary_name("clock"))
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


def _is_temporary_file(entry: DirEntry) -> bool:
    is_file = entry.type is EntryType.FILE and "/" not in entry.name
    return is_file and paths.is_temporary_name(entry.name)
