"""Avro container files."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

import fastavro
import msgspec
import pyarrow as pa

from ..errors import MalformedError, SftpostError
from ..records.lines import BLOCK_BYTES
from .arrow_types import plain_schema
from .parts import Part, Reading
from .streams import as_file

_MOST_ROWS = 2**13
_TYPES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "fixed": pa.binary(),
    "string": pa.string(),
    "enum": pa.string(),
    "date": pa.date32(),
    "time-millis": pa.time32("ms"),
    "time-micros": pa.time64("us"),
    **{
        f"{local}timestamp-{word}": pa.timestamp(unit, None if local else "UTC")
        for local in ("", "local-")
        for word, unit in (("millis", "ms"), ("micros", "us"), ("nanos", "ns"))
    },
}


class _Shape(NamedTuple):
    kind: pa.DataType
    change: Callable[[Any], Any] | None = None
    """What fastavro's value needs before Arrow takes it."""

    def apply(self, value: Any) -> Any:
        return value if value is None or self.change is None else self.change(value)


_AS_TEXT = _Shape(pa.string(), lambda v: v if isinstance(v, str) else msgspec.json.encode(v))
"""For what has no Arrow type: a union of several types, or a record that holds itself."""


def read(chunks: Iterable[bytes], reading: Reading) -> Iterator[Part]:
    return reading.table_parts(_tables(as_file(chunks)))


def _tables(file: IO[bytes]) -> Iterator[pa.Table]:
    try:
        reader = fastavro.reader(file)
        shape = _shape(reader.writer_schema, {})
        if not pa.types.is_struct(shape.kind):
            raise MalformedError("the Avro file holds plain values, not records")
        plain_schema(pa.schema(shape.kind))
        rows = 64
        while values := [shape.apply(value) for value in islice(reader, rows)]:
            table = pa.Table.from_struct_array(pa.array(values, shape.kind))
            rows = max(1, min(_MOST_ROWS, BLOCK_BYTES * len(values) // max(1, table.nbytes)))
            yield table
    except SftpostError:
        raise
    except Exception as error:  # noqa: BLE001 - fastavro has no error of its own for damage
        reason = f"it is cut off, damaged or of another format ({type(error).__name__})"
        raise MalformedError(f"the file is not valid Avro: {reason}") from None


def _shape(schema: Any, named: dict[str, _Shape]) -> _Shape:
    if isinstance(schema, list):
        shapes = [_shape(member, named) for member in schema if member != "null"]
        return shapes[0] if len(shapes) == 1 else _AS_TEXT
    if isinstance(schema, str):
        return _Shape(_TYPES[schema]) if schema in _TYPES else named.get(schema, _AS_TEXT)
    shape = _defined(schema, named)
    if "name" in schema:
        named[schema["name"]] = shape
    return shape


def _defined(schema: dict[str, Any], named: dict[str, _Shape]) -> _Shape:
    logical = schema.get("logicalType")
    if logical == "decimal":
        decimal = pa.decimal128 if schema["precision"] <= 38 else pa.decimal256
        return _Shape(decimal(schema["precision"], schema.get("scale", 0)))
    if logical == "uuid" and schema["type"] == "string":
        return _Shape(pa.string(), str)
    if logical in _TYPES:
        return _Shape(_TYPES[logical])
    if schema["type"] == "array":
        item = _shape(schema["items"], named)
        return _Shape(pa.list_(item.kind), item.change and (lambda v: list(map(item.apply, v))))
    if schema["type"] == "map":
        item = _shape(schema["values"], named)
        kind = pa.map_(pa.string(), item.kind)
        return _Shape(kind, lambda v: [(key, item.apply(value)) for key, value in v.items()])
    if schema["type"] == "record":
        return _record(schema["fields"], named)
    return _shape(schema["type"], named)


def _record(fields: list[dict[str, Any]], named: dict[str, _Shape]) -> _Shape:
    shapes = {field["name"]: _shape(field["type"], named) for field in fields}
    names = list(map(_first_name, fields))
    kind = pa.struct(zip(names, (shape.kind for shape in shapes.values()), strict=True))
    if names == list(shapes) and not any(shape.change for shape in shapes.values()):
        return _Shape(kind)
    return _Shape(kind, lambda v: tuple(shape.apply(v[name]) for name, shape in shapes.items()))


def _first_name(field: dict[str, Any]) -> str:
    """A name that Avro forbids was written with underscores, and kept in `doc`."""
    doc = field.get("doc")
    if isinstance(doc, str) and not (doc.isascii() and doc.isidentifier()):
        stem = re.sub(r"[^A-Za-z0-9_]", "_", doc)
        if re.fullmatch(rf"_?{stem}(_\d+)?", field["name"]):
            return doc
    return str(field["name"])
