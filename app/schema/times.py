"""Parses dates and timestamps from ISO 8601 or a column's pattern, and refuses inexact ones.

`_to_iso` and `_in_zone` handle common patterns and zones in Arrow. Python parses the rest.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime, time
from functools import lru_cache, partial
from itertools import pairwise
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from ..records.arrow.kernels import join_texts
from ..records.arrow.to_text import text_of
from .types import ColumnType, ConversionError

_TIMESTAMP = pa.timestamp("us", "UTC")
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
_MAX_CHARS = 200
_DIGITS = {"%Y": 4, "%G": 4, "%j": 3, "%u": 1, "%w": 1} | {f"%{code}": 2 for code in "ymdHIMSUWV"}
_SEPARATOR = "\0"

_FAST_CODES = "YmdHMS"
# Outside these years, Arrow's zone rules are not those of zoneinfo.
_LOCAL_TIME = r"^(?:19[89]\d|20[012]\d|203[0-6])-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?$"


def _parse(text: str, pattern: str | None) -> datetime:
    if len(text) > _MAX_CHARS:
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
    """`strptime`, but adjacent numbers need all their digits: `1022027` would be ambiguous."""
    fields, separated = _split_adjacent(pattern)
    if fields and (match := fields.fullmatch(text)):
        return datetime.strptime(_SEPARATOR.join(match.groups()), separated)  # noqa: DTZ007
    moment = datetime.strptime(text, pattern)  # noqa: DTZ007
    if fields:
        reason = "lacks a digit, such as a leading zero, where no separator shows which"
        raise ConversionError(reason)
    return moment


@lru_cache(maxsize=256)
def _split_adjacent(pattern: str) -> tuple[re.Pattern[str] | None, str]:
    """A regex that splits adjacent numbers (None if there are none), and `pattern` split alike."""
    tokens = re.findall(r"%.|\s+|.", pattern, re.DOTALL)
    numeric = [token in _DIGITS or token == "%f" or token.isdigit() for token in tokens]  # noqa: S105
    adjacent = [False, *(a and b for a, b in pairwise(numeric)), False]
    regex = separated = ""
    for token, (before, after) in zip(tokens, pairwise(adjacent), strict=True):
        if token in _DIGITS:
            token_regex = rf"\d{{{_DIGITS[token]}}}" if before or after else r" ?\d+"
        elif token.startswith("%"):
            token_regex = r"\d+" if token[1:] == "f" else ".+?"
        else:
            token_regex = r"\s+" if token.isspace() else re.escape(token)
        regex += ")(" * before + token_regex
        separated += _SEPARATOR * before + token
    return re.compile(f"({regex})", re.IGNORECASE) if any(adjacent) else None, separated


def _date(pattern: str | None, text: str) -> str:
    moment = _parse(text, pattern)
    if moment.time() != time() or moment.utcoffset():
        raise ConversionError("has a time of day or an offset")
    return moment.date().isoformat()


def _timestamp(pattern: str | None, zone: ZoneInfo | None, text: str) -> str:
    moment = _parse(text, pattern)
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


def _to_timestamps(texts: pa.Array) -> pa.Array:
    try:
        return texts.cast(_TIMESTAMP)
    except pa.ArrowInvalid:
        zoned = pc.match_substring_regex(texts, _OFFSET + "$")
        return pc.if_else(zoned, texts, join_texts(texts, "Z")).cast(_TIMESTAMP)


def _expected(name: str, example: str, pattern: str | None) -> str:
    if pattern:
        return f"a {name} in the column's pattern, {pattern}"
    return f"a {name} such as {example} (for another spelling, give the column a pattern)"


def date(pattern: str | None) -> ColumnType:
    expected = _expected("date", "2027-01-31", pattern)
    regex = _as_regex(pattern, "Ymd") if pattern else None
    vectorised = partial(_to_iso, regex, False) if regex else None
    return ColumnType(pa.date32(), expected, _DATE, partial(_date, pattern), vectorised)


def timestamp(pattern: str | None, zone: str | None) -> ColumnType:
    expected = _expected("timestamp", "2027-01-31T09:30:00Z", pattern)
    canonical = _TIME + _OFFSET + ("" if zone else "?")
    normalise = partial(_timestamp, pattern, ZoneInfo(zone) if zone else None)
    vectorised = _vectorised(pattern, zone)
    return ColumnType(_TIMESTAMP, expected, canonical, normalise, vectorised, _to_timestamps)


def _vectorised(pattern: str | None, zone: str | None) -> Callable[[pa.Array], pa.Array] | None:
    if not pattern:
        return partial(_in_zone, zone) if zone else None
    if not (regex := _as_regex(pattern, _FAST_CODES)):
        return None
    to_iso = partial(_to_iso, regex, True)
    return (lambda texts: _in_zone(zone, to_iso(texts))) if zone else to_iso


def _as_regex(pattern: str, allowed: str) -> str | None:
    """Translates a `strptime` pattern. None if it has digits or a code outside `allowed`."""
    parts = re.split("%(.)", pattern)
    between, codes = parts[::2], parts[1::2]
    if not set(codes) <= set(allowed) or not pattern.isascii() or re.search(r"\d", pattern):
        return None
    two_digits = r"\d\d?" if all(between[1:-1]) else r"\d\d"
    groups = [r"(?P<Y>\d{4})" if code == "Y" else f"(?P<{code}>{two_digits})" for code in codes]
    literals = ["".join(f"\\x{ord(character):02x}" for character in text) for text in between]
    return "^" + "".join(a + b for a, b in zip(literals, [*groups, "$"], strict=True))


def _to_iso(regex: str, with_time: bool, texts: pa.Array) -> pa.Array:
    matches = pc.extract_regex(texts, regex)
    padded = (pc.ascii_lpad(digits, 2, "0") for digits in matches.flatten())
    parts = dict(zip(matches.type.names, padded, strict=True))
    year, month, day, hour, minute, second = (parts.get(code, "00") for code in _FAST_CODES)
    clock = ("T", hour, ":", minute, ":", second) if with_time else ()
    return join_texts(year, "-", month, "-", day, *clock)


def _in_zone(zone: str, texts: pa.Array) -> pa.Array:
    """Raises ArrowInvalid for a time that the zone skips or repeats."""
    local = pc.if_else(pc.match_substring_regex(texts, _LOCAL_TIME), texts, None)
    zoned = text_of(pc.assume_timezone(local.cast(pa.timestamp("us")), zone))
    return pc.replace_substring(pc.replace_substring(zoned, ".000000", ""), "+00:00", "Z")
