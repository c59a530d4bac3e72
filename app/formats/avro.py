"""Avro object container files, compressed block by block inside the file.

Values are encoded a whole column at a time, in Arrow's kernels and outside the GIL. Each column
becomes `Parts`: binary arrays or constants, which are concatenated row by row, with nulls counting
as empty. A nullable value starts with its branch in `["null", type]`.
"""

import os
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import count
from typing import Any

import cramjam
import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ..compression.writing import GZIP_HEADER_BYTES, GZIP_TRAILER_BYTES, compressor_factory
from ..config.output import OutputSettings
from ..records.arrow.kernels import bytes_of
from ..records.arrow.to_text import is_bytes, text_of
from ..records.arrow.types import Path, offsets_and_items
from ..records.avro import NAME_IN_DOC, varint
from .table.base import TypedFormat
from .table.encoder import FilePlan

_CODECS = {"none": b"null", "gzip": b"deflate", "snappy": b"snappy", "zstd": b"zstandard"}
_FILE_OVERHEAD, _COLUMN_OVERHEAD, _LEVEL_OVERHEAD = 256, 72, 104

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
_NOT_LATIN = re.compile(r"[^\W\x00-\u024f\u1e00-\u1eff]")  # a letter or digit of another script

Parts = list[pa.Array | pa.Scalar]

_NULL, _PRESENT, _END = b"\x00", b"\x02", b"\x00"
_DIGIT_BITS = 14
"""Varints are encoded by table look-up, one 14-bit "digit" (two bytes of output) at a time."""
_CONTINUES = 1 << _DIGIT_BITS
_SKIP_NULLS = pc.JoinOptions("replace", "")

# Cached, as making a scalar or an array takes longer than a small kernel does.
_scalar = cache(pa.scalar)
_bytes = cache(partial(pa.scalar, type=pa.binary()))
_binary_array = cache(partial(pa.array, type=pa.binary()))


class Avro(TypedFormat):
    """The `avro` format."""

    extension = ".avro"
    substitutes = ((pa.uint64(), pa.decimal128(20, 0)), (pa.time64("ns"), pa.time64("us")))

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        super().__init__(limit)
        self._compression = settings.compression
        self._new_compressor = compressor_factory(settings.compression, settings.compression_level)

    def name_key(self, name: str) -> str:
        return _avro_name(name).lower()

    def overhead(self, leaves: frozenset[Path]) -> int:
        size = _FILE_OVERHEAD + _COLUMN_OVERHEAD * len(leaves)
        size += _LEVEL_OVERHEAD * sum(map(len, leaves))
        for names in _names_by_record(leaves).values():
            for name, written in zip(names, _avro_names(names), strict=True):
                size += len(written)
                if written != name:
                    size += len(msgspec.json.encode({"doc": name, NAME_IN_DOC: True}))
        return size

    def writer(self, dtype: pa.StructType, plan: FilePlan) -> "_AvroWriter":
        if plan.minimal:
            return _AvroWriter(dtype, "none", bytes)
        return _AvroWriter(dtype, self._compression, self._compressed)

    def _compressed(self, data: bytes) -> bytes:
        if self._compression == "snappy":
            return bytes(cramjam.snappy.compress_raw(data)) + zlib.crc32(data).to_bytes(4)
        stream = self._new_compressor()
        out = stream.compress(data) + stream.finish()
        return out[GZIP_HEADER_BYTES:-GZIP_TRAILER_BYTES] if self._compression == "gzip" else out


class _AvroWriter:
    def __init__(
        self, dtype: pa.StructType, compression: str, compress: Callable[[bytes], bytes]
    ) -> None:
        self._compress, self._sync = compress, os.urandom(16)
        schema = msgspec.json.encode(_record_schema(dtype, count(1)))
        metadata = (b"avro.schema", schema, b"avro.codec", _CODECS[compression])
        entries = [_long(len(entry)) + entry for entry in metadata]
        self._start = [b"".join([b"Obj\x01", _long(2), *entries, _long(0), self._sync])]

    def write(self, rows: pa.StructArray) -> list[bytes]:
        data = self._compress(bytes_of(_concat(_parts(rows, nullable=False))))
        start, self._start = self._start, []
        return [*start, _long(len(rows)) + _long(len(data)), data, self._sync]

    def finish(self) -> list[bytes]:
        return self._start


def _names_by_record(leaves: frozenset[Path]) -> dict[Path, list[str]]:
    records: dict[Path, list[str]] = {}
    for path in {leaf[: end + 1] for leaf in leaves for end in range(len(leaf))}:
        if (name := path[-1]) is not None:
            records.setdefault(path[:-1], []).append(name)
    return records


