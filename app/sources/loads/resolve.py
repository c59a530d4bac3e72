"""Finds the data files that a control file names."""

import posixpath
from functools import cached_property

from ...config.source import SourceSettings
from ...errors import Cause, MalformedError, ServerRefusalError
from ..glob import Glob, components, split
from ..listing import ListedFile, Listing, is_within
from ..unpacking import encoding_of
from .control_file import is_control_file


class DataFileResolver:
    """The data files that a listing found. A control file can name nothing else."""

    def __init__(self, settings: SourceSettings, listing: Listing) -> None:
        self.roots = [split(pattern)[0] for pattern in settings.paths]
        self.outside = listing.outside
        self._settings = settings
        self._cut_off = [listing.unreadable[folder] for folder in listing.truncated]
        self._files = [file for file in listing.files.values() if not is_control_file(file.path)]

    def named(self, name: str) -> list[ListedFile]:
        """`name` is absolute, or starts where one of `paths` does."""
        parts = components(name)
        if ".." in parts or (name[0] == "/" and not any(is_within(name, r) for r in self.roots)):
            raise MalformedError("reaches outside the source's paths")
        plain = "/" * (name[0] == "/") + "/".join(parts)
        if self._cut_off and plain not in self._by_name:  # the name may match unlisted files too
            raise ServerRefusalError(self._cut_off[0], Cause.SERVER)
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
            raise MalformedError(
                f"could mean any of {len(files)} files; give its folder and ending"
            )
        return sorted(set(files))

    @cached_property
    def _by_name(self) -> dict[str, list[ListedFile]]:
        index: dict[str, list[ListedFile]] = {}
        for file in self._files:
            inner = [file.name[len(r) :].lstrip("/") for r in self.roots if is_within(file.name, r)]
            for spelling in {file.name, *(name or posixpath.basename(file.name) for name in inner)}:
                index.setdefault(spelling, []).append(file)
        return index

    @cached_property
    def _by_short_name(self) -> dict[str, list[ListedFile]]:
        """Senders also leave out a file's folder, or its `.gz`."""
        index: dict[str, list[ListedFile]] = {}
        for file in self._files:
            name = posixpath.basename(file.name)
            for spelling in {name, encoding_of(name, self._settings).inner_name}:
                index.setdefault(spelling, []).append(file)
        return index
