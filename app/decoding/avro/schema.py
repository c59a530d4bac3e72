"""Parses the schema of an Avro file into the types that read its values."""

import io
import json
import re
from collections import Counter
from functools import partial
from itertools import count
from typing import Any

import fastavro
import pyarrow as pa

from ...errors import InvalidRecordError, MalformedError
from ...records.arrow.to_text import MIXED, is_bytes, is_text
from ...records.avro import NAME_IN_DOC
from ...records.limits import check_columns, count_leaves
from ..exact_text import INTERVAL, MAX_DECIMAL_PRECISION, decimal_of, decimal_text, interval_text
from .types import Alias, Array, AvroType, Map, Record, Scalar, Union

_PRIMITIVES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "string": pa.string(),
}
_SIMPLE = {**_PRIMITIVES, "fixed": pa.binary(), "enum": pa.string()}
_TIMES = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    **{
        ("long", f"{local}timestamp-{word}"): pa.timestamp(unit, None if local else "UTC")
        for local in ("", "local-")
        for word, unit in (("millis", "ms"), ("micros", "us"), ("nanos", "ns"))
    },
}
_WIDER = {
    pa.int64(): {pa.int32(), pa.int64()},
    pa.float64(): {pa.int32(), pa.float32(), pa.float64()},
    pa.string(): {pa.string()},
    pa.binary(): {pa.binary()},
}
"""The type of a union, and the branches whose every value it holds."""


def row_type(schema: bytes) -> AvroType:
    row = _Parser(first_format=_is_our_first_format(schema)).parse(json.loads(schema), "")
    if not pa.types.is_struct(row.dtype):
        raise MalformedError("the Avro file holds plain values or a union, not one type of record")
    return row


def _is_our_first_format(schema: bytes) -> bool:
    """Whether sftpost wrote this before it marked renamed fields with `NAME_IN_DOC`.

    It named the record `Record`, wrote no white space, and put `default` before `doc`. Apache's
    Java library puts `doc` first, and the Python libraries write spaces.
    """
    start = b'{"type":"record","name":"Record","fields":[{"name":'
    return schema.startswith(start) and b',"default":null,"doc":' in schema


def _was_renamed(original: str, name: str) -> bool:
    """Whether that format made `name` of `original`, with underscores and perhaps a number."""
    stem = re.sub(r"[^A-Za-z0-9_]", "_", original)
    is_legal = original.isascii() and original.isidentifier()
    return not is_legal and bool(re.fullmatch(rf"_?{stem}(_\d+)?", name))


class _Parser:
    """Parses one schema, and remembers its named types."""

    def __init__(self, *, first_format: bool) -> None:
        self._first_format = first_format
        self._named: dict[str, tuple[str, AvroType]] = {}
        """By full name, each named type's raw name and type."""
        self._raw_names = (f"T{number}" for number in count())

    def parse(self, schema: Any, namespace: str) -> AvroType:
        if isinstance(schema, list):
            return self._union(schema, namespace)
        if isinstance(schema, str):
            if schema in _PRIMITIVES:
                return Scalar(schema, _PRIMITIVES[schema])
            return Alias(*(self._named.get(f"{namespace}.{schema}") or self._named[schema]))
        match schema["type"]:
            case "array":
                return Array(self.parse(schema["items"], namespace))
            case "map":
                return Map(next(self._raw_names), self.parse(schema["values"], namespace))
            case "record" | "error" | "enum" | "fixed":
                return self._define(schema, namespace)
            case str(name) if name in _PRIMITIVES:
                return _scalar(schema, name)
        return self.parse(schema["type"], namespace)

    def _define(self, schema: dict[str, Any], namespace: str) -> AvroType:
        name, raw_name = schema["name"], next(self._raw_names)
        if "." not in name:
            name = f"{schema.get('namespace', namespace) or ''}.{name}".lstrip(".")
        if schema["type"] in _SIMPLE:
            raw = {key: schema[key] for key in ("type", "size") if key in schema}
            scalar = _scalar(schema, {**raw, "name": raw_name, "symbols": schema.get("symbols")})
            self._named[name] = raw_name, scalar
            return scalar
        record = Record(raw_name, frozenset(field["name"] for field in schema["fields"]))
        self._named[name] = raw_name, record
        record.define([self._field(field, name.rpartition(".")[0]) for field in schema["fields"]])
        check_columns(count_leaves(record.dtype))  # before reuse by name multiplies them
        return record

    def _field(self, field: dict[str, Any], namespace: str) -> tuple[str, AvroType]:
        name, doc = field["name"], field.get("doc")
        is_marked = field.get(NAME_IN_DOC) is True
        if isinstance(doc, str) and (is_marked or (self._first_format and _was_renamed(doc, name))):
            name = doc
        try:
            return name, self.parse(field["type"], namespace)
        except InvalidRecordError as error:
            error.field = name
            raise

    def _union(self, schemas: list[Any], namespace: str) -> AvroType:
        branches = [self.parse(schema, namespace) for schema in schemas]
        raw_schema = [branch.raw_schema for branch in branches]
        present = [branch for branch in branches if branch.dtype != pa.null()]
        if len(present) <= 1:
            return Alias(raw_schema, present[0] if present else Scalar("null", pa.null()))
        if not any(_resolved(branch).converts for branch in present):
            for dtype, narrower in _WIDER.items():
                if all(branch.dtype in narrower for branch in present):
                    return Scalar(raw_schema, dtype)
        return Union(next(self._raw_names), branches, _labels(branches, schemas))


