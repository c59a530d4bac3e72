"""Globs, matched one path component at a time, so that a walk can skip folders."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile

_ANY_DEPTH = "**"
_MAGIC = re.compile(r"[*?\[]")

GlobState = frozenset[int]
"""The indexes of the components of a glob that the next name may match."""


class Glob:
    """Matches a path, and everything below a folder that it matches."""

    def __init__(self, parts: Sequence[str]) -> None:
        self._matchers = [None if part == _ANY_DEPTH else _matcher(part) for part in parts] + [None]
        self._with_skips = cache(self._add_skips)
        self.start = self._with_skips((0,))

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
        state = self.start
        for name in components(path):
            state = self.step(state, name)
        return self.accepts(state)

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
    fixed = list(takewhile(lambda part: not _MAGIC.search(part), parts))
    root = ("/" if pattern.startswith("/") else "") + "/".join(fixed)
    return root, Glob(parts[len(fixed) :])


def _matcher(part: str) -> Callable[[str], object]:
    # A name such as `report [1].csv` also matches itself.
    part = unicodedata.normalize("NFC", part)
    return re.compile(rf"{fnmatch.translate(part)}|{re.escape(part)}\Z").match
