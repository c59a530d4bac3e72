"""Splits a JSON array of any length into its elements, in bounded memory."""

import re
from collections.abc import Iterable, Iterator
from typing import cast

import msgspec

from ...errors import MalformedError, TooLargeError
from ...records.base import BLOCK_BYTES
from ..text_input import JSON_ERRORS
from .parser import ERROR_OFFSET, error_offset, json_error
from .reserved_keys import separators

_read_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_OPENING = re.compile(rb'\s*+\[\s*+\{\s*+("[^"]{0,64}"|)')
_WINDOW = BLOCK_BYTES // 2


def elements(
    chunks: Iterable[bytes | memoryview], limit: int | None = None
) -> Iterator[list[bytes]]:
    """Yields the elements' text, a block at a time. Raises if `limit` bytes cannot be cut.

    It guesses at which comma to cut, and the parser confirms the guess: the text before a comma
    parses as an array only if that comma lies between two elements.
    """
    buffer = bytearray()
    window = _WINDOW
    count = 0
    for chunk in _split_large(chunks):
        buffer += chunk
        if limit and len(buffer) > limit:
            raise TooLargeError(f"is too long: no end within {limit >> 20} MiB", record=count + 1)
        while len(buffer) >= 2 * window:
            cut = _likely_boundary(buffer, window)
            found = _parse(bytes(buffer[:cut]) + b"]", count, guessed=True) if cut > 0 else None
            if found:
                yield found
                count += len(found)
                del buffer[:cut]
                buffer[0:1] = b"["
            window = _WINDOW if found else window * 3 // 2
    last = _parse(bytes(buffer), count, guessed=False) or []
    if count and not last:
        raise MalformedError("malformed JSON: trailing comma in array", record=count + 1)
    yield last


def _split_large(chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    for chunk in chunks:
        for start in range(0, len(chunk), BLOCK_BYTES):
            yield chunk[start : start + BLOCK_BYTES]


def _likely_boundary(buffer: bytearray, start: int) -> int:
    """Finds a comma before an object with the same first key as the first one, or any comma."""
    opening = _OPENING.match(buffer)
    first_key = re.escape(bytes(opening[1])) if opening else b""
    comma = re.compile(rb",\s*+\{\s*+" + first_key).search(buffer, start, 2 * start)
    return comma.start() if comma else buffer.find(b",", start, 2 * start)


def _parse(text: bytes, before: int, *, guessed: bool) -> list[bytes] | None:
    """The elements, or None if a `guessed` cut was wrong. `before` elements came earlier."""
    try:
        return cast("list[bytes]", _read_array(text))  # a Raw serves wherever a buffer does
    except JSON_ERRORS as error:
        offset = error_offset(error, text)
        located = isinstance(error, msgspec.DecodeError)
        if guessed and located and offset >= len(text) - 1:
            return None
        record = before + sum(text[at] in b"[," for at in separators(text[:offset]))
        result = json_error(error, record if located else None, text)
        if before:  # the offset counts from the last cut
            result.reason = ERROR_OFFSET.sub("", result.reason)
        raise result from None
