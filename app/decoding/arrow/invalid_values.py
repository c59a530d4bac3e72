"""Finds the values that Arrow's validation accepts, but that readers of our files would not.

One invalid JSON value or repeated map key makes DuckDB refuse a whole Parquet file, which may
hold other batches too. Most other readers drop all but one of a key's values silently.
"""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from ...records.arrow.kernels import as_array, join_texts
from ...records.arrow.records import ArrowRecords, RowErrors
from ...records.arrow.to_text import MIXED, REPEATED_KEY, json_parts, text_of, unwritable_rows
from ...records.arrow.types import cached_by_type, offsets_and_items


def find_invalid_values(records: ArrowRecords, errors: RowErrors) -> None:
    if records.untyped or not (names := _columns_to_check(pa.struct(records.table.schema))):
        return
    start = 0
    for block in records.blocks():
        for name in names:
            for index, reason in _invalid(as_array(block.table[name])):
                errors.add(start + index, name, reason)
        start += len(block.numbers)


@cached_by_type
def _columns_to_check(columns: pa.StructType) -> list[str]:
    return [column.name for column in columns if _needs_check(column.type)]


def _needs_check(dtype: pa.DataType) -> bool:
    inner = (dtype.field(index).type for index in range(dtype.num_fields))
    return pa.types.is_map(dtype) or dtype in (pa.json_(), MIXED) or any(map(_needs_check, inner))


def _invalid(values: pa.Array) -> Iterator[tuple[int, str]]:
    """The index of each invalid value, and the reason."""
    dtype = values.type
    if not _needs_check(dtype):
        return
    if not dtype.num_fields:
        yield from unwritable_rows(join_texts(*json_parts(values)))
    elif pa.types.is_struct(dtype):
        for child in values.flatten():
            yield from _invalid(child)
    else:
        offsets, items = offsets_and_items(values)
        owners = pc.list_parent_indices(pa.ListArray.from_arrays(offsets, items))
        if pa.types.is_map(dtype):
            yield from _repeated_keys(owners, items.field(0))
        for index, reason in _invalid(items):
            yield owners[index].as_py(), reason


def _repeated_keys(owners: pa.Array, keys: pa.Array) -> Iterator[tuple[int, str]]:
    """`owners` holds the index of each key's map."""
    codes = text_of(keys).dictionary_encode().indices
    count = pa.scalar(len(keys), pa.int64())
    pairs = pc.add(pc.multiply(owners, count), codes).sort()
    repeated = pairs[1:].filter(pc.equal(pairs[1:], pairs[:-1]))
    for owner in pc.divide(repeated, count).unique().to_pylist():
        yield owner, REPEATED_KEY