def _is_avro_map(dtype: pa.DataType) -> bool:
    """Avro's maps have string keys. Any other is a list of records with a key and a value."""
    return bool(types.is_map(dtype) and dtype.key_type == pa.string())


def _record_schema(dtype: pa.StructType, counter: Iterator[int]) -> dict[str, Any]:
    number = next(counter)
    fields = []
    for field, name in zip(dtype, _avro_names(dtype.names), strict=True):
        entry = {"name": name, "type": _field_schema(field, counter)}
        if field.nullable:
            entry["default"] = None
        if name != field.name:
            entry |= {"doc": field.name, NAME_IN_DOC: True}
        fields.append(entry)
    return {"type": "record", "name": f"Record{number if number > 1 else ''}", "fields": fields}


def _field_schema(field: pa.Field, counter: Iterator[int]) -> Any:
    schema = _type_schema(field.type, counter)
    return ["null", schema] if field.nullable else schema


def _type_schema(dtype: pa.DataType, counter: Iterator[int]) -> Any:
    if types.is_struct(dtype):
        return _record_schema(dtype, counter)
    if _is_avro_map(dtype):
        return {"type": "map", "values": _field_schema(dtype.item_field, counter)}
    if dtype.num_fields:
        return {"type": "array", "items": _field_schema(dtype.field(0), counter)}
    if types.is_timestamp(dtype):
        name = f"{'' if dtype.tz else 'local-'}timestamp-{_UNITS[dtype.unit]}"
        return {"type": "long", "logicalType": name}
    if types.is_decimal(dtype):
        digits = {"precision": dtype.precision, "scale": dtype.scale}
        return {"type": "bytes", "logicalType": "decimal", **digits}
    if isinstance(dtype, pa.BaseExtensionType):
        return {"type": "string", "logicalType": "uuid"} if dtype == pa.uuid() else "string"
    return "bytes" if is_bytes(dtype) else _PRIMITIVES[dtype]


def _avro_name(name: str) -> str:
    """Replaces forbidden characters by `_`, or by escapes if no readable name would remain."""
    if _LEGAL.fullmatch(name):
        return name
    if _NOT_LATIN.search(name) or not _ASCII_WORD.search(name):
        return _escaped_name(name)
    replaced = _ILLEGAL.sub("_", name)
    return replaced if _LEGAL.fullmatch(replaced) else "_" + replaced


def _avro_names(names: list[str]) -> list[str]:
    """Names one record's fields. If replaced names collide, ignoring case, they are escaped."""
    result = {name: _avro_name(name) for name in names}
    counts, taken = Counter(map(str.lower, result.values())), set(result.values())
    for name in sorted(names):
        if result[name] != name and counts[result[name].lower()] > 1:
            escaped = _escaped_name(name)
            while escaped in taken:  # only if another field is spelled like an escape
                escaped += "_"
            result[name] = escaped
            taken.add(escaped)
    return [result[name] for name in names]


def _escaped_name(name: str) -> str:
    """Writes each forbidden character as its code point: `é` becomes `_u00E9`."""

    def escape(match: re.Match[str]) -> str:
        code = ord(match[0])
        return f"_u{code:04X}" if code <= 0xFFFF else f"_U{code:08X}"

    return _NEEDS_ESCAPE.sub(escape, name) or "_"


def _long(number: int) -> bytes:
    """Encodes a non-negative integer as Avro's `long`."""
    return varint(2 * number)


def _parts(values: pa.Array, *, nullable: bool) -> Parts:
    dtype = values.type
    if isinstance(dtype, pa.BaseExtensionType):
        return _parts(text_of(values) if dtype == pa.uuid() else values.storage, nullable=nullable)
    if types.is_struct(dtype):
        return _record(values, nullable=nullable)
    if dtype.num_fields:
        return _list_or_map(values, nullable=nullable)
    if types.is_boolean(dtype):
        branch = _PRESENT * nullable
        return [_choice(values, branch + b"\x01", branch + b"\x00", _NULL * nullable)]
    if types.is_floating(dtype):
        return [*_branch(values, nullable=nullable), _raw_bytes(values)]
    if types.is_integer(dtype) or types.is_temporal(dtype):
        return _integers(values, nullable=nullable)
    data = pc.binary_reverse(_raw_bytes(values)) if types.is_decimal(dtype) else values
    data = data.view(pa.binary()) if types.is_string(dtype) else data.cast(pa.binary())
    return [*_counts(pc.binary_length(data), nullable=nullable), data]


