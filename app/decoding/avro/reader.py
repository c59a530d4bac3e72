"""Avro container files, as bodies and as a source's files: their blocks and their schema."""

import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, count, islice
from typing import Any

import cramjam
import fastavro
import pyarrow as pa

from ...errors import InvalidRecordError, MalformedError, SftpostError, TooLargeError
from ...records.arrow.to_text import MIXED, is_bytes, is_text
from ...records.avro import NAME_IN_DOC, varint
from ...records.base import BLOCK_BYTES
from ...records.limits import check_columns, check_sparse, count_leaves
from ..arrow import check_size, plain_schema
from ..base import Blocks, ReadContext
from ..child import read_in_child
from ..streams import as_file
from ..tables import INTERVAL, MAX_DIGITS, decimal_of, decimal_text, file_blocks, interval_text
from .types import Alias, Array, AvroType, Map, Record, Scalar, Union

_MAX_ROWS = 2**13
_MAGIC = b"Obj\x01"
_SYNC_BYTES = 16
_MAX_SNAPPY_RATIO = 22
"""At best, 3 bytes of snappy stand for 64, so a block that claims more is damaged."""
_METADATA = {"type": "map", "values": "bytes"}
_CODECS = (b"null", b"deflate", b"snappy", b"zstandard", b"bzip2", b"xz", b"lz4")
_SUBJECT = "the Avro file"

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

_Block = tuple[int, bytes, bytes]
"""A block's number of records, its data, and the sync marker after it."""


def read(chunks: Iterable[bytes], context: ReadContext) -> Blocks:
    if context.is_body:
        return read_in_child(_body_tables, _SUBJECT, chunks, context)
    return file_blocks(_tables(as_file(chunks)), context)


def _body_tables(body: bytes, max_bytes: int) -> Iterator[pa.Table]:
    return _tables(as_file([body]), max_bytes)


