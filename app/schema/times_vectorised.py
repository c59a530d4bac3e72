"""The usual patterns and time zones, a whole array at a time. What is left null goes to Python."""

import re
from collections.abc import Callable
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ..records.arrow.kernels import join_texts
from ..records.arrow.to_text import text_of

Shortcut = Callable[[pa.Array], pa.Array]

_CODES = "YmdHMS"
# Outside these years, Arrow's zone rules are not those of zoneinfo.
_LOCAL_TIME = r"^(?:19[89]\d|20[012]\d|203[0-6])-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:\.\d{1,6})?$"


def for_dates(pattern: str | None) -> Shortcut | None:
    regex = _as_regex(pattern, "Ymd") if pattern else None
    return partial(_rearranged, regex, False) if regex else None


def for_timestamps(pattern: str | None, zone: str | None) -> Shortcut | None:
    if not pattern:
        return partial(_in_zone, zone) if zone else None
    if not (regex := _as_regex(pattern, _CODES)):
        return None
    rearrange = partial(_rearranged, regex, True)
    return (lambda texts: _in_zone(zone, rearrange(texts))) if zone else rearrange


def _as_regex(pattern: str, known: str) -> str | None:
    """None for a pattern with any other code than those `known`."""
    parts = re.split("%(.)", pattern)
    between, codes = parts[::2], parts[1::2]
    if not set(codes) <= set(known) or not pattern.isascii() or re.search(r"\d", pattern):
        return None
    two_digits = r"\d\d?" if all(between[1:-1]) else r"\d\d"
    groups = [
        rf"(?P<{code}>\d{{4}})" if code == "Y" else f"(?P<{code}>{two_digits})" for code in codes
    ]
    literals = ["".join(f"\\x{ord(character):02x}" for character in text) for text in between]
    return "^" + "".join(a + b for a, b in zip(literals, [*groups, "$"], strict=True))


def _rearranged(regex: str, with_time: bool, texts: pa.Array) -> pa.Array:
    found = pc.extract_regex(texts, regex)
    padded = (pc.ascii_lpad(digits, 2, "0") for digits in found.flatten())
    parts = dict(zip(found.type.names, padded, strict=True))
    year, month, day, hour, minute, second = (parts.get(code, "00") for code in _CODES)
    clock = ("T", hour, ":", minute, ":", second) if with_time else ()
    return join_texts(year, "-", month, "-", day, *clock)


def _in_zone(zone: str, texts: pa.Array) -> pa.Array:
    """Raises ArrowInvalid for a time that the zone skips or repeats."""
    local = pc.if_else(pc.match_substring_regex(texts, _LOCAL_TIME), texts, None)
    zoned = text_of(pc.assume_timezone(local.cast(pa.timestamp("us")), zone))
    return pc.replace_substring(pc.replace_substring(zoned, ".000000", ""), "+00:00", "Z")