def _record(values: pa.StructArray, *, nullable: bool) -> Parts:
    children = zip(values.type, values.flatten(), strict=True)
    parts = [part for field, child in children for part in _parts(child, nullable=field.nullable)]
    if values.null_count:
        parts = [pc.if_else(values.is_valid(), _concat(parts), _bytes(None))]
    return [*_branch(values, nullable=nullable), *parts]


def _list_or_map(values: pa.Array, *, nullable: bool) -> Parts:
    """A list or a map is a count and that many items, unless it is empty, and then a zero."""
    offsets, items = offsets_and_items(values)
    parts = _parts(items, nullable=not _is_avro_map(values.type) and values.type.field(0).nullable)
    contents = pc.binary_join(pa.ListArray.from_arrays(offsets, _concat(parts)), _bytes(b""))
    counts = pc.subtract(offsets[1:], offsets[:-1])
    end = _choice(pc.greater(counts, _scalar(0, pa.int32())), _END, b"", b"")
    if values.null_count:
        counts = pc.if_else(values.is_valid(), counts, _scalar(None, pa.int32()))
    return [*_counts(counts, nullable=nullable), contents, end]


def _integers(values: pa.Array, *, nullable: bool) -> Parts:
    if types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    if values.type != pa.int64():
        values = values.cast(pa.int64())
    # Arrow ignores a shift by 63.
    signs = pc.shift_right(pc.shift_right(values, _scalar(62, pa.int64())), _scalar(1, pa.int64()))
    zigzag = pc.bit_wise_xor(pc.add(values, values), signs)
    return _varints(zigzag.view(pa.uint64()), nullable=nullable)


def _counts(counts: pa.Array, *, nullable: bool) -> Parts:
    unsigned = counts.view(pa.uint32())
    return _varints(pc.add(unsigned, unsigned), nullable=nullable)


def _varints(numbers: pa.Array, *, nullable: bool) -> Parts:
    dtype = numbers.type
    largest = pc.max(numbers).as_py() or 0
    table = _first_digits(_PRESENT * nullable)
    parts: Parts = []
    while True:
        digits = numbers
        if largest >= _CONTINUES:
            # The low digit plus `_CONTINUES`, or the number itself if it has only one digit.
            low = pc.bit_wise_and(numbers, _scalar(_CONTINUES - 1, dtype))
            digits = pc.min_element_wise(numbers, pc.bit_wise_or(low, _scalar(_CONTINUES, dtype)))
        if not parts and numbers.null_count:
            digits = pc.coalesce(digits, _scalar(2 * _CONTINUES, dtype))
        parts.append(table.take(digits))
        if not (largest := largest >> _DIGIT_BITS):
            return parts
        numbers, table = pc.shift_right(numbers, _scalar(_DIGIT_BITS, dtype)), _later_digits()


@cache
def _first_digits(branch: bytes) -> pa.Array:
    """The look-up table: every digit as a final one, then as a continued one, then null."""
    last = (branch + varint(digit) for digit in range(_CONTINUES))
    continuing = (branch + varint(digit + _CONTINUES)[:2] for digit in range(_CONTINUES))
    return pa.array([*last, *continuing, _NULL], pa.binary())


@cache
def _later_digits() -> pa.Array:
    """The table for digits after the first, where a final 0 means the number has ended."""
    return pa.concat_arrays([pa.array([b""], pa.binary()), _first_digits(b"")[1:]])


def _branch(values: pa.Array, *, nullable: bool) -> Parts:
    if not nullable:
        return []
    if not values.null_count:
        return [_bytes(_PRESENT)]
    return [_choice(values.is_valid(), _PRESENT, _NULL, _NULL)]


def _choice(flags: pa.Array, true: bytes, false: bytes, null: bytes) -> pa.Array:
    indexes = flags.cast(pa.uint8())
    if flags.null_count:
        indexes = pc.coalesce(indexes, _scalar(2, pa.uint8()))
    return _binary_array((false, true, null)).take(indexes)


def _raw_bytes(values: pa.Array) -> pa.Array:
    """Arrow holds numbers in little-endian order, as Avro does its floats."""
    return values.view(pa.binary(values.type.byte_width)).cast(pa.binary())


def _concat(parts: Parts) -> pa.Array:
    if len(parts) == 1 and not parts[0].null_count:
        return parts[0]
    return pc.binary_join_element_wise(*parts, _bytes(b""), options=_SKIP_NULLS)
