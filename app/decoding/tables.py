"""What the readers of CSV, Arrow, Parquet and Avro share.

That is turning tables into blocks of records by prefix, and text for values that Arrow cannot hold.
"""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import replace
from decimal import Decimal
from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import OWN_KEYS
from ..errors import TooLargeError
from ..records.arrow import to_text
from ..records.arrow.kernels import as_array, join_texts, literal, true_indexes
from ..records.arrow.records import ArrowRecords, RowErrors
from ..records.arrow.types import cached_by_type, offsets_and_items
from ..records.base import MAX_PREFIXES, Records
from ..records.limits import expect_memory
from ..units import MIB
from .base import Blocks, ReadContext, RecordBlock, too_many_prefixes

_DESTINATION, _DOTTED_PREFIX = "__destination", "__destination.prefix"
_NOT_TEXT = f"the prefix must be a string, in a column named {_DOTTED_PREFIX}"
_SORTING_BYTES = 20
"""What sorting by prefix takes for each row."""
_NAMES_FACTOR = 8
"""The names, repeated in every record, may come to this many times `maxBodyBytes`."""
MAX_DIGITS = 76
"""The most digits of Arrow's decimals."""
INTERVAL = struct.Struct("<3I")
"""Months, days and milliseconds."""
_MAX_PLAIN_SCALE = 1000


def file_blocks(tables: Iterable[pa.Table], context: ReadContext) -> Blocks:
    """A block for each table of a file, without the records that an earlier read gave."""
    count = 0
    for whole in tables:
        table = whole.slice(max(0, context.start.count - count))
        count += whole.num_rows
        if table.num_rows:
            groups = by_prefix(ArrowRecords(table, range(1, table.num_rows + 1)), context)
            yield RecordBlock.counted(groups, count - table.num_rows, count)


def body_block(records: ArrowRecords, context: ReadContext) -> RecordBlock:
    """A body's only block. Without records it keeps its columns, for a named file's header."""
    if records.numbers:
        return RecordBlock(by_prefix(records, context))
    return RecordBlock({context.prefix(): _without_own_columns(records)})


def check_name_bytes(size: int, max_bytes: int) -> None:
    """Refuses a body whose column names come to `size` bytes once each record repeats them."""
    if size > (limit := _NAMES_FACTOR * max(max_bytes, 64 * MIB)):
        reason = f"the batch's rows times its column names are more than {limit} bytes"
        raise TooLargeError(f"{reason}; send fewer records at a time")


def by_prefix(records: ArrowRecords, context: ReadContext) -> dict[str, Records]:
    """Groups the records by prefix, in order. Rejects invalid rows, and drops `OWN_KEYS`."""
    prefix, rejects = context.prefix(), context.rejects
    if not records.numbers:
        return {}
    bare = _without_own_columns(records)
    errors = RowErrors(records.numbers)
    _find_invalid_values(bare, errors)
    own_prefixes, not_text = _prefix_columns(records.table)
    if context.prefix_ignored:
        if any(column.null_count < len(column) for column in own_prefixes + not_text):
            context.prefix_ignored.set()
        own_prefixes = not_text = []
    for column in not_text:
        for index in true_indexes(column.is_valid()):
            errors.add(index, _DOTTED_PREFIX, _NOT_TEXT)
    if not own_prefixes:
        bare = bare.take(errors.report(rejects))
        return {prefix: bare} if bare.numbers else {}
    prefixes = pc.coalesce(*own_prefixes, literal(prefix))
    if (good := errors.report(rejects)) is not None:
        bare, prefixes = bare.take(good), prefixes.take(good)
    return _grouped(bare, prefixes)


def _without_own_columns(records: ArrowRecords) -> ArrowRecords:
    own = OWN_KEYS.intersection(records.table.column_names)
    return replace(records, table=records.table.drop_columns(list(own)))


