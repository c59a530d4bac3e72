"""Finds the files that a source's globs match."""

import asyncio
import posixpath
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ..errors import RemoteError
from ..remote.base import Entry, Kind, MissingError, UnableError
from ..remote.store import Store
from .patterns import Glob, Places, split

T = TypeVar("T")

CLAIM = ".sftpost-claimed-"
"""With eight hex digits and a dash, goes before the name of a file that is being removed."""

_CLAIMED = re.compile(rf"(?<![^/]){re.escape(CLAIM)}[0-9a-f]{{8}}-(?=[^/]+\Z)")
_TEMPORARY = re.compile(r"(\..*\.tmp|.*\.(file)?part)\Z", re.DOTALL | re.IGNORECASE)
_MAX_DEPTH = 64
"""Ends a loop of links on a server that does not say where a link leads."""
_AT_ONCE = 32

Version = tuple[int, float | None]
"""A file's size and modification time."""


class File(NamedTuple):
    path: str
    size: int
    modified: float | None

    @property
    def version(self) -> Version:
        return self.size, self.modified

    @property
    def name(self) -> str:
        """The path that the file's owner gave it."""
        return unclaimed(self.path)


def unclaimed(path: str) -> str:
    return _CLAIMED.sub("", path) if CLAIM in path else path


@dataclass
class Listing:
    files: dict[str, File] = field(default_factory=dict)
    """By path, in the order in which they are to be read."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The paths that could not be listed or examined, and why."""
    missing: list[str] = field(default_factory=list)
    """The paths that do not exist."""
    unmatched: list[str] = field(default_factory=list)
    """The other globs that matched nothing."""

    @property
    def warnings(self) -> list[str]:
        missing = [f"{path} does not exist" for path in self.missing]
        return missing + [f"{pattern} matches no file" for pattern in self.unmatched]

    def lacks(self, path: str) -> bool:
        """Whether the file is known to be gone."""
        # A folder that is missing may only be unmounted, or renamed for a moment.
        hidden = [*self.unreadable, *(folder for folder in self.missing if folder != path)]
        return path not in self.files and not any(is_within(path, p) for p in hidden)


def is_within(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(folder.rstrip("/") + "/")


async def each(work: Callable[[T], Awaitable[object]], items: Iterable[T], at_once: int) -> None:
    """Does the work for every item, a few at a time. The first error ends them all."""
    rest = iter(items)

    async def worker() -> None:
        for item in rest:
            await work(item)

    workers = [asyncio.create_task(worker()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


def concerns_server(error: RemoteError) -> bool:
    """Whether the failure is not that of one file or folder."""
    return error.unanswered or error.cause in ("sign_in", "host_key")


async def discover(
    store: Store,
    patterns: Sequence[str],
    skipped_folders: Iterable[str] = (),
    wanted: Callable[[str], object] = bool,
    *,
    claims: bool = False,
) -> Listing:
    """`claims` says that the source removes files, and so may have left some under a `CLAIM`."""
    await store.connect()
    walk = _Walk(store, wanted, claims=claims)
    for folder in skipped_folders:
        walk.skipped.add(await walk.identity(folder))
    for pattern in patterns:
        await walk.add(pattern)
    return walk.listing


class _Folder(NamedTuple):
    path: str
    places: Places
    depth: int


class _Walk:
    def __init__(self, store: Store, wanted: Callable[[str], object], *, claims: bool) -> None:
        self.listing = Listing()
        self.skipped: set[str] = set()
        self._store = store
        self._wanted = wanted
        self._claims = claims
        self._homes: dict[str, str] = {}
        """The first path by which each folder was reached, which is the one its files get."""

    async def identity(self, folder: str) -> str:
        try:
            return await self._store.identity(folder)
        except RemoteError as error:
            if concerns_server(error):
                raise
            return folder

    async def add(self, pattern: str) -> None:
        root, glob = split(pattern)
        found: list[File] = []
        missing = False
        try:
            top = await self._store.stat(root) if glob.accepts(glob.start) else None
            if top and top.kind is Kind.FILE:
                if self._claims and await self.identity(posixpath.dirname(root)) in self.skipped:
                    raise UnableError(f"{root} is in the moveTo folder already; choose another")
                self._take(root, top, found)
                await self._add_claimed(root, found)
            else:
                await self._walk(root, glob, found)
        except MissingError:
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

    async def _add_claimed(self, path: str, found: list[File]) -> None:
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

    async def _walk(self, root: str, glob: Glob, found: list[File]) -> None:
        # Links come last, so that a folder goes by its own name if it has one here.
        folders, links = deque([_Folder(root, glob.start, 0)]), deque[_Folder]()
        seen: set[tuple[str, Places]] = set()
        while folders or links:
            folder = (folders or links).popleft()
            identity = await self.identity(folder.path)
            if (identity, folder.places) in seen or (folder.depth and identity in self.skipped):
                continue
            seen.add((identity, folder.places))
            kept = [] if identity in self.skipped else found
            folder = folder._replace(path=self._homes.setdefault(identity, folder.path))
            try:
                if folder.depth > _MAX_DEPTH:
                    raise UnableError(f"{folder.path} is more than {_MAX_DEPTH} folders deep")
                below, unclear = await self._list(folder, glob, kept)
            except RemoteError as error:
                if not folder.depth:
                    raise
                self._note(folder.path, error)
            else:
                folders += sorted(below)
                links += sorted(await self._examine(unclear, glob, kept))

    async def _list(
        self, folder: _Folder, glob: Glob, found: list[File]
    ) -> tuple[list[_Folder], list[_Folder]]:
        """Gives the folders to enter, and the names that could be anything."""
        below: list[_Folder] = []
        unclear: list[_Folder] = []
        lead = posixpath.join(folder.path, "")
        for entry in await self._store.entries(folder.path):
            # A server that puts a / in a name must not lead us out of the folder.
            if "/" in entry.name or not (
                places := glob.after(folder.places, unclaimed(entry.name))
            ):
                continue
            if entry.kind is not Kind.FILE or entry.size is None:
                inner = _Folder(lead + entry.name, places, folder.depth + 1)
                (below if entry.kind is Kind.FOLDER else unclear).append(inner)
            elif glob.accepts(places):
                self._take(lead + entry.name, entry, found)
        return below, unclear

    async def _examine(
        self, unclear: list[_Folder], glob: Glob, found: list[File]
    ) -> list[_Folder]:
        folders = []

        async def examine(thing: _Folder) -> None:
            try:
                entry = await self._store.stat(thing.path)
            except RemoteError as error:
                self._note(thing.path, error)
                return
            if entry.kind is Kind.FOLDER:
                folders.append(thing)
            elif entry.kind is Kind.FILE and glob.accepts(thing.places):
                self._take(thing.path, entry, found)

        await each(examine, unclear, min(_AT_ONCE, len(unclear)))
        return folders

    def _take(self, path: str, entry: Entry, found: list[File]) -> None:
        if _TEMPORARY.match(unclaimed(entry.name)) or not self._wanted(unclaimed(path)):
            return
        if entry.size is None:
            self.listing.unreadable[path] = f"the server does not tell the size of {path}"
        else:
            found.append(File(path, entry.size, entry.modified))

    def _note(self, path: str, error: RemoteError) -> None:
        if concerns_server(error):
            raise error
        if not isinstance(error, MissingError):
            self.listing.unreadable[path] = str(error)
