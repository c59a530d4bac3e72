"""A listing of a source's server, and the globs that choose its files."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from ..state.file_state import Version

CLAIM = ".sftpost-claimed-"
"""A file that is being removed is renamed to this, eight hex digits, a dash and its name."""
_CLAIMED = re.compile(rf"(?<![^/]){re.escape(CLAIM)}[0-9a-f]{{8}}-(?=[^/]+\Z)")
_WILDCARD = re.compile(r"[*?\[]")

GlobState = frozenset[int]
"""The indexes of the components of a glob that the next name may match."""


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
    markers: dict[str, ListedFile] = field(default_factory=dict)
    """The marker files in the folders that were listed, by path. They are not among `files`."""
    misplaced: list[str] = field(default_factory=list)
    """The control files that are outside `controlFiles.directory`, and so start no load."""

    @property
    def warnings(self) -> list[str]:
        missing = [f"{path} does not exist" for path in self.missing]
        return missing + [f"{pattern} matches no file" for pattern in self.unmatched]

    def lacks(self, path: str) -> bool:
        """Whether the file is known to be gone."""
        # Files in a missing folder are not gone: it may be unmounted, or renamed for a moment.
        hidden = [*self.unreadable, *(folder for folder in self.missing if folder != path)]
        is_there = path in self.files or path in self.unfinished or path in self.markers
        return not is_there and not any(is_within(path, p) for p in hidden)


def is_within(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(folder.rstrip("/") + "/")


class Glob:
    """Matches a path and all below it, one component at a time, so that a walk can skip folders."""

    def __init__(self, parts: Sequence[str], *, below: bool = True) -> None:
        """Without `below`, it matches only the path itself."""
        self._matchers = [None if part == "**" else _matcher(part) for part in parts]
        self._matchers.append(None if below else lambda _: False)
        self._with_skips = cache(self._add_skips)
        self.start = self._with_skips((0,))

    @property
    def takes_files_at_start(self) -> bool:
        """Whether a match need not lie in a subfolder."""
        return max(self.start) >= len(self._matchers) - 2

    def step(self, state: GlobState, name: str) -> GlobState:
        """The state after `name`. It is empty if neither `name` nor anything below it can match."""
        name = unicodedata.normalize("NFC", name)
        reached = []
        for index in state:
            if (matcher := self._matchers[index]) is None:
                reached.append(index)
            elif matcher(name):
                reached.append(index + 1)
        return self._with_skips(tuple(reached))

    def accepts(self, state: GlobState) -> bool:
        return len(self._matchers) - 1 in state

    def matches(self, path: str) -> bool:
        return self.accepts(self.state_at(path))

    def state_at(self, path: str) -> GlobState:
        state = self.start
        for name in components(path):
            state = self.step(state, name)
        return state

    def _add_skips(self, state: tuple[int, ...]) -> GlobState:
        """`**` may also stand for no folder at all."""
        indexes = set(state)
        for index, matcher in enumerate(self._matchers[:-1]):
            if matcher is None and index in indexes:
                indexes.add(index + 1)
        return frozenset(indexes)


def components(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def split(pattern: str) -> tuple[str, Glob]:
    """The path before the first wildcard, and a glob for the rest."""
    parts = components(pattern)
    fixed = list(takewhile(lambda part: not _WILDCARD.search(part), parts))
    root = ("/" if pattern.startswith("/") else "") + "/".join(fixed)
    return root, Glob(parts[len(fixed) :])


def _matcher(part: str) -> Callable[[str], object]:
    # A name such as `report [1].csv` also matches itself.
    part = unicodedata.normalize("NFC", part)
    return re.compile(rf"{fnmatch.translate(part)}|{re.escape(part)}\Z").match
