"""Splits a JSON array of any length into its elements, in bounded memory."""

import re
from collections.abc import Iterable, Iterator
from typing import cast

import msgspec

from ...errors import MalformedError, TooLargeError
from ...records.lines import BLOCK_BYTES
from .parser import FAULT_OFFSET, JSON_FAULTS, fault_offset, refusal
from .reserved_keys import separators

_read_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_OPENING = re.compile(rb'\s*+\[\s*+\{\s*+("[^"]{0,64}"|)')
_WINDOW = BLOCK_BYTES // 2


def elements(chunks: Iterable[bytes], most_held: int | None = None) -> Iterator[list[bytes]]:
    """Yields the elements' text, a block at a time. It gives up at `most_held` bytes uncut.

    The place to cut is a guess, which the parser then proves: the text before a comma parses as an
    array only if that comma is between two elements.
    """
    held = bytearray()
    window = _WINDOW
    count = 0
    for chunk in chunks:
        held += chunk
        if most_held and len(held) > most_held:
            raise TooLargeError(
                f"is too long: no end within {most_held >> 20} MiB", record=count + 1
            )
        while len(held) >= 2 * window:
            cut = _likely_boundary(held, window)
            found = _parse(bytes(held[:cut]) + b"]", count, guessed=True) if cut > 0 else None
            if found:
                yield found
                count += len(found)
                del held[:cut]
                held[0:1] = b"["
            window = _WINDOW if found else window * 3 // 2
    last = _parse(bytes(held), count, guessed=False) or []
    if count and not last:
        raise MalformedError("malformed JSON: trailing comma in array", record=count + 1)
    yield last


def _likely_boundary(held: bytearray, start: int) -> int:
    """A comma before an object that opens as the first one does; else any comma."""
    opening = _OPENING.match(held)
    first_key = re.escape(bytes(opening[1])) if opening else b""
    comma = re.compile(rb",\s*+\{\s*+" + first_key).search(held, start, 2 * start)
    return comma.start() if comma else held.find(b",", start, 2 * start)


def _parse(text: bytes, before: int, *, guessed: bool) -> list[bytes] | None:
    try:
        return cast("list[bytes]", _read_array(text))  # a Raw serves wherever a buffer does
    except JSON_FAULTS as error:
        offset = fault_offset(error, text)
        located = isinstance(error, msgspec.DecodeError)
        if guessed and located and offset >= len(text) - 1:
            return None
        record = before + sum(text[at] in b"[," for at in separators(text[:offset]))
        refused = refusal(error, record if located else None, text)
        if before:  # the offset counts from the last cut
            refused.reason = FAULT_OFFSET.sub("", refused.reason)
        raise refused from None
