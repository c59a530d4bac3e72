"""JSON to a typed table with Arrow's parser, for the batches where that changes no value."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.json

from .nested import common_type, nodes, reaches, retyped
from .json_exact import EXACT_INTEGERS
from .lines import BLOCK_BYTES, Lines
from .rows import MAX_CELLS, MAX_COLUMNS, MAX_DEPTH, Rows, cell_limit, count_leaves

_DATE_VALUE = re.compile(rb'"\d{4}-\d\d-\d\d[^"\\]*+"(?!\s*+:)')
_FEW_PARTS = 4
_ONE_BLOCK = pyarrow.json.ReadOptions(use_threads=False, block_size=8 * BLOCK_BYTES)


class _InexactError(Exception):
    """Only the exact reader can say what these records are."""


def fast_rows(blocks: list[Lines], numbers: Sequence[int]) -> Rows | None:
    """What `exact_rows` would give, or None."""
    try:
        chunks = _conformed(blocks)
    except (_InexactError, pa.ArrowException):
        return None
    return Rows(
        pa.Table.from_batches(map(pa.RecordBatch.from_struct_array, chunks)), numbers, inferred=True
    )


def _conformed(blocks: list[Lines]) -> list[pa.Array]:
    limit = cell_limit(sum(block.size for block in blocks))
    chunks, kind, height, width = [], None, 0, 0
    for block in blocks:
        _require(block.size < _ONE_BLOCK.block_size // 2)
        for chunk in _read(block.data):
            if kind is None or kind != chunk.type:
                kind = chunk.type if kind is None else common_type(kind, chunk.type)
                _require(kind is not None)
                width = count_leaves(kind)
            chunks.append(chunk)
            height += _height(chunk)
            _require(0 < width <= MAX_COLUMNS and height * width <= limit)
    _require(bool(chunks))
    # A safe cast, which fails for an integer that is not sure to be a double.
    chunks = [chunk if chunk.type == kind else chunk.cast(kind) for chunk in chunks]
    _require(all(map(_suits_files, kind)))
    return chunks


def _read(lines: bytes) -> Iterator[pa.Array]:
    """Arrow makes a cell for each object and key, so it is shown only so many at a time."""
    objects = lines.count(b"{")
    count = math.ceil(math.sqrt(objects * lines.count(b":") / MAX_CELLS))
    if count <= 1:
        yield _infer(lines)
        return
    first, *others = _cut(lines, count)
    _require(bool(others))
    for chunk in _read(first):
        yield chunk
    if count > _FEW_PARTS and objects * count_leaves(chunk.type) <= MAX_CELLS:
        with suppress(pa.ArrowInvalid):
            yield _parse(lines[len(first) :], chunk.type)
            return
    for part in others:
        yield from _read(part)


def _cut(lines: bytes, count: int) -> Iterator[bytes]:
    start = 0
    while start < len(lines):
        end = lines.find(b"\n", start + len(lines) // count) + 1 or len(lines)
        yield lines[start:end]
        start = end


def _infer(lines: bytes) -> pa.Array:
    """Arrow takes strings for times if they all look so. A first line without any prevents it."""
    primer, dates = _DATE_VALUE.subn(b'""', lines[: lines.find(b"\n") + 1])
    chunk = _parse(primer + lines)[1:] if dates else _parse(lines)
    if "timestamp[s]" in str(chunk.type):
        return _parse(lines, retyped(chunk.type, pa.timestamp("s"), pa.string()))
    return chunk


def _parse(lines: bytes, kind: pa.StructType | None = None) -> pa.Array:
    options = None
    if kind is not None:
        options = pyarrow.json.ParseOptions(pa.schema(kind), unexpected_field_behavior="error")
    table = pyarrow.json.read_json(pa.BufferReader(lines), _ONE_BLOCK, options)
    _require(table.num_columns <= MAX_COLUMNS)
    (batch,) = table.to_batches()
    return batch.to_struct_array()


def _height(chunk: pa.Array) -> int:
    """The most objects in any one place. Also looks for doubles that may have been integers."""
    height, doubles = 0, []
    for _, array, kind in nodes(chunk):
        if kind.id == pa.lib.Type_DOUBLE:
            doubles.append(array)
        elif kind.id == pa.lib.Type_STRUCT:
            height = max(height, len(array))
    _require(not reaches(doubles, EXACT_INTEGERS))
    return height


def _suits_files(field: pa.Field, depth: int = 1) -> bool:
    kind = field.type
    if not kind.num_fields:
        return not pa.types.is_struct(kind)
    inside = map(kind.field, range(kind.num_fields))
    return depth <= MAX_DEPTH and all(_suits_files(child, depth + 1) for child in inside)


def _require(condition: bool) -> None:
    if not condition:
        raise _InexactError
