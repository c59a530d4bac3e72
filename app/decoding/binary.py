"""Records that are plain bytes: a whole body, a whole file, or chunks of a file."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import pyarrow as pa

from ..errors import TooLargeError
from ..records.arrow.records import ArrowRecords
from ..records.base import BLOCK_BYTES, Records
from ..records.raw import BytesRecord
from .base import MAX_WHOLE_BYTES, Blocks, ReadContext, RecordBlock, RecordLocation
from .streams import as_file

BODY_FIELD = "body"
_MAX_CHUNKS_IN_BLOCK = 2**16


def read_bytes(chunks: Iterable[bytes], context: ReadContext) -> Blocks:
    """One record without fields, which only a destination with `format: bytes` accepts."""
    if data := b"".join(chunks):
        yield RecordBlock({context.prefix(): BytesRecord(data)})


def read_blob(chunks: Iterable[bytes], context: ReadContext) -> Blocks:
    """One record with the whole file in one field."""
    data = read_whole(chunks, context, "a blob may hold at most {}; use format chunks")
    if data and not context.start.count:
        end = replace(context.start, count=1)
        yield RecordBlock(byte_records([data], context), end, lambda _: RecordLocation(1, offset=0))


def read_chunks(chunks: Iterable[bytes], context: ReadContext) -> Blocks:
    """A record for each `chunkBytes` of the file."""
    size = context.settings.chunk_bytes
    step = size * max(1, min(_MAX_CHUNKS_IN_BLOCK, BLOCK_BYTES // size))
    offset, file = context.start.offset, as_file(chunks)

    def locate(start: int, number: int) -> RecordLocation:
        return RecordLocation(start // size + number, offset=start + (number - 1) * size)

    while len(data := file.read(step)) >= (size if context.growing else 1):
        length = len(data) - (len(data) % size if context.growing else 0)
        groups = byte_records([data[at : at + size] for at in range(0, length, size)], context)
        end = replace(context.start, offset=offset + length)
        yield RecordBlock(groups, end, partial(locate, offset))
        offset += length


def read_whole(chunks: Iterable[bytes], context: ReadContext, too_large: str) -> bytes:
    """All the bytes. `too_large` is the message for a file past the limit, which fills its `{}`."""
    taken, size = [], 0
    for chunk in chunks:
        taken.append(chunk)
        if (size := size + len(chunk)) > MAX_WHOLE_BYTES and not context.is_body:
            raise TooLargeError(too_large.format(f"{MAX_WHOLE_BYTES >> 20} MiB"))
    return b"".join(taken)


def byte_records(values: list[bytes], context: ReadContext) -> dict[str, Records]:
    column = pa.chunked_array([values], pa.binary())
    table = pa.table({context.settings.field or BODY_FIELD: column})
    sent = column if context.keep_originals else None
    return {context.prefix(): ArrowRecords(table, range(1, len(values) + 1), sent=sent)}
