"""Converts batches to tables, and spreads the fixed cost of a table over several JSON batches.

Building a table costs about as much for one record as for a hundred. There are two ways to share
that cost, and neither changes any batch's result:

- Deferring. A batch of up to 32 KiB stays text until its file is encoded, and is then converted
  with its neighbours. It cannot be refused by then, so it must first pass the `SchemaCheck` of an
  earlier batch. For larger batches that check costs more than it saves.
- Coalescing. Batches over 8 KiB that are queued at the same time are parsed as one table, and each
  gets a slice of it. If one has an error, or their types differ, each is converted alone instead.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, chain, pairwise
from operator import attrgetter
from typing import Annotated, Any, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import UNSET, Meta, Raw

from ...config.columns import Column
from ...config.output import OutputSettings
from ...errors import ClientError, InvalidRecordError
from ...records.arrow.types import Path, type_info
from ...records.base import Lines, Records, Rejects, Rows
from ...records.json.records import JsonRecords
from ...records.json.to_table import EXACT_INTEGERS, count_objects, may_underflow, read_with_arrow
from ...records.limits import CELL_BYTES
from ...schema.quick_check import INT64, declared_struct, growth, struct_of
from ...units import KIB
from .base import TableFormat
from .chunks import Convert, DeferredChunk, TableChunk, TableSlice
from .schema import FileSchema

K = TypeVar("K")

_MAX_DEFERRED_BYTES = 32 * KIB
_MIN_COALESCED_BYTES = 8 * KIB  # smaller batches gain more by deferring, which gathers more of them
_MIN_TABLES_PER_FILE = 4  # a shared table is never split, so it may fill only a quarter of a file
_MAX_KNOWN_SCHEMAS = 8
_MAX_DEFERRED_COLUMNS = 400  # a `SchemaCheck` for more takes too long to build
_MAX_DEFERRED_BRACKETS = 500  # however deeply these nest, they cannot overflow a thread's stack
_MAX_CELLS_PER_BYTE = 4  # a sparser batch is converted at once, where its memory is checked
_MEMORY_PER_VALUE, _MAX_FILE_BYTES_PER_VALUE = 4, 64

_WITHIN_DOUBLES = Meta(gt=-EXACT_INTEGERS, lt=EXACT_INTEGERS)
_EMPTY_OBJECT = msgspec.defstruct("Empty", [], forbid_unknown_fields=True)
_INFERRED: dict[pa.DataType, Any] = {
    pa.null(): None,
    pa.bool_(): bool,
    pa.string(): str | _EMPTY_OBJECT,
    pa.int64(): Annotated[int, _WITHIN_DOUBLES],
    pa.float64(): Annotated[float, _WITHIN_DOUBLES],
}

_write_lines = msgspec.json.Encoder().encode_lines


class SchemaCheck:
    """Checks quickly that JSON records fit known columns, by decoding them as the struct `record`.

    It may fail for records that would fit. It never passes one that conversion would refuse or
    would need a wider type for. It restates the rules of `read_reference` and `apply_schema`, and
    property tests compare it with them. Building one raises ValueError if a name needs escapes.
    """

    def __init__(self, record: type, checks: Sequence[Callable[[list[Any]], None]] = ()) -> None:
        """Each of `checks` raises ValueError for records that do not fit."""
        self._read: Callable[[bytes], list[Any]] = msgspec.json.Decoder(record).decode_lines
        self._checks = checks

    def accepts(self, lines: bytes) -> bool:
        try:
            records = self._read(lines)
            for check in self._checks:
                check(records)
        except (ValueError, RecursionError):
            return False
        # Decoding drops a repeated key, so the re-encoded records would have fewer quotes.
        quotes = lines.count(b'"') + (lines.count(b"\\u0022") if b"\\" in lines else 0)
        return quotes == _write_lines(records).count(b'"')


class TableConverter:
    """Chooses how a destination's batches become tables. Thread-safe."""

    def __init__(self, settings: OutputSettings, table: TableFormat, convert: Convert) -> None:
        """`convert` is the plain way: it applies the declared columns, and builds a table."""
        self._settings = settings
        self._format = table
        self._convert = convert
        self._known: list[_KnownSchema] = []
        # With `columnNames: sql`, two names that are each allowed may be refused together.
        any_names = settings.column_names == "any"
        self._can_defer = table.can_defer and (bool(settings.columns) or any_names)
        # Where columns are both checked and inferred, `_SameSchemaRecords.typed_rows` is bypassed.
        not_appended = settings.extra_fields != "append"
        self.can_coalesce = any_names if settings.columns is None else not_appended

    def convert(self, records: Records, rejects: Rejects) -> list[TableChunk] | list[DeferredChunk]:
        """Defers the records if it can, and otherwise converts them now."""
        is_small_json = isinstance(records, JsonRecords) and records.size <= _MAX_DEFERRED_BYTES
        if not (self._can_defer and is_small_json):
            return self._convert(records, rejects)
        data = b"".join(block.data for block in records.json_lines(rejects))
        lines = Lines(data, records.numbers)
        for known in self._known if self._format.takes_unchecked(data) else ():
            if deferred := known.defer(lines, self._convert):
                return [deferred]
        chunks = self._convert(records, rejects)
        for chunk in chunks:
            self._remember(chunk.schema)
        return chunks

    def coalesce(self, groups: Mapping[K, Records]) -> dict[K, TableSlice]:
        """Converts groups bound for one file as one table. Any left out still need `convert`."""
        sharing = {
            key: records
            for key, records in groups.items()
            if isinstance(records, JsonRecords) and records.size > _MIN_COALESCED_BYTES
        }
        if len(sharing) < 2:
            return {}
        counts = [len(records.numbers) for records in sharing.values()]
        texts = [b"".join(block.data for block in records.blocks) for records in sharing.values()]
        if not (table := self._shared_table(Lines(b"".join(texts), range(1, sum(counts) + 1)))):
            return {}
        ranges = [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
        sizes = _apportion(table.size, list(map(len, texts)))
        objects = _apportion(table.schema.objects, counts)
        common, slices = table.schema, {}
        for key, rows, text, size, own in zip(sharing, ranges, texts, sizes, objects, strict=True):
            schema = common.with_rows(own, common.max_row_bytes, common.max_listed)
            lines = Lines(text, rows)
            slices[key] = TableSlice(table, rows, schema, size + len(text), lines, self._convert)
        return slices

    def _shared_table(self, lines: Lines) -> TableChunk | None:
        try:
            (table,) = self._convert(_SameSchemaRecords([lines]), Rejects())
        except ClientError as error:
            error.with_traceback(None)  # or a reference cycle would keep every body in memory
            return None
        is_sparse = table.schema.cells > lines.size  # as when unrelated batches pad each other
        fits = table.max_bytes <= self._format.row_capacity(table.schema) // _MIN_TABLES_PER_FILE
        return table if fits and not is_sparse and not table.schema.names.collisions else None

    def _remember(self, schema: FileSchema) -> None:
        """Adds a known schema, or widens one that has more than half of its columns in common."""
        others = self._known
        for known in others:
            merged = known.schema.merged(schema)
            if merged and 2 * len(known.schema.leaves & schema.leaves) > len(merged.leaves):
                if (merged.dtype, merged.integers) == (known.schema.dtype, known.schema.integers):
                    return
                schema, others = merged, [other for other in others if other is not known]
                break
        # A schema with both `userId` and `userid` would put a batch of each into one table.
        if 0 < len(schema.leaves) <= _MAX_DEFERRED_COLUMNS and not schema.names.collisions:
            with suppress(ValueError):  # no check can be built, so such batches are not deferred
                check, capacity = self._check_for(schema), self._format.row_capacity(schema)
                known = _KnownSchema(schema, check, capacity, self._settings.columns or ())
                self._known = [known, *others][:_MAX_KNOWN_SCHEMAS]

    def _check_for(self, schema: FileSchema) -> SchemaCheck:
        if columns := self._settings.columns:
            if schema.dtype.num_fields > len(columns):
                raise ValueError("some columns were appended")
            return SchemaCheck(*declared_struct(columns, self._format.fits))
        if self._settings.format == "csv":
            return SchemaCheck(struct_of(dict.fromkeys(schema.dtype.names, Raw)))
        paths = _paths_to_objects(schema.dtype, ())
        checks = [partial(_check_not_all_empty, path) for path in paths if path]
        return SchemaCheck(_as_msgspec(schema.dtype, (), schema.integers), checks)


class _KnownSchema:
    """The columns of earlier batches. A batch that fits them can be deferred."""

    def __init__(
        self, schema: FileSchema, check: SchemaCheck, capacity: int, columns: Sequence[Column]
    ) -> None:
        self.schema = schema.with_rows(0, 0, 0)
        self._check = check
        self._capacity = capacity
        self._copies, self._row_bytes = growth(columns)
        info = type_info(schema.dtype)
        self._fields = sum(info.value_counts.values())
        self._has_listed_objects = bool(info.listed_objects)

    def defer(self, lines: Lines, convert: Convert) -> DeferredChunk | None:
        data = lines.data
        if not self._check.accepts(data) or (self.schema.doubles and may_underflow(data)):
            return None
        objects = count_objects(data, in_lists=self._has_listed_objects)
        cells = objects * self._fields
        values = cells + data.count(b",")
        text_bytes = self._copies * lines.size + self._row_bytes * lines.count
        max_bytes = 2 * text_bytes + _MAX_FILE_BYTES_PER_VALUE * values
        if (
            max_bytes > self._capacity
            or cells > _MAX_CELLS_PER_BYTE * lines.size
            or objects + data.count(b"[") - lines.count > _MAX_DEFERRED_BRACKETS
        ):
            return None
        schema = self.schema.with_rows(objects, max_bytes, objects - lines.count)
        size = max(text_bytes + _MEMORY_PER_VALUE * values, CELL_BYTES * cells)
        shared_limit = self._capacity // _MIN_TABLES_PER_FILE
        return DeferredChunk(lines, lines.count, schema, size, convert, self._check, shared_limit)


class _SameSchemaRecords(JsonRecords):
    """The records of several batches, which are refused unless each keeps its own types.

    The reference reader is not used, as it would make text of a field whose type differs between
    batches. `{}` is refused, as a batch in which an object is always empty stores it as text.
    """

    def typed_rows(self, rejects: Rejects) -> Rows:
        texts = (pa.scalar(block.data, pa.binary()) for block in self.blocks)
        has_empty = any(pc.match_substring_regex(text, r"\{\s*\}").as_py() for text in texts)
        if has_empty or (rows := read_with_arrow(self.blocks, self.numbers)) is None:
            raise InvalidRecordError("the batches are not alike")
        return rows


def _apportion(total: int, weights: list[int]) -> list[int]:
    """Whole numbers in these proportions that add up to `total`."""
    ends = list(accumulate(weights, initial=0))
    return [total * end // ends[-1] - total * start // ends[-1] for start, end in pairwise(ends)]


def _paths_to_objects(dtype: pa.DataType, steps: Path) -> Iterator[Path]:
    """Each path has a struct attribute for each object on the way, and None for each list."""
    if pa.types.is_list(dtype):
        yield from _paths_to_objects(dtype.value_type, (*steps, None))
    elif pa.types.is_struct(dtype):
        yield steps
        for index, field in enumerate(dtype):
            yield from _paths_to_objects(field.type, (*steps, f"field{index}"))


def _check_not_all_empty(steps: Path, values: list[Any]) -> None:
    """Conversion turns a column of only empty objects into text, so they do not fit a struct."""
    for step in steps:
        inner = map(attrgetter(step), values) if step else chain.from_iterable(values)
        values = [value for value in inner if value is not None and value is not UNSET]
    if values and values.count(type(values[0])()) == len(values):
        raise ValueError


def _as_msgspec(dtype: pa.DataType, path: Path, large_integers: frozenset[Path]) -> Any:
    """The msgspec type that accepts only the JSON which would be stored as `dtype`."""

    def inner(field: pa.Field, step: str | None) -> Any:
        item_type = _as_msgspec(field.type, (*path, step), large_integers)
        return item_type and item_type | None

    if pa.types.is_struct(dtype):
        return struct_of({field.name: inner(field, field.name) for field in dtype})
    if pa.types.is_list(dtype):
        return list[inner(dtype.field(0), None)]  # type: ignore[misc]
    return INT64 if path in large_integers else _INFERRED[dtype]
