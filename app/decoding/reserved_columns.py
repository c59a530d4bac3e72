"""sftpost's own columns in a table: reading each row's prefix, and taking them out."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import OWN_KEYS
from ..errors import TooLargeError
from ..records.arrow.kernels import as_array, literal, true_indexes
from ..records.arrow.records import ArrowRecords, RowErrors
from ..records.arrow.to_text import is_text
from ..records.base import MAX_PREFIXES, Records
from ..records.growth import expect_memory
from .arrow.invalid_values import note_invalid_values
from .options import Options

_ROUTE, _DOTTED = "__destination", "__destination.prefix"
_SORTING_BYTES = 20


def by_prefix(records: ArrowRecords, options: Options) -> dict[str, Records]:
    """Groups the records, in order."""
    prefix, rejects = options.prefix, options.rejects
    if not records.numbers:
        return {}
    bare = _without_own_columns(records)
    found = RowErrors(records.numbers)
    note_invalid_values(bare, found)
    carried, unfit = _prefix_columns(records.table)
    if options.prefix_ignored:
        if any(column.null_count < len(column) for column in carried + unfit):
            options.prefix_ignored.set()
        carried = unfit = []
    for column in unfit:
        for index in true_indexes(column.is_valid()):
            found.add(index, _DOTTED, f"the prefix must be a string, in a column named {_DOTTED}")
    if not carried:
        bare = bare.take(found.report(rejects))
        return {prefix: bare} if bare.numbers else {}
    prefixes = pc.coalesce(*carried, literal(prefix))
    if (good := found.report(rejects)) is not None:
        bare, prefixes = bare.take(good), prefixes.take(good)
    return _grouped(bare, prefixes)


def by_prefix_or_empty(records: ArrowRecords, options: Options) -> dict[str, Records]:
    """As `by_prefix`, but a body without records keeps its columns, for a named file's header."""
    if records.numbers:
        return by_prefix(records, options)
    return {options.prefix: _without_own_columns(records)}


def _without_own_columns(records: ArrowRecords) -> ArrowRecords:
    own = OWN_KEYS.intersection(records.table.column_names)
    return replace(records, table=records.table.drop_columns(list(own)))


def _prefix_columns(table: pa.Table) -> tuple[list[pa.Array], list[pa.Array]]:
    """The columns that give prefixes, strongest first, and those that hold no text instead."""
    given, unfit = [], []
    if _ROUTE in table.column_names:
        route = as_array(table[_ROUTE])
        if not pa.types.is_struct(route.type):
            unfit.append(route)
        elif route.type.get_field_index("prefix") >= 0:
            given.append(pc.struct_field(route, "prefix"))
    if _DOTTED in table.column_names:
        given.append(as_array(table[_DOTTED]))
    unfit += [column for column in given if not is_text(column.type)]
    return [column.cast(pa.string()) for column in given if is_text(column.type)], unfit


def _grouped(records: ArrowRecords, prefixes: pa.Array) -> dict[str, Records]:
    coded = prefixes.dictionary_encode()
    if len(coded.dictionary) > MAX_PREFIXES:
        first = pc.index(coded.indices, pa.scalar(MAX_PREFIXES, pa.int32())).as_py()
        reason = f"the batch has more than {MAX_PREFIXES} prefixes; split it"
        raise TooLargeError(reason, record=records.numbers[first])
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
