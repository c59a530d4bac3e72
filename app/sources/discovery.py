"""Finds the files that a source's globs match, each under one path."""

import asyncio
import posixpath
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..errors import Cause, RemoteError, ServerRefusalError
from ..remote.filesystem import DirEntry, EntryType, FileSystem, TruncatedListingError, exists
from ..remote.refusals import RemoteNotFoundError
from .exclusions import Exclusions, marker_path
from .listing import Glob, GlobState, ListedFile, Listing, split, unclaimed
from .remote_calls import for_each, raise_if_server_failure, unless_refused

_MAX_DEPTH = 64
"""Ends a loop of links on a server that does not say where a link leads."""
_MAX_LINK_CHAIN = 16
_PARALLEL_STATS = 32
_ENTRIES_AT_ONCE = 1000
_NO_EXCLUSIONS = Exclusions()
_TEMPORARY_FILES = re.compile(
    r"""
      .*\.(part|filepart|partial)  # curl scripts and Firefox; WinSCP; rclone
    | .*\.(tmp|temp|writing|uploading|inprogress|_copying_)  # integration tools; Hadoop
    | .*\.(crdownload|opdownload|lftp-pget-status)  # Chrome and Edge; Opera; lftp
    | \.(in\.|pureftpd-upload\.|sftpgo-upload\.|goutputstream-).+  # lftp and ProFTPD; others
    | ~\$.+|\.~lock\..+\#  # the lock files of Excel and LibreOffice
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


async def link_targets(fs: FileSystem, paths: Iterable[str]) -> dict[str, str]:
    """Maps those of `paths` that are links to their targets."""
    names = defaultdict(list)
    for folder, name in map(posixpath.split, paths):
        names[folder].append(name)
    found = {}
    for folder, in_folder in names.items():
        links: dict[str, str] = await unless_refused(fs.links(folder, in_folder), {})
        for name in links.keys() & in_folder:
            found[posixpath.join(folder, name)] = posixpath.join(folder, links[name])
    return found


class _Node(NamedTuple):
    """A folder to list, or an entry whose type the listing did not give."""

    path: str
    state: GlobState
    depth: int = 0
    linked: bool = False
    """Whether the way here from the glob's fixed part leads through a link."""


class Discovery:
    """Makes one listing, of the files whose path is `wanted`.

    `claims` says that the source removes files, and so may have left some under a `CLAIM`.
    `confined` says that `Listing.outside` must be complete, which takes more requests.
    """

    def __init__(
        self,
        fs: FileSystem,
        wanted: Callable[[str], object],
        *,
        claims: bool,
        confined: bool,
        exclusions: Exclusions = _NO_EXCLUSIONS,
    ) -> None:
        self._exclusions = exclusions
        self._dated = [folder for folder in exclusions.move_folders if folder.depth]
        self._fs = fs
        self._wanted = wanted
        self._claims = claims
        self._confined = confined
        self._listing = Listing()
        self._inside: set[str] = set()
        """The files that were reached through no link to a folder."""
        self._possible_links: set[str] = set()
        self._file_ids: dict[str, str] = {}
        self._folder_ids: dict[str, str] = {}
        self._folder_paths: dict[str, str] = {}
        """The first path by which each folder was reached, which is the one that its files get."""

    async def list_files(self, patterns: Sequence[str], skipped_folders: Iterable[str]) -> Listing:
        """Files in `skipped_folders` are left out, even if a link leads to them."""
        await self._fs.connect()
        self._skipped = {await self._identity(folder) for folder in skipped_folders}
        for pattern in patterns:
            await self._add_pattern(pattern, is_only=len(patterns) == 1)
        self._listing.outside = self._listing.linked - self._inside
        if self._possible_links or len(set(self._file_ids.values())) < len(self._file_ids):
            await self._drop_duplicates()
        return self._listing

    async def _add_pattern(self, pattern: str, *, is_only: bool) -> None:
        root, self._glob = split(pattern)
        self._pattern, self._found = pattern, list[ListedFile]()
        try:
            top = await self._fs.stat(root) if self._glob.accepts(self._glob.start) else None
            if top and top.type is EntryType.FILE:
                if self._claims and await self._folder_id(posixpath.dirname(root)) in self._skipped:
                    reason = f"{root} is in the moveTo folder already; choose another"
                    raise ServerRefusalError(reason, Cause.SERVER)
                if not self._exclusions.excludes(root):
                    self._add_file(root, top, linked=False)
                if not is_only:  # another of the paths may lead to the same file
                    self._possible_links.add(root)
                await self._add_claimed(root)
                await self._add_marker_of(root)
            else:
                await self._walk(root)
        except RemoteNotFoundError:
            await self._add_claimed(root)
            await self._add_marker_of(root)
            if not self._found:
                self._listing.missing.append(root)
                return
        except RemoteError as error:
            self._add_error(root, error)
        if not self._found and root not in self._listing.unreadable:
            self._listing.unmatched.append(pattern)
        for file in sorted(self._found):
            self._listing.files.setdefault(file.path, file)

    async def _add_claimed(self, path: str) -> None:
        """For a pattern that names one file, finds that file under a `CLAIM`."""
        if self._claims:
            folder, name = posixpath.split(path)
            self._glob = Glob([name])
            await unless_refused(self._list(_Node(folder, self._glob.start)), None)

    async def _add_marker_of(self, path: str) -> None:
        """For a pattern that names one file."""
        if marker := self._exclusions.marker:
            await self._stat_all({_Node(marker_path(marker, path), frozenset()): False})

    async def _walk(self, root: str) -> None:
        # Enter links last, so that a folder that can be reached without one gets that path.
        folders, links = deque([_Node(root, self._glob.start)]), deque[_Node]()
        seen: set[tuple[str, GlobState, bool]] = set()
        while folders or links:
            folder = (folders or links).popleft()
            folder_id = await self._folder_id(folder.path)
            # A folder that was reached through a link is listed again if it has a name of its own.
            visits = {(folder_id, folder.state, linked) for linked in (folder.linked, False)}
            if visits & seen or (folder.depth and folder_id in self._skipped):
                continue
            seen.add((folder_id, folder.state, folder.linked))
            folder = folder._replace(path=self._folder_paths.setdefault(folder_id, folder.path))
            try:
                subfolders, likely_links = await self._list(folder)
            except RemoteError as error:
                if not folder.depth:
                    raise
                self._add_error(folder.path, error)
                continue
            if folder_id in self._skipped:  # it is `root`: leave out its files, but go deeper
                self._found.clear()
            folders += await self._to_enter(subfolders)
            links += await self._to_enter(likely_links)

    async def _to_enter(self, folders: list[_Node]) -> list[_Node]:
        """Asks which are links, as a listing may show a link as the folder that it leads to."""
        folders = [f for f in folders if posixpath.basename(f.path) not in _TEMPORARY_FOLDERS]
        folders = [folder for folder in folders if not await self._is_dated(folder.path)]
        unknown = [node.path for node in folders if self._confined and not node.linked]
        links = await link_targets(self._fs, unknown)
        for target in links.values() if self._dated else ():
            await self._folder_id(target)  # an FTP server's id of the link does not show the date
        return sorted(node._replace(linked=node.linked or node.path in links) for node in folders)

    async def _list(self, folder: _Node) -> tuple[list[_Node], list[_Node]]:
        """Adds files. Returns the subfolders that were listed as such, and those `stat` found."""
        if folder.depth > _MAX_DEPTH:
            reason = f"{folder.path} is more than {_MAX_DEPTH} folders deep"
            raise ServerRefusalError(reason, Cause.SERVER)
        try:
            entries = await self._fs.entries(folder.path)
        except TruncatedListingError as error:
            self._listing.truncated.append(folder.path)
            self._add_error(folder.path, error)
            entries = error.entries
        subfolders, untyped, prefix = [], {}, posixpath.join(folder.path, "")
        for count, entry in enumerate(entries, 1):
            if not count % _ENTRIES_AT_ONCE:
                await asyncio.sleep(0)  # a folder of 100,000 files would hold the loop for 0.5 s
            state = self._glob.step(folder.state, unclaimed(entry.name))
            path, is_folder = prefix + entry.name, entry.type is EntryType.FOLDER
            if "/" in entry.name:  # it could lead out of the folder
                continue
            is_marker = not is_folder and self._exclusions.is_marker(entry.name)
            if not is_marker and (not state or self._exclusions.excludes(unclaimed(path))):
                continue
            if is_folder:
                subfolders.append(_Node(path, state, folder.depth + 1, folder.linked))
            elif entry.type is not EntryType.FILE or entry.size is None:
                untyped[_Node(path, state, folder.depth + 1, folder.linked)] = entry.is_link
            elif is_marker or self._glob.accepts(state):
                self._add_file(path, entry, linked=folder.linked)
        return subfolders, await self._stat_all(untyped)

    async def _stat_all(self, is_link: dict[_Node, bool]) -> list[_Node]:
        """Adds those of the nodes that are files, and returns those that are folders."""
        folders = []

        async def stat(node: _Node) -> None:
            try:
                entry = await self._fs.stat(node.path)
            except RemoteError as error:
                if error.cause is not Cause.PERMISSION or not await self._is_dangling(node.path):
                    self._add_error(node.path, error)
                return
            if entry.type is EntryType.FOLDER:
                if node.state:
                    folders.append(node._replace(linked=node.linked or is_link[node]))
            elif self._exclusions.is_marker(posixpath.basename(node.path)):
                self._add_file(node.path, entry, linked=node.linked)
            elif entry.type is EntryType.FILE and self._glob.accepts(node.state):
                self._possible_links.add(node.path)
                self._add_file(node.path, entry, linked=node.linked)

        await for_each(stat, is_link.keys(), _PARALLEL_STATS)
        return folders

    def _add_file(self, path: str, entry: DirEntry, *, linked: bool) -> None:
        if self._exclusions.is_marker(posixpath.basename(path)):
            self._listing.markers[path] = ListedFile(path, entry.size or 0, entry.modified)
            return
        if not self._wanted(unclaimed(path)):
            return
        if is_temporary(unclaimed(entry.name), self._pattern):
            self._listing.unfinished[path] = entry.modified
            return
        (self._listing.linked if linked else self._inside).add(path)
        if entry.unique:
            self._file_ids[path] = entry.unique
            if self._skipped or self._dated:  # MLSD may show a link into moveTo as a file
                self._possible_links.add(path)
        if entry.size is None:
            self._listing.unreadable[path] = f"the server does not tell the size of {path}"
        else:
            self._found.append(ListedFile(path, entry.size, entry.modified))

    def _add_error(self, path: str, error: RemoteError) -> None:
        raise_if_server_failure(error)
        if not isinstance(error, RemoteNotFoundError):
            self._listing.unreadable[path] = str(error)

    async def _is_dangling(self, path: str) -> bool:
        """Whether `path` is a link to nothing, which FTP reports as a denied permission."""
        for _ in range(_MAX_LINK_CHAIN):
            if not (path := (await link_targets(self._fs, [path])).get(path, "")):
                break
            if not await unless_refused(exists(self._fs, path), True):
                return True
        return False

    async def _drop_duplicates(self) -> None:
        """Leaves one path for each file: its own name if that is listed, or else its first link."""
        listing, ids, counts = self._listing, self._file_ids, Counter(self._file_ids.values())
        suspects = self._possible_links | {path for path in ids if counts[ids[path]] > 1}
        links = await link_targets(self._fs, filter(suspects.__contains__, listing.files))
        leads_to = {await self._locate(link): await self._locate(to) for link, to in links.items()}
        first_at: dict[tuple[str, str], str] = {}
        first_with_id: dict[str, str] = {}
        for path in sorted(listing.files, key=links.__contains__):
            location = await self._locate(path)
            for _ in range(_MAX_LINK_CHAIN if links else 0):
                location = leads_to.get(location, location)
            first = first_at.setdefault(location, path)
            if path in ids:  # an FTP server may show a link's target outside the account's root
                first_by_id = first_with_id.setdefault(ids[path], first)
                first = first_by_id if path in links else first
            if first != path or (path in links and location[0] in self._skipped):
                del listing.files[path]
                if first in links:  # keep it, or the other link would then look like a new file
                    listing.outside.add(first)
                elif path not in listing.outside and path not in links:
                    listing.outside.discard(first)
            if first != path or path in links:
                listing.linked.add(first)

    async def _locate(self, path: str) -> tuple[str, str]:
        folder, name = posixpath.split(path)
        return await self._folder_id(folder), name

    async def _folder_id(self, folder: str) -> str:
        """Also notes whether it is a `moveTo` folder of some date, to which a link may lead."""
        folder_id = await self._identity(folder)
        if self._dated and (await self._is_dated(folder) or await self._is_dated(folder_id)):
            self._skipped.add(folder_id)
        return folder_id

    async def _is_dated(self, folder: str) -> bool:
        """Whether a `moveTo` with time codes gives this folder at some time."""
        for dated in self._dated:
            root = dated.root_of(folder)
            if root is not None and await self._identity(root) == await self._identity(dated.root):
                return True
        return False

    async def _identity(self, folder: str) -> str:
        if folder not in self._folder_ids:
            self._folder_ids[folder] = await unless_refused(self._fs.identity(folder), folder)
        return self._folder_ids[folder]
