"""JSON to a typed table with Arrow's parser, for the batches where that changes no value."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ... import logs
from ..arrow.type_info import TypeInfo, type_info, values_at
from ..arrow.types import any_magnitude_reaches, cast_nested, common_type, replace_type
from ..base import BLOCK_BYTES, Lines, Rows
from ..limits import CELL_BYTES, MAX_COLUMNS, MAX_DEPTH, cell_limit, expect_memory
from .to_table_reference import EXACT_INTEGERS, may_underflow

_DATE_VALUE = re.compile(rb'"\d{4}-\d\d-\d\d[^"\\]*+"(?!\s*+:)')
_NULL_FIELDS = (b":null", b": null")
_ZERO = pa.scalar(0.0, pa.float64())
_SAMPLE_BYTES = 8192
_CELLS_AT_ONCE, _KEYS_AT_ONCE = 3_200_000, 20_000
"""Limits on one call of the parser, which allocates 12 bytes a cell and 2 KB for a new key."""
_ONE_BLOCK = pyarrow.json.ReadOptions(use_threads=False, block_size=8 * BLOCK_BYTES)


class _InexactError(Exception):
    """Arrow's parser might change a value or exceed a limit, so `read_reference` must be used."""


def read_with_arrow(blocks: list[Lines], numbers: Sequence[int]) -> Rows | None:
    """Returns the same table as `read_reference`, or None if that cannot be guaranteed."""
    try:
        arrays = _read_blocks(blocks)
    except (_InexactError, pa.ArrowInvalid):  # as for a field of mixed types
        return None
    except pa.ArrowException as error:
        _warn_once(type(error).__name__)
        return None
    table = pa.Table.from_batches(map(pa.RecordBatch.from_struct_array, arrays))
    return Rows(table, numbers, inferred=True)


@cache
def _warn_once(error_type: str) -> None:
    """Leaves out the error's text, which may quote a record."""
    logs.warning("Arrow's JSON parser failed; using a slower one", error=error_type)


def count_objects(lines: bytes, *, in_lists: bool) -> int:
    """An upper bound on the objects. With `in_lists`, a null in a list counts as an object too."""
    objects = lines.count(b"{")
    if in_lists and b"[" in lines and (nulls := lines.count(b"null")):
        objects += nulls - sum(map(lines.count, _NULL_FIELDS))
    return objects


