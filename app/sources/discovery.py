"""Finds the files that a source's globs match."""

import posixpath
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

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
from .glob import Glob, Places, split
from .links import Links
from .listing import ListedFile, Listing, concerns_server, each, unclaimed
from .temporary_names import TEMPORARY_FOLDERS, is_temporary

_MAX_DEPTH = 64
"""Ends a loop of links on a server that does not say where a link leads."""
_AT_ONCE = 32


async def discover(
    store: FileSystem,
    patterns: Sequence[str],
    skipped_folders: Iterable[str] = (),
    wanted: Callable[[str], object] = bool,
    *,
    claims: bool = False,
    confined: bool = False,
) -> Listing:
    """`claims` says that the source removes files, and so may have left some under a `CLAIM`.

    `confined` says that `Listing.outside` must be complete, which takes more requests.
    """
    await store.connect()
    walk = _Walk(store, wanted, claims=claims, confined=confined)
    for folder in skipped_folders:
        walk.skipped.add(await walk.links.identity(folder))
    for pattern in patterns:
        await walk.add(pattern, is_only=len(patterns) == 1)
    return await walk.finish()


class _Folder(NamedTuple):
    path: str
    places: Places
    depth: int
    linked: bool = False
    """Whether the way here from the glob's fixed part leads through a link."""


