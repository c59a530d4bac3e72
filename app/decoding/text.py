"""Plain text, a record a line, and binary bodies."""

from collections.abc import Iterable

from ..records.base import Records
from ..records.lines import Lines
from ..records.raw_records import BytesRecord, TextRecords
from .blocks import as_utf8, line_blocks
from .options import Options


def decode_lines(chunks: Iterable[bytes], options: Options) -> dict[str, Records]:
    blocks = []
    first = 1
    for data in line_blocks(as_utf8(chunks, options.parameters.get("charset"))):
        blocks.append(Lines(data, range(first, first + data.count(b"\n"))))
        first += blocks[-1].count
    return {options.prefix: TextRecords(blocks)} if blocks else {}


def decode_bytes(chunks: Iterable[bytes], options: Options) -> dict[str, Records]:
    data = b"".join(chunks)
    return {options.prefix: BytesRecord(data)} if data else {}
