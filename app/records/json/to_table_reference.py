"""JSON to a typed table, a column at a time, from each value's text. This defines the types."""

import re
from itertools import accumulate, chain

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ..arrow.kernels import concat_numbers, literal
from ..arrow.types import null_mask
from ..base import Lines, Rejects, Rows
from ..limits import MAX_DEPTH, check_columns
from .split_fields import (
    CellLimit,
    Cells,
    RepeatedKeyError,
    as_lines,
    expect_parsing,
    raw_to_array,
    split_objects,
    split_records,
    unquoted,
)

EXACT_INTEGERS = 2**53
"""A double holds every integer of a smaller magnitude exactly."""

Column = list[pa.Array]
"""A chunk for each block of the batch, so that no call takes long."""

_TYPE_BY_FIRST_CHAR = {"{": "object", "[": "list", '"': "string", "t": "bool", "f": "bool"}
# A number below 1e-324 has an exponent of -100 or less, or else over 200 zeros after its point.
_TINY_EXPONENT = re.compile(rb"-(?<=\d[eE]-)\d{3,}+[\s,\]}]")
_MANY_ZEROS = b"0" * 200
_read_lists = msgspec.json.Decoder(list[msgspec.Raw]).decode_lines


def read_reference(blocks: list[Lines], rejects: Rejects) -> Rows:
    limit = CellLimit(sum(block.size for block in blocks))
    parts, numbers = [], []
    for cells, block in split_records(blocks, rejects, limit):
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
            parts = [split_objects(_lines_or(t, "{}"), len(t), self._limit) for t in column]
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
        offsets, items = map(list, zip(*map(_split_lists, column), strict=True))
        column.clear()
        parts = zip(offsets, self._convert(items, depth + 1), masks, strict=True)
        return [pa.ListArray.from_arrays(ends, values, mask=mask) for ends, values, mask in parts]


def _pop(columns: dict[str, pa.Array], name: str, count: int) -> pa.Array:
    return columns.pop(name) if name in columns else pa.nulls(count, pa.string())


def _json_type(column: Column) -> str:
    starts = pc.utf8_slice_codeunits(pa.chunked_array(column), 0, 1).unique().to_pylist()
    types = {_TYPE_BY_FIRST_CHAR.get(start, "number") for start in starts if start} or {"null"}
    return types.pop() if len(types) == 1 else "mixed"


def _lines_or(texts: pa.Array, default: str) -> bytes:
    """The values as lines, with `default` for each null."""
    return as_lines(pc.coalesce(texts, literal(default)))


def _split_lists(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    expect_parsing(lines := _lines_or(texts, "[]"))
    lists = _read_lists(lines)
    offsets = pa.array(list(accumulate(map(len, lists), initial=0)), pa.int32())
    return offsets, raw_to_array(chain.from_iterable(lists))


def _numbers(column: Column) -> Column | None:
    """None if neither int64 nor float64 holds them all."""
    integers = [texts.filter(pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))) for texts in column]
    try:
        if sum(map(len, integers)) == sum(len(texts) - texts.null_count for texts in column):
            return [texts.cast(pa.int64()) for texts in column]
        doubles = [texts.cast(pa.float64()) for texts in column]
        exact = all(_exact_as_doubles(texts.cast(pa.int64())) for texts in integers)
    except pa.ArrowInvalid:
        return None
    return doubles if exact and all(map(_in_range, column, doubles)) else None


def _in_range(texts: pa.Array, doubles: pa.Array) -> bool:
    """Whether no number became infinite, as 1e999 does, or zero, as 1e-400 does."""
    zeros = texts.filter(pc.equal(doubles, pa.scalar(0.0, pa.float64())))
    lost = pc.match_substring_regex(zeros, "^[-0.]*[1-9]").true_count if len(zeros) else 0
    return not (lost or pc.is_inf(doubles).true_count)


def may_underflow(lines: bytes) -> bool:
    """Whether a number may be too small for a double. Never misses one; false alarms are rare."""
    return bool(_TINY_EXPONENT.search(lines)) or _MANY_ZEROS in lines


def _exact_as_doubles(integers: pa.Array) -> bool:
    large = pc.greater(pc.abs(integers), pa.scalar(EXACT_INTEGERS, pa.int64()))
    return all(float(number) == number for number in integers.filter(large).to_pylist())
