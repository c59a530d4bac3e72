"""Arrow IPC streams. Nothing is unpacked until it is known to fit, or used until it is valid."""

from collections.abc import Iterable, Iterator
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from ...config.columns import OWN_KEYS
from ...errors import MalformedError, TooLargeError
from ...records.arrow.records import ArrowRecords
from ...records.arrow.types import offsets_and_items
from ...records.base import Records
from ...records.growth import UNRESERVED_BYTES, expect_memory
from ...records.rows import MAX_CELLS, check_sparse
from ..options import Options
from ..reserved_columns import by_prefix_or_empty
from ..table_limits import check_names, max_bytes
from .accepted_types import Growth, in_schema, plain_schema
from .size_guard import unpacked_size

_READING = pa.ipc.IpcReadOptions(use_threads=False)
_JOINED_BATCHES = 256
_BYTES_PER_ITEM = 32


def decode(chunks: Iterable[bytes], options: Options) -> dict[str, Records]:
    body = b"".join(chunks)
    if not body:
        return {}
    size = unpacked_size(body)
    _check_size(size, options)
    try:
        records = _read(pa.ipc.open_stream(pa.py_buffer(body), options=_READING), size, options)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise MalformedError(f"the Arrow stream is not valid: {_without_values(error)}") from None
    return by_prefix_or_empty(records, options)


def _read(reader: pa.RecordBatchReader, size: int, options: Options) -> ArrowRecords:
    coded, schema = plain_schema(reader.schema, coded=True), plain_schema(reader.schema)
    batches = _checked(reader, size, options)
    joined, count = [], 0
    while some := list(islice(batches, _JOINED_BATCHES)):
        count += sum(batch.num_rows for batch in some)
        if schema.names:
            plain = [in_schema(in_schema(batch, coded), schema) for batch in some]
            # Joining copies. Without a copy, a column keeps the body after others are dropped.
            must_copy = len(plain) > 1 or options.columns or OWN_KEYS.intersection(schema.names)
            joined.append(pa.concat_batches(plain) if must_copy else plain[0])
    return ArrowRecords(pa.Table.from_batches(joined, schema), range(1, count + 1))


def _checked(reader: pa.RecordBatchReader, size: int, options: Options) -> Iterator[pa.RecordBatch]:
    growth, names = Growth(), reader.schema.names
    for batch in reader:
        batch.validate()
        before = growth.cells
        growth.cells += 0 if names else batch.num_rows
        for name, column in zip(names, batch.columns, strict=True):
            growth.add(name, column)
        _check_size(size + growth.size, options)
        check_sparse(growth.cells, 2 * size)  # a cell of int8 or bool is not sparse
        check_names(growth.names, options)
        batch.validate(full=True)
        if _BYTES_PER_ITEM * (growth.cells - before) > UNRESERVED_BYTES:
            _check_lists(batch)
        yield batch


def _check_lists(batch: pa.RecordBatch) -> None:
    """A record is converted in one go, so it takes memory for all the items of its lists."""
    most = sum(map(_most_items, batch.columns))
    if most > MAX_CELLS:
        raise TooLargeError(f"a record's lists hold more than {MAX_CELLS} values; split it")
    expect_memory(working=_BYTES_PER_ITEM * most)


def _most_items(values: pa.Array, ends: pa.Array | None = None) -> int:
    """The most list items within one row. `ends` has the rows' limits, once inside a list."""
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if pa.types.is_struct(values.type):
        return sum(_most_items(child, ends) for child in values.flatten())
    if values.type.num_fields:
        offsets, items = offsets_and_items(values)
        return _most_items(items, offsets if ends is None else offsets.take(ends))
    return 0 if ends is None else pc.max(pc.subtract(ends[1:], ends[:-1])).as_py() or 0


def _check_size(size: int, options: Options) -> None:
    if size > max_bytes(options):
        raise TooLargeError(
            f"the Arrow stream unpacks to more than {max_bytes(options)} bytes; "
            "send fewer records at a time"
        )
    expect_memory(working=size)


def _without_values(error: Exception) -> str:
    """Arrow quotes the value when a decimal or a time is out of its type's range."""
    message = str(error).partition("\n")[0]
    quotes_value = any(word in message for word in ("Decimal value", "acceptable range", "whole"))
    return "a value does not fit its type" if quotes_value else message
