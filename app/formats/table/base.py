"""What the formats with columns share: accepting rows, and choosing a file for them."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from ...config.output import OutputSettings
from ...errors import InvalidRecordError, TooLargeError
from ...records.arrow.kernels import int64, true_indexes
from ...records.arrow.records import ArrowRecords
from ...records.arrow.type_info import Path, cached_by_type
from ...records.arrow.types import cast_nested, replace_type
from ...records.base import Records
from ...records.growth import expect_memory
from ...records.lines import BLOCK_BYTES
from ...records.rejects import Rejects, record_too_large
from ...records.rows import Rows, check_cells, check_columns
from ..base import LARGE_RECORD_BYTES, FileBody, Format
from .chunks import AnyPiece, TableChunk, TableSlice, widest_type
from .encoder import TableEncoder, held_size, slices_of
from .schema import MAX_NAMES_SIZE, QUOTING, VALUE_OVERHEAD, FileSchema, Names, size_bounds

EMPTY_COLUMN = "_empty"
"""The one column, all null, of a file whose records have no fields: readers need at least one."""

_HELD_PER_COLUMN = 1280
"""Measured: Arrow's objects for one column of one batch, and its entries in the layout."""
_NAME_COPIES = 8
"""Measured for long names, which each Arrow type that holds them copies."""
_ENCODING_COPIES = 3
_MEASURED_ROWS = 2**16

Block = tuple[pa.StructArray, Sequence[int]]
"""Rows, and their records' numbers."""


