"""JSON to a typed table, in two ways that give the same result.

`read_reference` defines the types, and works a column at a time from each value's text.
`read_with_arrow` is faster, but declines any batch in which Arrow's parser might change a value.
"""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ... import logs
from ..arrow import types as arrow_types
from ..arrow.kernels import concat_numbers, int64
from ..arrow.types import TypeInfo, common_type, null_mask, type_info, values_at
from ..base import BLOCK_BYTES, Lines, Rejects, Rows
from ..limits import CELL_BYTES, MAX_COLUMNS, MAX_DEPTH, cell_limit, check_columns, expect_memory
from . import split_fields
from .split_fields import CellLimit, Cells, RepeatedKeyError, as_lines, split_objects, unquoted

EXACT_INTEGERS = 2**53
"""A double holds every integer of a smaller magnitude exactly."""

Column = list[pa.Array]  # a chunk for each block of the batch, so that no call takes long

_TYPE_BY_FIRST_CHAR = {"{": "object", "[": "list", '"': "string", "t": "bool", "f": "bool"}
# A number below 1e-324 has an exponent of -100 or less, or else over 200 zeros after its point.
_TINY_EXPONENT = re.compile(rb"-(?<=\d[eE]-)\d{3,}+[\s,\]}]")
_MANY_ZEROS = b"0" * 200
_DATE_VALUE = re.compile(rb'"\d{4}-\d\d-\d\d[^"\\]*+"(?!\s*+:)')
_NULL_FIELDS = (b":null", b": null")
_ZERO = pa.scalar(0.0, pa.float64())
_SAMPLE_BYTES = 8192
_CELLS_AT_ONCE, _KEYS_AT_ONCE = 3_200_000, 20_000
"""Limits on one call of the parser, which allocates 12 bytes a cell and 2 KB for a new key."""
_ONE_BLOCK = pyarrow.json.ReadOptions(use_threads=False, block_size=8 * BLOCK_BYTES)


def read_reference(blocks: list[Lines], rejects: Rejects) -> Rows:
    limit = CellLimit(sum(block.size for block in blocks))
    parts, numbers = [], []
    for cells, block in split_fields.split_records(blocks, rejects, limit):
        parts.append(cells)
        numbers.append(block.numbers)
    fields = _TypeInference(limit).fields(parts, 1)
    table = pa.table({name: pa.chunked_array(column) for name, column in fields.items()})
    return Rows(table, concat_numbers(numbers), inferred=True)


class _TypeInference:
    """Types the columns of one batch. Methods clear the lists passed in, to free their text."""

    def __init__(self, limit: CellLimit) -> None:
        self._limit = limit
        self._leaves = 0

    def fields(self, parts: list[Cells], depth: int) -> dict[str, Column]:
        blocks = [(cells.columns(cells.texts), cells.count) for cells in parts]
        parts.clear()
        names = dict.fromkeys(chain.from_iterable(columns for columns, _ in blocks))
        check_columns(self._leaves + len(names))
        for columns, count in blocks:
            self._limit.add(count, len(names) - len(columns))
        return {
            name: self._convert([_pop(columns, name, count) for columns, count in blocks], depth)
            for name in names
        }

    def _convert(self, column: Column, depth: int) -> Column:
        json_type = _json_type(column)
        if depth <= MAX_DEPTH:
            if json_type == "list":
                return self._lists(column, depth)
            if json_type == "object" and (structs := self._structs(column, depth)):
                return structs
        self._leaves += 1
        check_columns(self._leaves)
        if json_type == "null":
            return [pa.nulls(len(texts)) for texts in column]
        if json_type == "bool":
            return [pc.starts_with(texts, "t") for texts in column]
        return (json_type == "number" and _numbers(column)) or list(map(unquoted, column))

    def _structs(self, column: Column, depth: int) -> Column | None:
        """None if the objects are all empty or one repeats a key; the column is then text."""
        try:
            parts = [split_objects(as_lines(t, null="{}"), len(t), self._limit) for t in column]
        except RepeatedKeyError:
            return None
        if not any(cells.names for cells in parts):
            return None
        masks = list(map(null_mask, column))
        column.clear()
        fields = self.fields(parts, depth + 1)
        return [
            pa.StructArray.from_arrays(chunks, list(fields), mask=mask)
            for mask, *chunks in zip(masks, *fields.values(), strict=True)
        ]

    def _lists(self, column: Column, depth: int) -> Column:
        masks = list(map(null_mask, column))
        offsets, items = map(list, zip(*map(split_fields.split_lists, column), strict=True))
        column.clear()
        parts = zip(offsets, self._convert(items, depth + 1), masks, strict=True)
        return [pa.ListArray.from_arrays(ends, values, mask=mask) for ends, values, mask in parts]


