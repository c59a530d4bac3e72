"""Finds the temporary files that a crash left behind."""

import heapq
import posixpath
import time

from ... import paths
from ...errors import ConnectionLostError, RemoteError
from ...remote.base import DirEntry, EntryType, RemotePermissionError, RemoteUnsupportedError
from ...remote.sftp.session import SftpSession
from ..health import Health
from .directory import RemoteDirectory
from .orphans import Orphans

MAX_FOLDERS = 1_000
MAX_ENTRIES = 200_000


async def sweep(
    session: SftpSession, site: RemoteDirectory, orphans: Orphans, health: Health
) -> None:
    settings = site.settings
    try:
        found = await _temporary_files(session, site)
    except (RemotePermissionError, RemoteUnsupportedError):
        health.sweep = "off: the server forbids listing"
        return
    old = _older_than(found, time.time() - settings.orphan_age)
    now = None
    if old and settings.orphans == "remove":
        # A server whose clock is behind ours makes another replica's live upload look old.
        now = await _server_time(session, site, orphans, old[0])
    if now is not None:
        old = _older_than(found, now - settings.orphan_age)
    for path in old:
        orphans.track(path, certain=True, remove=now is not None)
    orphans.forget_reported(set(old))
    await orphans.remove_all(session)
    health.sweep = "on"
    health.metrics.last_sweep.set_to_current_time()


def _older_than(found: dict[str, float], moment: float) -> list[str]:
    return [path for path, modified in found.items() if modified < moment]


async def _temporary_files(session: SftpSession, site: RemoteDirectory) -> dict[str, float]:
    """Their times by path. Walks the newest folders first, and only so far.

    A folder's turn is the number of newer siblings that it and its parents have, so that one
    tenant's long history cannot keep the sweep from another's latest folder.
    """
    root = site.settings.temp_directory or ""
    found: dict[str, float] = {}
    queue = [(0, root)]
    entries = 0
    for _ in range(MAX_FOLDERS):
        if not queue or entries >= MAX_ENTRIES:
            break
        turn, folder = heapq.heappop(queue)
        below: list[DirEntry] = []
        try:
            async for entry in session.list(site.remote(folder)):
                if entry.type is EntryType.FOLDER and "/" not in entry.name:
                    below.append(entry)
                elif _is_ours(entry) and entry.modified:
                    found[posixpath.join(folder, entry.name)] = entry.modified
                if (entries := entries + 1) >= MAX_ENTRIES:
                    break
        except RemoteError as error:
            if isinstance(error, ConnectionLostError) or folder == root:
                raise
        below.sort(key=lambda entry: (entry.modified or 0, entry.name), reverse=True)
        for rank, entry in enumerate(below):
            heapq.heappush(queue, (turn + rank, posixpath.join(folder, entry.name)))
    return found


def _is_ours(entry: DirEntry) -> bool:
    return (
        entry.type is EntryType.FILE
        and "/" not in entry.name
        and paths.is_temporary_name(entry.name)
    )


async def _server_time(
    session: SftpSession, site: RemoteDirectory, orphans: Orphans, beside: str
) -> float | None:
    """The earlier of our clock and the server's, read off an empty temporary file."""
    path = posixpath.join(posixpath.dirname(beside), paths.temporary_name("clock"))
    handle = None
    try:
        handle = await session.create(site.remote(path))
        await session.write_and_close(handle, [], 1)
        modified = (await session.stat(site.remote(path))).modified
    except RemoteError as error:
        if isinstance(error, ConnectionLostError):
            raise
        return None
    finally:
        if handle:
            await orphans.discard(session, path, certain=True)
    return None if modified is None else min(modified, time.time())