class TableFormat(Format[AnyPiece]):
    tabular = True
    quoting = QUOTING
    """How many bytes a byte of text can become."""
    joins_below = BLOCK_BYTES
    """Rows with fewer bytes than this for each column are joined with others for `write`."""

    def __init__(self, settings: OutputSettings, limit: int, capacity: int) -> None:
        """`capacity` is what is sure to be within `limit` after any stream compression."""
        self._limit = limit
        self._capacity = capacity
        self._overhead = lru_cache(maxsize=4)(self.overhead)
        self._names = cached_by_type(lambda kind: Names.of(kind, self.name_key))

    @abstractmethod
    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        """The values as they will be stored, and whether their types were inferred."""

    @abstractmethod
    def overhead(self, leaves: frozenset[Path]) -> int:
        """The most bytes of a bare file with these columns and one row of nulls."""

    @abstractmethod
    def write(
        self, chunks: Iterable[pa.StructArray], kind: pa.StructType, *, bare: bool
    ) -> FileBody:
        """A whole file. A bare one has no compression inside it, and nothing optional."""

    def name_key(self, name: str) -> str:
        """Equal for names that a strict reader of the written file cannot tell apart."""
        return name.lower()

    def prepare(self, records: Records, rejects: Rejects) -> list[TableChunk]:
        blocks, inferred = self.blocks(records, rejects)
        if not (blocks := [block for block in blocks if block[1]]):
            return []
        chunks = _in_same_columns([chunk for chunk, _ in blocks], records.size)
        size = sum(map(held_size, chunks))
        expect_memory(kept=size)
        chunks = _compact(chunks, size)
        layout = FileSchema.of(chunks, size, self._names(chunks[0].type), inferred=inferred)
        check_columns(len(layout.leaves))
        if layout.names.size > MAX_NAMES_SIZE:
            raise TooLargeError(
                f"the batch's column names have more than {MAX_NAMES_SIZE} characters in all; "
                "send data as values rather than as keys"
            )
        room = self.room_for_row(layout)
        if room < 0:
            raise InvalidRecordError(
                f"the names of the batch's {len(layout.leaves)} columns leave no room for a record "
                "in a file of maxObjectBytes"
            )
        if (bound := layout.largest) > min(room // 4, 4 * LARGE_RECORD_BYTES):
            largest = 0
            for index, (chunk, (_, numbers)) in enumerate(zip(chunks, blocks, strict=True)):
                most, doubtful = self._largest_rows(chunk, room)
                largest = max(largest, most)
                chunks[index] = self._that_fit((chunk, numbers), doubtful, rejects)
            layout = replace(layout, largest=largest)
        columns = max(_HELD_PER_COLUMN * (1 + len(layout.leaves)), _NAME_COPIES * layout.names.size)
        return [TableChunk(chunks, layout, size + columns, bound)]

    def encoding_memory(self, piece: AnyPiece) -> int:
        """A `largest` below `bound` has been measured row by row."""
        if not isinstance(piece, TableChunk) or piece.layout.largest == piece.bound:
            return 0
        row = piece.layout.largest // self.quoting
        return _ENCODING_COPIES * row if row > LARGE_RECORD_BYTES else 0

    def room_for_row(self, layout: FileSchema) -> int:
        return self._capacity - self._overhead(layout.leaves)

    def join(self, layout: object, piece: AnyPiece) -> FileSchema | None:
        if not isinstance(layout, FileSchema):
            return piece.layout
        both = layout.joined(piece.layout)
        if both is None or layout.kind is piece.layout.kind or layout.kind == piece.layout.kind:
            return both
        row = both.largest + both.listed * len(both.leaves)
        return both if row <= self.room_for_row(both) else None

    def freed_by_encoding(self, piece: AnyPiece) -> int:
        return piece.lines.size if isinstance(piece, TableSlice) else 0

    def encoder(self, *, keep_whole: bool = False) -> TableEncoder:
        return TableEncoder(self._file, self._limit, self.joins_below, keep_whole=keep_whole)

    def empty_file(self, columns: pa.StructType) -> FileBody:
        # A row of nulls goes through `blocks`, so that the types are those of a file with records.
        nulls = [pa.nulls(1, field.type) for field in columns]
        row = ArrowRecords(pa.Table.from_arrays(nulls, schema=pa.schema(columns)), [1])
        blocks, _ = self.blocks(row, Rejects())
        chunks = [chunk.slice(0, 0) for chunk, _ in blocks]
        return self._file(chunks, chunks[0].type, False)

    def _file(self, chunks: Iterable[pa.StructArray], kind: pa.StructType, bare: bool) -> FileBody:
        # Few readers know a column without a type.
        kind = replace_type(kind, pa.null(), pa.string()) or pa.struct(
            [(EMPTY_COLUMN, pa.string())]
        )
        return self.write((cast_nested(chunk, kind) for chunk in chunks), kind, bare=bare)

    def _largest_rows(self, chunk: pa.StructArray, room: int) -> tuple[int, list[int]]:
        """The most bytes that any row takes, and the rows that may take more than `room`."""
        largest, doubtful = 0, []
        for start in range(0, len(chunk), _MEASURED_ROWS):
            rows = chunk.slice(start, _MEASURED_ROWS)
            sizes = pa.repeat(int64(VALUE_OVERHEAD), len(rows))
            for column in rows.flatten():  # in slices, as each item of a list takes 8 bytes
                parts = [size_bounds(part, self.quoting) for part in slices_of(column)]
                sizes = pc.add(sizes, pa.concat_arrays(parts))
            largest = max(largest, pc.max(sizes).as_py())
            doubtful += [start + index for index in true_indexes(pc.greater(sizes, int64(room)))]
        return largest, doubtful

    def _that_fit(self, block: Block, doubtful: list[int], rejects: Rejects) -> pa.StructArray:
        chunk, numbers = block
        unfit = set()
        for index in doubtful:
            size = self._file([chunk.slice(index, 1)], chunk.type, True).unpacked_size
            if size > self._capacity:
                rejects.add(record_too_large(size, numbers[index]))
                unfit.add(index)
        if not unfit:
            return chunk
        return chunk.filter(pa.array([i not in unfit for i in range(len(chunk))], pa.bool_()))


def blocks_of(rows: Rows) -> Iterator[Block]:
    if not rows.table.num_columns:
        yield no_columns(rows.numbers)
        return
    start = 0
    for batch in rows.table.to_batches():
        yield batch.to_struct_array(), rows.numbers[start : start + batch.num_rows]
        start += batch.num_rows


def no_columns(numbers: Sequence[int]) -> Block:
    return pa.Array.from_buffers(pa.struct([]), len(numbers), [None], children=[]), numbers


def _in_same_columns(chunks: list[pa.StructArray], size: int) -> list[pa.StructArray]:
    if all(chunk.type == chunks[0].type for chunk in chunks[1:]):
        return chunks
    kind = widest_type(chunk.type for chunk in chunks)
    check_cells(sum(map(len, chunks)) * kind.num_fields, size)
    return [cast_nested(chunk, kind) for chunk in chunks]


def _compact(chunks: list[pa.StructArray], size: int) -> list[pa.StructArray]:
    """Copies a small part of a large table, as it would keep all of that table in memory."""
    whole = pa.chunked_array(chunks).get_total_buffer_size()
    if whole <= max(2 * size, BLOCK_BYTES // 16):
        return chunks
    return [pa.concat_arrays([chunk]) for chunk in chunks]
