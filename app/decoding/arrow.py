"""Arrow IPC streams, and the types and sizes that are accepted in them, in Parquet and in Avro.

Arrow allocates whatever size a compressed buffer claims, and pyarrow does not show the claim. So
`_unpacked_size` reads the claims first. Its field numbers are those of the format's Message.fbs.
"""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ..config.columns import OWN_KEYS
from ..errors import InvalidRecordError, MalformedError, TooLargeError, UnsupportedError
from ..records import limits
from ..records.arrow.records import ArrowRecords
from ..records.arrow.types import cached_by_type, cast_exactly, offsets_and_items
from ..records.limits import MAX_CELLS, expect_memory
from ..units import MIB, show_size
from .base import Blocks, ReadContext
from .tables import body_block, check_name_bytes

_SUBJECT = "the Arrow stream"
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_JOINED_BATCHES = 256
_BYTES_PER_ITEM = 32

_CONTINUATION = b"\xff\xff\xff\xff"
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3
_DICTIONARY_BATCH, _RECORD_BATCH = 2, 3
_DICTIONARY_DATA = 1
_BUFFERS, _COMPRESSION = 2, 3
_BUFFER_BYTES = 16
_MAX_METADATA, _SCHEMA_GROWTH = 16 * MIB, 16

_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
_DICTIONARY_REUSE = 64
"""Each batch counts 1/64 of its dictionary's size, as the dictionary is validated for each."""


def read(chunks: Iterable[bytes], context: ReadContext) -> Blocks:
    """Reads a body. No source reads Arrow."""
    if not (body := b"".join(chunks)):
        return
    size = _unpacked_size(body)
    check_size(size, context.max_bytes, _SUBJECT)
    try:
        stream = pa.ipc.open_stream(pa.py_buffer(body), options=_READ_OPTIONS)
        schema = plain_schema(stream.schema)
        with_dictionaries = plain_schema(stream.schema, dictionaries=True)
        batches = within_limits(stream, size, context.max_bytes, _SUBJECT)
        if schema.names:
            batches = (in_schema(in_schema(batch, with_dictionaries), schema) for batch in batches)
        records = as_records(batches, schema, context)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).partition("\n")[0]
        if any(word in reason for word in ("Decimal value", "acceptable range", "whole")):
            reason = "a value does not fit its type"  # Arrow's message would quote the value
        raise MalformedError(f"{_SUBJECT} is not valid: {reason}") from None
    yield body_block(records, context)


def as_records(
    batches: Iterator[pa.RecordBatch], schema: pa.Schema, context: ReadContext
) -> ArrowRecords:
    """Joins batches that point into one stream's bytes."""
    # If columns will be dropped, the rest are copied, or they would keep the whole stream alive.
    drops_columns = context.columns or OWN_KEYS.intersection(schema.names)
    joined, count = [], 0
    while some := list(islice(batches, _JOINED_BATCHES)):
        count += sum(batch.num_rows for batch in some)
        if schema.names:
            joined.append(pa.concat_batches(some) if len(some) > 1 or drops_columns else some[0])
    return ArrowRecords(pa.Table.from_batches(joined, schema), range(1, count + 1))


def within_limits(
    batches: Iterable[pa.RecordBatch], size: int | None, max_bytes: int, subject: str
) -> Iterator[pa.RecordBatch]:
    """Validates a body's batches, and raises once they pass a limit on bytes, cells or names.

    `size` is that of all their buffers. If it is None, they are added up as they come.
    """
    decoded, total = _DecodedSize(), size or 0
    for batch in batches:
        batch.validate()
        total += batch.nbytes if size is None else 0
        before = decoded.cells
        decoded.cells += 0 if batch.num_columns else batch.num_rows
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            decoded.add(name, column)
        check_size(total + decoded.size, max_bytes, subject)
        limits.check_sparse(decoded.cells, 2 * total)  # a cell of int8 or bool is not sparse
        check_name_bytes(decoded.names, max_bytes)
        batch.validate(full=True)
        if _BYTES_PER_ITEM * (decoded.cells - before) > limits.UNRESERVED_BYTES:
            max_items = sum(map(_max_items, batch.columns))  # a record's are converted at once
            if max_items > MAX_CELLS:
                raise TooLargeError(f"a record's lists hold more than {MAX_CELLS} values; split it")
            expect_memory(working=_BYTES_PER_ITEM * max_items)
        yield batch


