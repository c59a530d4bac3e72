"""Dates and timestamps from ISO 8601 or a column's pattern, only where nothing is lost."""

import re
from datetime import UTC, datetime, time
from functools import partial
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from ..records.arrays import joined
from . import time_shortcuts
from .kind import Kind, MisfitError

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


def _read(text: str, pattern: str | None) -> datetime:
    if len(text) > _LONGEST:
        raise ValueError
    if pattern:
        return datetime.strptime(text.strip(), pattern.strip())  # noqa: DTZ007
    match = _ISO.fullmatch(text.strip().upper())
    if not match:
        raise ValueError
    day, clock, finer, offset = match.groups("")
    if finer.strip("0"):
        raise MisfitError("is finer than a microsecond")
    return datetime.fromisoformat(day + clock + offset.replace("UTC", "Z"))


def _date(pattern: str | None, text: str) -> str:
    moment = _read(text, pattern)
    if moment.time() != time() or moment.utcoffset():
        raise MisfitError("has a time of day or an offset")
    return moment.date().isoformat()


def _timestamp(pattern: str | None, zone: ZoneInfo | None, text: str) -> str:
    moment = _read(text, pattern)
    if zone and not moment.tzinfo:
        moment = moment.replace(tzinfo=zone)
        if moment.utcoffset() != moment.replace(fold=1).utcoffset():
            raise MisfitError(f"is skipped or repeated when the clocks change in {zone.key}")
    if offset := moment.utcoffset():
        try:
            in_utc = moment.astimezone(UTC)
        except OverflowError:
            raise MisfitError("is out of range") from None
        moment = in_utc if offset.total_seconds() % 60 else moment
    return moment.isoformat().replace("+00:00", "Z")


def _instants(texts: pa.Array) -> pa.Array:
    try:
        return texts.cast(_INSTANT)
    except pa.ArrowInvalid:
        zoned = pc.match_substring_regex(texts, _OFFSET + "$")
        return pc.if_else(zoned, texts, joined(texts, "Z")).cast(_INSTANT)


def _expected(name: str, example: str, pattern: str | None) -> str:
    if pattern:
        return f"a {name} in the column's pattern, {pattern}"
    return f"a {name} such as {example} (for another spelling, give the column a pattern)"


def date(pattern: str | None) -> Kind:
    return Kind(
        pa.date32(),
        _expected("date", "2027-01-31", pattern),
        _DATE,
        partial(_date, pattern),
        shortcut=time_shortcuts.for_dates(pattern),
        always_respell=bool(pattern),
    )


def timestamp(pattern: str | None, zone: str | None) -> Kind:
    return Kind(
        _INSTANT,
        _expected("timestamp", "2027-01-31T09:30:00Z", pattern),
        _TIME + _OFFSET + ("" if zone else "?"),
        partial(_timestamp, pattern, ZoneInfo(zone) if zone else None),
        _instants,
        shortcut=time_shortcuts.for_timestamps(pattern, zone),
        always_respell=bool(pattern),
    )
