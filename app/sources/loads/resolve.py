"""Finds the data files that a control file names."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable

from ...config.source import SourceSettings
from ...errors import Cause, MalformedError, ServerRefusalError
from ...remote.base import RemoteNotFoundError
from ...remote.filesystem import FileSystem
from ..download import ChangedError
from ..glob import Glob, components, split
from ..listing import ListedFile, Listing, is_within
from ..unpacking import encoding_of


class DataFileResolver:
    """Looks names up among the data files of one listing. A control file can name nothing else."""

    def __init__(self, settings: SourceSettings, listing: Listing, files: list[ListedFile]) -> None:
        self._roots = [split(pattern)[0] for pattern in settings.paths]
        self._listing = listing
        self._by_name: defaultdict[str, list[ListedFile]] = defaultdict(list)
        self._by_short_name: defaultdict[str, list[ListedFile]] = defaultdict(list)
        """Senders may leave out a file's folder, or its `.gz`."""
        for file in files:
            name, base = file.name, posixpath.basename(file.name)
            relative = [name[len(r) :].lstrip("/") for r in self._roots if is_within(name, r)]
            for spelling in {name, *(path or base for path in relative)}:
                self._by_name[spelling].append(file)
            for spelling in {base, encoding_of(base, settings).inner_name}:
                self._by_short_name[spelling].append(file)

    def resolve(self, name: str) -> list[ListedFile]:
        """`name` is a path or a glob: absolute, or relative to the fixed part of one of `paths`."""
        parts = components(name)
        if ".." in parts or (name[0] == "/" and not any(is_within(name, r) for r in self._roots)):
            raise MalformedError("reaches outside the source's paths")
        plain = "/" * (name[0] == "/") + "/".join(parts)
        truncated = self._listing.truncated
        if truncated and plain not in self._by_name:  # the name may match unlisted files too
            raise ServerRefusalError(self._listing.unreadable[truncated[0]], Cause.SERVER)
        glob = Glob(parts)
        files = self._by_name.get(plain) or [
            file
            for spelling, files in self._by_name.items()
            if (spelling[0] == "/") == (name[0] == "/") and glob.matches(spelling)
            # `sales*` must not take all that is in a folder `sales_old`.
            if "**" in parts or spelling.count("/") == plain.count("/")
            for file in files
        ]
        if not (files := files or self._by_short_name.get(plain, [])):
            raise MalformedError("matches no file")
        if files is self._by_short_name.get(plain) and len(files) > 1:
            reason = f"could mean any of {len(files)} files; give its folder and ending"
            raise MalformedError(reason)
        return sorted(set(files))

    async def check_links(self, files: Iterable[ListedFile], fs: FileSystem) -> None:
        for file in files:
            root = next((r for r in self._roots if is_within(file.path, r)), self._roots[-1])
            try:
                real_path = await fs.real_path(file.path)
                real_root = await fs.real_path(root)
            except RemoteNotFoundError:
                raise ChangedError from None
            if file.path in self._listing.outside or not is_within(real_path, real_root):
                raise MalformedError("reaches outside the source's paths, through a link")