def _max_items(values: pa.Array, ends: pa.Array | None = None) -> int:
    """The most list items within one row. `ends` has the rows' limits, once inside a list."""
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if types.is_struct(values.type):
        return sum(_max_items(child, ends) for child in values.flatten())
    if values.type.num_fields:
        offsets, items = offsets_and_items(values)
        return _max_items(items, offsets if ends is None else offsets.take(ends))
    return 0 if ends is None else pc.max(pc.subtract(ends[1:], ends[:-1])).as_py() or 0


def check_size(size: int, max_bytes: int, subject: str) -> None:
    if size > max_bytes:
        reason = f"{subject} unpacks to more than {max_bytes} bytes; send fewer records at a time"
        raise TooLargeError(reason)
    expect_memory(working=size)


class _Table:
    """A table of a FlatBuffer. Reading outside the data raises `struct.error`."""

    def __init__(self, data: bytes, reference: int) -> None:
        self._data = data
        self._start = reference + self._read("<I", reference)
        self._fields = self._start - self._read("<i", self._start)

    def has(self, field: int) -> bool:
        return self._position(field) != self._start

    def number(self, field: int, code: str) -> int:
        return self._read(code, self._position(field)) if self.has(field) else 0

    def table(self, field: int) -> "_Table":
        return _Table(self._data, self._position(field))

    def pairs(self, field: int) -> Iterator[tuple[int, int]]:
        if not self.has(field):
            return iter(())
        start = self._position(field) + self.number(field, "<I")
        end = start + 4 + _BUFFER_BYTES * self._read("<I", start)
        return struct.iter_unpack("<qq", self._data[start + 4 : end])

    def _position(self, field: int) -> int:
        slot = 4 + 2 * field
        present = slot < self._read("<H", self._fields)
        return self._start + (self._read("<H", self._fields + slot) if present else 0)

    def _read(self, code: str, position: int) -> int:
        if position < 0:
            raise struct.error
        return int(struct.unpack_from(code, self._data, position)[0])


def _unpacked_size(stream: bytes) -> int:
    """The size of all the stream's buffers once decompressed. Refuses one that is not whole."""
    if stream.startswith(b"ARROW1"):
        raise MalformedError("the body is an Arrow file; send the stream format (ipc.new_stream)")
    if not stream.startswith(_CONTINUATION[: len(stream)]):
        raise MalformedError("the body is not an Arrow IPC stream")
    try:
        return sum(_message_sizes(stream))
    except struct.error:
        reason = "the Arrow stream is cut off or damaged; close its writer before sending it"
        raise MalformedError(reason) from None


def _message_sizes(stream: bytes) -> Iterator[int]:
    start = 0
    while True:
        marker, length = struct.unpack_from("<4sI", stream, start)
        start += 8 + length
        if marker != _CONTINUATION or start > len(stream):
            raise struct.error
        if not length:
            break
        if length > _MAX_METADATA:  # Arrow builds a whole schema before we can count its columns
            limit = show_size(_MAX_METADATA)
            raise TooLargeError(f"the Arrow schema is larger than {limit}; send fewer columns")
        expect_memory(working=_SCHEMA_GROWTH * length)
        metadata = stream[start - length : start]
        message = _Table(metadata, 0)
        end = start + message.number(_BODY_LENGTH, "<Q")
        message_type = message.number(_HEADER_TYPE, "<B")
        if message_type in (_DICTIONARY_BATCH, _RECORD_BATCH):
            if b"ARROW:experimental_compression" in metadata:
                raise UnsupportedError("the Arrow stream uses compression from before Arrow 1.0")
            header = message.table(_HEADER)
            batch = header if message_type == _RECORD_BATCH else header.table(_DICTIONARY_DATA)
            yield from _buffer_sizes(batch, memoryview(stream)[start:end])
        start = end
    if start < len(stream):
        raise MalformedError("the body goes on after the end of the Arrow stream; send one stream")


def _buffer_sizes(batch: _Table, body: memoryview) -> Iterator[int]:
    compressed = batch.has(_COMPRESSION)
    for offset, length in batch.pairs(_BUFFERS):
        if offset < 0 or length < 0:
            raise struct.error
        claimed = struct.unpack_from("<q", body, offset)[0] if compressed and length else -1
        yield length if claimed < 0 else claimed  # -1 marks a buffer that was left as it is


def plain_schema(schema: pa.Schema, *, dictionaries: bool = False) -> pa.Schema:
    """The same types, without dictionaries, views, metadata or a promise of no nulls.

    `dictionaries` keeps dictionaries, as Arrow can cast one of views only to one of strings.
    """
    return _plain_schemas(pa.struct(schema))[dictionaries]


@cached_by_type
def _plain_schemas(fields: pa.StructType) -> list[pa.Schema]:
    limits.check_columns(limits.count_leaves(fields))
    return [pa.schema(_plain_fields(fields, None, 0, kept)) for kept in (False, True)]


