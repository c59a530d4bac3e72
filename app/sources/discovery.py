"""Finds the files that a source's globs match."""

import posixpath
import re
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..config.source import MoveTo, SourceSettings
from ..errors import RemoteError
from ..remote.base import (
    DirEntry,
    EntryType,
    RemoteNotFoundError,
    RemotePermissionError,
    RemoteUnsupportedError,
    TruncatedListingError,
)
from ..remote.filesystem import FileSystem
from .glob import Glob, GlobState, split
from .links import Links
from .listing import ListedFile, Listing, unclaimed
from .remote_calls import for_each, raise_if_server_failure

_MAX_DEPTH = 64
"""Ends a loop of links on a server that does not say where a link leads."""
_PARALLEL_STATS = 32
_TEMPORARY_FILES = re.compile(
    r"""
      .*\.(part|filepart|partial)  # curl scripts and Firefox; WinSCP; rclone
    | .*\.(tmp|temp|writing|uploading|inprogress|_copying_)  # integration tools; Hadoop
    | .*\.(crdownload|opdownload|lftp-pget-status)  # Chrome and Edge; Opera; lftp
    | \.(in\.|pureftpd-upload\.|sftpgo-upload\.|goutputstream-).+  # lftp and ProFTPD; others
    | \.nfs[0-9a-f]{16,}  # a deleted file that is still open
    | \..+\.(?!ndjson|\d{6})[a-z0-9]{6}  # rsync: .a.csv.Xy3zQ1
    | .*\.(csv|tsv|txt|json|jsonl|ndjson|parquet|avro|gz|zst|zip|pgp|gpg|ctl)
      -[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}  # Cyberduck: a.csv-UUID
    """,
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
_TEMPORARY_FOLDERS = frozenset({".~tmp~", ".rsync-partial", "_temporary"})
"""rsync's --delay-updates and --partial-dir, and Hadoop and Spark."""


def is_temporary(name: str, pattern: str) -> bool:
    """Whether to skip `name` as an unfinished upload.

    A glob with such an ending, like `*.tmp`, asks for those files, but not for hidden ones.
    """
    if not _TEMPORARY_FILES.fullmatch(name):
        return False
    asked = pattern.rpartition("/")[2]
    return not (_TEMPORARY_FILES.fullmatch(asked) and name.startswith(".") == asked.startswith("."))


def move_to_folders(settings: SourceSettings) -> list[str]:
    return [settings.after_read.move_to] if isinstance(settings.after_read, MoveTo) else []


async def discover(
    fs: FileSystem,
    patterns: Sequence[str],
    skipped_folders: Iterable[str],
    wanted: Callable[[str], object],
    *,
    claims: bool = False,
    confined: bool = True,
) -> Listing:
    """Lists the files that match one of `patterns` and whose path is `wanted`.

    `claims` says that the source removes files, and so may have left some under a `CLAIM`.
    `confined` says that `Listing.outside` must be complete, which takes more requests.
    """
    await fs.connect()
    walk = _Walk(fs, wanted, claims=claims, confined=confined)
    walk.skipped = {await walk.links.identity(folder) for folder in skipped_folders}
    for pattern in patterns:
        await walk.add(pattern, is_only=len(patterns) == 1)
    return await walk.finish()


class _Node(NamedTuple):
    """A folder to list, or an entry whose type the listing did not give."""

    path: str
    state: GlobState
    depth: int
    linked: bool = False
    """Whether the way here from the glob's fixed part leads through a link."""


class _Walk:
    def __init__(
        self, fs: FileSystem, wanted: Callable[[str], object], *, claims: bool, confined: bool
    ) -> None:
        self.links = Links(fs)
        self.listing = Listing()
        self.skipped: set[str] = set()
        self._fs = fs
        self._wanted = wanted
        self._claims = claims
        self._confined = confined
        self._pattern = ""
        self._inside: set[str] = set()
        """The files that were reached through no link to a folder."""
        self._possible_links: set[str] = set()
        self._listed_links: set[str] = set()
        self._ids: dict[str, str] = {}
        self._folder_paths: dict[str, str] = {}
        """The first path by which each folder was reached, which is the one that its files get."""

    async def finish(self) -> Listing:
        listing = self.listing
        listing.outside = listing.linked - self._inside
        if self._possible_links or len(set(self._ids.values())) < len(self._ids):
            await self.links.drop_duplicates(listing, self._possible_links, self._ids, self.skipped)
        return listing

    async def add(self, pattern: str, *, is_only: bool) -> None:
        self._pattern = pattern
        root, glob = split(pattern)
        found: list[ListedFile] = []
        try:
            top = await self._fs.stat(root) if glob.accepts(glob.start) else None
            if top and top.type is EntryType.FILE:
                folder = posixpath.dirname(root)
                if self._claims and await self.links.identity(folder) in self.skipped:
                    reason = f"{root} is in the moveTo folder already; choose another"
                    raise RemoteUnsupportedError(reason)
                self._add_file(root, top, found)
                if not is_only:  # another of the paths may lead to the same file
                    self._possible_links.add(root)
                await self._add_claimed(root, found)
            else:
                await self._walk(root, glob, found)
        except RemoteNotFoundError:
            await self._add_claimed(root, found)
            if not found:
                self.listing.missing.append(root)
                return
        except RemoteError as error:
            self._add_error(root, error)
        if not found and root not in self.listing.unreadable:
            self.listing.unmatched.append(pattern)
        for file in sorted(found):
            self.listing.files.setdefault(file.path, file)

    async def _add_claimed(self, path: str, found: list[ListedFile]) -> None:
        """For a pattern that names one file, finds that file under a `CLAIM`."""
        folder, name = posixpath.split(path)
        glob = Glob([name])
        try:
            if self._claims:
                _, untyped = await self._list(_Node(folder, glob.start, 0), glob, found)
                await self._stat_all(untyped, glob, found)
        except RemoteError as error:
            raise_if_server_failure(error)

    async def _walk(self, root: str, glob: Glob, found: list[ListedFile]) -> None:
        # Enter links last, so that a folder that can be reached without one gets that path.
        folders, links = deque([_Node(root, glob.start, 0)]), deque[_Node]()
        seen: set[tuple[str, GlobState, bool]] = set()
        while folders or links:
            folder = (folders or links).popleft()
            identity = await self.links.identity(folder.path)
            # A folder that was reached through a link is listed again if it has a name of its own.
            visits = {(identity, folder.state, linked) for linked in (folder.linked, False)}
            if visits & seen or (folder.depth and identity in self.skipped):
                continue
            seen.add((identity, folder.state, folder.linked))
            kept = [] if identity in self.skipped else found
            folder = folder._replace(path=self._folder_paths.setdefault(identity, folder.path))
            try:
                if folder.depth > _MAX_DEPTH:
                    reason = f"{folder.path} is more than {_MAX_DEPTH} folders deep"
                    raise RemoteUnsupportedError(reason)
                subfolders, untyped = await self._list(folder, glob, kept)
            except RemoteError as error:
                if not folder.depth:
                    raise
                self._add_error(folder.path, error)
            else:
                folders += await self._to_enter(subfolders)
                links += await self._to_enter(await self._stat_all(untyped, glob, kept))

    async def _to_enter(self, folders: list[_Node]) -> list[_Node]:
        """Asks which are links, as a listing may show a link as the folder that it leads to."""
        folders = [f for f in folders if posixpath.basename(f.path) not in _TEMPORARY_FOLDERS]
        unknown = [node.path for node in folders if self._confined and not node.linked]
        links = await self.links.targets(unknown)
        return sorted(node._replace(linked=node.linked or node.path in links) for node in folders)

    async def _list(
        self, folder: _Node, glob: Glob, found: list[ListedFile]
    ) -> tuple[list[_Node], list[_Node]]:
        """Adds files to `found`. Returns the subfolders, and the entries that need a `stat`."""
        subfolders: list[_Node] = []
        untyped: list[_Node] = []
        prefix = posixpath.join(folder.path, "")
        try:
            entries = await self._fs.entries(folder.path)
        except TruncatedListingError as error:
            self.listing.truncated.append(folder.path)
            self._add_error(folder.path, error)
            entries = error.entries
        for entry in entries:
            state = glob.step(folder.state, unclaimed(entry.name))
            if not state or "/" in entry.name:  # a / in a name could lead out of the folder
                continue
            path = prefix + entry.name
            if entry.type is not EntryType.FILE or entry.size is None:
                if entry.is_link:
                    self._listed_links.add(path)
                inner = _Node(path, state, folder.depth + 1, folder.linked)
                (subfolders if entry.type is EntryType.FOLDER else untyped).append(inner)
            elif glob.accepts(state):
                self._add_file(path, entry, found, linked=folder.linked)
        return subfolders, untyped

    async def _stat_all(
        self, untyped: list[_Node], glob: Glob, found: list[ListedFile]
    ) -> list[_Node]:
        folders = []

        async def stat(node: _Node) -> None:
            try:
                entry = await self._fs.stat(node.path)
            except RemoteError as error:
                is_refusal = isinstance(error, RemotePermissionError)
                if not (is_refusal and await self.links.is_dangling(node.path)):
                    self._add_error(node.path, error)
                return
            if entry.type is EntryType.FOLDER:
                is_link = node.path in self._listed_links
                folders.append(node._replace(linked=node.linked or is_link))
            elif entry.type is EntryType.FILE and glob.accepts(node.state):
                self._possible_links.add(node.path)
                self._add_file(node.path, entry, found, linked=node.linked)

        await for_each(stat, untyped, _PARALLEL_STATS)
        return folders

    def _add_file(
        self, path: str, entry: DirEntry, found: list[ListedFile], *, linked: bool = False
    ) -> None:
        if not self._wanted(unclaimed(path)):
            return
        if is_temporary(unclaimed(entry.name), self._pattern):
            self.listing.unfinished[path] = entry.modified
            return
        (self.listing.linked if linked else self._inside).add(path)
        if entry.unique:
            self._ids[path] = entry.unique
            if self.skipped:  # MLSD may show a link into the moveTo folder as a file
                self._possible_links.add(path)
        if entry.size is None:
            self.listing.unreadable[path] = f"the server does not tell the size of {path}"
        else:
            found.append(ListedFile(path, entry.size, entry.modified))

    def _add_error(self, path: str, error: RemoteError) -> None:
        raise_if_server_failure(error)
        if not isinstance(error, RemoteNotFoundError):
            self.listing.unreadable[path] = str(error)
