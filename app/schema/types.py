"""How text becomes each declared type, without losing a digit. Dates are in `times`."""

import binascii
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ..records.arrow.kernels import true_indexes
from ..records.arrow.to_text import one_line_json

_JSON = pa.json_()
# The canonical spellings.
_INT64 = r"0|-?(?:[1-9]\d{0,17}|[1-8]\d{18})"
_FLOAT64 = r"-?(?:0|[1-9]\d{0,14})(?:\.\d{1,30})?(?:[eE][+-]?\d\d?)?"
_BASE64 = r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"

_NUMBER = re.compile(r"([+-]?)(?=\.?[0-9])0*+([0-9]*+)(?:\.([0-9]*+))?([eE][+-]?[0-9]{1,9})?")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.000")
_SCIENTIFIC = r"\d\.?[eE]\+?\d"
_MAX_CHARS = 2000
_FULL_PRECISION = Context(prec=_MAX_CHARS)
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), "true"),
    **dict.fromkeys(("false", "f", "no", "n", "0"), "false"),
}


class ConversionError(ValueError):
    """A value cannot be converted exactly. The message says why, and never quotes the value."""


@dataclass(frozen=True)
class ColumnType:
    """Converts text in two steps: to its canonical spelling, and from that to a value.

    Arrow's casts only ever see canonical text, as they read `0x10` as 16 and wrap long decimals.
    """

    dtype: pa.DataType
    expected: str  # describes the type in error messages
    canonical: str | None  # a regex for text that is canonical already
    normalise: Callable[[str], str]
    """Returns the canonical spelling. Raises ValueError if the text is not exactly such a value."""
    normalise_array: Callable[[pa.Array], pa.Array] | None = None
    """A fast `normalise` for common spellings. Others come out null or not canonical."""
    convert: Callable[[pa.Array], pa.Array] | None = None  # replaces the cast to `dtype`

    def values(self, texts: pa.Array) -> pa.Array:
        return self.convert(texts) if self.convert else texts.cast(self.dtype)


def _as_json(text: str) -> str:
    """The same digits as JSON spells them: no plus sign, no leading zero, no bare point."""
    match = _NUMBER.fullmatch(text.strip()) if len(text) <= _MAX_CHARS else None
    if not match:
        raise ValueError
    sign, integer, fraction, exponent = match.groups("")
    return sign.strip("+") + (integer or "0") + (f".{fraction}" if fraction else "") + exponent


def _fixed(text: str, before: int, after: int) -> str:
    """Formats a number that has at most `before` and `after` digits around its point."""
    value = Decimal(_as_json(text))
    if value and value.adjusted() >= before:
        raise ConversionError("is too large")
    fixed = value.quantize(Decimal(1).scaleb(-after), context=_FULL_PRECISION)
    if fixed != value:
        raise ConversionError("has too many decimal places" if after else "has a fraction")
    return f"{fixed:f}"


def _integer(text: str) -> str:
    if _MAYBE_THOUSANDS.fullmatch(text.strip()):
        raise ConversionError("may hold a thousands separator")
    value = int(_fixed(text, 19, 0))
    if not -(2**63) <= value < 2**63:
        raise ConversionError("is too large")
    return str(value)


def without_zero_fraction(values: pa.Array) -> pa.Array:
    """Strips `.000` from JSON numbers, which `_integer` would take for a group of thousands."""
    if not pc.ends_with(values, ".000").true_count:
        return values
    return pc.replace_substring_regex(values, r"\.000$", "")


def possibly_rounded(texts: pa.Array) -> list[int]:
    """The indexes of the valid numbers that may have lost digits to scientific notation.

    A spreadsheet saves 4006381333931 as `4.00638E+12`. `1e3` and `1.5e3` are taken as exact.
    """
    indexes = true_indexes(pc.match_substring_regex(texts, _SCIENTIFIC))
    values = texts.take(pa.array(indexes, pa.int64())).to_pylist()
    return [index for index, text in zip(indexes, values, strict=True) if _may_be_rounded(text)]


def _may_be_rounded(text: str) -> bool:
    value = Decimal(_as_json(text))
    _, digits, exponent = value.as_tuple()
    is_long = value.adjusted() >= 6 and any(digits[1:])
    return bool(value) and int(exponent) > 0 and ("E+" in text or is_long)


def _double(text: str) -> str:
    canonical = _as_json(text)
    value, exact = float(canonical), Decimal(canonical)
    if math.isinf(value) or (exact and not value):
        raise ConversionError("is out of range")
    if canonical.lstrip("-").isdecimal() and exact not in (Decimal(value), Decimal(repr(value))):
        raise ConversionError("is an integer that a double would round")
    return canonical


def _unpadded(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.ascii_trim(texts, " "), r"^\+?0*(\d)", r"\1")


def _unpadded_integers(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(_unpadded(texts), r"(\d)\.00?$", r"\1")


def decimal(precision: int, scale: int) -> ColumnType:
    before = precision - scale
    integer = rf"(?:0|[1-9]\d{{0,{before - 1}}})" if before else "0"
    canonical = "-?" + integer + (rf"(?:\.\d{{1,{scale}}})?" if scale else "")
    digits = f"at most {before} digits before the point and {scale} after it"
    expected = f"decimal({precision},{scale}), with {digits}"
    normalise = partial(_fixed, before=before, after=scale)
    return ColumnType(pa.decimal128(precision, scale), expected, canonical, normalise, _unpadded)


def _boolean(text: str) -> str:
    if (value := _BOOLEANS.get(text.strip().lower())) is None:
        raise ValueError
    return value


def _base64(text: str) -> str:
    data = binascii.a2b_base64(text, strict_mode=True)
    return binascii.b2a_base64(data, newline=False).decode()


def _bytes(texts: pa.Array) -> pa.Array:
    values = [None if text is None else binascii.a2b_base64(text) for text in texts.to_pylist()]
    return pa.array(values, pa.binary())


SIMPLE_TYPES = {
    "string": ColumnType(pa.string(), "a string", None, str),
    "int64": ColumnType(
        pa.int64(), "int64, a whole number such as -42", _INT64, _integer, _unpadded_integers
    ),
    "float64": ColumnType(
        pa.float64(), "float64, a number such as -1234.5", _FLOAT64, _double, _unpadded
    ),
    "bool": ColumnType(pa.bool_(), "bool: true or false", "true|false", _boolean),
    "bytes": ColumnType(pa.binary(), "bytes, written in base64", _BASE64, _base64, convert=_bytes),
    "json": ColumnType(_JSON, "valid JSON", None, one_line_json, convert=_JSON.wrap_array),
}
