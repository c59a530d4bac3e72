"""Python's `strftime` for a whole array. Python writes each day once, and Arrow joins the parts.

Arrow's own `strftime` is slower, puts fractions into `%S`, and has other zone rules than zoneinfo.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta, timezone
from functools import lru_cache
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import pattern_parts
from ..records.arrow.kernels import int64, join_texts, literal
from ..records.arrow.to_text import NOT_A_TIME, mark_invalid

_MICROS, _DAY_SECS = 10**6, 86_400
_LAST_DAY = date.max.toordinal()
_FIRST_SECOND, _END_SECOND = int64(_DAY_SECS), int64((_LAST_DAY + 1) * _DAY_SECS)
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EPOCH_SECS = _EPOCH.toordinal() * _DAY_SECS
"""Seconds here count from the day before the year 1, so that a valid time is never negative."""

_SHORTHANDS = {"F": "%Y-%m-%d", "T": "%H:%M:%S", "X": "%T", "r": "%I:%M:%S %p"}
_SHORTHANDS["c"] = "%a %b %e %T %Y"
_UNITS = dict.fromkeys("HIklMpPR", "minute") | {"S": "second", "f": "fraction", "s": "epoch"}
"""What a code's text depends on, if not on the day or the zone."""

_Offset = tuple[int, str]  # seconds ahead of UTC, and the zone's abbreviation


def format_times(values: pa.Array, pattern: str | None, zone: str) -> pa.Array:
    """Dates, or timestamps in microseconds. Without a pattern, as Python's `isoformat` would."""
    if pa.types.is_date(values.type):
        secs = pc.multiply(values.view(pa.int32()), int64(_DAY_SECS))
        utc, fraction = pc.add(secs, int64(_EPOCH_SECS)), pc.multiply(secs, int64(0))
    else:
        micros = pc.add(values.view(pa.int64()), int64(_EPOCH_SECS * _MICROS))
        utc, fraction = _divmod(micros, _MICROS)
    offsets, chosen = _offsets(utc, zone)
    local = pc.add(utc, pa.array([secs for secs, _ in offsets], pa.int64()).take(chosen))
    valid = pc.and_(pc.greater_equal(local, _FIRST_SECOND), pc.less(local, _END_SECOND))
    days, clock = _divmod(pc.if_else(valid, local, None) if valid.false_count else local, _DAY_SECS)
    minutes, seconds = _divmod(clock, 60)
    days = days.dictionary_encode()

    def part(unit: str, codes: str) -> pa.Array:
        if unit == "day":
            texts = [_day_text(codes, day) for day in days.dictionary.to_pylist()]
            return pa.array(texts, pa.string()).take(days.indices)
        if unit == "zone":
            return pa.array([_offset_text(codes, *o) for o in offsets], pa.string()).take(chosen)
        if unit == "fraction":
            return pc.ascii_lpad(fraction.cast(pa.string()), 6, "0")
        if unit == "epoch":
            return pc.subtract(utc, int64(_EPOCH_SECS)).cast(pa.string())
        return _clock_texts(unit, codes).take(minutes if unit == "minute" else seconds)

    parts = [part(unit, text) if unit else text for unit, text in _parts(pattern or "%FT%T")]
    if not pattern:
        if (is_whole := pc.equal(fraction, int64(0))).false_count:
            parts.append(pc.if_else(is_whole, literal(""), join_texts(".", part("fraction", ""))))
        parts.append(part("zone", ""))
    return mark_invalid(join_texts(*parts), valid, NOT_A_TIME)


@lru_cache(maxsize=256)
def _parts(pattern: str) -> list[tuple[str, str]]:
    """Each unit with its codes, joined while the unit stays the same. Plain text has no unit."""
    parts: list[tuple[str, str]] = []
    for unit, text in _tokens(pattern):
        last = parts[-1][0] if parts else ""
        if last in ("day", "minute", "second") and unit in (last, ""):
            parts[-1] = last, parts[-1][1] + (text if unit else text.replace("%", "%%"))
        elif text:
            parts.append((unit, text))
    return parts


def _tokens(pattern: str) -> Iterator[tuple[str, str]]:
    for part in pattern_parts(pattern):
        if isinstance(part, str):
            yield "", part
        elif longhand := _SHORTHANDS.get(part.name[-1]):
            yield from _tokens(longhand.replace("%", "%^") if "^" in part.name else longhand)
        elif part.name[-1] in "zZ":  # Python would lose the zone after a flag such as `-`
            yield "zone", f"%{part.name[-1]}"
        else:
            yield _UNITS.get(part.name[-1], "day"), part.name


def _divmod(numbers: pa.Array, divisor: int) -> tuple[pa.Array, pa.Array]:
    whole = pc.divide(numbers, int64(divisor))
    return whole, pc.subtract(numbers, pc.multiply(whole, int64(divisor)))


@lru_cache(maxsize=2**16)
def _day_text(codes: str, ordinal: int) -> str:
    day = date.fromordinal(ordinal)
    if day.year <= 1000:  # before 3.13, Python on Linux leaves out a year's leading zeros
        years = {"%Y": f"{day.year:04}", "%G": f"{day.isocalendar().year:04}"}
        years["%C"] = years["%Y"][:2]
        codes = re.sub(r"%(\^?)(.)", lambda code: years.get(f"%{code[2]}", code[0]), codes)
    return day.strftime(codes)


@lru_cache(maxsize=256)
def _clock_texts(unit: str, codes: str) -> pa.Array:
    """The text of each minute of a day, or of each second of a minute."""
    times = (time(*divmod(n, 60)) for n in range(1440))
    if unit == "second":
        times = (time(second=n) for n in range(60))
    return pa.array([each.strftime(codes) for each in times], pa.string())


@lru_cache(maxsize=1024)
def _offset_text(code: str, secs: int, name: str) -> str:
    midnight = time(tzinfo=timezone(timedelta(seconds=secs), name))
    return midnight.strftime(code) if code else midnight.isoformat().removeprefix("00:00:00")


def _offsets(utc: pa.Array, zone: str) -> tuple[list[_Offset], pa.Array]:
    """Some of the zone's offsets, and for each time the index of its own."""
    if zone == "UTC":
        return [(0, zone)], pc.multiply(utc, int64(0))
    days = pc.divide(utc, int64(_DAY_SECS)).dictionary_encode()
    found = [_offsets_on(zone, day) for day in days.dictionary.to_pylist()]
    changes = pa.array([change for change, _ in found], pa.int64()).take(days.indices)
    is_after = pc.greater_equal(utc, changes).cast(pa.int64())
    chosen = pc.add(pc.multiply(days.indices, int64(2)), is_after)
    return [offset for _, both in found for offset in both], chosen


@lru_cache(maxsize=2**16)
def _offsets_on(zone: str, day: int) -> tuple[int, tuple[_Offset, _Offset]]:
    """The second at which the zone's clocks change on a UTC day, and the offsets on each side."""

    def offset(second: int) -> _Offset:
        moment = (_EPOCH + timedelta(seconds=second - _EPOCH_SECS)).astimezone(ZoneInfo(zone))
        return int((moment.utcoffset() or timedelta()).total_seconds()), moment.tzname() or ""

    start = min(max(day, 2), _LAST_DAY - 1) * _DAY_SECS  # the first and last day may overflow
    seconds = range(start, start + _DAY_SECS)
    before, after = offset(start), offset(seconds[-1])
    unchanged = (
        0 if before == after else bisect_left(seconds, True, key=lambda s: offset(s) == after)
    )
    return start + unchanged, (before, after)
