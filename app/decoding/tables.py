"""Turns the tables of CSV, Arrow, Parquet and Avro into blocks of records, grouped by prefix."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import OWN_KEYS
from ..errors import TooLargeError
from ..records.arrow.kernels import as_array, literal, true_indexes
from ..records.arrow.records import ArrowRecords, RowErrors
from ..records.arrow.to_text import is_text
from ..records.base import MAX_PREFIXES, Records
from ..records.limits import expect_memory
from ..units import MIB
from .arrow.invalid_values import find_invalid_values
from .base import ReadContext, RecordBlock, too_many_prefixes

_DESTINATION, _DOTTED_PREFIX = "__destination", "__destination.prefix"
_NOT_TEXT = f"the prefix must be a string, in a column named {_DOTTED_PREFIX}"
_SORTING_BYTES = 20
"""What sorting by prefix takes for each row."""
_NAMES_FACTOR = 8
"""The names, repeated in every record, may come to this many times `maxBodyBytes`."""


def file_blocks(tables: Iterable[pa.Table], context: ReadContext) -> Iterator[RecordBlock]:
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
        raise TooLargeError(
            f"the batch's rows times its column names are more than {limit} bytes; "
            "send fewer records at a time"
        )


def by_prefix(records: ArrowRecords, context: ReadContext) -> dict[str, Records]:
    """Groups the records by prefix, in order. Rejects invalid rows, and drops `OWN_KEYS`."""
    prefix, rejects = context.prefix(), context.rejects
    if not records.numbers:
        return {}
    bare = _without_own_columns(records)
    errors = RowErrors(records.numbers)
    find_invalid_values(bare, errors)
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
    not_text += [column for column in given if not is_text(column.type)]
    return [column.cast(pa.string()) for column in given if is_text(column.type)], not_text


def _grouped(records: ArrowRecords, prefixes: pa.Array) -> dict[str, Records]:
    coded = prefixes.dictionary_encode()
    if len(coded.dictionary) > MAX_PREFIXES:
        first = pc.index(coded.indices, pa.scalar(MAX_PREFIXES, pa.int32())).as_py()
        raise too_many_prefixes(records.numbers[first])
    if len(coded.dictionary) > 1:
        expect_memory(working=2 * records.size + _SORTING_BYTES * len(prefixes))
        records = records.take(pc.sort_indices(coded.indices))  # a stable sort
    counts = coded.indices.value_counts().field("counts").to_pylist()
    groups: dict[str, Records] = {}
    start = 0
    for prefix, count in zip(coded.dictionary.to_pylist(), counts, strict=True):
        groups[prefix] = records.slice(start, count)
        start += count
    return groups
