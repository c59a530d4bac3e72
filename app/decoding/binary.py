"""Records that are runs of bytes: a whole file, or chunks of one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa

from ..errors import MalformedError, TooLargeError
from ..records.arrow.records import ArrowRecords
from ..records.base import RAW_FIELD, Records
from ..records.lines import BLOCK_BYTES
from .base import MAX_WHOLE_BYTES, ReadContext, RecordBlock, RecordLocation

BODY_FIELD = "body"
_MOST_CHUNKS = 2**16


def read_blob(chunks: Iterable[bytes], reading: ReadContext) -> Iterator[RecordBlock]:
    data = whole(chunks, "a blob may hold at most {}; use format chunks")
    if data and not reading.start.count:
        end = replace(reading.start, count=1)
        yield RecordBlock(byte_records([data], reading), end, lambda _: RecordLocation(1, offset=0))


def read_chunks(chunks: Iterable[bytes], reading: ReadContext) -> Iterator[RecordBlock]:
    size = reading.settings.chunk_bytes
    step = size * max(1, min(_MOST_CHUNKS, BLOCK_BYTES // size))
    offset, held = reading.start.offset, bytearray()

    def part(length: int) -> RecordBlock:
        nonlocal offset
        data, first = bytes(held[:length]), offset
        del held[:length]
        offset += length
        return RecordBlock(
            byte_records([data[at : at + size] for at in range(0, length, size)], reading),
            replace(reading.start, offset=offset),
            lambda number: RecordLocation(
                first // size + number, offset=first + (number - 1) * size
            ),
        )

    for chunk in chunks:
        held += chunk
        while len(held) >= step:
            yield part(step)
    if rest := len(held) - (len(held) % size if reading.growing else 0):
        yield part(rest)


def whole(chunks: Iterable[bytes], complaint: str) -> bytes:
    held = bytearray()
    for chunk in chunks:
        held += chunk
        if len(held) > MAX_WHOLE_BYTES:
            raise TooLargeError(complaint.format(f"{MAX_WHOLE_BYTES >> 20} MiB"))
    return bytes(held)


def byte_records(values: list[bytes], reading: ReadContext) -> dict[str, Records]:
    column = pa.chunked_array([values], pa.binary())
    table = pa.table({reading.settings.field or BODY_FIELD: column})
    sent = column if reading.keep_originals else None
    return {reading.prefix(): ArrowRecords(table, range(1, len(values) + 1), sent=sent)}


def text_records(values: list[bytes], reading: ReadContext) -> dict[str, Records]:
    """For text that may hold line breaks. Only its original bytes need not be UTF-8."""
    texts, numbers = [], []
    for number, value in enumerate(values, 1):
        try:
            texts.append(value.decode(errors="replace" if reading.keep_originals else "strict"))
            numbers.append(number)
        except UnicodeDecodeError:
            remedy = "use format blob" if reading.settings.escaped else "set encoding"
            reading.rejects.add(MalformedError(f"is not valid UTF-8; {remedy}", record=number))
    table = pa.table({reading.settings.field or RAW_FIELD: pa.array(texts, pa.string())})
    sent = pa.chunked_array([values], pa.binary()) if reading.keep_originals else None
    return {reading.prefix(): ArrowRecords(table, numbers, sent=sent)}
