"""Dates and timestamps from ISO 8601 or a column's pattern, only where nothing is lost."""

import re
from datetime import UTC, datetime, time
from functools import lru_cache, partial
from itertools import pairwise
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from ..records.arrow.kernels import join_texts
from . import times_vectorised
from .types import ColumnType, ConversionError

_INSTANT = pa.timestamp("us", "UTC")
_DATE = r"[1-8]\d{3}-\d\d-\d\d"
_TIME = _DATE + r"[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?"
_OFFSET = r"(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
# fromisoformat alone would take any separator, read 10:30.5 as half a second and cut nanoseconds.
_ISO = re.compile(
    r"(\d{4}(?:-\d\d-\d\d|\d{4}|-?W\d\d-?\d))"
    r"(?:([T ]\d\d(?::?\d\d(?::?\d\d(?:[.,]\d{1,6}+(?P<finer>\d*+))?)?)?)"
    r" ?(Z|UTC|[+-]\d\d(?::?[0-5]\d)?)?)?",
    re.ASCII,
)
_LONGEST = 200
_DIGITS = {"%Y": 4, "%G": 4, "%j": 3, "%u": 1, "%w": 1} | {f"%{code}": 2 for code in "ymdHIMSUWV"}
_BORDER = "\0"


def _read(text: str, pattern: str | None) -> datetime:
    if len(text) > _LONGEST:
        raise ValueError
    if pattern:
        return _by_pattern(text.strip(), pattern.strip())
    match = _ISO.fullmatch(text.strip().upper())
    if not match:
        raise ValueError
    day, clock, finer, offset = match.groups("")
    if finer.strip("0"):
        raise ConversionError("is finer than a microsecond")
    return datetime.fromisoformat(day + clock + offset.replace("UTC", "Z"))


def _by_pattern(text: str, pattern: str) -> datetime:
    """strptime lets a number lack its leading zero, and so would guess where `1022027` divides."""
    fields, divided = _divided(pattern)
    if fields and (match := fields.fullmatch(text)):
        return datetime.strptime(_BORDER.join(match.groups()), divided)  # noqa: DTZ007
    moment = datetime.strptime(text, pattern)  # noqa: DTZ007
    if fields:
        raise ConversionError(
            "lacks a digit, such as a leading zero, where no separator shows which"
        )
    return moment


@lru_cache(maxsize=256)
def _divided(pattern: str) -> tuple[re.Pattern[str] | None, str]:
    """Where numbers touch: a regex that splits them at full width, and the pattern for that."""
    tokens = re.findall(r"%.|\s+|.", pattern, re.DOTALL)
    numeric = [token in _DIGITS or token == "%f" or token.isdigit() for token in tokens]  # noqa: S105
    touches = [False, *(a and b for a, b in pairwise(numeric)), False]
    regex = divided = ""
    for token, (before, after) in zip(tokens, pairwise(touches), strict=True):
        if token in _DIGITS:
            form = rf"\d{{{_DIGITS[token]}}}" if before or after else r" ?\d+"
        elif token.startswith("%"):
            form = r"\d+" if token[1:] == "f" else ".+?"
        else:
            form = r"\s+" if token.isspace() else re.escape(token)
        regex += ")(" * before + form
        divided += _BORDER * before + token
    return re.compile(f"({regex})", re.IGNORECASE) if any(touches) else None, divided


def _date(pattern: str | None, text: str) -> str:
    moment = _read(text, pattern)
    if moment.time() != time() or moment.utcoffset():
        raise ConversionError("has a time of day or an offset")
    return moment.date().isoformat()


def _timestamp(pattern: str | None, zone: ZoneInfo | None, text: str) -> str:
    moment = _read(text, pattern)
    if zone and not moment.tzinfo:
        moment = moment.replace(tzinfo=zone)
        if moment.utcoffset() != moment.replace(fold=1).utcoffset():
            raise ConversionError(f"is skipped or repeated when the clocks change in {zone.key}")
    if offset := moment.utcoffset():
        try:
            in_utc = moment.astimezone(UTC)
        except OverflowError:
            raise ConversionError("is out of range") from None
        moment = in_utc if offset.total_seconds() % 60 else moment
    return moment.isoformat().replace("+00:00", "Z")


def _instants(texts: pa.Array) -> pa.Array:
    try:
        return texts.cast(_INSTANT)
    except pa.ArrowInvalid:
        zoned = pc.match_substring_regex(texts, _OFFSET + "$")
        return pc.if_else(zoned, texts, join_texts(texts, "Z")).cast(_INSTANT)


def _expected(name: str, example: str, pattern: str | None) -> str:
    if pattern:
        return f"a {name} in the column's pattern, {pattern}"
    return f"a {name} such as {example} (for another spelling, give the column a pattern)"


def date(pattern: str | None) -> ColumnType:
    return ColumnType(
        pa.date32(),
        _expected("date", "2027-01-31", pattern),
        _DATE,
        partial(_date, pattern),
        shortcut=times_vectorised.for_dates(pattern),
        always_normalise=bool(pattern),
    )


def timestamp(pattern: str | None, zone: str | None) -> ColumnType:
    return ColumnType(
        _INSTANT,
        _expected("timestamp", "2027-01-31T09:30:00Z", pattern),
        _TIME + _OFFSET + ("" if zone else "?"),
        partial(_timestamp, pattern, ZoneInfo(zone) if zone else None),
        _instants,
        shortcut=times_vectorised.for_timestamps(pattern, zone),
        always_normalise=bool(pattern),
    )
