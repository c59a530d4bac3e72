"""What the formats with columns share: accepting rows, and choosing a file for them."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from ..config.destination import PoolSettings
from ..config.output import OutputSettings
from ..errors import UnfitError
from ..records.arrays import places
from ..records.arrow_records import ArrowRecords
from ..records.base import Records
from ..records.nested import conform, retyped, widest_type
from ..records.rejects import Rejects
from ..records.rows import Rows, check_cells, check_columns
from ..records.survey import Path
from .base import Content, Format
from .layout import Layout, size_bounds
from .line_format import record_too_large
from .table_encoder import TableEncoder, held_size
from .table_pieces import AnyPiece, Part, TablePiece

EMPTY_COLUMN = "_empty"
"""The one column, all null, of a file whose records have no fields: readers need at least one."""

_HELD_PER_COLUMN = 256

Block = tuple[pa.StructArray, Sequence[int]]
"""Rows, and their records' numbers."""


class TableFormat(Format[AnyPiece]):
    tabular = True

    def __init__(self, settings: OutputSettings, limit: int, capacity: int) -> None:
        """`capacity` is what is sure to be within `limit` after any stream compression."""
        self._limit = limit
        self._capacity = capacity
        self._overhead = lru_cache(maxsize=4)(self.overhead)
        self._keep_whole = isinstance(settings, PoolSettings) and settings.file_per_batch

    @abstractmethod
    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        """The values as they will be stored, and whether their types were inferred."""

    @abstractmethod
    def overhead(self, leaves: frozenset[Path]) -> int:
        """The most bytes of a bare file with these columns and one row of nulls."""

    @abstractmethod
    def write(
        self, chunks: Iterable[pa.StructArray], kind: pa.StructType, *, bare: bool
    ) -> Content:
        """A whole file. A bare one has no compression inside it, and nothing optional."""

    def prepare(self, records: Records, rejects: Rejects) -> list[TablePiece]:
        blocks, inferred = self.blocks(records, rejects)
        if not (blocks := [block for block in blocks if block[1]]):
            return []
        chunks = _in_same_columns([chunk for chunk, _ in blocks], records.size)
        size = sum(map(held_size, chunks))
        layout = Layout.of(chunks, size, inferred=inferred)
        check_columns(len(layout.leaves))
        room = self.room_for_row(layout)
        if room < 0:
            raise UnfitError(
                f"the names of the batch's {len(layout.leaves)} columns leave no room for a record "
                "in a file of maxObjectBytes"
            )
        if (bound := layout.largest) > room // 4:
            bounds = list(map(size_bounds, chunks))
            layout = replace(layout, largest=pc.max(pa.chunked_array(bounds)).as_py())
            chunks = [
                self._that_fit((chunk, numbers), pc.greater(sizes, _int64(room)), rejects)
                for chunk, (_, numbers), sizes in zip(chunks, blocks, bounds, strict=True)
            ]
        return [TablePiece(chunks, layout, size + _HELD_PER_COLUMN * len(layout.leaves), bound)]

    def room_for_row(self, layout: Layout) -> int:
        return self._capacity - self._overhead(layout.leaves)

    def join(self, layout: object, piece: AnyPiece) -> Layout | None:
        if not isinstance(layout, Layout):
            return piece.layout
        both = layout.joined(piece.layout)
        if both is None or layout.kind == piece.layout.kind:
            return both
        row = both.largest + both.listed * len(both.leaves)
        return both if row <= self.room_for_row(both) else None

    def freed_by_encoding(self, piece: AnyPiece) -> int:
        return piece.lines.size if isinstance(piece, Part) else 0

    def encoder(self) -> TableEncoder:
        return TableEncoder(self._file, self._limit, keep_whole=self._keep_whole)

    def empty_file(self, columns: pa.StructType) -> Content:
        # A row of nulls goes through `blocks`, so that the types are those of a file with records.
        nulls = [pa.nulls(1, field.type) for field in columns]
        row = ArrowRecords(pa.Table.from_arrays(nulls, schema=pa.schema(columns)), [1])
        blocks, _ = self.blocks(row, Rejects())
        chunks = [chunk.slice(0, 0) for chunk, _ in blocks]
        return self._file(chunks, chunks[0].type, False)

    def _file(self, chunks: Iterable[pa.StructArray], kind: pa.StructType, bare: bool) -> Content:
        # Few readers know a column without a type.
        kind = retyped(kind, pa.null(), pa.string()) or pa.struct([(EMPTY_COLUMN, pa.string())])
        return self.write((conform(chunk, kind) for chunk in chunks), kind, bare=bare)

    def _that_fit(self, block: Block, doubtful: pa.Array, rejects: Rejects) -> pa.StructArray:
        chunk, numbers = block
        unfit = set()
        for index in places(doubtful):
            size = self._file([chunk.slice(index, 1)], chunk.type, True).unpacked_size
            if size > self._capacity:
                error = record_too_large(size)
                error.record = numbers[index]
                rejects.add(error)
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
    return [conform(chunk, kind) for chunk in chunks]


def _int64(number: int) -> pa.Scalar:
    return pa.scalar(number, pa.int64())