def _prefix_columns(table: pa.Table) -> tuple[list[pa.Array], list[pa.Array]]:
    """The columns that hold prefixes, by precedence, and those that should but are not text."""
    given, not_text = [], []
    if _DESTINATION in table.column_names:
        destination = as_array(table[_DESTINATION])
        if not pa.types.is_struct(destination.type):
            not_text.append(destination)
        elif destination.type.get_field_index("prefix") >= 0:
            given.append(pc.struct_field(destination, "prefix"))
    if _DOTTED_PREFIX in table.column_names:
        given.append(as_array(table[_DOTTED_PREFIX]))
    not_text += [column for column in given if not to_text.is_text(column.type)]
    return [column.cast(pa.string()) for column in given if to_text.is_text(column.type)], not_text


def _grouped(records: ArrowRecords, prefixes: pa.Array) -> dict[str, Records]:
    coded = prefixes.dictionary_encode()
    if len(coded.dictionary) > MAX_PREFIXES:
        first = pc.index(coded.indices, pa.scalar(MAX_PREFIXES, pa.int32())).as_py()
        raise too_many_prefixes(records.numbers[first])
    if len(coded.dictionary) > 1:
        expect_memory(working=2 * records.size + _SORTING_BYTES * len(prefixes))
        records = records.take(pc.sort_indices(coded.indices))  # a stable sort
    counts = coded.indices.value_counts().field("counts").to_pylist()
    groups = map(records.slice, accumulate(counts, initial=0), counts)
    return dict(zip(coded.dictionary.to_pylist(), groups, strict=True))


def _find_invalid_values(records: ArrowRecords, errors: RowErrors) -> None:
    """Finds the values that Arrow's validation accepts, but that readers of our files would not.

    One invalid JSON value or repeated map key makes DuckDB refuse a whole Parquet file, which may
    hold other batches too. Most other readers drop all but one of a key's values silently.
    """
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
    is_json = dtype in (pa.json_(), to_text.MIXED)
    return is_json or pa.types.is_map(dtype) or any(map(_needs_check, inner))


def _invalid(values: pa.Array) -> Iterator[tuple[int, str]]:
    """The index of each invalid value, and the reason."""
    dtype = values.type
    if not _needs_check(dtype):
        return
    if not dtype.num_fields:
        yield from to_text.unwritable_rows(join_texts(*to_text.json_parts(values)))
    elif pa.types.is_struct(dtype):
        for child in values.flatten():
            yield from _invalid(child)
    else:
        offsets, items = offsets_and_items(values)
        owners = pc.list_parent_indices(pa.ListArray.from_arrays(offsets, items))
        if pa.types.is_map(dtype):
            yield from ((n, to_text.REPEATED_KEY) for n in _repeated_keys(owners, items.field(0)))
        for index, reason in _invalid(items):
            yield owners[index].as_py(), reason


def _repeated_keys(owners: pa.Array, keys: pa.Array) -> list[int]:
    """The indexes of the maps that repeat a key. `owners` holds the index of each key's map."""
    codes = to_text.text_of(keys).dictionary_encode().indices
    count = pa.scalar(len(keys), pa.int64())
    pairs = pc.add(pc.multiply(owners, count), codes).sort()
    repeated = pairs[1:].filter(pc.equal(pairs[1:], pairs[:-1]))
    return list(pc.divide(repeated, count).unique().to_pylist())


def decimal_of(unscaled: bytes, scale: int) -> Decimal:
    """Builds the value from text, as Decimal's arithmetic would round to 28 digits."""
    return Decimal(f"{int.from_bytes(unscaled, signed=True)}E{-scale}")


def decimal_text(unscaled: bytes, scale: int) -> str:
    """A JSON number with every digit. An extreme scale is written as an exponent."""
    return format(decimal_of(unscaled, scale), "f" if abs(scale) <= _MAX_PLAIN_SCALE else "E")


def interval_text(data: bytes) -> str:
    """An ISO 8601 duration. Months and days stay apart from seconds, as their lengths vary."""
    months, days, millis = INTERVAL.unpack(data)
    return f"P{months}M{days}DT{millis // 1000}.{millis % 1000:03}S"
