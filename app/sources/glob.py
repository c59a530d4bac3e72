"""Globs, matched one path component at a time, so that a walk enters no folder in vain."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache
from itertools import takewhile

_ANY_DEPTH = "**"
_MAGIC = re.compile(r"[*?\[]")

Places = frozenset[int]
"""The components of a glob that the next name may match."""


class Glob:
    """Matches a path, and everything below a folder that it matches."""

    def __init__(self, parts: Sequence[str]) -> None:
        self._tests = [None if part == _ANY_DEPTH else _test(part) for part in parts] + [None]
        self._with_skips = cache(self._add_skips)
        self.start = self._with_skips((0,))

    def after(self, places: Places, name: str) -> Places:
        """Empty if neither this name nor anything below it can match."""
        name = unicodedata.normalize("NFC", name)
        reached = []
        for place in places:
            if (test := self._tests[place]) is None:
                reached.append(place)
            elif test(name):
                reached.append(place + 1)
        return self._with_skips(tuple(reached))

    def accepts(self, places: Places) -> bool:
        return len(self._tests) - 1 in places

    def matches(self, path: str) -> bool:
        places = self.start
        for name in components(path):
            places = self.after(places, name)
        return self.accepts(places)

    def _add_skips(self, places: tuple[int, ...]) -> Places:
        """`**` may also stand for no folder at all."""
        every = set(places)
        for place, test in enumerate(self._tests[:-1]):
            if test is None and place in every:
                every.add(place + 1)
        return frozenset(every)


def components(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def split(pattern: str) -> tuple[str, Glob]:
    """The path before the first wildcard, and a glob for the rest."""
    parts = components(pattern)
    fixed = list(takewhile(lambda part: not _MAGIC.search(part), parts))
    root = ("/" if pattern.startswith("/") else "") + "/".join(fixed)
    return root, Glob(parts[len(fixed) :])


def _test(part: str) -> Callable[[str], object]:
    # A name such as `report [1].csv` also matches itself.
    part = unicodedata.normalize("NFC", part)
    return re.compile(rf"{fnmatch.translate(part)}|{re.escape(part)}\Z").match
