"""Finds out which of a listing's paths are the same file."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping

from ..errors import RemoteError
from ..remote.base import RemoteNotFoundError
from ..remote.filesystem import FileSystem
from .listing import Listing
from .remote_calls import raise_if_server_failure, unless_refused

_MAX_CHAIN = 16

_Location = tuple[str, str]
"""A folder's identity, and a name in it."""


class Links:
    """Asks a server about links, and remembers each folder's identity for one listing."""

    def __init__(self, fs: FileSystem) -> None:
        self._fs = fs
        self._identities: dict[str, str] = {}

    async def identity(self, folder: str) -> str:
        if folder not in self._identities:
            self._identities[folder] = await unless_refused(self._fs.identity(folder), folder)
        return self._identities[folder]

    async def targets(self, paths: Iterable[str]) -> dict[str, str]:
        """Maps those of `paths` that are links to their targets."""
        names = defaultdict(list)
        for folder, name in map(posixpath.split, paths):
            names[folder].append(name)
        found = {}
        for folder, in_folder in names.items():
            links: dict[str, str] = await unless_refused(self._fs.links(folder, in_folder), {})
            for name in links.keys() & in_folder:
                found[posixpath.join(folder, name)] = posixpath.join(folder, links[name])
        return found

    async def is_dangling(self, path: str) -> bool:
        """Whether `path` is a link to nothing, which FTP reports as a denied permission."""
        for _ in range(_MAX_CHAIN):
            if not (path := (await self.targets([path])).get(path, "")):
                break
            try:
                await self._fs.stat(path)
            except RemoteError as error:
                raise_if_server_failure(error)
                if isinstance(error, RemoteNotFoundError):
                    return True
        return False

    async def drop_duplicates(
        self,
        listing: Listing,
        possible_links: Container[str],
        ids: Mapping[str, str],
        skipped: Container[str],
    ) -> None:
        """Leaves one path for each file: its own name if that is listed, or else its first link.

        `ids` has the server's ids of files. `skipped` has the identities of the folders whose files
        are not read, even through a link.
        """
        files, counts = listing.files, Counter(ids.values())
        suspects = (p for p in files if p in possible_links or counts[ids.get(p, "")] > 1)
        targets = await self.targets(suspects)
        link_targets = {await self._locate(p): await self._locate(to) for p, to in targets.items()}
        first_at: dict[_Location, str] = {}
        first_with: dict[str, str] = {}
        for path in sorted(files, key=targets.__contains__):
            location = await self._locate(path)
            for _ in range(_MAX_CHAIN if link_targets else 0):
                location = link_targets.get(location, location)
            first = first_at.setdefault(location, path)
            # An FTP server may show a link's target as a path outside the account's root.
            if path in ids and path in targets:
                first = first_with.get(ids[path], first)
            if path in ids:
                first_with.setdefault(ids[path], first)
            if first != path or (path in targets and location[0] in skipped):
                del files[path]
                if path not in listing.outside and first not in targets and path not in targets:
                    listing.outside.discard(first)
                elif first in targets:  # keep it, or the other link would then look like a new file
                    listing.outside.add(first)
            if first != path or path in targets:
                listing.linked.add(first)

    async def _locate(self, path: str) -> _Location:
        folder, name = posixpath.split(path)
        return await self.identity(folder), name