def _plain_fields(
    fields: Iterable[pa.Field], column: str | None, depth: int, dictionaries: bool
) -> list[tuple[str, pa.DataType]]:
    plain = [(f.name, _plain(f.type, column or f.name, depth, dictionaries)) for f in fields]
    for name, count in Counter(name for name, _ in plain).items():
        if count > 1:
            reason = f"the Arrow schema has two fields named {name!r}"
            raise InvalidRecordError(reason, field=column)
    return plain


def _plain(dtype: pa.DataType, column: str, depth: int, dictionaries: bool) -> pa.DataType:
    if depth > limits.MAX_DEPTH:
        raise TooLargeError(f"nests more than {limits.MAX_DEPTH} levels deep", field=column)
    inner = partial(_plain, column=column, depth=depth + 1, dictionaries=dictionaries)
    if types.is_struct(dtype):
        return pa.struct(_plain_fields(dtype, column, depth + 1, dictionaries))
    if types.is_map(dtype):
        return pa.map_(inner(dtype.key_type), inner(dtype.item_type))
    if types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype):
        return pa.list_(inner(dtype.value_type))
    if isinstance(dtype, pa.BaseExtensionType):
        if dtype == pa.uuid() or isinstance(dtype, pa.JsonType):
            return dtype if dtype == pa.uuid() else pa.json_()
        return pa.bool_() if dtype == pa.bool8() else inner(dtype.storage_type)
    value = dtype.value_type if types.is_dictionary(dtype) else dtype
    if types.is_nested(value) or types.is_interval(value) or hasattr(value, "storage_type"):
        reason = f"Arrow type {dtype} is not supported; cast it to a list, a struct or a plain type"
        raise InvalidRecordError(reason, field=column)
    if types.is_timestamp(value) and value.tz:
        try:
            pc.local_timestamp(pa.array([0], value))
        except pa.ArrowInvalid:
            raise InvalidRecordError(f"time zone {value.tz!r} is not known", field=column) from None
    value = _VIEWS.get(value, value)
    keeps_dictionary = dictionaries and types.is_dictionary(dtype)
    return pa.dictionary(dtype.index_type, value) if keeps_dictionary else value


@dataclass
class _DecodedSize:
    """Adds up what arrays would take in plain types. Safe after Arrow's quick validation alone."""

    size: int = 0
    """Bytes beyond those of the buffers themselves."""
    cells: int = 0
    names: int = 0
    """The bytes of field names, counted once for each value."""

    def add(self, name: str, values: pa.Array) -> None:
        dtype = values.type
        self.cells += len(values)
        self.names += len(values) * (len(name) + 4)
        if isinstance(dtype, pa.BaseExtensionType):
            self.add("", values.storage)
        elif types.is_struct(dtype):
            for index, field in enumerate(dtype):
                self.add(field.name, values.field(index))
        elif types.is_nested(dtype):
            self.add("", values.values)
        elif types.is_dictionary(dtype):
            self.size += _decoded_size(values)
        elif dtype in _VIEWS:
            self.size += pc.sum(_view_lengths(values), min_count=0).as_py()


def _decoded_size(values: pa.DictionaryArray) -> int:
    dictionary = values.dictionary
    if types.is_null(dictionary.type):
        return 0
    size = dictionary.get_total_buffer_size() // _DICTIONARY_REUSE
    if dictionary.type in _VIEWS:
        lengths = _view_lengths(dictionary)
        size += pc.sum(lengths, min_count=0).as_py()
    elif dictionary.type in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        lengths = pc.abs(pc.binary_length(dictionary))
    else:
        return int(size + len(values) * dictionary.type.bit_width // 8)
    for start in range(0, len(values), 2**20):
        size += pc.sum(lengths.take(values.indices.slice(start, 2**20)), min_count=0).as_py()
    return int(size)


def _view_lengths(views: pa.Array) -> pa.Array:
    """Each view starts with its length. Many views may show the same bytes."""
    if not len(views):
        return pa.array([], pa.int64())
    words = pa.Array.from_buffers(pa.uint32(), 4 * len(views), [None, views.buffers()[1]])
    lengths = pc.list_element(pa.FixedSizeListArray.from_arrays(words, 4), 0).cast(pa.int64())
    return pc.if_else(views.is_valid(), lengths, pa.scalar(0, pa.int64()))


def in_schema(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    if batch.schema.equals(schema, check_metadata=True):
        return batch
    columns = list(map(cast_exactly, batch.columns, schema.types))
    return pa.RecordBatch.from_arrays(columns, schema=schema)
