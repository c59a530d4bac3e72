"""Tells from names and times which log a rotated file belongs to, and in which order."""

import math
import posixpath
import re

from ..config.source_format import FileSettings
from .blocks import encoding_of
from .listing import ListedFile

_DATE = r"(?:(?:19|20)\d\d-?\d\d|\d{10})[-_.:\dTZ]*?"
_ROTATED = re.compile(rf"(.+?)(?:\.\d+|\.old|[-_.]{_DATE}(\.[A-Za-z]+)?)", re.DOTALL)

Age = tuple[float, list[int]]
"""A sort key that is greater for newer files."""


def log_of(path: str, settings: FileSettings) -> str | None:
    """`app.log` for `app.log.1`, `app.log.2.gz`, `app.log-20270104` and `app-2027-01-04.log`."""
    folder, name = posixpath.split(encoding_of(path, settings).inner_name)
    found = _ROTATED.fullmatch(name)
    return found and posixpath.join(folder, found[1] + (found[2] or ""))


def oldest_first(file: ListedFile) -> Age:
    """By time. Within one second, `app.log.2` is older than `app.log.1`, and dates count up."""
    name = posixpath.basename(file.path)
    numbers = list(map(int, re.findall(r"\d+", name)))
    return file.modified or 0, numbers if re.search(_DATE, name) else [-n for n in numbers[-1:]]


def just_before(modified: float | None) -> Age:
    """An age older than every file of that second."""
    return math.nextafter(modified or 0, -math.inf), []
