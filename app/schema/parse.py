"""Checks one column of a block against its declaration, and gives its values."""

import binascii
import re
from contextlib import suppress
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import Column
from ..records.arrow.kernels import literal, map_selected, true_indexes
from ..records.arrow.records import RowErrors
from ..records.arrow.to_text import one_line_json
from . import numbers, times
from .types import ColumnType, ConversionError

_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), "true"),
    **dict.fromkeys(("false", "f", "no", "n", "0"), "false"),
}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_NULL = pa.scalar(None, pa.string())


def _boolean(text: str) -> str:
    if (value := _BOOLEANS.get(text.strip().lower())) is None:
        raise ValueError
    return value


def _base64(text: str) -> str:
    data = binascii.a2b_base64(text, strict_mode=True)
    return binascii.b2a_base64(data, newline=False).decode()


def _from_base64(texts: pa.Array) -> pa.Array:
    values = [None if text is None else binascii.a2b_base64(text) for text in texts.to_pylist()]
    return pa.array(values, pa.binary())


_SIMPLE_TYPES = {
    "string": ColumnType(pa.string(), "a string", None, str),
    "int64": numbers.INT64,
    "float64": numbers.FLOAT64,
    "bool": ColumnType(pa.bool_(), "bool: true or false", "true|false", _boolean),
    "bytes": ColumnType(
        pa.binary(),
        "bytes, written in base64",
        r"(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?",
        _base64,
        _from_base64,
    ),
    "json": ColumnType(pa.json_(), "valid JSON", None, one_line_json, pa.json_().wrap_array),
}


@lru_cache(maxsize=4096)
def column_type(column: Column) -> ColumnType:
    if column.digits:
        return numbers.decimal(*column.digits)
    if column.type == "date":
        return times.date(column.pattern)
    if column.type == "timestamp":
        return times.timestamp(column.pattern, column.timezone)
    return _SIMPLE_TYPES[column.type]


def from_csv(column: Column, texts: pa.Array) -> pa.Array:
    """Replaces a decimal comma, and makes empty cells null: quoted CSV has no other null."""
    if column.type == "string" and not column.required:
        return texts
    if (empty := pc.equal(texts, literal(""))).true_count:
        texts = pc.if_else(empty, _NULL, texts)
    if column.decimal_mark == ",":  # a point would be a thousands separator, and must not parse
        texts = pc.replace_substring(pc.replace_substring(texts, ".", " _"), ",", ".")
    return texts


def check_required(column: Column, values: pa.Array, errors: RowErrors) -> None:
    if column.required and values.null_count:
        for index in true_indexes(values.is_null()):
            errors.add(index, column.name, "is required, but is missing or empty")


def check_length(column: Column, values: pa.Array, errors: RowErrors) -> None:
    if column.max_length is None:
        return
    if column.type == "bytes":
        unit, lengths = "bytes", pc.binary_length(values)
    else:
        unit, lengths = "characters", pc.utf8_length(values.cast(pa.string()))
    for index in true_indexes(pc.greater(lengths, pa.scalar(column.max_length, pa.int32()))):
        reason = f"has {lengths[index]} {unit}; the column's maxLength is {column.max_length}"
        errors.add(index, column.name, reason)


def check_rounding(column: Column, texts: pa.Array, errors: RowErrors) -> None:
    for index in numbers.possibly_rounded(texts):
        reason = (
            "is in scientific notation, in which a spreadsheet drops digits; "
            "export the column as text, or with all its digits"
        )
        errors.add(index, column.name, reason)


def parse(column: Column, texts: pa.Array, errors: RowErrors) -> tuple[pa.Array, pa.Array]:
    """Returns the values and their canonical text. Both are null in rows that have an error."""
    target = column_type(column)
    if column.type == "string":
        return texts, texts
    if target.canonical:
        with suppress(pa.ArrowInvalid):  # canonical but impossible, such as 30 February
            canonical = _normalise_rest(column, *_normalise_common(target, texts), errors)
            return target.values(canonical), canonical
    canonical = _normalise_rest(column, texts, texts.is_valid(), errors)
    return target.values(canonical), canonical


def _normalise_common(target: ColumnType, texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Normalises the common spellings with Arrow. Also returns a mask of the texts that remain."""
    regex = f"^(?:{target.canonical})$"
    if target.always_normalise:
        pending = texts.is_valid()
    else:
        pending = pc.invert(pc.match_substring_regex(texts, regex))
    if not target.normalise_array or not pending.true_count:
        return texts, pending
    normalised = target.normalise_array(texts)
    done = pc.and_(pending, pc.match_substring_regex(normalised, regex)).fill_null(False)
    return pc.if_else(done, normalised, texts), pc.and_not(pending, done)


def _normalise_rest(column: Column, texts: pa.Array, mask: pa.Array, errors: RowErrors) -> pa.Array:
    """Normalises the texts under `mask` in Python, and records an error for each that fails."""
    target = column_type(column)
    reasons: dict[str, str] = {}

    def normalise(text: str) -> str | None:
        try:
            return target.normalise(text)
        except ConversionError as error:
            reasons[text] = f"{error}; expected {target.expected}"
        except ValueError:  # its message may hold the value
            reasons[text] = f"expected {target.expected}{_comma_hint(column, text)}"
        return None

    canonical = map_selected(texts, mask, normalise)
    if reasons:
        bad = pc.and_(texts.is_valid(), canonical.is_null())
        for index, text in zip(true_indexes(bad), texts.filter(bad).to_pylist(), strict=True):
            errors.add(index, column.name, reasons[text])
    return canonical


def _comma_hint(column: Column, text: str) -> str:
    if column.type not in ("int64", "float64") and not column.digits:
        return ""
    if column.decimal_mark == ",":
        return ", with no thousands separator (in CSV, its decimalMark is a comma)"
    hint = ', with no thousands separator (for a decimal comma in CSV, set decimalMark: ",")'
    if _THOUSANDS.fullmatch(text.strip()):  # a decimal comma would turn 1,250 into 1.25
        return ", with no thousands separator"
    return hint if "," in text else ""
