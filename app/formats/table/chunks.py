"""Records that a format with columns has accepted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ...records.arrow.type_info import type_info
from ...records.arrow.types import (
    cast_nested,
    common_type,
    null_mask,
    offsets_and_items,
    running_total,
)
from ...records.base import Records
from ...records.json.records import JsonRecords
from ...records.lines import BLOCK_BYTES, Lines
from ...records.rejects import Rejects
from .schema import FileSchema

MIXED_FRACTION = 4
"""A table of several batches is never cut between files, so it may take only a quarter of one."""


@dataclass(frozen=True, slots=True)
class TableChunk:
    chunks: list[pa.StructArray]
    layout: FileSchema
    size: int
    bound: int
    """The rows take no more bytes than this in a file, uncompressed."""

    @property
    def count(self) -> int:
        return sum(map(len, self.chunks))

    @property
    def cells(self) -> int:
        """Unlike the layout's, this gives an object in a list only its own columns."""
        return sum(map(type_info(self.layout.kind).count_values, self.chunks)) - self.count


class DeferredChunk(msgspec.Struct, frozen=True):
    """JSON that is known to fit `layout`. Its table may turn out to need less than that."""

    lines: Lines
    layout: FileSchema
    size: int
    tables: Callable[[Lines], list[TableChunk]]
    mixed_limit: int
    """How large `layout.largest` may add up to, over the batches that are converted at once."""

    @property
    def count(self) -> int:
        return self.lines.count


@dataclass(frozen=True, slots=True)
class TableSlice:
    """One batch's rows in a table that several share.

    The table has the columns and types of them all, so it is used only if they all reach one file.
    Otherwise, as when one of them gets 429 or 503, the others are converted again from `lines`.
    """

    whole: TableChunk
    rows: range
    layout: FileSchema
    size: int
    lines: Lines
    tables: Callable[[Lines], list[TableChunk]]

    @property
    def count(self) -> int:
        return len(self.rows)


AnyPiece = TableChunk | DeferredChunk | TableSlice
Prepare = Callable[[Records, Rejects], list[TableChunk]]


def complete_pieces(pieces: Sequence[AnyPiece]) -> int:
    """How many pieces come before a shared table whose last batch has yet to arrive."""
    end = len(pieces)
    if end and isinstance(last := pieces[-1], TableSlice) and last.rows.stop < last.whole.count:
        while (
            end and isinstance(piece := pieces[end - 1], TableSlice) and piece.whole is last.whole
        ):
            end -= 1
    return end


def chunks_of(pieces: Iterable[AnyPiece]) -> Iterator[tuple[pa.StructArray, bool]]:
    """The rows, in order, and whether several batches gave them their type.

    Neighbours that belong together are converted at once.
    """
    run: list[AnyPiece] = []
    size = bound = 0
    for piece in pieces:
        if run and not _continues(run[-1], piece, size, bound):
            yield from _chunks(run)
            run, size, bound = [], 0, 0
        run.append(piece)
        size += piece.size
        bound += piece.layout.largest
    if run:
        yield from _chunks(run)


def _continues(last: AnyPiece, piece: AnyPiece, size: int, bound: int) -> bool:
    if isinstance(last, DeferredChunk) and isinstance(piece, DeferredChunk):
        fits = size < 2 * BLOCK_BYTES and bound + piece.layout.largest <= piece.mixed_limit
        return fits and piece.tables == last.tables
    if isinstance(last, TableSlice) and isinstance(piece, TableSlice):
        return piece.whole is last.whole and piece.rows.start == last.rows.stop
    return False


def _chunks(run: list[AnyPiece]) -> list[tuple[pa.StructArray, bool]]:
    first, count = run[0], sum(piece.count for piece in run)
    if isinstance(first, TableChunk):
        tables = [first]
    elif isinstance(first, TableSlice) and count == first.whole.count:
        tables = [first.whole]
    else:
        data = b"".join(piece.lines.data for piece in run if not isinstance(piece, TableChunk))
        tables = first.tables(Lines(data, range(1, count + 1)))
    chunks = [chunk for table in tables for chunk in table.chunks if len(chunk)]
    return [(concatenate(chunks), True)] if len(run) > 1 else [(chunk, False) for chunk in chunks]


def json_converter(prepare: Prepare) -> Callable[[Lines], list[TableChunk]]:
    """Converts JSON that is known to hold no bad record."""
    return lambda lines: prepare(JsonRecords([lines]), Rejects())


def widest_type(dtypes: Iterable[pa.DataType]) -> pa.DataType:
    """The common type of several that are known to have one."""
    # Merging halves keeps the time near linear when each type adds a field.
    every = list(dtypes)
    if len(every) < 2:
        return every[0] if every else pa.null()
    half = len(every) // 2
    widest = common_type(widest_type(every[:half]), widest_type(every[half:]))
    assert widest is not None
    return widest


def concatenate(arrays: Sequence[pa.Array]) -> pa.Array:
    """Joins arrays into one of their widest type.

    It works field by field. Conforming each array first would make an Arrow array for every field
    that it lacks: a million of them for 1,000 rows that each have a field of their own.
    """
    if len(arrays) == 1:
        return arrays[0]
    if all(array.type == arrays[0].type for array in arrays):
        return pa.concat_arrays(arrays)
    return _end_to_end(arrays, widest_type(array.type for array in arrays))


def _end_to_end(arrays: Sequence[pa.Array], dtype: pa.DataType) -> pa.Array:
    *starts, length = accumulate(map(len, arrays), initial=0)
    return _among_nulls(list(zip(starts, arrays, strict=True)), length, dtype)


def _among_nulls(parts: list[tuple[int, pa.Array]], length: int, dtype: pa.DataType) -> pa.Array:
    """An array that has each part at its start index, and is null everywhere else."""
    parts = [(start, part) for start, part in parts if not pa.types.is_null(part.type)]
    differ = any(part.type != dtype for _, part in parts)
    if differ and pa.types.is_struct(dtype):
        fields = defaultdict(list)
        for start, part in parts:
            for name, child in zip(part.type.names, part.flatten(), strict=True):
                fields[name].append((start, child))
        children = [_among_nulls(fields.pop(f.name, []), length, f.type) for f in dtype]
        nulls = _among_nulls([(start, part.is_null()) for start, part in parts], length, pa.bool_())
        mask = nulls.fill_null(True) if nulls.false_count < length else None
        return pa.StructArray.from_arrays(children, type=dtype, mask=mask)
    if differ and pa.types.is_list(dtype):
        counts = [(start, pc.list_value_length(part)) for start, part in parts]
        lengths = _among_nulls(counts, length, pa.int32())
        items = _end_to_end([offsets_and_items(part)[1] for _, part in parts], dtype.value_type)
        return pa.ListArray.from_arrays(running_total(lengths), items, mask=null_mask(lengths))
    filled, end = [], 0
    for start, part in parts:
        if start > end:
            filled.append(pa.nulls(start - end, dtype))
        filled.append(cast_nested(part, dtype))
        end = start + len(part)
    if end < length or not filled:
        filled.append(pa.nulls(length - end, dtype))
    return pa.concat_arrays(filled)
