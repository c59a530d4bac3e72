"""JSON: an array of any length, one object a line, one object, or an envelope."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, cast

import msgspec
from msgspec import Raw, field

from ...errors import MalformedError, TooLargeError
from ...records.base import BLOCK_BYTES, Records
from ...records.json.records import JsonRecords
from .. import lines
from ..base import MAX_WHOLE_BYTES, Blocks, ReadContext, RecordBlock
from ..binary import read_whole
from ..body import join_blocks
from ..text_input import JSON_ERRORS, peek_text, sniff_json, split_large
from .parser import JsonParser, PrefixKeys, error_offset, json_error, members, separators

_TOO_LARGE = "JSON that is not an array or one object a line may be at most {}"
_read_array = msgspec.json.Decoder(list[Raw]).decode
_OPENING = re.compile(rb'\s*+\[\s*+\{\s*+("[^"]{0,64}"|)')
_WINDOW = BLOCK_BYTES // 2


class _Envelope(PrefixKeys, forbid_unknown_fields=True):
    """An object that holds only `records`, and perhaps the prefix for them."""

    records: Raw


class _AnyPrefixEnvelope(_Envelope, kw_only=True):
    """For a source that ignores prefixes, which may then be of any type."""

    destination: Any = field(name="__destination", default=None)
    dotted_prefix: Any = field(name="__destination.prefix", default=None)


def read(chunks: Iterable[bytes], context: ReadContext) -> Blocks:
    top, rest = peek_text(chunks, context.charset, context.origin)
    text, shape = chain([top], rest), sniff_json(top)
    if shape == "array":
        yield from _array_blocks(text, context)
    elif shape == "lines":
        yield from lines.read_utf8(top, rest, context, is_json=True)
    elif not context.start.count:
        groups = _parse_whole(read_whole(text, context, _TOO_LARGE), context)
        yield RecordBlock(groups) if context.is_body else RecordBlock.counted(groups, 0, 1)


def _array_blocks(text: Iterable[bytes], context: ReadContext) -> Blocks:
    is_body, skipped, count = context.is_body, context.start.count, 0
    for values in elements(text, 0 if is_body else MAX_WHOLE_BYTES):
        wanted = values[skipped - count :] if skipped > count else values
        parser = JsonParser(context, context.prefix(), count if is_body else 0)
        count += len(values)
        if wanted:
            parser.add_values(wanted)
            groups, before = parser.groups, count - len(wanted)
            yield RecordBlock(groups) if is_body else RecordBlock.counted(groups, before, count)


def _parse_whole(text: bytes, context: ReadContext) -> dict[str, Records]:
    """Parses an object or envelope, or another shape that the first block was too short to show."""
    prefix, text = context.prefix(), text.removeprefix(BOM_UTF8)  # some files have two
    if not text or text.isspace():
        return {}
    if text[:1].isspace() and sniff_json(text) == "array":
        return _parse(elements([text]), prefix, context)
    try:
        envelope = _as_envelope(text, _AnyPrefixEnvelope if context.prefix_ignored else _Envelope)
        record = None if envelope else msgspec.json.decode(text, type=Raw)
    except JSON_ERRORS as error:
        if "trailing characters" in str(error):
            as_body = replace(context, origin="body")  # it is in memory, and becomes one block
            return join_blocks(lines.read_utf8(text, (), as_body, is_json=True))
        raise json_error(error, None if b'"records"' in text else 1, text) from None
    if not envelope:
        return _parse([[bytes(record or b"")]], prefix, context)
    if not context.prefix_ignored:
        prefix = envelope.prefix(prefix)
    elif envelope.destination or envelope.dotted_prefix:
        context.prefix_ignored.set()
    blocks = elements([memoryview(envelope.records)])
    return _parse(blocks, prefix, context) or {prefix: JsonRecords([])}


def _as_envelope(text: bytes, cls: type[_Envelope]) -> _Envelope | None:
    try:
        envelope = msgspec.json.decode(text, type=cls)
    except msgspec.ValidationError as error:
        if "$.__destination" in str(error):
            raise
        return None
    if memoryview(envelope.records)[0] != ord("["):
        return None
    # msgspec keeps only the last value of a repeated key, which would drop records silently.
    has_space_for_another = len(text) - len(envelope.records) > 2 * len(b'"records":[]')
    may_repeat = has_space_for_another and text.count(b'"records"') > 1
    if may_repeat and [key for key, _ in members(text)].count("records") > 1:
        raise MalformedError("the envelope has more than one `records` key")
    return envelope


def _parse(blocks: Iterable[list[bytes]], prefix: str, context: ReadContext) -> dict[str, Records]:
    parser = JsonParser(context, prefix)
    for values in blocks:
        parser.add_values(values)
    return parser.groups


def elements(chunks: Iterable[bytes | memoryview], limit: int = 0) -> Iterator[list[bytes]]:
    """Yields the text of an array's elements in blocks. Raises if `limit` bytes cannot be cut.

    It guesses at which comma to cut, and the parser confirms the guess: the text before a comma
    parses as an array only if that comma lies between two elements.
    """
    buffer, window, count = bytearray(), _WINDOW, 0
    for chunk in split_large(chunks):
        buffer += chunk
        if limit and len(buffer) > limit:
            raise TooLargeError(f"is too long: no end within {limit >> 20} MiB", record=count + 1)
        while len(buffer) >= 2 * window:
            cut = _likely_boundary(buffer, window)
            found = cut > 0 and _parse_elements(bytes(buffer[:cut]) + b"]", count, guessed=True)
            if found:
                yield found
                count += len(found)
                del buffer[:cut]
                buffer[0:1] = b"["
            window = _WINDOW if found else window * 3 // 2
    last = _parse_elements(bytes(buffer), count, guessed=False) or []
    if count and not last:
        raise MalformedError("malformed JSON: trailing comma in array", record=count + 1)
    yield last


def _likely_boundary(buffer: bytearray, start: int) -> int:
    """Finds a comma before an object with the same first key as the first one, or any comma."""
    opening = _OPENING.match(buffer)
    first_key = re.escape(bytes(opening[1])) if opening else b""
    comma = re.compile(rb",\s*+\{\s*+" + first_key).search(buffer, start, 2 * start)
    return comma.start() if comma else buffer.find(b",", start, 2 * start)


def _parse_elements(text: bytes, before: int, *, guessed: bool) -> list[bytes] | None:
    """The elements, or None if a `guessed` cut was wrong. `before` elements came earlier."""
    try:
        return cast("list[bytes]", _read_array(text))  # a Raw serves wherever a buffer does
    except JSON_ERRORS as error:
        offset = error_offset(error, text)
        located = isinstance(error, msgspec.DecodeError)
        if guessed and located and offset >= len(text) - 1:
            return None
        record = before + sum(text[at] in b"[," for at in separators(text[:offset]))
        raise json_error(error, record if located else None, text, cut=before > 0) from None
