"""Turns bytes into checked UTF-8 and into lines, for bodies, source files and `sftpost send`."""

import codecs
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from ..config.charsets import codec_name
from ..errors import MalformedError
from ..records.lines import BLOCK_BYTES
from .hints import Origin, setting_hint
from .text_check import SAMPLE_BYTES, WIDE_CHARSETS, check_not_utf8, check_text

_JSON_STARTS = (b'{"', b'[{"')
_CR_BETWEEN_OBJECTS = re.compile(rb"\}[ \t]*+\r\s*+\{")
_CTRL_Z = b"\x1a"
"""DOS programs, and `copy` on Windows, end a text file with it."""


def read_text(chunks: Iterable[bytes], charset: str | None, origin: Origin) -> Iterator[bytes]:
    """The text in UTF-8, without a BOM or a final Ctrl-Z. Refuses what is not such text.

    UTF-8 itself is not validated here, so that a reader can name the record that breaks it.
    """
    top, rest = _checked(iter(chunks), codec_name(charset), origin, growing=False)
    return _without_ctrl_z(chain([top.removeprefix(codecs.BOM_UTF8)], rest))


def first_block(chunks: Iterator[bytes], size: int = BLOCK_BYTES) -> bytes:
    """Takes chunks until they come to `size` bytes, or end."""
    taken = []
    for chunk in chunks:
        taken.append(chunk)
        if (size := size - len(chunk)) <= 0:
            break
    return b"".join(taken)


def _checked(
    chunks: Iterator[bytes], charset: str | None, origin: Origin, *, growing: bool
) -> tuple[bytes, Iterator[bytes]]:
    """The start of the text in UTF-8, with its BOM, and the rest."""
    top = first_block(chunks, SAMPLE_BYTES)
    if not charset and top.startswith(_JSON_STARTS):  # most requests; no other format starts so
        return top, chunks
    is_wide = charset and charset.startswith(WIDE_CHARSETS)
    if growing and is_wide and len(top) < SAMPLE_BYTES and b"\n" not in top and top.count(0) < 2:
        return b"", iter(())  # too little has been written to judge it
    check_text(top, charset, origin, growing=growing)
    if charset:
        chunks = _transcoded(chain([top], chunks), charset, origin, growing=growing)
        top = first_block(chunks, SAMPLE_BYTES)
        if is_wide:  # PowerShell saves armored OpenPGP as UTF-16
            check_text(top, None, origin, growing=growing)
    return top, chunks


def _transcoded(
    chunks: Iterator[bytes], charset: str, origin: Origin, *, growing: bool
) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(charset)()
    only_ascii = True
    try:
        while block := first_block(chunks):
            for start in range(0, len(block), BLOCK_BYTES):
                data = block[start : start + BLOCK_BYTES]
                if only_ascii and not (only_ascii := data.isascii()):
                    check_not_utf8(data, charset, origin)
                yield decoder.decode(data).encode()
        yield decoder.decode(b"", final=not growing).encode()
    except UnicodeError:
        hint = setting_hint(origin, "charset", "NAME")
        reason = f"the text is not valid {charset}; to name its charset, " + hint
        raise MalformedError(reason) from None


def _without_ctrl_z(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Also drops a line end after it, which an editor or a transfer in ASCII mode may add."""
    held = b""
    for chunk in chunks:
        text, held = held + chunk, b""
        if _CTRL_Z in text[-3:]:
            end = text[-SAMPLE_BYTES:]
            last = end.removesuffix(b"\n").removesuffix(b"\r")
            if last.endswith(_CTRL_Z):
                held = end[len(last.rstrip(_CTRL_Z)) :]
        if text := text.removesuffix(held):
            yield text


def has_cr_lines(top: bytes, *, is_json: bool) -> bool:
    """Whether lines end in a carriage return alone, as on classic Mac OS.

    If the first block holds a line feed, a lone CR is part of its line, as in a progress bar.
    """
    if top.find(b"\n", 0, BLOCK_BYTES) >= 0:
        return False
    if is_json:
        return bool(_CR_BETWEEN_OBJECTS.search(top, 0, BLOCK_BYTES))
    return b"\r" in top[:BLOCK_BYTES].removesuffix(b"\r")


def cr_to_lf(data: bytes) -> bytes:
    """For text that `has_cr_lines`. Each byte keeps its offset."""
    if b"\n" in data:
        raise MalformedError(
            "the first lines end in a carriage return alone, and a later one in a line feed; "
            "save the text with one kind of line end"
        )
    return data.replace(b"\r", b"\n")


def with_line_feeds(text: Iterator[bytes], *, is_json: bool) -> Iterator[bytes]:
    """The same text, with line feeds if its lines end in a carriage return alone."""
    top = next(text, b"")
    if b"\n" not in top:
        top += first_block(text)
    chunks = chain([top], text)
    return map(cr_to_lf, chunks) if has_cr_lines(top, is_json=is_json) else chunks


def line_blocks(text: Iterator[bytes], *, is_json: bool) -> Iterator[bytes]:
    """Blocks of lines that each end in a line feed, without the CR of a CRLF."""
    for block in _whole_lines(with_line_feeds(text, is_json=is_json)):
        if block:
            lines = block if block.endswith(b"\n") else block + b"\n"
            yield lines.replace(b"\r\n", b"\n") if b"\r" in lines else lines


def without_boms(lines: bytes) -> bytes:
    """Where files were joined, a line starts with the BOM of its file."""
    if b"\xef" not in lines:
        return lines
    return lines.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")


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


class TextWindow:
    """Moves through UTF-8 text of any length, which arrives in chunks of any size."""

    def __init__(self, chunks: Iterable[bytes], offset: int = 0, *, growing: bool = False) -> None:
        """`growing` says that the last chunk may end anywhere, even inside a character."""
        self.offset = offset
        """The bytes of UTF-8 before the window, a BOM included."""
        self._growing = growing
        self._chunks = iter(chunks)
        self._held = memoryview(b"")

    @classmethod
    def open(
        cls,
        chunks: Iterable[bytes],
        charset: str | None,
        origin: Origin,
        offset: int,
        *,
        growing: bool,
    ) -> "TextWindow":
        """`read_text` for chunks that start at `offset`, which only UTF-8 can have above 0."""
        if not offset:
            top, rest = _checked(iter(chunks), codec_name(charset), origin, growing=growing)
            offset = len(codecs.BOM_UTF8) if top.startswith(codecs.BOM_UTF8) else 0
            chunks = chain([top[offset:]], rest)
        return cls(_without_ctrl_z(chunks), offset, growing=growing)

    def peek(self, size: int) -> tuple[bytes, bool]:
        """Up to `size` bytes, and whether they are the last; if so, they end in a line end.

        A CRLF is not cut in two, unless only its CR has been written so far.
        """
        self._fill(size + 1)
        data = bytes(self._held[:size])
        if len(self._held) > size:
            return data.removesuffix(b"\r"), False
        if self._growing:
            return data, False
        return (data + b"\n" if data and data[-1] not in b"\r\n" else data), True

    def starts_with(self, prefix: bytes) -> bool:
        self._fill(len(prefix))
        return self._held[: len(prefix)] == prefix

    def skip(self, size: int) -> None:
        while size > 0 and self._fill(1):
            step = min(size, len(self._held))
            self._held = self._held[step:]
            self.offset += step
            size -= step

    def _fill(self, size: int) -> bool:
        parts: list[bytes | memoryview] = [self._held] if self._held else []
        held = len(self._held)
        while held < size and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            held += len(chunk)
        if held > len(self._held):
            self._held = memoryview(b"".join(parts))
        return held >= size
