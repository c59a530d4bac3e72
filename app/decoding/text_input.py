"""Turns bytes into UTF-8 text and finds its shape, for bodies, source files and `send`."""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Literal

import msgspec

from ..config.checks import codec_name
from ..errors import MalformedError, TooLargeError
from ..records.base import BLOCK_BYTES
from .hints import Origin, setting_hint
from .text_check import SAMPLE_BYTES, WIDE_CHARSETS, check_not_utf8, check_text

JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
"""What parsing bad JSON may raise."""
CR = ord("\r")
"""`CR in data` takes 0.4 µs less than a test for a byte string does, which small bodies notice."""

_JSON_ARRAY = re.compile(rb"\s*+\[")
_OBJECT_LINE = re.compile(rb"\s*+[^\n]*\}[ \t\r]*+\n\s*+[^,\]}]")
"""A line that closes an object, and then one that does not continue an outer value."""
_JSON_STARTS = (b'{"', b'[{"')
_CR_BETWEEN_OBJECTS = re.compile(rb"\}[ \t]*+\r\s*+\{")
_CTRL_Z = b"\x1a"
"""DOS programs, and `copy` on Windows, end a text file with this byte."""
_TopAndRest = tuple[bytes, Iterator[bytes]]


def read_text(chunks: Iterable[bytes], charset: str | None, origin: Origin) -> Iterator[bytes]:
    """The text in UTF-8, without a BOM or a final Ctrl-Z. Refuses what is not such text.

    UTF-8 itself is not validated here, so that a reader can name the record that breaks it.
    """
    top, rest = _open_checked(iter(chunks), codec_name(charset), origin, growing=False)
    return _without_ctrl_z(chain([top.removeprefix(codecs.BOM_UTF8)], rest))


def peek_text(chunks: Iterable[bytes], charset: str | None, origin: Origin) -> _TopAndRest:
    """The first block of `read_text`, and the rest."""
    rest = iter(chunks)
    top = first_block(rest)
    is_plain = top.startswith(_JSON_STARTS) and not (charset and codec_name(charset))
    if is_plain and len(top) < BLOCK_BYTES and _CTRL_Z[0] not in top[-3:]:
        return top, rest  # most requests; `read_text` would add 5 µs to each
    rest = read_text(chain([top], rest), charset, origin)
    return first_block(rest), rest


def first_block(chunks: Iterator[bytes], size: int = BLOCK_BYTES) -> bytes:
    """Takes and joins chunks until they come to at least `size` bytes, or run out."""
    taken = []
    for chunk in chunks:
        taken.append(chunk)
        if (size := size - len(chunk)) <= 0:
            break
    return b"".join(taken)


