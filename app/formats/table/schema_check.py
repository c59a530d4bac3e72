"""A quick proof that JSON records fit known columns, without building a table of them.

A mould may turn away records that would fit. It never takes one that would be refused, or that
would need a wider type than its own.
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
    def __init__(self, record: type, checks: Sequence[Callable[[list[Any]], None]] = ()) -> None:
        """Each of `checks` raises ValueError for records that do not fit."""
        self._read: Callable[[bytes], list[Any]] = msgspec.json.Decoder(record).decode_lines
        self._checks = checks

    def takes(self, lines: bytes) -> bool:
        try:
            records = self._read(lines)
            for check in self._checks:
                check(records)
        except (ValueError, RecursionError):
            return False
        # A repeated key loses its quotes on the way.
        quotes = lines.count(b'"') + (lines.count(b"\\u0022") if b"\\" in lines else 0)
        return quotes == _write_lines(records).count(b'"')


def inferred(layout: FileSchema) -> SchemaCheck:
    """Like the others, raises ValueError for a name that JSON must escape."""
    checks = [partial(_check_objects, way) for way in _ways_to_objects(layout.kind, ()) if way]
    return SchemaCheck(_type_of(layout.kind, (), layout.integers), checks)


def untyped(names: Iterable[str]) -> SchemaCheck:
    return SchemaCheck(_record(dict.fromkeys(names, Raw)))


def declared(columns: Sequence[Column]) -> SchemaCheck:
    types, checks = {}, []
    for index, column in enumerate(columns):
        string = Annotated[str, Meta(max_length=column.max_length)]
        kind: Any = {"string": string, "int64": _INT64, "bool": bool}.get(column.type)
        if kind is None:
            checks.append(partial(_check_texts, column, f"field{index}"))
        types[column.name] = Raw if kind is None else kind if column.required else kind | None
    return SchemaCheck(
        _record(types, {column.name for column in columns if column.required}), checks
    )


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


def _ways_to_objects(kind: pa.DataType, way: Path) -> Iterator[Path]:
    """A way has an attribute for each object, and None for each list."""
    if pa.types.is_list(kind):
        yield from _ways_to_objects(kind.value_type, (*way, None))
    elif pa.types.is_struct(kind):
        yield way
        for index, field in enumerate(kind):
            yield from _ways_to_objects(field.type, (*way, f"field{index}"))


def _check_objects(way: Path, values: list[Any]) -> None:
    """An object that is always empty would be text."""
    for step in way:
        inner = map(attrgetter(step), values) if step else chain.from_iterable(values)
        values = [value for value in inner if value is not None and value is not UNSET]
    if values and values.count(type(values[0])()) == len(values):
        raise ValueError


def _type_of(kind: pa.DataType, path: Path, large: frozenset[Path]) -> Any:
    def inner(field: pa.Field, step: str | None) -> Any:
        found = _type_of(field.type, (*path, step), large)
        return found and found | None

    if pa.types.is_struct(kind):
        return _record({field.name: inner(field, field.name) for field in kind})
    if pa.types.is_list(kind):
        return list[inner(kind.field(0), None)]  # type: ignore[misc]
    return _INT64 if path in large else _INFERRED[kind]


def _record(types: dict[str, Any], required: Iterable[str] = ()) -> type:
    names = {f"field{index}": name for index, name in enumerate(types)}
    fields = [
        (field, types[name], msgspec.NODEFAULT if name in required else UNSET)
        for field, name in names.items()
    ]
    return msgspec.defstruct(
        "Record", fields, rename=names, forbid_unknown_fields=True, kw_only=True, gc=False
    )
