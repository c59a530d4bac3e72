"""Avro object container files, compressed block by block inside the file."""

import os
import zlib
from collections.abc import Iterable

import cramjam
import msgspec
import pyarrow as pa

from ...compression.writing import GZIP_HEADER_BYTES, GZIP_TRAILER_BYTES, compressor_factory
from ...config.output import OutputSettings
from ...records.arrow.type_info import Path
from ...records.avro import NAME_IN_DOC
from ..base import FileBody
from ..table.type_mapping import TypedFormat
from .schema import avro_name, avro_names, schema_of
from .values import encode, long

_CODECS = {"none": b"null", "gzip": b"deflate", "snappy": b"snappy", "zstd": b"zstandard"}
_FILE_OVERHEAD, _COLUMN_OVERHEAD, _LEVEL_OVERHEAD = 256, 72, 104


class Avro(TypedFormat):
    """The `avro` format."""

    extension = ".avro"
    substitutes = ((pa.uint64(), pa.decimal128(20, 0)), (pa.time64("ns"), pa.time64("us")))

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        super().__init__(limit)
        self._compression = settings.compression
        self._new_compressor = compressor_factory(settings.compression, settings.compression_level)

    def name_key(self, name: str) -> str:
        return avro_name(name).lower()

    def overhead(self, leaves: frozenset[Path]) -> int:
        size = _FILE_OVERHEAD + _COLUMN_OVERHEAD * len(leaves)
        size += _LEVEL_OVERHEAD * sum(map(len, leaves))
        for names in _names_by_record(leaves).values():
            for name, written in zip(names, avro_names(names), strict=True):
                size += len(written)
                if written != name:
                    size += len(msgspec.json.encode({"doc": name, NAME_IN_DOC: True}))
        return size

    def write(self, arrays: Iterable[pa.Array], dtype: pa.StructType, *, minimal: bool) -> FileBody:
        compression = "none" if minimal else self._compression
        sync = os.urandom(16)
        schema = msgspec.json.encode(schema_of(dtype))
        metadata = (b"avro.schema", schema, b"avro.codec", _CODECS[compression])
        parts = [b"".join([b"Obj\x01", long(2), *map(_with_length, metadata), long(0), sync])]
        for array in arrays:
            data = encode(array) if minimal else self._compressed(encode(array))
            parts += [long(len(array)) + long(len(data)), data, sync]
        return FileBody(parts, 0, sum(map(len, parts)))

    def _compressed(self, data: bytes) -> bytes:
        if self._compression == "snappy":
            return bytes(cramjam.snappy.compress_raw(data)) + zlib.crc32(data).to_bytes(4)
        stream = self._new_compressor()
        out = stream.compress(data) + stream.finish()
        return out[GZIP_HEADER_BYTES:-GZIP_TRAILER_BYTES] if self._compression == "gzip" else out


def _names_by_record(leaves: frozenset[Path]) -> dict[Path, list[str]]:
    records: dict[Path, list[str]] = {}
    for path in {leaf[: end + 1] for leaf in leaves for end in range(len(leaf))}:
        if (name := path[-1]) is not None:
            records.setdefault(path[:-1], []).append(name)
    return records


def _with_length(data: bytes) -> bytes:
    return long(len(data)) + data
