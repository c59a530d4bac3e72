"""Arrow IPC streams. Their size is checked before decompression, and their values before use.

Arrow allocates whatever size a compressed buffer claims, and pyarrow does not show the claim. So
`_unpacked_size` reads the claims first. Its field numbers are those of the format's Message.fbs.
"""

import struct
from collections.abc import Iterable, Iterator
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from ...config.columns import OWN_KEYS
from ...errors import MalformedError, TooLargeError, UnsupportedError
from ...records.arrow.records import ArrowRecords
from ...records.arrow.types import offsets_and_items
from ...records.limits import MAX_CELLS, UNRESERVED_BYTES, check_sparse, expect_memory
from ...units import MIB, show_size
from ..base import ReadContext, RecordBlock
from ..tables import body_block, check_name_bytes
from .accepted_types import DecodedSize, in_schema, plain_schema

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


def read(chunks: Iterable[bytes], context: ReadContext) -> Iterator[RecordBlock]:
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
        raise MalformedError(f"{_SUBJECT} is not valid: {_without_values(error)}") from None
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
    decoded, total = DecodedSize(), size or 0
    for batch in batches:
        batch.validate()
        total += batch.nbytes if size is None else 0
        before = decoded.cells
        decoded.cells += 0 if batch.num_columns else batch.num_rows
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            decoded.add(name, column)
        check_size(total + decoded.size, max_bytes, subject)
        check_sparse(decoded.cells, 2 * total)  # a cell of int8 or bool is not sparse
        check_name_bytes(decoded.names, max_bytes)
        batch.validate(full=True)
        if _BYTES_PER_ITEM * (decoded.cells - before) > UNRESERVED_BYTES:
            _check_lists(batch)
        yield batch


def _check_lists(batch: pa.RecordBatch) -> None:
    """Limits and reserves for the list items of one record, which are all converted at once."""
    max_items = sum(map(_max_items, batch.columns))
    if max_items > MAX_CELLS:
        raise TooLargeError(f"a record's lists hold more than {MAX_CELLS} values; split it")
    expect_memory(working=_BYTES_PER_ITEM * max_items)


def _max_items(values: pa.Array, ends: pa.Array | None = None) -> int:
    """The most list items within one row. `ends` has the rows' limits, once inside a list."""
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if pa.types.is_struct(values.type):
        return sum(_max_items(child, ends) for child in values.flatten())
    if values.type.num_fields:
        offsets, items = offsets_and_items(values)
        return _max_items(items, offsets if ends is None else offsets.take(ends))
    return 0 if ends is None else pc.max(pc.subtract(ends[1:], ends[:-1])).as_py() or 0


def check_size(size: int, max_bytes: int, subject: str) -> None:
    if size > max_bytes:
        raise TooLargeError(
            f"{subject} unpacks to more than {max_bytes} bytes; send fewer records at a time"
        )
    expect_memory(working=size)


def _without_values(error: Exception) -> str:
    """Arrow's message, unless it quotes a record's value, as for a decimal out of range."""
    message = str(error).partition("\n")[0]
    quotes_value = any(word in message for word in ("Decimal value", "acceptable range", "whole"))
    return "a value does not fit its type" if quotes_value else message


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
        raise MalformedError(
            "the Arrow stream is cut off or damaged; close its writer before sending it"
        ) from None


def _message_sizes(stream: bytes) -> Iterator[int]:
    start = 0
    while True:
        marker, length = struct.unpack_from("<4sI", stream, start)
        if marker != _CONTINUATION:
            raise struct.error
        start += 8 + length
        if not length:
            break
        _check_metadata(length, len(stream) - start)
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


def _check_metadata(length: int, left: int) -> None:
    """Limits a message's metadata, as Arrow builds a whole schema before we can count columns."""
    if left < 0:
        raise struct.error
    if length > _MAX_METADATA:
        limit = show_size(_MAX_METADATA)
        raise TooLargeError(f"the Arrow schema is larger than {limit}; send fewer columns")
    expect_memory(working=_SCHEMA_GROWTH * length)


def _buffer_sizes(batch: _Table, body: memoryview) -> Iterator[int]:
    compressed = batch.has(_COMPRESSION)
    for offset, length in batch.pairs(_BUFFERS):
        if offset < 0 or length < 0:
            raise struct.error
        claimed = struct.unpack_from("<q", body, offset)[0] if compressed and length else -1
        yield length if claimed < 0 else claimed  # -1 marks a buffer that was left as it is
