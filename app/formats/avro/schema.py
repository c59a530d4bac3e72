"""The Avro schema of an Arrow type."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import pyarrow as pa
from pyarrow import types

from ...records.avro import NAME_IN_DOC, avro_names

_UNITS = {"ms": "millis", "us": "micros", "ns": "nanos"}
_PRIMITIVES: dict[pa.DataType, Any] = {
    pa.bool_(): "boolean",
    **dict.fromkeys((pa.int8(), pa.int16(), pa.int32(), pa.uint8(), pa.uint16()), "int"),
    **dict.fromkeys((pa.int64(), pa.uint32()), "long"),
    pa.float32(): "float",
    pa.float64(): "double",
    pa.string(): "string",
    pa.date32(): {"type": "int", "logicalType": "date"},
    pa.time32("ms"): {"type": "int", "logicalType": "time-millis"},
    pa.time64("us"): {"type": "long", "logicalType": "time-micros"},
}


def schema_of(kind: pa.StructType) -> dict[str, Any]:
    return _record(kind, count(1))


def is_avro_map(kind: pa.DataType) -> bool:
    """Avro's maps have string keys. Any other is a list of records with a key and a value."""
    return bool(types.is_map(kind) and kind.key_type == pa.string())


def _record(kind: pa.StructType, numbers: Iterator[int]) -> dict[str, Any]:
    number = next(numbers)
    fields = []
    for field, name in zip(kind, avro_names(kind.names), strict=True):
        entry = {"name": name, "type": _field_type(field, numbers)}
        if field.nullable:
            entry["default"] = None
        if name != field.name:
            entry |= {"doc": field.name, NAME_IN_DOC: True}
        fields.append(entry)
    return {"type": "record", "name": f"Record{number if number > 1 else ''}", "fields": fields}


def _field_type(field: pa.Field, numbers: Iterator[int]) -> Any:
    schema = _type(field.type, numbers)
    return ["null", schema] if field.nullable else schema


def _type(kind: pa.DataType, numbers: Iterator[int]) -> Any:
    if types.is_struct(kind):
        return _record(kind, numbers)
    if is_avro_map(kind):
        return {"type": "map", "values": _field_type(kind.item_field, numbers)}
    if kind.num_fields:
        return {"type": "array", "items": _field_type(kind.field(0), numbers)}
    if types.is_timestamp(kind):
        name = f"{'' if kind.tz else 'local-'}timestamp-{_UNITS[kind.unit]}"
        return {"type": "long", "logicalType": name}
    if types.is_decimal(kind):
        digits = {"precision": kind.precision, "scale": kind.scale}
        return {"type": "bytes", "logicalType": "decimal", **digits}
    if isinstance(kind, pa.BaseExtensionType):
        return {"type": "string", "logicalType": "uuid"} if kind == pa.uuid() else "string"
    return (
        "bytes" if types.is_binary(kind) or types.is_fixed_size_binary(kind) else _PRIMITIVES[kind]
    )
