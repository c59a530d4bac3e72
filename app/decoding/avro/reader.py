"""Avro container files, as bodies and as a source's files."""

import io
import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import cramjam
import fastavro
import pyarrow as pa

from ...errors import InvalidRecordError, MalformedError, SftpostError, TooLargeError
from ...records.avro import varint
from ...records.base import BLOCK_BYTES
from ...records.limits import check_sparse
from ..arrow.accepted_types import plain_schema
from ..arrow.reader import check_size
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
_SUBJECT = "the Avro file"

_Block = tuple[int, bytes, bytes]
"""A block's number of records, its data, and the sync marker after it."""


def read(chunks: Iterable[bytes], context: ReadContext) -> Iterator[RecordBlock]:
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
        row = row_type(metadata["avro.schema"])
        plain_schema(pa.schema(row.dtype))
        sync = file.read(_SYNC_BYTES)
        blocks: Iterable[_Block] = _blocks(file)
        if max_bytes:  # counting first saves decoding millions of short records only to refuse them
            blocks = list(blocks)
            count, min_size = sum(block[0] for block in blocks), pa.nulls(8, row.dtype).nbytes // 8
            check_size(count * min_size, max_bytes, _SUBJECT)
            check_sparse(count * max(1, len(row.dtype)), 2 * max_bytes if min_size else 0)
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
        raise TooLargeError(
            "a block or a record of the Avro file needs too much memory to decode; "
            "it must be written with smaller ones"
        ) from None
    except RecursionError:
        raise TooLargeError("a record or the schema of the Avro file nests too deeply") from None
    except Exception as error:  # noqa: BLE001 - fastavro has no error of its own for damage
        reason = f"it is cut off, damaged or of another format ({type(error).__name__})"
        raise MalformedError(f"the file is not valid Avro: {reason}") from None


def _blocks(file: io.BufferedReader) -> Iterator[_Block]:
    """Splits the blocks here, as fastavro takes a cut inside one for the end of the file."""
    while file.peek(1):
        try:
            count: Any = fastavro.schemaless_reader(file, "long")
            data: Any = fastavro.schemaless_reader(file, "bytes")
        except EOFError:
            raise ValueError from None
        if count < 0:
            raise ValueError
        yield count, data, file.read(_SYNC_BYTES)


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
