"""The Avro schema of an Arrow type, with legal names for fields whose own names Avro forbids."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

import pyarrow as pa
from pyarrow import types

from ...records.arrow.to_text import is_bytes
from ...records.avro import NAME_IN_DOC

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
_ILLEGAL = re.compile(r"[^A-Za-z0-9_]")
_NEEDS_ESCAPE = re.compile(r"^[0-9]|[^A-Za-z0-9_]")
_LEGAL = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_ASCII_WORD = re.compile(r"[A-Za-z0-9]")
_NOT_LATIN = re.compile(r"[^\W\x00-\u024f\u1e00-\u1eff]")
"""A letter or digit of another script."""


def schema_of(dtype: pa.StructType) -> dict[str, Any]:
    return _record(dtype, count(1))


def is_avro_map(dtype: pa.DataType) -> bool:
    """Avro's maps have string keys. Any other is a list of records with a key and a value."""
    return bool(types.is_map(dtype) and dtype.key_type == pa.string())


def _record(dtype: pa.StructType, counter: Iterator[int]) -> dict[str, Any]:
    number = next(counter)
    fields = []
    for field, name in zip(dtype, avro_names(dtype.names), strict=True):
        entry = {"name": name, "type": _field_type(field, counter)}
        if field.nullable:
            entry["default"] = None
        if name != field.name:
            entry |= {"doc": field.name, NAME_IN_DOC: True}
        fields.append(entry)
    return {"type": "record", "name": f"Record{number if number > 1 else ''}", "fields": fields}


def _field_type(field: pa.Field, counter: Iterator[int]) -> Any:
    schema = _type(field.type, counter)
    return ["null", schema] if field.nullable else schema


def _type(dtype: pa.DataType, counter: Iterator[int]) -> Any:
    if types.is_struct(dtype):
        return _record(dtype, counter)
    if is_avro_map(dtype):
        return {"type": "map", "values": _field_type(dtype.item_field, counter)}
    if dtype.num_fields:
        return {"type": "array", "items": _field_type(dtype.field(0), counter)}
    if types.is_timestamp(dtype):
        name = f"{'' if dtype.tz else 'local-'}timestamp-{_UNITS[dtype.unit]}"
        return {"type": "long", "logicalType": name}
    if types.is_decimal(dtype):
        digits = {"precision": dtype.precision, "scale": dtype.scale}
        return {"type": "bytes", "logicalType": "decimal", **digits}
    if isinstance(dtype, pa.BaseExtensionType):
        return {"type": "string", "logicalType": "uuid"} if dtype == pa.uuid() else "string"
    return "bytes" if is_bytes(dtype) else _PRIMITIVES[dtype]


def avro_name(name: str) -> str:
    """Replaces forbidden characters by `_`, or by escapes if no readable name would remain."""
    if _LEGAL.fullmatch(name):
        return name
    if _NOT_LATIN.search(name) or not _ASCII_WORD.search(name):
        return _escaped(name)
    replaced = _ILLEGAL.sub("_", name)
    return replaced if _LEGAL.fullmatch(replaced) else "_" + replaced


def avro_names(names: list[str]) -> list[str]:
    """Names one record's fields. If replaced names collide, ignoring case, they are escaped."""
    result = {name: avro_name(name) for name in names}
    counts, taken = Counter(map(str.lower, result.values())), set(result.values())
    for name in sorted(names):
        if result[name] != name and counts[result[name].lower()] > 1:
            escaped = _escaped(name)
            while escaped in taken:  # only if another field is spelled like an escape
                escaped += "_"
            result[name] = escaped
            taken.add(escaped)
    return [result[name] for name in names]


def _escaped(name: str) -> str:
    """Writes each forbidden character as its code point: `é` becomes `_u00E9`."""

    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"_u{code:04X}" if code <= 0xFFFF else f"_U{code:08X}"

    return _NEEDS_ESCAPE.sub(escape, name) or "_"
