"""JSON to a typed table with Arrow's parser, for the batches where that changes no value."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from ..arrow.type_info import TypeInfo, type_info, values_at
from ..arrow.types import any_magnitude_reaches, cast_nested, common_type, replace_type
from ..growth import expect_memory
from ..lines import BLOCK_BYTES, Lines
from ..rows import CELL_BYTES, MAX_COLUMNS, MAX_DEPTH, Rows, cell_limit
from .to_table_reference import EXACT_INTEGERS, may_underflow

_DATE_VALUE = re.compile(rb'"\d{4}-\d\d-\d\d[^"\\]*+"(?!\s*+:)')
_NULL_FIELDS = (b":null", b": null")
_ZERO = pa.scalar(0.0, pa.float64())
_SAMPLE_BYTES = 8192
_CELLS_AT_ONCE, _KEYS_AT_ONCE = 3_200_000, 20_000
"""What one call of the parser may build before it is counted: 12 bytes a cell, 2 KB a new key."""
_ONE_BLOCK = pyarrow.json.ReadOptions(use_threads=False, block_size=8 * BLOCK_BYTES)


class _InexactError(Exception):
    """Only the exact reader can say what these records are."""


def read_with_arrow(blocks: list[Lines], numbers: Sequence[int]) -> Rows | None:
    """What `exact_rows` would give, or None."""
    try:
        chunks = _conformed(blocks)
    except (_InexactError, pa.ArrowException):
        return None
    return Rows(
        pa.Table.from_batches(map(pa.RecordBatch.from_struct_array, chunks)), numbers, inferred=True
    )


def count_objects(lines: bytes, *, listed: bool) -> int:
    """Never too few. Where objects may be `listed`, a null in a list takes as many cells as one."""
    objects = lines.count(b"{")
    if listed and b"[" in lines and (nulls := lines.count(b"null")):
        objects += nulls - sum(map(lines.count, _NULL_FIELDS))
    return objects


def _conformed(blocks: list[Lines]) -> list[pa.Array]:
    limit = cell_limit(sum(block.size for block in blocks))
    whole: TypeInfo | None = None
    chunks, height = [], 0
    for block in blocks:
        _require(0 < block.size < _ONE_BLOCK.block_size // 2)
        like_before = whole and _read_as(block.data, block.count, whole)
        for chunk, found in [like_before] if like_before else _read(block.data, block.count):
            whole = _together(whole, found) if whole else found
            chunks.append(chunk)
            height += len(chunk) + found.count_listed(chunk)
            _require(0 < len(whole.leaves) <= MAX_COLUMNS and height * len(whole.leaves) <= limit)
            expect_memory(working=CELL_BYTES * height * len(whole.leaves))
    if not whole or whole.depth > MAX_DEPTH or whole.has_empty_object:
        raise _InexactError
    # A safe cast, which fails for an integer that is not sure to be a double.
    chunks = [cast_nested(chunk, whole.kind, safe=True) for chunk in chunks]
    # The parser rounds an integer that stands beside fractions.
    doubles = [values_at(chunk, path) for chunk in chunks for path in whole.doubles]
    _require(not any_magnitude_reaches(doubles, EXACT_INTEGERS))
    if doubles and pc.index(pa.chunked_array(doubles), _ZERO).as_py() >= 0:
        _require(not any(may_underflow(block.data) for block in blocks))
    return chunks


def _together(first: TypeInfo, second: TypeInfo) -> TypeInfo:
    if first.kind == second.kind:
        return first
    kind = common_type(first.kind, second.kind)
    _require(kind is not None)
    return type_info(kind)


def _read(lines: bytes, most_rows: int) -> Iterator[tuple[pa.Array, TypeInfo]]:
    """Arrow may make a cell for each object and key, so it is shown only so many at a time."""
    count = _parts_needed(lines, _SAMPLE_BYTES)
    if count <= 1:
        count = _parts_needed(lines, len(lines))
    if count <= 1:
        yield _infer(lines)
        return
    first, *others = _cut(lines, count)
    if not others:  # the last record is a long one
        start = lines.rfind(b"\n", 0, -1) + 1
        _require(start > 0)
        first, others = lines[:start], [lines[start:]]
    for chunk, found in _read(first, most_rows):
        yield chunk, found
    if rest := _read_as(lines[len(first) :], most_rows, found):
        yield rest
        return
    for part in others:
        yield from _read(part, most_rows)


def _read_as(lines: bytes, most_rows: int, known: TypeInfo) -> tuple[pa.Array, TypeInfo] | None:
    """All at once, if they have no other columns than those known."""
    if _has_few_cells(lines, most_rows, known):
        with suppress(pa.ArrowInvalid):
            return _parse(lines, known.kind), known
    return None


def _has_few_cells(lines: bytes, most_rows: int, known: TypeInfo) -> bool:
    """By any of three bounds, the quickest first."""
    most_objects = _CELLS_AT_ONCE // max(1, len(known.leaves))
    per_item = max((each for home, each in known.values.items() if home), default=0)
    return (
        len(lines) // len(b"{},") <= most_objects
        or most_rows * known.values[()] + len(lines) // len(b"0,") * per_item <= _CELLS_AT_ONCE
        or count_objects(lines, listed=bool(known.listed)) <= most_objects
    )


def _parts_needed(lines: bytes, sample: int) -> int:
    """As far as the first `sample` bytes show."""
    keys = lines.count(b":", 0, sample)
    cells = count_objects(lines[:sample], listed=True) * keys
    parts = max(math.sqrt(cells / _CELLS_AT_ONCE), keys / _KEYS_AT_ONCE)
    return math.ceil(parts * max(1, len(lines) / sample))


def _cut(lines: bytes, count: int) -> Iterator[bytes]:
    start = 0
    while start < len(lines):
        end = lines.find(b"\n", start + len(lines) // count) + 1 or len(lines)
        yield lines[start:end]
        start = end


def _infer(lines: bytes) -> tuple[pa.Array, TypeInfo]:
    """Arrow takes strings for times if they all look so. A first line without any prevents it."""
    primer, dates = _DATE_VALUE.subn(b'""', lines[: lines.find(b"\n") + 1])
    chunk = _parse(primer + lines)[1:] if dates else _parse(lines)
    found = type_info(chunk.type)
    if found.has_timestamp:
        found = type_info(replace_type(found.kind, pa.timestamp("s"), pa.string()))
        chunk = _parse(lines, found.kind)
    return chunk, found


def _parse(lines: bytes, kind: pa.StructType | None = None) -> pa.Array:
    options = None
    if kind is not None:
        options = pyarrow.json.ParseOptions(pa.schema(kind), unexpected_field_behavior="error")
    # read_json would start a thread for each call.
    with pyarrow.json.open_json(pa.BufferReader(lines), _ONE_BLOCK, options) as reader:
        table = reader.read_all()
    _require(table.num_columns <= MAX_COLUMNS)
    (batch,) = table.to_batches()
    return batch.to_struct_array()


def _require(condition: bool) -> None:
    if not condition:
        raise _InexactError
