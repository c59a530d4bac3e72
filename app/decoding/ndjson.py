"""One JSON object a line."""

from collections.abc import Iterable

from ..records.base import Records
from .blocks import as_utf8, line_blocks, refuse_utf16
from .json_reader import JsonReader
from .options import Options


def decode(chunks: Iterable[bytes], options: Options) -> dict[str, Records]:
    return decode_utf8(as_utf8(chunks, options.parameters.get("charset")), options)


def decode_utf8(chunks: Iterable[bytes], options: Options) -> dict[str, Records]:
    reader = JsonReader(options, options.prefix)
    for block in line_blocks(chunks):
        if not reader.count:
            refuse_utf16(block)
        reader.add_lines(block)
    return reader.groups()