def _tables(file: io.BufferedReader, max_bytes: int | None = None) -> Iterator[pa.Table]:
    try:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError
        metadata: Any = fastavro.schemaless_reader(file, _METADATA)
        schema = metadata["avro.schema"]
        row = _SchemaParser(schema).parse(json.loads(schema), "")
        if not pa.types.is_struct(row.dtype):
            raise MalformedError(
                f"{_SUBJECT} holds plain values or a union, not one type of record"
            )
        plain_schema(pa.schema(row.dtype))
        sync = file.read(_SYNC_BYTES)
        blocks: Iterable[_Block] = _blocks(file)
        if max_bytes:  # counting first saves decoding millions of short records only to refuse them
            blocks = list(blocks)
            total, min_size = sum(block[0] for block in blocks), pa.nulls(8, row.dtype).nbytes // 8
            check_size(total * min_size, max_bytes, _SUBJECT)
            check_sparse(total * max(1, len(row.dtype)), 2 * max_bytes if min_size else 0)
        reader = _records(blocks, sync, row.raw_schema, metadata.get("avro.codec", b"null"))
        rows = 64
        while values := list(islice(reader, rows)):
            table = pa.Table.from_struct_array(row.array(values))
            rows = max(1, min(_MAX_ROWS, BLOCK_BYTES * len(values) // max(1, table.nbytes)))
            yield table
        yield pa.Table.from_struct_array(row.array([]))  # a body without records keeps its columns
    except SftpostError:
        raise
    except MemoryError:
        reason = "a block or a record of the Avro file needs too much memory to decode"
        raise TooLargeError(f"{reason}; it must be written with smaller ones") from None
    except RecursionError:
        raise TooLargeError("a record or the schema of the Avro file nests too deeply") from None
    except Exception as error:  # noqa: BLE001 - fastavro has no error of its own for damage
        reason = f"it is cut off, damaged or of another format ({type(error).__name__})"
        raise MalformedError(f"the file is not valid Avro: {reason}") from None


def _blocks(file: io.BufferedReader) -> Iterator[_Block]:
    """Splits the blocks here, as fastavro takes a cut inside one for the end of the file."""
    while file.peek(1):
        try:
            records: Any = fastavro.schemaless_reader(file, "long")
            data: Any = fastavro.schemaless_reader(file, "bytes")
        except EOFError:
            raise ValueError from None
        if records < 0:
            raise ValueError
        yield records, data, file.read(_SYNC_BYTES)


def _records(blocks: Iterable[_Block], sync: bytes, schema: Any, codec: bytes) -> Iterator[Any]:
    """Gives fastavro the blocks as a file whose header names `schema` in place of the original."""
    if codec not in _CODECS:
        name = codec[:40].decode(errors="replace")
        raise InvalidRecordError(f"{_SUBJECT} is compressed with {name!r}, which is not supported")
    if codec == b"snappy":
        blocks, codec = ((n, _without_snappy(data), end) for n, data, end in blocks), b"null"
    header = io.BytesIO()
    metadata = {"avro.schema": json.dumps(schema).encode(), "avro.codec": codec}
    fastavro.schemaless_writer(header, _METADATA, metadata)
    stored = ((varint(2 * n), varint(2 * len(data)), data, end) for n, data, end in blocks)
    parts = chain([_MAGIC, header.getvalue(), sync], chain.from_iterable(stored))
    return fastavro.reader(as_file(parts))


def _without_snappy(block: bytes) -> bytes:
    """Decompresses here, as fastavro would not check the CRC at the end of the block."""
    size = cramjam.snappy.decompress_raw_len(block[:-4])
    if size > _MAX_SNAPPY_RATIO * len(block):
        raise ValueError
    data = bytearray(size)  # if cramjam cannot allocate its own output, it aborts the process
    cramjam.snappy.decompress_raw_into(block[:-4], data)
    if zlib.crc32(data).to_bytes(4) != block[-4:]:
        raise MalformedError("the Avro file is damaged: a block fails its checksum")
    return bytes(data)


def _was_renamed(original: str, name: str) -> bool:
    """Whether sftpost made `name` of `original`, with underscores and perhaps a number."""
    stem = re.sub(r"[^A-Za-z0-9_]", "_", original)
    is_legal = original.isascii() and original.isidentifier()
    return not is_legal and bool(re.fullmatch(rf"_?{stem}(_\d+)?", name))


class _SchemaParser:
    """Parses a file's schema into the types that read its values."""

    def __init__(self, text: bytes) -> None:
        # Before sftpost marked renamed fields with `NAME_IN_DOC`, it named the record `Record`,
        # wrote no white space, and put `default` before `doc`. Apache's Java library puts `doc`
        # first, and the Python libraries write spaces.
        start = b'{"type":"record","name":"Record","fields":[{"name":'
        self._is_unmarked = text.startswith(start) and b',"default":null,"doc":' in text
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
        if isinstance(doc, str) and (is_marked or (self._is_unmarked and _was_renamed(doc, name))):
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
        if not any(branch.convert for branch in present):
            for dtype, narrower in _WIDER.items():
                if all(branch.dtype in narrower for branch in present):
                    return Scalar(raw_schema, dtype)
        return Union(next(self._raw_names), branches, _labels(branches, schemas))


def _labels(branches: list[AvroType], schemas: list[Any]) -> list[str]:
    """Names the branches whose JSON could be taken for another branch's; "" for the others.

    Those are records with the same field names, and bytes (as base64) beside text.
    """
    shapes = [branch.field_names for branch in branches]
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
        reason = "is an Avro decimal whose precision or scale is not a whole number"
        raise InvalidRecordError(reason)
    if not (0 <= scale <= precision and 0 < precision <= MAX_DIGITS):
        return Scalar(raw_schema, MIXED, partial(decimal_text, scale=scale))
    decimal = pa.decimal128 if precision <= 38 else pa.decimal256
    return Scalar(raw_schema, decimal(precision, scale), partial(decimal_of, scale=scale))


def _big_decimal_text(data: bytes) -> str:
    """Each value holds its digits as Avro bytes, and then its scale as an Avro int."""
    stream = io.BytesIO(data)
    parts: list[Any] = [fastavro.schemaless_reader(stream, part) for part in ("bytes", "int")]
    return decimal_text(*parts)
