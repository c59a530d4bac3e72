"""JSON to a typed table, a column at a time, from each value's text. This defines the types."""

import re
from itertools import accumulate, chain

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ..arrow.kernels import concat_numbers, literal
from ..arrow.types import null_mask
from ..lines import Lines
from ..rejects import Rejects
from ..rows import MAX_DEPTH, Rows, check_columns
from .split_fields import (
    CellLimit,
    Cells,
    RepeatedKeyError,
    as_lines,
    expect_parsing,
    split_objects,
    split_records,
    texts_of,
    unquoted,
)

EXACT_INTEGERS = 2**53
"""Every integer smaller than this is a double too."""

Column = list[pa.Array]
"""A chunk for each block of the batch, so that no call takes long."""

_KINDS = {"{": "object", "[": "list", '"': "string", "t": "bool", "f": "bool"}
# A number below 1e-324 has an exponent of -100 or less, or else over 200 zeros after its point.
_TINY_EXPONENT = re.compile(rb"-(?<=\d[eE]-)\d{3,}+[\s,\]}]")
_MANY_ZEROS = b"0" * 200
_read_lists = msgspec.json.Decoder(list[msgspec.Raw]).decode_lines


def read_reference(blocks: list[Lines], rejects: Rejects) -> Rows:
    budget = CellLimit(sum(block.size for block in blocks))
    parts, numbers = [], []
    for cells, block in split_records(blocks, rejects, budget):
        parts.append((cells, block.count))
        numbers.append(block.numbers)
    fields = _Typing(budget).fields(parts, 1)
    table = pa.table({name: pa.chunked_array(column) for name, column in fields.items()})
    return Rows(table, concat_numbers(numbers), inferred=True)


class _Typing:
    """Empties each list that it is given, so that the text is not held once for each level."""

    def __init__(self, budget: CellLimit) -> None:
        self._budget = budget
        self._leaves = 0

    def fields(self, parts: list[tuple[Cells, int]], depth: int) -> dict[str, Column]:
        found = [(cells.columns(cells.texts), count) for cells, count in parts]
        parts.clear()
        names = dict.fromkeys(chain.from_iterable(columns for columns, _ in found))
        check_columns(self._leaves + len(names))
        for columns, count in found:
            self._budget.spend(count, len(names) - len(columns))
        return {
            name: self._typed([_pop(columns, name, count) for columns, count in found], depth)
            for name in names
        }

    def _typed(self, column: Column, depth: int) -> Column:
        kind = _kind(column)
        if depth <= MAX_DEPTH:
            if kind == "list":
                return self._lists(column, depth)
            if kind == "object" and (structs := self._structs(column, depth)):
                return structs
        self._leaves += 1
        check_columns(self._leaves)
        if kind == "null":
            return [pa.nulls(len(texts)) for texts in column]
        if kind == "bool":
            return [pc.starts_with(texts, "t") for texts in column]
        return (kind == "number" and _numbers(column)) or list(map(unquoted, column))

    def _structs(self, column: Column, depth: int) -> Column | None:
        try:
            parts = [
                (split_objects(_filled(texts, "{}"), len(texts), self._budget), len(texts))
                for texts in column
            ]
        except RepeatedKeyError:
            return None
        if not any(cells.names for cells, _ in parts):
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
        return [
            pa.ListArray.from_arrays(ends, values, mask=mask)
            for ends, values, mask in zip(
                offsets, self._typed(items, depth + 1), masks, strict=True
            )
        ]


def _pop(columns: dict[str, pa.Array], name: str, count: int) -> pa.Array:
    return columns.pop(name) if name in columns else pa.nulls(count, pa.string())


def _kind(column: Column) -> str:
    starts = pc.utf8_slice_codeunits(pa.chunked_array(column), 0, 1).unique().to_pylist()
    kinds = {_KINDS.get(start, "number") for start in starts if start} or {"null"}
    return kinds.pop() if len(kinds) == 1 else "mixed"


def _filled(texts: pa.Array, empty: str) -> bytes:
    return as_lines(pc.coalesce(texts, literal(empty)))


def _split_lists(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    expect_parsing(lines := _filled(texts, "[]"))
    lists = _read_lists(lines)
    offsets = pa.array(list(accumulate(map(len, lists), initial=0)), pa.int32())
    return offsets, texts_of(chain.from_iterable(lists))


def _numbers(column: Column) -> Column | None:
    """None if neither int64 nor float64 holds them all."""
    whole = [texts.filter(pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))) for texts in column]
    try:
        if sum(map(len, whole)) == sum(len(texts) - texts.null_count for texts in column):
            return [texts.cast(pa.int64()) for texts in column]
        doubles = [texts.cast(pa.float64()) for texts in column]
        exact = all(_are_doubles(texts.cast(pa.int64())) for texts in whole)
    except pa.ArrowInvalid:
        return None
    return doubles if exact and all(map(_in_range, column, doubles)) else None


def _in_range(texts: pa.Array, doubles: pa.Array) -> bool:
    """Whether no number became infinite, as 1e999 does, or zero, as 1e-400 does."""
    zeros = texts.filter(pc.equal(doubles, pa.scalar(0.0, pa.float64())))
    lost = pc.match_substring_regex(zeros, "^[-0.]*[1-9]").true_count if len(zeros) else 0
    return not (lost or pc.is_inf(doubles).true_count)


def may_underflow(lines: bytes) -> bool:
    """True for all JSON that holds a number too small for a double, and for little else."""
    return bool(_TINY_EXPONENT.search(lines)) or _MANY_ZEROS in lines


def _are_doubles(integers: pa.Array) -> bool:
    large = pc.greater(pc.abs(integers), pa.scalar(EXACT_INTEGERS, pa.int64()))
    return all(float(number) == number for number in integers.filter(large).to_pylist())
