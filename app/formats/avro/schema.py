"""The Avro schema of an Arrow type."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import count
from typing import Any

import pyarrow as pa
from pyarrow import types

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
_ESCAPED = re.compile(r"^[0-9]|[^A-Za-z0-9_]")
_LEGAL = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_ASCII_WORD = re.compile(r"[A-Za-z0-9]")
_NOT_LATIN = re.compile(r"[^\W\x00-\u024f\u1e00-\u1eff]")
"""A letter or digit of another script."""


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


def avro_name(name: str) -> str:
    """Underscores stand for punctuation and accented letters, unless the meaning would be lost."""
    if _LEGAL.fullmatch(name):
        return name
    if _NOT_LATIN.search(name) or not _ASCII_WORD.search(name):
        return _escaped(name)
    plain = _ILLEGAL.sub("_", name)
    return plain if _LEGAL.fullmatch(plain) else "_" + plain


def avro_names(names: list[str]) -> list[str]:
    """For the fields of one record. Of names that collide in any case, illegal ones are escaped."""
    usual = {name: avro_name(name) for name in names}
    counts, taken = Counter(map(str.lower, usual.values())), set(usual.values())
    for name in sorted(names):
        if usual[name] != name and counts[usual[name].lower()] > 1:
            escaped = _escaped(name)
            while escaped in taken:  # only if another field is spelled like an escape
                escaped += "_"
            usual[name] = escaped
            taken.add(escaped)
    return [usual[name] for name in names]


def _escaped(name: str) -> str:
    """Writes each forbidden character as its code point, as Python does with a backslash."""

    def escape(found: re.Match[str]) -> str:
        code = ord(found[0])
        return f"_u{code:04X}" if code <= 0xFFFF else f"_U{code:08X}"

    return _ESCAPED.sub(escape, name) or "_"
