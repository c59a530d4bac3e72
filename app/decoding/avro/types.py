"""Avro's types, each of which turns a column of raw values into Arrow or into JSON.

fastavro loses information: a month of a duration becomes 30 days, a decimal is rounded, a repeated
map key is dropped, and a union's branch is forgotten. So it reads by `raw_schema`, which has the
same binary encoding as the file's schema, but no logical types, no maps and a record around each
branch of a union.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import Any

import msgspec
import pyarrow as pa

from ...errors import InvalidRecordError
from ...records.arrow.kernels import join_texts
from ...records.arrow.to_text import MIXED, REPEATED_KEY_MARKER, json_parts


class AvroType(ABC):
    """Converts a column of raw values, in which None is null, to Arrow or to JSON."""

    raw_schema: Any
    dtype: pa.DataType = MIXED
    convert: Callable[[Any], Any] | None = None
    """Changes a raw value that Arrow cannot take as it is."""
    field_names: frozenset[str] | None = None
    """Only a record has them."""

    def array(self, values: list[Any]) -> pa.Array:
        pairs = zip(values, self.json(values), strict=True)
        texts = [None if value is None else text for value, text in pairs]
        return MIXED.wrap_array(pa.array(texts, pa.string()))

    def json(self, values: list[Any]) -> list[str]:
        present = [value for value in values if value is not None]
        texts = iter(self._json(present) if present else ())
        return ["null" if value is None else next(texts) for value in values]

    @abstractmethod
    def _json(self, values: list[Any]) -> list[str]:
        """The JSON of at least one value, of which none is null."""


@dataclass
class Scalar(AvroType):
    """A primitive, enum or fixed type, or a union that one Arrow type holds."""

    raw_schema: Any
    dtype: pa.DataType
    convert: Callable[[Any], Any] | None = None

    def array(self, values: list[Any]) -> pa.Array:
        try:
            if convert := self.convert:
                values = [None if value is None else convert(value) for value in values]
            array = pa.array(values, self.dtype)
            array.validate(full=True)
        except (ValueError, ArithmeticError, EOFError):
            name = "a decimal" if self.dtype == MIXED else self.dtype
            raise InvalidRecordError(f"holds a value that is out of range for {name}") from None
        return array

    def _json(self, values: list[Any]) -> list[str]:
        return list(join_texts(*json_parts(self.array(values))).to_pylist())


class Array(AvroType):
    """An array, which becomes an Arrow list."""

    def __init__(self, item: AvroType) -> None:
        self.raw_schema = {"type": "array", "items": item.raw_schema}
        self.dtype, self._item = pa.list_(item.dtype), item

    def array(self, values: list[Any]) -> pa.Array:
        items = self._item.array(_flatten(values))
        return pa.ListArray.from_arrays(_offsets(values), items, mask=_nulls(values))

    def _json(self, values: list[Any]) -> list[str]:
        items = iter(self._item.json(_flatten(values)))
        return [f"[{','.join(islice(items, len(value)))}]" for value in values]


class Map(AvroType):
    """A map, which is read as an array of entries so that a repeated key can be seen."""

    def __init__(self, raw_name: str, item: AvroType) -> None:
        entry = _raw_record(raw_name, {"key": "string", "value": item.raw_schema})
        self.raw_schema = {"type": "array", "items": entry}
        self.dtype, self._item = pa.map_(pa.string(), item.dtype), item

    def array(self, values: list[Any]) -> pa.Array:
        entries = _flatten(values)
        keys = pa.array([entry["key"] for entry in entries], pa.string())
        items = self._item.array([entry["value"] for entry in entries])
        return pa.MapArray.from_arrays(_offsets(values), keys, items, mask=_nulls(values))

    def _json(self, values: list[Any]) -> list[str]:
        items = iter(self._item.json([entry["value"] for entry in _flatten(values)]))
        return [_object([(entry["key"], next(items)) for entry in value]) for value in values]


class Record(AvroType):
    """A record. Until `define` is called its type is MIXED, which a recursive field keeps."""

    def __init__(self, raw_name: str, field_names: frozenset[str]) -> None:
        self.raw_schema, self.field_names = raw_name, field_names

    def define(self, fields: Sequence[tuple[str, AvroType]]) -> None:
        self._fields = fields
        schemas = {f"f{index}": field.raw_schema for index, (_, field) in enumerate(fields)}
        self.raw_schema, self._keys = _raw_record(self.raw_schema, schemas), list(schemas)
        self.dtype = pa.struct([(name, field.dtype) for name, field in fields])

    def array(self, values: list[Any]) -> pa.Array:
        if not self._fields:
            return pa.array(values, self.dtype)
        children = []
        for key, (name, field) in zip(self._keys, self._fields, strict=True):
            try:
                children.append(field.array([row and row[key] for row in values]))
            except InvalidRecordError as error:
                error.field = name
                raise
        return pa.StructArray.from_arrays(children, type=self.dtype, mask=_nulls(values))

    def _json(self, values: list[Any]) -> list[str]:
        columns = [
            (name, field.json([row[key] for row in values]))
            for key, (name, field) in zip(self._keys, self._fields, strict=True)
        ]
        return [_object([(name, texts[n]) for name, texts in columns]) for n in range(len(values))]


class Alias(AvroType):
    """Another type under a raw schema of its own: a reference by name, or a union with null."""

    def __init__(self, raw_schema: Any, target: AvroType) -> None:
        self.raw_schema, self.dtype, self.target = raw_schema, target.dtype, target
        self.convert, self.field_names = target.convert, target.field_names

    def array(self, values: list[Any]) -> pa.Array:
        is_recursive = self.dtype != self.target.dtype
        return super().array(values) if is_recursive else self.target.array(values)

    def _json(self, values: list[Any]) -> list[str]:
        return self.target.json(values)


class Union(AvroType):
    """Branches that no one type holds. A value is read as a record whose field names its branch."""

    def __init__(self, raw_name: str, branches: Sequence[AvroType], labels: Sequence[str]) -> None:
        """The values of a branch with a label are written as `{label: value}`."""
        self._branches = {
            f"b{n}": pair for n, pair in enumerate(zip(branches, labels, strict=True))
        }
        self.raw_schema = [
            "null"
            if branch.dtype == pa.null()
            else _raw_record(raw_name + key, {key: branch.raw_schema})
            for key, (branch, _) in self._branches.items()
        ]

    def _json(self, values: list[Any]) -> list[str]:
        keys = [next(iter(value)) for value in values]
        grouped: dict[str, list[Any]] = {}
        for key, value in zip(keys, values, strict=True):
            grouped.setdefault(key, []).append(value[key])
        texts = {}
        for key, group in grouped.items():
            branch, label = self._branches[key]
            texts[key] = iter([_object([(label, t)]) if label else t for t in branch.json(group)])
        return [next(texts[key]) for key in keys]


def _raw_record(name: str, fields: dict[str, Any]) -> dict[str, Any]:
    listed = [{"name": key, "type": schema} for key, schema in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


def _object(members: list[tuple[str, str]]) -> str:
    if len(dict(members)) < len(members):
        return REPEATED_KEY_MARKER
    texts = (f"{msgspec.json.encode(name).decode()}:{text}" for name, text in members)
    return f"{{{','.join(texts)}}}"


def _flatten(lists: list[Any]) -> list[Any]:
    return list(chain.from_iterable(filter(None, lists)))


def _offsets(lists: list[Any]) -> pa.Array:
    return pa.array([0, *accumulate(len(items or ()) for items in lists)], pa.int32())


def _nulls(values: list[Any]) -> pa.Array | None:
    return pa.array([value is None for value in values], pa.bool_()) if None in values else None
