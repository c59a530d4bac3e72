"""The base of the formats with columns: validates rows, and decides which can share a file."""

import dataclasses
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace
from pyarrow import types

from ...errors import InvalidRecordError
from ...records.arrow import types as arrow_types
from ...records.arrow.kernels import int64, true_indexes
from ...records.arrow.records import ArrowRecords
from ...records.arrow.to_text import MIXED
from ...records.arrow.types import Path, cached_by_type, cast_exactly, cast_nested
from ...records.base import BLOCK_BYTES, Records, Rejects, Rows
from ...records.limits import check_cells, check_columns, expect_memory, record_too_large
from ...schema.quick_check import Fits
from ...templates import FileInfo
from ..base import LARGE_RECORD_BYTES, FileBody, FileWriter, Format, NewFile
from .chunks import AnyChunk, TableChunk, TableSlice, part_of
from .encoder import FilePlan, TableEncoder
from .schema import MAX_TEXT_GROWTH, FieldNames, FileSchema, memory_size, size_bounds

_PLACEHOLDER_COLUMN = pa.struct([("_empty", pa.string())])
"""The one column, all null, of a file whose records have no fields: readers need at least one."""

_BYTES_PER_COLUMN = 1280
"""The measured memory of Arrow's objects and the `FileSchema` entries for a chunk's column."""
_NAME_COPIES = 8  # the measured number of copies that Arrow's types keep of each column name
_ENCODING_COPIES = 3
_MEASURED_ROWS = 2**16

Block = tuple[pa.StructArray, Sequence[int]]  # rows, and their records' numbers
Substitutes = dict[pa.DataType, pa.DataType]

_SUBSTITUTES: Substitutes = {
    **dict.fromkeys((pa.large_string(), pa.string_view()), pa.string()),
    **dict.fromkeys((pa.large_binary(), pa.binary_view(), pa.binary(0)), pa.binary()),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.time32("s"): pa.time32("ms"),
}
_SUPPORTED_TYPES = (pa.null(), pa.bool_(), pa.string(), pa.binary(), pa.json_(), pa.uuid())
_SUPPORTED_FAMILIES = (types.is_integer, types.is_floating, types.is_date, types.is_time)


