"""One JSON object a line."""

from collections.abc import Iterable, Iterator

from ..records.base import Records
from .json_reader import JsonReader
from .options import Options
from .text_input import line_blocks, read_text


def decode(chunks: Iterable[bytes], options: Options) -> dict[str, Records]:
    return decode_utf8(read_text(chunks, options.parameters.get("charset"), "body"), options)


def decode_utf8(text: Iterator[bytes], options: Options) -> dict[str, Records]:
    reader = JsonReader(options, options.prefix)
    for block in line_blocks(text, is_json=True):
        reader.add_lines(block)
    return reader.groups()
