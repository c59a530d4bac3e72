"""Avro container files."""

import io
import json
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import cramjam
import fastavro
import pyarrow as pa

from ...errors import InvalidRecordError, MalformedError, SftpostError, TooLargeError
from ...records.avro import varint
from ...records.lines import BLOCK_BYTES
from ..arrow.accepted_types import plain_schema
from ..base import ReadContext, RecordBlock
from ..streams import as_file
from .schema import row_type

_MOST_ROWS = 2**13
_MAGIC = b"Obj\x01"
_SYNC_BYTES = 16
_METADATA = {"type": "map", "values": "bytes"}
_CODECS = (b"null", b"deflate", b"snappy", b"zstandard", b"bzip2", b"xz", b"lz4")


def read(chunks: Iterable[bytes], reading: ReadContext) -> Iterator[RecordBlock]:
    return reading.table_parts(_tables(as_file(chunks)))


def _tables(file: io.BufferedReader) -> Iterator[pa.Table]:
    try:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError
        metadata: Any = fastavro.schemaless_reader(file, _METADATA)
        row = row_type(metadata["avro.schema"])
        plain_schema(pa.schema(row.dtype))
        reader = _reader(file, row.raw_schema, metadata.get("avro.codec", b"null"))
        rows = 64
        while values := list(islice(reader, rows)):
            table = pa.Table.from_struct_array(row.array(values))
            rows = max(1, min(_MOST_ROWS, BLOCK_BYTES * len(values) // max(1, table.nbytes)))
            yield table
    except SftpostError:
        raise
    except RecursionError:
        raise TooLargeError("a record or the schema of the Avro file nests too deeply") from None
    except Exception as error:  # noqa: BLE001 - fastavro has no error of its own for damage
        reason = f"it is cut off, damaged or of another format ({type(error).__name__})"
        raise MalformedError(f"the file is not valid Avro: {reason}") from None


def _reader(rest: io.BufferedReader, schema: Any, codec: bytes) -> Iterator[Any]:
    """Reads what follows the file's metadata as if it had been written with `schema`."""
    if codec not in _CODECS:
        name = codec[:40].decode(errors="replace")
        raise InvalidRecordError(
            f"the Avro file is compressed with {name!r}, which is not supported"
        )
    blocks = iter(partial(rest.read, 2**16), b"")
    if codec == b"snappy":
        blocks, codec = _without_snappy(rest), b"null"
    header = io.BytesIO()
    metadata = {"avro.schema": json.dumps(schema).encode(), "avro.codec": codec}
    fastavro.schemaless_writer(header, _METADATA, metadata)
    return fastavro.reader(as_file(chain([_MAGIC, header.getvalue()], blocks)))


def _without_snappy(rest: io.BufferedReader) -> Iterator[bytes]:
    """The same blocks, uncompressed. fastavro would not check the CRC that ends each of them."""
    yield rest.read(_SYNC_BYTES)
    while rest.peek(1):
        count: Any = fastavro.schemaless_reader(rest, "long")
        packed: Any = fastavro.schemaless_reader(rest, "bytes")
        data = bytes(cramjam.snappy.decompress_raw(packed[:-4]))
        if zlib.crc32(data).to_bytes(4) != packed[-4:]:
            raise MalformedError("the Avro file is damaged: a block fails its checksum")
        yield from (varint(2 * count), varint(2 * len(data)), data, rest.read(_SYNC_BYTES))
