"""The three kinds of chunk that a table format holds, and how they become Arrow arrays."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import msgspec
import pyarrow as pa

from ...records.arrow.types import concatenate, type_info
from ...records.base import BLOCK_BYTES, Lines, Records, Rejects
from ...records.json.records import JsonRecords
from .schema import FileSchema

Convert = Callable[[Records, Rejects], list["TableChunk"]]


@dataclass(frozen=True, slots=True)
class TableChunk:
    """Records that have been converted to Arrow arrays."""

    arrays: list[pa.StructArray]
    schema: FileSchema
    size: int
    max_bytes: int  # an upper bound for all the rows in a file, uncompressed

    @property
    def count(self) -> int:
        return sum(map(len, self.arrays))

    @property
    def cells(self) -> int:
        """Unlike `FileSchema.cells`, counts only its own columns for an object in a list."""
        return sum(map(type_info(self.schema.dtype).count_values, self.arrays)) - self.count


class DeferredChunk(msgspec.Struct, frozen=True):
    """JSON text that is known to fit `schema`, and is converted when its file is encoded."""

    lines: Lines
    count: int
    schema: FileSchema
    size: int
    convert: Convert
    passed_check: object  # only chunks that passed the same `SchemaCheck` are converted together
    shared_limit: int  # for the sum of `schema.max_row_bytes` over chunks converted together


@dataclass(frozen=True, slots=True)
class TableSlice:
    """One batch's rows in a table that several share.

    The table has the columns and types of them all, so it is used only if they all reach one file.
    Otherwise, as when one of them gets 429 or 503, the others are converted again from `lines`.
    """

    table: TableChunk
    rows: range
    schema: FileSchema
    size: int
    lines: Lines
    convert: Convert

    @property
    def count(self) -> int:
        return len(self.rows)


AnyChunk = TableChunk | DeferredChunk | TableSlice


def part_of(chunk: AnyChunk, start: int, end: int) -> list[TableChunk]:
    """The records from `start`, counted from 0, and before `end`."""
    if not isinstance(chunk, TableChunk):
        return chunk.convert(JsonRecords([chunk.lines.part(start, end)]), Rejects())
    arrays = pa.chunked_array(chunk.arrays).slice(start, end - start).chunks
    return [replace(chunk, arrays=arrays, size=chunk.size * (end - start) // chunk.count)]


def count_ready(chunks: Sequence[AnyChunk]) -> int:
    """The number of chunks, less any trailing slices of a table whose last slice is missing."""
    end = len(chunks)
    if end and isinstance(last := chunks[-1], TableSlice) and last.rows.stop < last.table.count:
        while end and isinstance(c := chunks[end - 1], TableSlice) and c.table is last.table:
            end -= 1
    return end


def to_arrays(chunks: Iterable[AnyChunk]) -> Iterator[tuple[pa.StructArray, bool]]:
    """Yields the rows in order, each array with whether several batches share its type.

    Adjacent deferred chunks, and adjacent slices of one table, are converted together.
    """
    group: list[AnyChunk] = []
    size = max_bytes = 0
    for chunk in chunks:
        if group and not _belongs_with(group[-1], chunk, size, max_bytes):
            yield from _convert_group(group)
            group, size, max_bytes = [], 0, 0
        group.append(chunk)
        size += chunk.size
        max_bytes += chunk.schema.max_row_bytes
    if group:
        yield from _convert_group(group)


def _belongs_with(last: AnyChunk, chunk: AnyChunk, size: int, max_bytes: int) -> bool:
    if isinstance(last, DeferredChunk) and isinstance(chunk, DeferredChunk):
        fits = max_bytes + chunk.schema.max_row_bytes <= chunk.shared_limit
        return fits and size < 2 * BLOCK_BYTES and chunk.passed_check is last.passed_check
    if isinstance(last, TableSlice) and isinstance(chunk, TableSlice):
        return chunk.table is last.table and chunk.rows.start == last.rows.stop
    return False


def _convert_group(group: list[AnyChunk]) -> list[tuple[pa.StructArray, bool]]:
    first, count = group[0], sum(chunk.count for chunk in group)
    if isinstance(first, TableChunk):
        tables = [first]
    elif isinstance(first, TableSlice) and count == first.table.count:
        tables = [first.table]
    else:
        data = b"".join(chunk.lines.data for chunk in group if not isinstance(chunk, TableChunk))
        tables = first.convert(JsonRecords([Lines(data, range(1, count + 1))]), Rejects())
    arrays = [array for table in tables for array in table.arrays if len(array)]
    return [(concatenate(arrays), True)] if len(group) > 1 else [(a, False) for a in arrays]
