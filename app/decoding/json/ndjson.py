"""One JSON object a line."""

from collections.abc import Iterable, Iterator
from itertools import chain

from ...records.base import Records
from ...records.lines import BLOCK_BYTES
from ..options import Options
from ..text_input import first_block, line_blocks, read_text
from .parser import JsonParser


def decode(chunks: Iterable[bytes], options: Options) -> dict[str, Records]:
    rest, charset = iter(chunks), options.parameters.get("charset")
    top = first_block(rest)
    if charset or not _is_whole_and_plain(top):
        return decode_utf8(read_text(chain([top], rest), charset, "body"), options)
    reader = JsonParser(options, options.prefix)
    reader.add_lines(top)
    return reader.groups()


def _is_whole_and_plain(top: bytes) -> bool:
    """Whether `read_text` and `line_blocks` would change nothing. They take 10 µs a request."""
    is_whole = len(top) < BLOCK_BYTES
    return is_whole and top.startswith(b'{"') and top.endswith(b"}\n") and b"\r" not in top


def decode_utf8(text: Iterator[bytes], options: Options) -> dict[str, Records]:
    reader = JsonParser(options, options.prefix)
    for block in line_blocks(text, is_json=True):
        reader.add_lines(block)
    return reader.groups()