def _read_blocks(blocks: list[Lines]) -> list[pa.Array]:
    limit = cell_limit(sum(block.size for block in blocks))
    merged: TypeInfo | None = None
    arrays, height = [], 0
    for block in blocks:
        _require(0 < block.size < _ONE_BLOCK.block_size // 2)
        as_before = merged and _read_as(block.data, block.count, merged)
        for array, info in [as_before] if as_before else _read(block.data, block.count):
            merged = _merge_types(merged, info) if merged else info
            arrays.append(array)
            height += len(array) + info.count_listed_objects(array)
            _require(0 < len(merged.leaves) <= MAX_COLUMNS and height * len(merged.leaves) <= limit)
            expect_memory(working=CELL_BYTES * height * len(merged.leaves))
    if not merged or merged.depth > MAX_DEPTH or merged.has_empty_object:
        raise _InexactError
    # `safe` makes the cast fail for an integer that float64 might round.
    arrays = [cast_nested(array, merged.dtype, safe=True) for array in arrays]
    # In a column with fractions, the parser has already rounded any integer above 2**53.
    doubles = [values_at(array, path) for array in arrays for path in merged.doubles]
    _require(not any_magnitude_reaches(doubles, EXACT_INTEGERS))
    if doubles and pc.index(pa.chunked_array(doubles), _ZERO).as_py() >= 0:
        _require(not any(may_underflow(block.data) for block in blocks))
    return arrays


def _merge_types(first: TypeInfo, second: TypeInfo) -> TypeInfo:
    if first.dtype == second.dtype:
        return first
    dtype = common_type(first.dtype, second.dtype)
    _require(dtype is not None)
    return type_info(dtype)


def _read(lines: bytes, max_rows: int) -> Iterator[tuple[pa.Array, TypeInfo]]:
    """Parses in parts if need be, as Arrow may allocate a cell for every object and every key."""
    count = _parts_needed(lines, _SAMPLE_BYTES)
    if count <= 1:
        count = _parts_needed(lines, len(lines))
    if count <= 1:
        yield _infer(lines)
        return
    first, *others = _split_evenly(lines, count)
    if not others:  # the last record is a long one
        start = lines.rfind(b"\n", 0, -1) + 1
        _require(start > 0)
        first, others = lines[:start], [lines[start:]]
    for array, info in _read(first, max_rows):
        yield array, info
    if rest := _read_as(lines[len(first) :], max_rows, info):
        yield rest
        return
    for part in others:
        yield from _read(part, max_rows)


def _read_as(lines: bytes, max_rows: int, info: TypeInfo) -> tuple[pa.Array, TypeInfo] | None:
    """Parses in one call with the type in `info`. None if the lines do not fit it."""
    if _has_few_cells(lines, max_rows, info):
        with suppress(pa.ArrowInvalid):
            return _parse(lines, info.dtype), info
    return None


def _has_few_cells(lines: bytes, max_rows: int, info: TypeInfo) -> bool:
    """Whether any of three upper bounds is within `_CELLS_AT_ONCE`. The cheapest comes first."""
    max_objects = _CELLS_AT_ONCE // max(1, len(info.leaves))
    per_item = max((count for path, count in info.value_counts.items() if path), default=0)
    return (
        len(lines) // len(b"{},") <= max_objects
        or max_rows * info.value_counts[()] + len(lines) // len(b"0,") * per_item <= _CELLS_AT_ONCE
        or count_objects(lines, in_lists=bool(info.listed_objects)) <= max_objects
    )


def _parts_needed(lines: bytes, sample: int) -> int:
    """Estimates from the first `sample` bytes how many calls of the parser the lines need."""
    keys = lines.count(b":", 0, sample)
    cells = count_objects(lines[:sample], in_lists=True) * keys
    parts = max(math.sqrt(cells / _CELLS_AT_ONCE), keys / _KEYS_AT_ONCE)
    return math.ceil(parts * max(1, len(lines) / sample))


def _split_evenly(lines: bytes, count: int) -> Iterator[bytes]:
    start = 0
    while start < len(lines):
        end = lines.find(b"\n", start + len(lines) // count) + 1 or len(lines)
        yield lines[start:end]
        start = end


def _infer(lines: bytes) -> tuple[pa.Array, TypeInfo]:
    """Parses with inferred types, but keeps dates as strings.

    Arrow infers a timestamp if all of a column's strings look like one. A copy of the first line
    with its dates blanked usually prevents that; otherwise the lines are parsed again.
    """
    first_line, dates = _DATE_VALUE.subn(b'""', lines[: lines.find(b"\n") + 1])
    array = _parse(first_line + lines)[1:] if dates else _parse(lines)
    info = type_info(array.type)
    if info.has_timestamp:
        info = type_info(replace_type(info.dtype, pa.timestamp("s"), pa.string()))
        array = _parse(lines, info.dtype)
    return array, info


def _parse(lines: bytes, dtype: pa.StructType | None = None) -> pa.Array:
    options = None
    if dtype is not None:
        options = pyarrow.json.ParseOptions(pa.schema(dtype), unexpected_field_behavior="error")
    # read_json would start a thread for each call.
    with pyarrow.json.open_json(pa.BufferReader(lines), _ONE_BLOCK, options) as reader:
        table = reader.read_all()
    _require(table.num_columns <= MAX_COLUMNS)
    (batch,) = table.to_batches()
    return batch.to_struct_array()


def _require(condition: bool) -> None:
    if not condition:
        raise _InexactError
