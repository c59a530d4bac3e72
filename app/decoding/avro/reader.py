"""Avro container files, as bodies and as a source's files."""

import io
import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

import cramjam
import fastavro
import pyarrow as pa

from ...errors import InvalidRecordError, MalformedError, SftpostError, TooLargeError
from ...records.avro import varint
from ...records.base import BLOCK_BYTES
from ..arrow.accepted_types import plain_schema
from ..base import ReadContext, RecordBlock
from ..child import read_in_child
from ..streams import as_file
from ..tables import file_blocks
from .schema import row_type

_MAX_ROWS = 2**13
_MAGIC = b"Obj\x01"
_SYNC_BYTES = 16
_MAX_SNAPPY_RATIO = 22
"""At best, 3 bytes of snappy stand for 64, so a block that claims more is damaged."""
_METADATA = {"type": "map", "values": "bytes"}
_CODECS = (b"null", b"deflate", b"snappy", b"zstandard", b"bzip2", b"xz", b"lz4")


def read(chunks: Iterable[bytes], context: ReadContext) -> Iterator[RecordBlock]:
    if context.is_body:
        return read_in_child(_body_tables, "the Avro file", chunks, context)
    return file_blocks(_tables(as_file(chunks)), context)


def _body_tables(body: IO[bytes]) -> Iterator[pa.Table]:
    return _tables(as_file([body.read()]))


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
            rows = max(1, min(_MAX_ROWS, BLOCK_BYTES * len(values) // max(1, table.nbytes)))
            yield table
        yield pa.Table.from_struct_array(row.array([]))  # a body without records keeps its columns
    except SftpostError:
        raise
    except MemoryError:
        raise TooLargeError(
            "a block or a record of the Avro file needs too much memory to decode; "
            "it must be written with smaller ones"
        ) from None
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
    blocks = _blocks(rest, is_snappy=codec == b"snappy")
    codec = b"null" if codec == b"snappy" else codec
    header = io.BytesIO()
    metadata = {"avro.schema": json.dumps(schema).encode(), "avro.codec": codec}
    fastavro.schemaless_writer(header, _METADATA, metadata)
    return fastavro.reader(as_file(chain([_MAGIC, header.getvalue()], blocks)))


def _blocks(rest: io.BufferedReader, *, is_snappy: bool) -> Iterator[bytes]:
    """The file's blocks, each known to be whole. fastavro takes some cuts for the file's end."""
    yield rest.read(_SYNC_BYTES)
    while rest.peek(1):
        try:
            count: Any = fastavro.schemaless_reader(rest, "long")
            data: Any = fastavro.schemaless_reader(rest, "bytes")
            if count < 0:
                raise EOFError
        except EOFError:
            raise ValueError from None
        data = _without_snappy(data) if is_snappy else data
        yield from (varint(2 * count), varint(2 * len(data)), data, rest.read(_SYNC_BYTES))


def _without_snappy(block: bytes) -> bytearray:
    """Decompresses here, as fastavro would not check the CRC at the end of the block."""
    size = cramjam.snappy.decompress_raw_len(block[:-4])
    if size > _MAX_SNAPPY_RATIO * len(block):
        raise ValueError
    data = bytearray(size)  # if cramjam cannot allocate its own output, it aborts the process
    cramjam.snappy.decompress_raw_into(block[:-4], data)
    if zlib.crc32(data).to_bytes(4) != block[-4:]:
        raise MalformedError("the Avro file is damaged: a block fails its checksum")
    return data
