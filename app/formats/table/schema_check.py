"""Checks quickly that JSON records fit known columns, without building a table.

The check may fail for records that would fit. It never passes one that conversion would refuse or
would need a wider type for. It restates the rules of `to_table_reference` and `apply_schema`, and
property tests compare it with them. Building a check raises ValueError if a name needs escapes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from typing import Annotated, Any

import msgspec
import pyarrow as pa
from msgspec import UNSET, Meta, Raw

from ...config.columns import Column
from ...records.arrow.type_info import Path
from ...records.json.split_fields import record_struct
from ...records.json.to_table_reference import EXACT_INTEGERS
from ...schema.parse import column_type
from .schema import FileSchema

_INT64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_WITHIN_DOUBLES = Meta(gt=-EXACT_INTEGERS, lt=EXACT_INTEGERS)
_EMPTY_OBJECT = msgspec.defstruct("Empty", [], forbid_unknown_fields=True)
_INFERRED: dict[pa.DataType, Any] = {
    pa.null(): None,
    pa.bool_(): bool,
    pa.string(): str | _EMPTY_OBJECT,
    pa.int64(): Annotated[int, _WITHIN_DOUBLES],
    pa.float64(): Annotated[float, _WITHIN_DOUBLES],
}

_read_string = msgspec.json.Decoder(str).decode
_write_lines = msgspec.json.Encoder().encode_lines


class SchemaCheck:
    """Decodes records as the msgspec struct `record`, and runs further `checks` on them."""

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


def for_inferred_types(schema: FileSchema) -> SchemaCheck:
    paths = _paths_to_objects(schema.dtype, ())
    checks = [partial(_check_not_all_empty, path) for path in paths if path]
    return SchemaCheck(_type_of(schema.dtype, (), schema.integers), checks)


def for_names(names: Iterable[str]) -> SchemaCheck:
    return SchemaCheck(_record(dict.fromkeys(names, Raw)))


def for_declared_columns(columns: Sequence[Column]) -> SchemaCheck:
    types, checks = {}, []
    for index, column in enumerate(columns):
        string = Annotated[str, Meta(max_length=column.max_length)]
        dtype: Any = {"string": string, "int64": _INT64, "bool": bool}.get(column.type)
        if dtype is None:
            checks.append(partial(_check_texts, column, f"field{index}"))
        types[column.name] = Raw if dtype is None else dtype if column.required else dtype | None
    required = [column.name for column in columns if column.required]
    return SchemaCheck(_record(types, required), checks)


def _check_texts(column: Column, field: str, records: list[Any]) -> None:
    normalise = column_type(column).normalise
    for record in records:
        text = b"null" if (value := getattr(record, field)) is UNSET else bytes(value)
        if text == b"null":
            if column.required:
                raise ValueError
        elif column.max_length and len(text) > column.max_length:
            raise ValueError
        elif column.type != "json":
            normalise(_read_string(text) if text.startswith(b'"') else text.decode())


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


def _type_of(dtype: pa.DataType, path: Path, large_integers: frozenset[Path]) -> Any:
    def inner(field: pa.Field, step: str | None) -> Any:
        item_type = _type_of(field.type, (*path, step), large_integers)
        return item_type and item_type | None

    if pa.types.is_struct(dtype):
        return _record({field.name: inner(field, field.name) for field in dtype})
    if pa.types.is_list(dtype):
        return list[inner(dtype.field(0), None)]  # type: ignore[misc]
    return _INT64 if path in large_integers else _INFERRED[dtype]


def _record(types: dict[str, Any], required: Iterable[str] = ()) -> type:
    defaults = dict.fromkeys(required, msgspec.NODEFAULT)
    return record_struct([(name, types[name], defaults.get(name, UNSET)) for name in types])