class TableFormat(Format[AnyChunk]):
    """Subclasses say how records become arrays (`blocks`), and arrays a file (`writer`)."""

    tabular = True
    text_growth = MAX_TEXT_GROWTH  # the most bytes that one byte of text becomes in a file
    can_defer = True  # whether `takes_unchecked` and `fits` foresee every refusal in `blocks`
    fits: Fits | None = None  # for a format whose columns have a width
    unit_growth = 1  # the most bytes that the file's encoding makes of one that the bounds count
    concat_below = BLOCK_BYTES  # arrays with fewer bytes a column are concatenated for `write`

    def __init__(self, limit: int, capacity: int) -> None:
        """`capacity` is what is sure to be within `limit` after any stream compression."""
        self._limit = limit
        self._capacity = capacity
        self._overhead = lru_cache(maxsize=4)(self.overhead)
        self._names = cached_by_type(lambda dtype: FieldNames.of(dtype, self.name_key))

    @abstractmethod
    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        """The values as they will be stored, and whether their types were inferred."""

    @abstractmethod
    def overhead(self, leaves: frozenset[Path]) -> int:
        """An upper bound on the size of a minimal file with these columns and one row of nulls."""

    @abstractmethod
    def writer(self, dtype: pa.StructType, plan: FilePlan) -> FileWriter[pa.StructArray]:
        """`dtype` is a `written_type`, and that of all the rows."""

    def write(self, arrays: Iterable[pa.Array], dtype: pa.StructType, plan: FilePlan) -> FileBody:
        """Encodes a whole file."""
        writer = self.writer(dtype, plan)
        parts = [part for array in arrays for part in writer.write(array)] + writer.finish()
        return FileBody(parts, 0, sum(map(len, parts)))

    def name_key(self, name: str) -> str:
        """Equal for names that a strict reader of the written file cannot tell apart."""
        return name.lower()

    def takes_unchecked(self, json: bytes) -> bool:
        """Whether `blocks` is sure to refuse none of these records for a character in them."""
        return True

    def part_of(self, chunk: AnyChunk, start: int, end: int) -> list[TableChunk]:
        return part_of(chunk, start, end)

    def prepare(self, records: Records, rejects: Rejects) -> list[TableChunk]:
        blocks, inferred = self.blocks(records, rejects)
        if not (blocks := [block for block in blocks if block[1]]):
            return []
        arrays = _unify_types([array for array, _ in blocks], records.size)
        size = sum(map(memory_size, arrays))
        expect_memory(kept=size)
        arrays = _compact(arrays, size)
        schema = FileSchema.of(arrays, size, self._names(arrays[0].type), inferred=inferred)
        check_columns(len(schema.leaves))
        schema.names.check_size()
        capacity = self.row_capacity(schema)
        if capacity < 0:
            raise InvalidRecordError(
                f"the names of the batch's {len(schema.leaves)} columns leave no room for a record "
                "in a file of maxObjectBytes"
            )
        if (max_bytes := schema.max_row_bytes) > min(capacity // 4, 4 * LARGE_RECORD_BYTES):
            # `max_bytes` bounds all rows together, so one row may be too large. Measure each.
            max_row_bytes = 0
            for index, (array, (_, numbers)) in enumerate(zip(arrays, blocks, strict=True)):
                arrays[index], largest = self._measure_rows((array, numbers), capacity, rejects)
                max_row_bytes = max(max_row_bytes, largest)
            schema = replace(schema, max_row_bytes=max_row_bytes)
        size += max(_BYTES_PER_COLUMN * (1 + len(schema.leaves)), _NAME_COPIES * schema.names.size)
        return [TableChunk(arrays, schema, size, max_bytes)]

    def encoding_memory(self, chunk: AnyChunk) -> int:
        """The two bounds are equal if `prepare` found the chunk too small to measure its rows."""
        if not isinstance(chunk, TableChunk) or chunk.schema.max_row_bytes == chunk.max_bytes:
            return 0
        row = chunk.schema.max_row_bytes // self.text_growth
        return _ENCODING_COPIES * row if row > LARGE_RECORD_BYTES else 0

    def row_capacity(self, schema: FileSchema) -> int:
        return self._capacity // self.unit_growth - self._overhead(schema.leaves)

    def merge_schema(self, schema: object, chunk: AnyChunk) -> FileSchema | None:
        if not isinstance(schema, FileSchema):
            return chunk.schema
        merged = schema.merged(chunk.schema)
        dtype = chunk.schema.dtype
        if merged is None or schema.dtype is dtype or schema.dtype == dtype:
            return merged
        # New columns make every row larger, and the largest must still fit in a file.
        row = merged.max_row_bytes + merged.max_listed * len(merged.leaves)
        return merged if row <= self.row_capacity(merged) else None

    def freed_by_encoding(self, chunk: AnyChunk) -> int:
        return chunk.lines.size if isinstance(chunk, TableSlice) else 0

    def encoder(self, new_file: NewFile, *, keep_whole: bool = False) -> TableEncoder:
        return TableEncoder(
            self._encode, new_file, self._limit, self.concat_below, keep_whole=keep_whole
        )

    def empty_file(self, columns: pa.StructType, file: FileInfo) -> FileBody:
        # A row of nulls goes through `blocks`, so that the types are those of a file with records.
        nulls = [pa.nulls(1, field.type) for field in columns]
        row = ArrowRecords(pa.Table.from_arrays(nulls, schema=pa.schema(columns)), [1])
        blocks, _ = self.blocks(row, Rejects())
        arrays = [array.slice(0, 0) for array, _ in blocks]
        return dataclasses.replace(
            self._encode(arrays, arrays[0].type, FilePlan(file, 0)), file=file
        )

    def _encode(self, arrays: Iterable[pa.Array], dtype: pa.StructType, plan: FilePlan) -> FileBody:
        dtype = written_type(dtype)
        return self.write((cast_nested(array, dtype) for array in arrays), dtype, plan)

    def _measure_rows(self, block: Block, capacity: int, rejects: Rejects) -> tuple[pa.Array, int]:
        """Returns the rows that fit in a file, and an upper bound for the largest row.

        Only a row whose bound exceeds `capacity` is encoded, to learn its true size.
        """
        rows, numbers = block
        largest, oversized = 0, set()
        for start in range(0, len(rows), _MEASURED_ROWS):
            bounds = size_bounds(rows.slice(start, _MEASURED_ROWS), self.text_growth)
            largest = max(largest, pc.max(bounds).as_py())
            for index in (start + row for row in true_indexes(pc.greater(bounds, int64(capacity)))):
                alone = FilePlan(None, 1, minimal=True)
                size = self._encode([rows.slice(index, 1)], rows.type, alone).uncompressed_size
                if size > self._capacity:
                    rejects.add(record_too_large(size, numbers[index]))
                    oversized.add(index)
        if oversized:
            rows = rows.filter(pa.array([i not in oversized for i in range(len(rows))], pa.bool_()))
        return rows, largest


def written_type(dtype: pa.StructType) -> pa.StructType:
    """Few readers support the null type, so a column of only nulls is written as strings."""
    return arrow_types.replace_type(dtype, pa.null(), pa.string()) or _PLACEHOLDER_COLUMN


def blocks_of(rows: Rows) -> Iterator[Block]:
    if not rows.table.num_columns:
        yield pa.Array.from_buffers(pa.struct([]), rows.count, [None], children=[]), rows.numbers
        return
    start = 0
    for batch in rows.table.to_batches():
        yield batch.to_struct_array(), rows.numbers[start : start + batch.num_rows]
        start += batch.num_rows


def _unify_types(arrays: list[pa.StructArray], size: int) -> list[pa.StructArray]:
    if all(array.type == arrays[0].type for array in arrays[1:]):
        return arrays
    dtype = arrow_types.widest_type(array.type for array in arrays)
    check_cells(sum(map(len, arrays)) * dtype.num_fields, size)
    return [cast_nested(array, dtype) for array in arrays]


def _compact(arrays: list[pa.StructArray], size: int) -> list[pa.StructArray]:
    """Copies arrays that are a small slice of a large table, so that the table can be freed."""
    buffer_bytes = pa.chunked_array(arrays).get_total_buffer_size()
    if buffer_bytes <= max(2 * size, BLOCK_BYTES // 16):
        return arrays
    return [pa.concat_arrays([array]) for array in arrays]


class TypedFormat(TableFormat):
    """Base of the table formats that store typed values."""

    substitutes: tuple[tuple[pa.DataType, pa.DataType], ...] = ()  # adds to `_SUBSTITUTES`

    def __init__(self, limit: int) -> None:
        super().__init__(limit, limit)
        table = _SUBSTITUTES | dict(self.substitutes)
        self._stored_type = cached_by_type(
            lambda row: pa.struct([f.with_type(_stored_type(f.type, f.name, table)) for f in row])
        )

    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        rows = records.typed_rows(rejects)
        blocks = list(blocks_of(rows))
        if rows.inferred or not blocks:
            return blocks, rows.inferred
        dtype = self._stored_type(blocks[0][0].type)
        return [part for block in blocks for part in _cast(block, dtype, rejects)], False


def _stored_type(dtype: pa.DataType, name: str, table: Substitutes) -> pa.DataType:
    """Narrows Arrow's many types to those that Parquet and Avro have."""
    if types.is_struct(dtype) and dtype.num_fields:
        return pa.struct([(field.name, _stored_type(field.type, name, table)) for field in dtype])
    if types.is_map(dtype):
        key = _stored_type(dtype.key_type, name, table)
        return pa.map_(key, _stored_type(dtype.item_type, name, table))
    if types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype):
        return pa.list_(_stored_type(dtype.value_type, name, table))
    if types.is_dictionary(dtype):
        return _stored_type(dtype.value_type, name, table)
    if dtype == MIXED:
        return pa.json_()
    if types.is_timestamp(dtype):
        return pa.timestamp("ms", dtype.tz) if dtype.unit == "s" else dtype
    if types.is_decimal(dtype) and 0 <= dtype.scale <= dtype.precision:
        decimal = pa.decimal128 if dtype.precision <= 38 else pa.decimal256
        return decimal(dtype.precision, dtype.scale)
    if not isinstance(dtype, pa.BaseExtensionType) and dtype in table:
        return table[dtype]
    in_family = any(matches(dtype) for matches in _SUPPORTED_FAMILIES)
    if in_family or types.is_fixed_size_binary(dtype) or dtype in _SUPPORTED_TYPES:
        return dtype
    reason = f"the file format has no type for Arrow's {dtype}; cast it to a number or a string"
    raise InvalidRecordError(reason, field=name)


def _cast(block: Block, dtype: pa.StructType, rejects: Rejects) -> Iterator[Block]:
    """Casts a block. If that fails, bisects it to find and reject the records that would change."""
    rows, numbers = block
    try:
        yield cast_exactly(rows, dtype), numbers
        return
    except pa.ArrowInvalid:
        half = len(rows) // 2
    if not half:
        rejects.add(_cast_error(rows, dtype, numbers[0]))
        return
    for part in (slice(half), slice(half, None)):
        yield from _cast((rows[part], numbers[part]), dtype, rejects)


def _cast_error(row: pa.StructArray, dtype: pa.StructType, number: int) -> InvalidRecordError:
    for field, value in zip(dtype, row.flatten(), strict=True):
        try:
            cast_exactly(value, field.type)
        except pa.ArrowInvalid:
            reason = f"would change as {field.type}, the file format's nearest type to {value.type}"
            return InvalidRecordError(reason, record=number, field=field.name)
    raise AssertionError("a row that cannot be cast has a field that cannot")
