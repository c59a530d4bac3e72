"""What a listing leaves out: `exclude`, marker files, and `moveTo` folders of every date."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import takewhile
from typing import Self
from zoneinfo import ZoneInfo

from ..config.arrivals import ArrivalSettings, MarkerName, parse_marker
from ..templates import Field, Template, name_values, parse_template
from .listing import Glob, components

_SAMPLE_STEP = timedelta(days=1, hours=1, minutes=1, seconds=1)
_SAMPLES = 400
"""This many steps pass through every month, weekday, hour, minute and second."""
_FEW_VALUES = frozenset("deHIklmMSuw")
"""The time codes that are numbers, and of which the samples give every value."""


def folder_at(move_to: str, time: datetime) -> str:
    return parse_template(move_to, lenient=True).render(time, {})


class MoveFolder:
    """Recognises the folders that a `moveTo` gives at any time."""

    def __init__(self, move_to: str, zone: ZoneInfo) -> None:
        now = datetime.now(zone)
        parts = [parse_template(part, lenient=True) for part in components(move_to)]
        fixed = list(takewhile(lambda part: not _time_codes(part), parts))
        self.root = "/" * move_to.startswith("/") + "/".join(p.render(now, {}) for p in fixed)
        """The path before the first name with a time code."""
        dated = parts[len(fixed) :]
        self.depth = sum(part.render(now, {}).count("/") + 1 for part in dated)  # %D gives three
        """How many folders lie below `root`; 0 without time codes."""
        self._matches = re.compile("/".join(_regex(part, now) for part in dated)).fullmatch

    def root_of(self, folder: str) -> str | None:
        """If the last names of `folder` are such as the time codes give, the path before them."""
        names = components(folder)
        if not self._matches("/".join(names[-self.depth :])):
            return None
        return "/" * folder.startswith("/") + "/".join(names[: -self.depth])


def _time_codes(template: Template) -> list[Field]:
    return [part for part in template.parts if isinstance(part, Field)]


def _regex(template: Template, now: datetime) -> str:
    parts = template.parts
    return "".join(re.escape(p) if isinstance(p, str) else _code_regex(p, now) for p in parts)


def _code_regex(code: Field, now: datetime) -> str:
    """As narrow as is simple, because a partner's folder such as `4711` must not be skipped."""
    if code.name[-1] in "YG":
        return "20[0-9][0-9]"
    render = parse_template(code.name).render
    texts = {render(now + n * _SAMPLE_STEP, {}) for n in range(_SAMPLES)}
    forms = set(map(re.escape, texts))
    if code.name[-1] not in _FEW_VALUES:
        forms = {re.sub("[0-9]", "[0-9]", form) for form in forms}
    if code.name[-1] == "c":  # the samples lack some weekdays of some months
        forms = {re.sub("[A-Za-z]", "[A-Za-z]", form) for form in forms}
    return f"(?:{'|'.join(sorted(forms))})"


def marker_path(marker: MarkerName, path: str) -> str:
    """Where the marker of the data file at `path` is."""
    folder, name = posixpath.split(path)
    value = name_values(name).get(marker.field, "")
    return posixpath.join(folder, f"{marker.before}{value}{marker.after}")


@dataclass(frozen=True)
class Exclusions:
    """The paths that a source's `paths` match, and that are not data all the same."""

    globs: Sequence[Glob] = ()
    move_folders: Sequence[MoveFolder] = ()
    marker: MarkerName | None = None

    @classmethod
    def of(cls, settings: ArrivalSettings) -> Self:
        globs = [
            Glob(["**"] * (not glob.startswith("/")) + components(glob), below=False)
            for glob in settings.exclude
        ]
        folders = [MoveFolder(path, ZoneInfo(settings.timezone)) for path in settings.move_folders]
        return cls(globs, folders, parse_marker(settings.marker) if settings.marker else None)

    def excludes(self, path: str) -> bool:
        if not self.globs:
            return False
        folder, name = posixpath.split(path)
        return any(glob.accepts(glob.step(_state_at(glob, folder), name)) for glob in self.globs)

    def is_marker(self, name: str) -> bool:
        if not self.marker:
            return False
        before, field, after = self.marker
        if not field:
            return name == before
        return name.startswith(before) and name.endswith(after) and len(name) > len(before + after)


_state_at = lru_cache(maxsize=1024)(Glob.state_at)
