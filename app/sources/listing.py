"""What a listing of a source's server holds."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ..state.file_state import Version

CLAIM = ".sftpost-claimed-"
"""A file that is being removed is renamed to this, eight hex digits, a dash and its name."""

_CLAIMED = re.compile(rf"(?<![^/]){re.escape(CLAIM)}[0-9a-f]{{8}}-(?=[^/]+\Z)")


class ListedFile(NamedTuple):
    """One version of a file on the server."""

    path: str
    size: int
    modified: float | None

    @property
    def version(self) -> Version:
        return self.size, self.modified

    @property
    def name(self) -> str:
        """The path without a `CLAIM`."""
        return unclaimed(self.path)


def unclaimed(path: str) -> str:
    return _CLAIMED.sub("", path) if CLAIM in path else path


@dataclass
class Listing:
    """The files that a source's `paths` match, and what could not be listed."""

    files: dict[str, ListedFile] = field(default_factory=dict)
    """By path, in the order in which they are to be read."""
    unreadable: dict[str, str] = field(default_factory=dict)
    """The paths that could not be listed or examined, and why."""
    missing: list[str] = field(default_factory=list)
    """The paths that do not exist."""
    unmatched: list[str] = field(default_factory=list)
    """The other globs that matched nothing."""
    truncated: list[str] = field(default_factory=list)
    """The folders of which the server listed only a part. They are `unreadable` too."""
    outside: set[str] = field(default_factory=set)
    """The files that only links lead to, which are read but never removed."""
    linked: set[str] = field(default_factory=set)
    """The files that a link or a second path leads to, so that their path here may change."""
    unfinished: dict[str, float | None] = field(default_factory=dict)
    """The files that were skipped for their temporary names, and their modification times."""

    @property
    def warnings(self) -> list[str]:
        missing = [f"{path} does not exist" for path in self.missing]
        return missing + [f"{pattern} matches no file" for pattern in self.unmatched]

    def lacks(self, path: str) -> bool:
        """Whether the file is known to be gone."""
        # Files in a missing folder are not gone: it may be unmounted, or renamed for a moment.
        hidden = [*self.unreadable, *(folder for folder in self.missing if folder != path)]
        is_there = path in self.files or path in self.unfinished
        return not is_there and not any(is_within(path, p) for p in hidden)


def is_within(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(folder.rstrip("/") + "/")
