"""Finds out which of a listing's paths are the same file."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping

from ..errors import RemoteError
from ..remote.base import RemoteNotFoundError
from ..remote.filesystem import FileSystem
from .listing import Listing, concerns_server, unless_refused

_MAX_CHAIN = 16

_Location = tuple[str, str]
"""A folder's identity, and a name in it."""


class Links:
    """Asks a server about links, and remembers each folder's identity for one listing."""

    def __init__(self, store: FileSystem) -> None:
        self._store = store
        self._identities: dict[str, str] = {}

    async def identity(self, folder: str) -> str:
        if folder not in self._identities:
            self._identities[folder] = await unless_refused(self._store.identity(folder), folder)
        return self._identities[folder]

    async def targets(self, paths: Iterable[str]) -> dict[str, str]:
        """Where each of the paths that is a link leads."""
        names = defaultdict(list)
        for folder, name in map(posixpath.split, paths):
            names[folder].append(name)
        found = {}
        for folder, asked in names.items():
            links: dict[str, str] = await unless_refused(self._store.links(folder, asked), {})
            for name in links.keys() & asked:
                found[posixpath.join(folder, name)] = posixpath.join(folder, links[name])
        return found

    async def is_dangling(self, path: str) -> bool:
        """For a name that cannot be examined. FTP refuses a dangling link as it does a secret."""
        for _ in range(_MAX_CHAIN):
            if not (path := (await self.targets([path])).get(path, "")):
                break
            try:
                await self._store.stat(path)
            except RemoteError as error:
                if concerns_server(error):
                    raise
                if isinstance(error, RemoteNotFoundError):
                    return True
        return False

    async def drop_repeats(
        self,
        listing: Listing,
        unclear: Container[str],
        ids: Mapping[str, str],
        skipped: Container[str],
    ) -> None:
        """Leaves one path for each file: its own name if that is listed, or else its first link.

        `unclear` has the paths that may be links, and `ids` the server's ids of files.
        `skipped` has the identities of folders whose files are not read, even through a link.
        """
        files, counts = listing.files, Counter(ids.values())
        targets = await self.targets(p for p in files if p in unclear or counts[ids.get(p, "")] > 1)
        leads = {await self._locate(p): await self._locate(to) for p, to in targets.items()}
        first_at: dict[_Location, str] = {}
        first_with: dict[str, str] = {}
        for path in sorted(files, key=targets.__contains__):
            place = await self._locate(path)
            for _ in range(_MAX_CHAIN if leads else 0):
                place = leads.get(place, place)
            first = first_at.setdefault(place, path)
            # An FTP server may show a link's target as a path outside the account's root.
            if path in ids and path in targets:
                first = first_with.get(ids[path], first)
            if path in ids:
                first_with.setdefault(ids[path], first)
            if first != path or (path in targets and place[0] in skipped):
                del files[path]
                if path not in listing.outside and first not in targets and path not in targets:
                    listing.outside.discard(first)
                elif first in targets:  # were it removed, the other link would look like a new file
                    listing.outside.add(first)
            if first != path or path in targets:
                listing.linked.add(first)

    async def _locate(self, path: str) -> _Location:
        folder, name = posixpath.split(path)
        return await self.identity(folder), name