def _pop(columns: dict[str, pa.Array], name: str, count: int) -> pa.Array:
    return columns.pop(name) if name in columns else pa.nulls(count, pa.string())


def _json_type(column: Column) -> str:
    starts = pc.utf8_slice_codeunits(pa.chunked_array(column), 0, 1).unique().to_pylist()
    types = {_TYPE_BY_FIRST_CHAR.get(start, "number") for start in starts if start} or {"null"}
    return types.pop() if len(types) == 1 else "mixed"


def _numbers(column: Column) -> Column | None:
    """None if neither int64 nor float64 holds them all."""
    integers = [texts.filter(pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))) for texts in column]
    try:
        if sum(map(len, integers)) == sum(len(texts) - texts.null_count for texts in column):
            return [texts.cast(pa.int64()) for texts in column]
        doubles = [texts.cast(pa.float64()) for texts in column]
        exact = all(map(_exact_as_doubles, integers))
    except pa.ArrowInvalid:
        return None
    return doubles if exact and all(map(_in_range, column, doubles)) else None


def _in_range(texts: pa.Array, doubles: pa.Array) -> bool:
    """Whether no number became infinite, as 1e999 does, or zero, as 1e-400 does."""
    zeros = texts.filter(pc.equal(doubles, _ZERO))
    lost = pc.match_substring_regex(zeros, "^[-0.]*[1-9]").true_count if len(zeros) else 0
    return not (lost or pc.is_inf(doubles).true_count)


def _exact_as_doubles(texts: pa.Array) -> bool:
    integers = texts.cast(pa.int64())
    large = pc.greater(pc.abs(integers), int64(EXACT_INTEGERS))
    return all(float(number) == number for number in integers.filter(large).to_pylist())


def may_underflow(lines: bytes) -> bool:
    """Whether a number may be too small for a double. Never misses one; false alarms are rare."""
    return bool(_TINY_EXPONENT.search(lines)) or _MANY_ZEROS in lines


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
            if merged and merged.dtype != info.dtype:
                _require((dtype := common_type(merged.dtype, info.dtype)) is not None)
                merged = type_info(dtype)
            merged = merged or info
            arrays.append(array)
            height += len(array) + info.count_listed_objects(array)
            _require(0 < len(merged.leaves) <= MAX_COLUMNS and height * len(merged.leaves) <= limit)
            expect_memory(working=CELL_BYTES * height * len(merged.leaves))
    if not merged or merged.depth > MAX_DEPTH or merged.has_empty_object:
        raise _InexactError
    # `safe` makes the cast fail for an integer that float64 might round.
    arrays = [arrow_types.cast_nested(array, merged.dtype, safe=True) for array in arrays]
    # In a column with fractions, the parser has already rounded any integer above 2**53.
    doubles = [values_at(array, path) for array in arrays for path in merged.doubles]
    _require(not arrow_types.any_magnitude_reaches(doubles, EXACT_INTEGERS))
    if doubles and pc.index(pa.chunked_array(doubles), _ZERO).as_py() >= 0:
        _require(not any(may_underflow(block.data) for block in blocks))
    return arrays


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
        info = type_info(arrow_types.replace_type(info.dtype, pa.timestamp("s"), pa.string()))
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
