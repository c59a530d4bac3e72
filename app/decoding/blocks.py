"""Turns chunks of any size into UTF-8, and into blocks of whole lines."""

import codecs
from collections.abc import Iterable, Iterator

from ..errors import MalformedError, UnsupportedError
from ..records.lines import BLOCK_BYTES

# Python codecs that are not charsets; some take quadratic time.
_NOT_CHARSETS = {"idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined"}
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def as_utf8(chunks: Iterable[bytes], charset: str | None) -> Iterable[bytes]:
    """Converts from a named charset. UTF-8 passes unchecked, for the reader to check by record."""
    if charset is None:
        return chunks
    try:
        name = codecs.lookup(charset).name
        if name in _NOT_CHARSETS:
            raise LookupError
        "a".encode(name)
    except (LookupError, ValueError):
        raise UnsupportedError(f"charset {charset!r} is not known") from None
    return chunks if name in ("utf-8", "ascii") else _converted(chunks, name)


def _converted(chunks: Iterable[bytes], charset: str) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(chunks, charset):
            yield text.encode()
    except UnicodeError:
        raise MalformedError(f"the text is not valid {charset}; check the charset") from None


def first_block(chunks: Iterator[bytes]) -> bytes:
    """Takes enough of the chunks to tell what kind of text they are."""
    taken, size = [], 0
    while size < BLOCK_BYTES and (chunk := next(chunks, None)) is not None:
        taken.append(chunk)
        size += len(chunk)
    return b"".join(taken)


def refuse_utf16(start: bytes) -> None:
    if start.startswith(_WIDE_BOMS):
        raise MalformedError("the text is UTF-16; send UTF-8, or name the charset as utf-16")


def line_blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Blocks of lines that each end in a line feed, without a BOM or the CR of a CRLF."""
    bom = codecs.BOM_UTF8
    for block in _whole_lines(chunks):
        lines, bom = block.removeprefix(bom), b""
        if lines and not lines.endswith(b"\n"):
            lines += b"\n"
        if lines:
            yield lines.replace(b"\r\n", b"\n") if b"\r" in lines else lines


def _whole_lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    held: list[memoryview] = []
    size = 0
    for chunk in chunks:
        view, start = memoryview(chunk), 0
        while end := chunk.find(b"\n", start + max(0, BLOCK_BYTES - size)) + 1:
            yield b"".join([*held, view[start:end]])
            held, size, start = [], 0, end
        held.append(view[start:])
        size += len(chunk) - start
    yield b"".join(held)
