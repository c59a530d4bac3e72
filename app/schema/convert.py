"""Converts one field, or a constant, to the type of a declared column."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import Column, ColumnRules
from ..errors import InvalidRecordError
from ..records.arrow.kernels import as_array, join_texts, literal, map_selected, true_indexes
from ..records.arrow.records import ArrowRecords, RowErrors
from ..records.arrow.to_text import is_text, json_parts
from ..records.base import Rejects
from ..records.json.split_fields import unquoted
from . import times, types
from .types import ColumnType, ConversionError

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_ROUNDED = (
    "is in scientific notation, in which a spreadsheet drops digits; "
    "export the column as text, or with all its digits"
)
_NULL = pa.scalar(None, pa.string())


def convert_column(
    block: ArrowRecords, column: Column, field: str, errors: RowErrors, from_json: bool
) -> tuple[pa.Array, pa.Array | None]:
    """A declared column's values, and their text if they were parsed."""
    target = column_type(column)
    if block.table.schema.get_field_index(field) < 0:
        texts = pa.nulls(len(block.numbers), pa.string())
        _check_required(column, texts, errors)
        return target.values(texts), texts
    original = as_array(block.table[field])
    if original.type == target.dtype and column.type not in ("string", "json"):
        _check_required(column, original, errors)
        _check_length(column, original, errors)
        return original, as_array(block.texts[field]) if field in block.texts else None

    is_csv = block.untyped and original.type == pa.string()
    as_json = column.type == "json" and not is_csv and not from_json
    texts = raw_texts = block.text(field, errors, as_json=as_json)
    if is_csv:
        texts = _from_csv(column, texts)
    elif column.type == "int64" and (from_json or pa.types.is_decimal(original.type)):
        texts = unquoted(types.without_zero_fraction(texts))
    elif from_json and column.type != "json":
        texts = unquoted(texts)
    elif pa.types.is_temporal(original.type):
        column = column.model_copy(update={"pattern": None})  # its text is ISO 8601 already
    _check_required(column, texts, errors)
    values, canonical = parse_column(column, texts, errors)
    _check_length(column, values, errors)
    if column.is_exact and is_text(original.type) and not canonical.equals(texts):
        # A JSON number is exact as it stands; only text may have come from a spreadsheet.
        was_string = pc.starts_with(raw_texts, '"') if from_json else True
        from_text = pc.and_(canonical.is_valid(), was_string)
        for index in types.possibly_rounded(pc.if_else(from_text, texts, None)):
            errors.add(index, field, _ROUNDED)
    return values, canonical


@lru_cache(maxsize=4096)
def column_type(column: Column) -> ColumnType:
    if column.digits:
        return types.decimal(*column.digits)
    if column.type == "date":
        return times.date(column.pattern)
    if column.type == "timestamp":
        return times.timestamp(column.pattern, column.timezone)
    return types.SIMPLE_TYPES[column.type]


class Constant(NamedTuple):
    """A column's `value`: converted, as canonical text (each an array of one), and as JSON."""

    value: pa.Array
    text: pa.Array
    json: str


@lru_cache(maxsize=4096)
def constant(column: Column) -> Constant:
    """Reads `value` as a CSV cell. Raises `InvalidRecordError` if it does not fit the column."""
    cell = ArrowRecords(pa.table({column.name: [column.value]}), [1], untyped=True)
    errors = RowErrors(cell.numbers)
    value, text = convert_column(cell, column, column.name, errors, from_json=False)
    errors.report(Rejects())
    return Constant(value, text, join_texts(*json_parts(value, text))[0].as_py())


def constant_errors(rules: ColumnRules) -> Iterator[str]:
    """Checks each `value` against its column's type, which `app.config` cannot do."""
    for index, column in enumerate(rules.columns or ()):
        try:
            if column.value is not None:
                constant(column)
        except InvalidRecordError as error:
            yield f"columns[{index}].value: {error.reason}"


def _from_csv(column: Column, texts: pa.Array) -> pa.Array:
    """Replaces a decimal comma, and makes empty cells null: quoted CSV has no other null."""
    if column.type == "string" and not column.required:
        return texts
    if (empty := pc.equal(texts, literal(""))).true_count:
        texts = pc.if_else(empty, _NULL, texts)
    if column.decimal_mark == ",":  # a point would be a thousands separator, and must not parse
        texts = pc.replace_substring(pc.replace_substring(texts, ".", " _"), ",", ".")
    return texts


def _check_required(column: Column, values: pa.Array, errors: RowErrors) -> None:
    if column.required and values.null_count:
        for index in true_indexes(values.is_null()):
            errors.add(index, column.from_ or column.name, "is required, but is missing or empty")


def _check_length(column: Column, values: pa.Array, errors: RowErrors) -> None:
    if column.max_length is None:
        return
    if column.type == "bytes":
        unit, lengths = "bytes", pc.binary_length(values)
    else:
        unit, lengths = "characters", pc.utf8_length(values.cast(pa.string()))
    for index in true_indexes(pc.greater(lengths, pa.scalar(column.max_length, pa.int32()))):
        reason = f"has {lengths[index]} {unit}; the column's maxLength is {column.max_length}"
        errors.add(index, column.from_ or column.name, reason)


def parse_column(column: Column, texts: pa.Array, errors: RowErrors) -> tuple[pa.Array, pa.Array]:
    """Returns the values and their canonical text. Both are null in rows that have an error."""
    target = column_type(column)
    if column.type == "string":
        return texts, texts
    if target.canonical:
        with suppress(pa.ArrowInvalid):  # canonical but impossible, such as 30 February
            canonical = _normalise_rest(column, *_normalise_common(column, texts), errors)
            return target.values(canonical), canonical
    canonical = _normalise_rest(column, texts, texts.is_valid(), errors)
    return target.values(canonical), canonical


def _normalise_common(column: Column, texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Normalises the common spellings with Arrow. Also returns a mask of the texts that remain."""
    target = column_type(column)
    regex = f"^(?:{target.canonical})$"
    if column.pattern:  # even text that looks canonical may then mean another day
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
            errors.add(index, column.from_ or column.name, reasons[text])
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
