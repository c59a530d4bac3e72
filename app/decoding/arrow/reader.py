"""Arrow IPC streams. Their size is checked before decompression, and their values before use."""

from collections.abc import Iterable, Iterator
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from ...config.columns import OWN_KEYS
from ...errors import MalformedError, TooLargeError
from ...records.arrow.records import ArrowRecords
from ...records.arrow.types import offsets_and_items
from ...records.limits import MAX_CELLS, UNRESERVED_BYTES, check_sparse, expect_memory
from ..base import ReadContext, RecordBlock
from ..tables import body_block, check_name_bytes
from .accepted_types import DecodedSize, in_schema, plain_schema
from .size_guard import unpacked_size

_SUBJECT = "the Arrow stream"
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_JOINED_BATCHES = 256
_BYTES_PER_ITEM = 32


def read(chunks: Iterable[bytes], context: ReadContext) -> Iterator[RecordBlock]:
    """Reads a body. No source reads Arrow."""
    if not (body := b"".join(chunks)):
        return
    size = unpacked_size(body)
    _check_size(size, context.max_bytes, _SUBJECT)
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
        _check_size(total + decoded.size, max_bytes, subject)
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


def _check_size(size: int, max_bytes: int, subject: str) -> None:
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