def _resolved(avro_type: AvroType) -> AvroType:
    return avro_type.target if isinstance(avro_type, Alias) else avro_type


def _labels(branches: list[AvroType], schemas: list[Any]) -> list[str]:
    """Names the branches whose JSON could be taken for another branch's; "" for the others.

    Those are records with the same field names, and bytes (as base64) beside text.
    """
    shapes = [
        branch.field_names if isinstance(branch, Record) else None
        for branch in map(_resolved, branches)
    ]
    counts, has_text = Counter(shapes), any(is_text(branch.dtype) for branch in branches)
    labels = []
    for branch, shape, schema in zip(branches, shapes, schemas, strict=True):
        is_unclear = has_text and is_bytes(branch.dtype) if shape is None else counts[shape] > 1
        name = schema if isinstance(schema, str) else schema.get("name", schema["type"])
        labels.append(name.rpartition(".")[2] if is_unclear else "")
    return labels


def _scalar(schema: dict[str, Any], raw_schema: Any) -> Scalar:
    """As Avro demands, a logical type that is unknown or does not suit its type is ignored."""
    stored, logical, size = schema["type"], str(schema.get("logicalType")), schema.get("size")
    if logical == "decimal" and stored in ("bytes", "fixed"):
        return _decimal(raw_schema, schema.get("precision"), schema.get("scale", 0))
    if (stored, logical) == ("bytes", "big-decimal"):
        return Scalar(raw_schema, MIXED, _big_decimal_text)
    if (stored, logical, size) == ("fixed", "duration", INTERVAL.size):
        return Scalar(raw_schema, pa.string(), interval_text)
    if (stored, logical, size) == ("fixed", "uuid", 16):
        return Scalar(raw_schema, pa.uuid())
    return Scalar(raw_schema, _TIMES.get((stored, logical), _SIMPLE[stored]))


def _decimal(raw_schema: Any, precision: object, scale: object) -> Scalar:
    if not isinstance(precision, int) or not isinstance(scale, int):
        raise InvalidRecordError(
            "is an Avro decimal whose precision or scale is not a whole number"
        )
    if not (0 <= scale <= precision and 0 < precision <= MAX_DECIMAL_PRECISION):
        return Scalar(raw_schema, MIXED, partial(decimal_text, scale=scale))
    decimal = pa.decimal128 if precision <= 38 else pa.decimal256
    return Scalar(raw_schema, decimal(precision, scale), partial(decimal_of, scale=scale))


def _big_decimal_text(data: bytes) -> str:
    """Each value holds its digits as Avro bytes, and then its scale as an Avro int."""
    stream = io.BytesIO(data)
    parts: list[Any] = [fastavro.schemaless_reader(stream, part) for part in ("bytes", "int")]
    return decimal_text(*parts)
