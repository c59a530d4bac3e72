"""JSON: an array of any length, one object a line, one object, or an envelope."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import msgspec
from msgspec import UNSET, Raw, UnsetType, field

from ...errors import MalformedError
from ...records.base import Records
from ...records.json.records import JsonRecords
from .. import lines
from ..base import MAX_WHOLE_BYTES, ReadContext, RecordBlock
from ..binary import read_whole
from ..body import join_blocks
from ..text_input import JSON_ERRORS, peek_text, sniff_json
from . import array
from .parser import JsonParser, json_error
from .reserved_keys import DestinationKey, members, prefix_of

_TOO_LARGE = "JSON that is not an array or one object a line may be at most {}"


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    """An object that holds only `records`, and perhaps the prefix for them."""

    records: Raw
    destination: DestinationKey | UnsetType | None = field(name="__destination", default=UNSET)
    dotted_prefix: str | UnsetType | None = field(name="__destination.prefix", default=UNSET)


class _AnyPrefixEnvelope(_Envelope):
    """For a source that ignores prefixes, which may then be of any type."""

    destination: Any = field(name="__destination", default=None)
    dotted_prefix: Any = field(name="__destination.prefix", default=None)


def read(chunks: Iterable[bytes], context: ReadContext) -> Iterator[RecordBlock]:
    top, rest = peek_text(chunks, context.charset, context.origin)
    text, shape = chain([top], rest), sniff_json(top)
    if shape == "array":
        yield from _array_blocks(text, context)
    elif shape == "lines":
        yield from lines.read_utf8(top, rest, context, is_json=True)
    elif not context.start.count:
        groups = _parse_whole(read_whole(text, context, _TOO_LARGE), context)
        yield RecordBlock(groups) if context.is_body else RecordBlock.counted(groups, 0, 1)


def _array_blocks(text: Iterable[bytes], context: ReadContext) -> Iterator[RecordBlock]:
    is_body, skipped, count = context.is_body, context.start.count, 0
    for values in array.elements(text, None if is_body else MAX_WHOLE_BYTES):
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
        return _parse_array(text, prefix, context)
    try:
        envelope = _as_envelope(text, _AnyPrefixEnvelope if context.prefix_ignored else _Envelope)
        record = None if envelope else msgspec.json.decode(text, type=Raw)
    except JSON_ERRORS as error:
        if "trailing characters" in str(error):
            as_body = replace(context, origin="body")  # it is in memory, and becomes one block
            return join_blocks(lines.read_utf8(text, (), as_body, is_json=True))
        raise json_error(error, None if b'"records"' in text else 1, text) from None
    if not envelope:
        parser = JsonParser(context, prefix)
        parser.add_values([bytes(record or b"")])
        return parser.groups
    if not context.prefix_ignored:
        prefix = prefix_of(envelope.destination, envelope.dotted_prefix, prefix)
    elif envelope.destination or envelope.dotted_prefix:
        context.prefix_ignored.set()
    return _parse_array(memoryview(envelope.records), prefix, context) or {prefix: JsonRecords([])}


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


def _parse_array(text: bytes | memoryview, prefix: str, context: ReadContext) -> dict[str, Records]:
    parser = JsonParser(context, prefix)
    for values in array.elements([text]):
        parser.add_values(values)
    return parser.groups
