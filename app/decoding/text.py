"""Plain text, a record a line, and binary bodies."""

from collections.abc import Iterable

from ..records.base import Records
from ..records.lines import Lines
from ..records.raw import BytesRecord, TextRecords
from .options import Options
from .text_input import line_blocks, read_text, without_boms


def decode_lines(chunks: Iterable[bytes], options: Options) -> dict[str, Records]:
    blocks = []
    first = 1
    text = read_text(chunks, options.parameters.get("charset"), "body")
    for data in map(without_boms, line_blocks(text, is_json=False)):
        blocks.append(Lines(data, range(first, first + data.count(b"\n"))))
        first += blocks[-1].count
    return {options.prefix: TextRecords(blocks)} if blocks else {}


def decode_bytes(chunks: Iterable[bytes], options: Options) -> dict[str, Records]:
    data = b"".join(chunks)
    return {options.prefix: BytesRecord(data)} if data else {}