class _Walk:
    def __init__(
        self, store: FileSystem, wanted: Callable[[str], object], *, claims: bool, confined: bool
    ) -> None:
        self.links = Links(store)
        self.listing = Listing()
        self.skipped: set[str] = set()
        self._store = store
        self._wanted = wanted
        self._claims = claims
        self._confined = confined
        self._pattern = ""
        self._inside: set[str] = set()
        """The files that were reached through no link to a folder."""
        self._unclear: set[str] = set()
        """The files that may be links."""
        self._listed_links: set[str] = set()
        self._ids: dict[str, str] = {}
        self._homes: dict[str, str] = {}
        """The first path by which each folder was reached, which is the one its files get."""

    async def finish(self) -> Listing:
        listing = self.listing
        listing.outside = listing.linked - self._inside
        if self._unclear or len(set(self._ids.values())) < len(self._ids):
            await self.links.drop_repeats(listing, self._unclear, self._ids, self.skipped)
        return listing

    async def add(self, pattern: str, *, is_only: bool) -> None:
        self._pattern = pattern
        root, glob = split(pattern)
        found: list[ListedFile] = []
        missing = False
        try:
            top = await self._store.stat(root) if glob.accepts(glob.start) else None
            if top and top.type is EntryType.FILE:
                if (
                    self._claims
                    and await self.links.identity(posixpath.dirname(root)) in self.skipped
                ):
                    raise RemoteUnsupportedError(
                        f"{root} is in the moveTo folder already; choose another"
                    )
                self._take(root, top, found)
                if not is_only:  # another of the paths may lead to the same file
                    self._unclear.add(root)
                await self._add_claimed(root, found)
            else:
                await self._walk(root, glob, found)
        except RemoteNotFoundError:
            await self._add_claimed(root, found)
            missing = not found
        except RemoteError as error:
            self._note(root, error)
        if missing:
            self.listing.missing.append(root)
        elif not found and root not in self.listing.unreadable:
            self.listing.unmatched.append(pattern)
        for file in sorted(found):
            self.listing.files.setdefault(file.path, file)

    async def _add_claimed(self, path: str, found: list[ListedFile]) -> None:
        """A path that names one file must also find that file under a claim."""
        folder, name = posixpath.split(path)
        glob = Glob([name])
        try:
            if self._claims:
                _, unclear = await self._list(_Folder(folder, glob.start, 0), glob, found)
                await self._examine(unclear, glob, found)
        except RemoteError as error:
            if concerns_server(error):
                raise

    async def _walk(self, root: str, glob: Glob, found: list[ListedFile]) -> None:
        # Links come last, so that a folder goes by its own name if it has one here.
        folders, links = deque([_Folder(root, glob.start, 0)]), deque[_Folder]()
        seen: set[tuple[str, Places, bool]] = set()
        while folders or links:
            folder = (folders or links).popleft()
            identity = await self.links.identity(folder.path)
            # A folder that was reached through a link is listed again if it has a name of its own.
            visits = {(identity, folder.places, linked) for linked in (folder.linked, False)}
            if visits & seen or (folder.depth and identity in self.skipped):
                continue
            seen.add((identity, folder.places, folder.linked))
            kept = [] if identity in self.skipped else found
            folder = folder._replace(path=self._homes.setdefault(identity, folder.path))
            try:
                if folder.depth > _MAX_DEPTH:
                    raise RemoteUnsupportedError(
                        f"{folder.path} is more than {_MAX_DEPTH} folders deep"
                    )
                below, unclear = await self._list(folder, glob, kept)
            except RemoteError as error:
                if not folder.depth:
                    raise
                self._note(folder.path, error)
            else:
                folders += await self._to_enter(below)
                links += await self._to_enter(await self._examine(unclear, glob, kept))

    async def _to_enter(self, folders: list[_Folder]) -> list[_Folder]:
        """Asks which are links, as a listing may show a link as the folder that it leads to."""
        folders = [one for one in folders if posixpath.basename(one.path) not in TEMPORARY_FOLDERS]
        unknown = [one.path for one in folders if self._confined and not one.linked]
        links = await self.links.targets(unknown)
        return sorted(one._replace(linked=one.linked or one.path in links) for one in folders)

    async def _entries(self, folder: str) -> list[DirEntry]:
        try:
            return await self._store.entries(folder)
        except TruncatedListingError as error:
            self.listing.truncated.append(folder)
            self._note(folder, error)
            return error.entries

    async def _list(
        self, folder: _Folder, glob: Glob, found: list[ListedFile]
    ) -> tuple[list[_Folder], list[_Folder]]:
        """Gives the folders to enter, and the names that could be anything."""
        below: list[_Folder] = []
        unclear: list[_Folder] = []
        lead = posixpath.join(folder.path, "")
        for entry in await self._entries(folder.path):
            # A server that puts a / in a name must not lead us out of the folder.
            if "/" in entry.name or not (
                places := glob.after(folder.places, unclaimed(entry.name))
            ):
                continue
            path = lead + entry.name
            if entry.type is not EntryType.FILE or entry.size is None:
                if entry.is_link:
                    self._listed_links.add(path)
                inner = _Folder(path, places, folder.depth + 1, folder.linked)
                (below if entry.type is EntryType.FOLDER else unclear).append(inner)
            elif glob.accepts(places):
                self._take(path, entry, found, linked=folder.linked)
        return below, unclear

    async def _examine(
        self, unclear: list[_Folder], glob: Glob, found: list[ListedFile]
    ) -> list[_Folder]:
        folders = []

        async def examine(thing: _Folder) -> None:
            try:
                entry = await self._store.stat(thing.path)
            except RemoteError as error:
                is_refusal = isinstance(error, RemotePermissionError)
                if not (is_refusal and await self.links.is_dangling(thing.path)):
                    self._note(thing.path, error)
                return
            if entry.type is EntryType.FOLDER:
                is_link = thing.path in self._listed_links
                folders.append(thing._replace(linked=thing.linked or is_link))
            elif entry.type is EntryType.FILE and glob.accepts(thing.places):
                self._unclear.add(thing.path)
                self._take(thing.path, entry, found, linked=thing.linked)

        await each(examine, unclear, min(_AT_ONCE, len(unclear)))
        return folders

    def _take(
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
                self._unclear.add(path)
        if entry.size is None:
            self.listing.unreadable[path] = f"the server does not tell the size of {path}"
        else:
            found.append(ListedFile(path, entry.size, entry.modified))

    def _note(self, path: str, error: RemoteError) -> None:
        if concerns_server(error):
            raise error
        if not isinstance(error, RemoteNotFoundError):
            self.listing.unreadable[path] = str(error)