def split_large(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    """The same bytes, in chunks of at most `BLOCK_BYTES`."""
    for chunk in chunks:
        for start in range(0, len(chunk), BLOCK_BYTES):
            yield bytes(chunk[start : start + BLOCK_BYTES])


def _open_checked(
    chunks: Iterator[bytes], charset: str | None, origin: Origin, *, growing: bool
) -> _TopAndRest:
    """The start of the text in UTF-8, with its BOM, and the rest."""
    top = first_block(chunks, SAMPLE_BYTES)
    if not charset and top.startswith(_JSON_STARTS):  # no other format or charset starts so
        return top, chunks
    is_wide = charset and charset.startswith(WIDE_CHARSETS)
    if growing and is_wide and len(top) < SAMPLE_BYTES and b"\n" not in top and top.count(0) < 2:
        return b"", iter(())  # too little has been written to check the charset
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
        for data in split_large(iter(lambda: first_block(chunks), b"")):
            if only_ascii and not (only_ascii := data.isascii()):
                check_not_utf8(data, charset, origin)
            yield decoder.decode(data).encode()
        yield decoder.decode(b"", final=not growing).encode()
    except UnicodeError:
        hint = setting_hint(origin, "charset", "NAME")
        reason = f"the text is not valid {charset}; to name its charset, " + hint
        raise MalformedError(reason) from None


def _without_ctrl_z(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Drops a final Ctrl-Z, and a line end after it, which an editor or a transfer may add."""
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
    if CR not in top or top.find(b"\n", 0, BLOCK_BYTES) >= 0:
        return False
    if is_json:
        return bool(_CR_BETWEEN_OBJECTS.search(top, 0, BLOCK_BYTES))
    return b"\r" in top[:BLOCK_BYTES].removesuffix(b"\r")


def cr_to_lf(data: bytes) -> bytes:
    """Turns each CR into LF, in text that `has_cr_lines`. Each byte keeps its offset."""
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


def sniff_json(top: bytes, *, lenient: bool = False) -> Literal["array", "lines", "object"]:
    """The shape of the JSON that starts with `top`: an array, an object a line, or one object.

    It is "lines" if the first line is a whole JSON value and more follows. With `lenient`, it is
    enough that the line looks like an object, as `send` leaves bad records to the service.
    """
    if _JSON_ARRAY.match(top):
        return "array"
    if lenient and (_OBJECT_LINE.match(top) or has_cr_lines(top, is_json=True)):
        return "lines"
    top = top[: BLOCK_BYTES // 2]  # a resumed file must get the same result from other chunks
    first, _, rest = top.lstrip().partition(b"\r" if has_cr_lines(top, is_json=True) else b"\n")
    if rest and not rest.isspace():
        with suppress(*JSON_ERRORS):
            msgspec.json.decode(first, type=msgspec.Raw)
            return "lines"
    return "object"


class TextWindow:
    """Moves through UTF-8 text of any length, which arrives in chunks of any size."""

    def __init__(self, chunks: Iterable[bytes], offset: int = 0, *, growing: bool = False) -> None:
        """`growing` says that the last chunk may end anywhere, even inside a character."""
        self.offset = offset
        """The bytes of UTF-8 before the window, a BOM included."""
        self._growing = growing
        self._chunks = iter(chunks)
        self._buffer, self._start = b"", 0
        """The window is `_buffer[_start:]`."""

    def peek(self, size: int) -> tuple[bytes, bool]:
        """Up to `size` bytes, and whether they are the last; if so, they end in a line end.

        A CRLF is not cut in two, unless only its CR has been written so far.
        """
        has_more = self._fill(size + 1)
        data = self._buffer[self._start : self._start + size]
        if has_more:
            return data.removesuffix(b"\r"), False
        if self._growing:
            return data, False
        return (data + b"\n" if data and data[-1] not in b"\r\n" else data), True

    def peek_lines(self, size: int) -> bytes:
        """The whole lines within `size` bytes, if more text follows. Saves copying them twice."""
        if not self._fill(size + 1):
            return b""
        end = self._buffer.rfind(b"\n", self._start, self._start + size) + 1
        return self._buffer[self._start : end]

    def widening(self, size: int, limit: float, too_long: str) -> Iterator[tuple[bytes, bool]]:
        """Yields `peek(size)`, then four times as much each time, until a whole record fits.

        The caller stops once it finds one. This stops when the text runs out, and raises
        `TooLargeError(too_long)` after a view that could hold a record of `limit` bytes.
        """
        while True:
            data, final = self.peek(size)
            yield data, final
            if final or len(data) < size - 1:
                return
            if size > limit:
                raise TooLargeError(too_long)
            size = int(min(4 * size, limit + len(b"\r\n") + 1))

    def filter(self, change: Callable[[Iterator[bytes]], Iterator[bytes]]) -> None:
        """Passes all text from the window's start on through `change`."""
        self._chunks = change(chain([self._buffer[self._start :]], self._chunks))
        self._buffer, self._start = b"", 0

    def starts_with(self, prefix: bytes) -> bool:
        self._fill(len(prefix))
        return self._buffer.startswith(prefix, self._start)

    def skip(self, size: int) -> None:
        while size > 0 and self._fill(1):
            step = min(size, len(self._buffer) - self._start)
            self._start += step
            self.offset += step
            size -= step

    def _fill(self, size: int) -> bool:
        """Takes chunks until the window holds `size` bytes. False if they run out first."""
        held = len(self._buffer) - self._start
        if held < size:
            parts = [self._buffer[self._start :]] if held else []
            while held < size and (chunk := next(self._chunks, None)) is not None:
                parts.append(chunk)
                held += len(chunk)
            self._buffer, self._start = b"".join(parts), 0
        return held >= size


def open_window(
    chunks: Iterable[bytes], charset: str | None, origin: Origin, offset: int, *, growing: bool
) -> TextWindow:
    """`read_text` for chunks that start at `offset`, which only UTF-8 can have above 0."""
    if not offset:
        top, rest = _open_checked(iter(chunks), codec_name(charset), origin, growing=growing)
        offset = len(codecs.BOM_UTF8) if top.startswith(codecs.BOM_UTF8) else 0
        chunks = chain([top[offset:]], rest)
    return TextWindow(_without_ctrl_z(chunks), offset, growing=growing)
