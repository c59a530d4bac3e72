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

_TRUTH = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), "true"),
    **dict.fromkeys(("false", "f", "no", "n", "0"), "false"),
}
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_NO_TEXT = pa.scalar(None, pa.string())


def _truth(text: str) -> str:
    if (truth := _TRUTH.get(text.strip().lower())) is None:
        raise ValueError
    return truth


def _base64(text: str) -> str:
    data = binascii.a2b_base64(text, strict_mode=True)
    return binascii.b2a_base64(data, newline=False).decode()


def _from_base64(texts: pa.Array) -> pa.Array:
    values = [None if text is None else binascii.a2b_base64(text) for text in texts.to_pylist()]
    return pa.array(values, pa.binary())


_KINDS = {
    "string": ColumnType(pa.string(), "a string", None, str),
    "int64": numbers.INT64,
    "float64": numbers.FLOAT64,
    "bool": ColumnType(pa.bool_(), "bool: true or false", "true|false", _truth),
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
    return _KINDS[column.type]


def from_csv(column: Column, texts: pa.Array) -> pa.Array:
    """CSV cells as other input spells them. Where every cell is quoted, `""` is the only null."""
    if column.type == "string" and not column.required:
        return texts
    if (empty := pc.equal(texts, literal(""))).true_count:
        texts = pc.if_else(empty, _NO_TEXT, texts)
    if column.decimal_mark == ",":  # a point would be a thousands separator, and must not parse
        texts = pc.replace_substring(pc.replace_substring(texts, ".", " _"), ",", ".")
    return texts


def check_required(column: Column, values: pa.Array, found: RowErrors) -> None:
    if column.required and values.null_count:
        for index in true_indexes(values.is_null()):
            found.add(index, column.name, "is required, but is missing or empty")


def check_length(column: Column, values: pa.Array, found: RowErrors) -> None:
    if column.max_length is None:
        return
    if column.type == "bytes":
        unit, lengths = "bytes", pc.binary_length(values)
    else:
        unit, lengths = "characters", pc.utf8_length(values.cast(pa.string()))
    for index in true_indexes(pc.greater(lengths, pa.scalar(column.max_length, pa.int32()))):
        reason = f"has {lengths[index]} {unit}; the column's maxLength is {column.max_length}"
        found.add(index, column.name, reason)


def check_rounding(column: Column, texts: pa.Array, found: RowErrors) -> None:
    for index in numbers.rounded_places(texts):
        reason = (
            "is in scientific notation, in which a spreadsheet drops digits; "
            "export the column as text, or with all its digits"
        )
        found.add(index, column.name, reason)


def parse(column: Column, texts: pa.Array, found: RowErrors) -> tuple[pa.Array, pa.Array]:
    """The values and their plain text; both are null where a fault was noted."""
    kind = column_type(column)
    if column.type == "string":
        return texts, texts
    if kind.plain:
        with suppress(pa.ArrowInvalid):  # well spelled but impossible, as 30 February is
            plain = _normalised(column, *_shortcut(kind, texts), found)
            return kind.values(plain), plain
    plain = _normalised(column, texts, texts.is_valid(), found)
    return kind.values(plain), plain


def _shortcut(kind: ColumnType, texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The texts with the usual spellings made plain, and which of them are still not."""
    plain = f"^(?:{kind.plain})$"
    if kind.always_normalise:
        odd = texts.is_valid()
    else:
        odd = pc.invert(pc.match_substring_regex(texts, plain))
    if not kind.shortcut or not odd.true_count:
        return texts, odd
    normalised = kind.shortcut(texts)
    done = pc.and_(odd, pc.match_substring_regex(normalised, plain)).fill_null(False)
    return pc.if_else(done, normalised, texts), pc.and_not(odd, done)


def _normalised(column: Column, texts: pa.Array, chosen: pa.Array, found: RowErrors) -> pa.Array:
    kind = column_type(column)
    reasons: dict[str, str] = {}

    def normalise(text: str) -> str | None:
        try:
            return kind.normalise(text)
        except ConversionError as error:
            reasons[text] = f"{error}; expected {kind.expected}"
        except ValueError:  # its message may hold the value
            reasons[text] = f"expected {kind.expected}{_comma_hint(column, text)}"
        return None

    plain = map_selected(texts, chosen, normalise)
    if reasons:
        bad = pc.and_(texts.is_valid(), plain.is_null())
        for index, text in zip(true_indexes(bad), texts.filter(bad).to_pylist(), strict=True):
            found.add(index, column.name, reasons[text])
    return plain


def _comma_hint(column: Column, text: str) -> str:
    if column.type not in ("int64", "float64") and not column.digits:
        return ""
    if column.decimal_mark == ",":
        return ", with no thousands separator (in CSV, its decimalMark is a comma)"
    hint = ', with no thousands separator (for a decimal comma in CSV, set decimalMark: ",")'
    if _THOUSANDS.fullmatch(text.strip()):  # a decimal comma would turn 1,250 into 1.25
        return ", with no thousands separator"
    return hint if "," in text else ""
