"""A JSON body: an array, an envelope, one object, or one object a line."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec
from msgspec import UNSET, Raw, UnsetType, field

from ...errors import MalformedError
from ...records.base import Records
from ...records.json.records import JsonRecords
from ...records.lines import BLOCK_BYTES
from ..options import Options
from ..text_input import first_block, read_text
from . import array as json_array
from . import ndjson
from .parser import JSON_FAULTS, JsonParser, refusal
from .reserved_keys import DestinationKey, members, prefix_of

_ARRAY = re.compile(rb"\s*+\[")


class _Envelope(msgspec.Struct, forbid_unknown_fields=True):
    records: Raw
    route: DestinationKey | UnsetType | None = field(name="__destination", default=UNSET)
    dotted: str | UnsetType | None = field(name="__destination.prefix", default=UNSET)


class _UnroutedEnvelope(_Envelope):
    """Where prefixes are ignored, they may be any value."""

    route: Any = field(name="__destination", default=None)
    dotted: Any = field(name="__destination.prefix", default=None)


def decode(chunks: Iterable[bytes], options: Options) -> dict[str, Records]:
    rest = read_text(chunks, options.parameters.get("charset"), "body")
    top = first_block(rest)
    text = chain([top], rest)
    if not _ARRAY.match(top):
        body = b"".join(text)
        if not body or body.isspace():
            return {}
        if not _ARRAY.match(body):
            return _decode_object(body, options)
        text = chain([body])
    return _decode_array(text, options, options.prefix)


def _decode_object(body: bytes, options: Options) -> dict[str, Records]:
    try:
        envelope = _as_envelope(body, _UnroutedEnvelope if options.prefix_ignored else _Envelope)
        only = None if envelope else msgspec.json.decode(body, type=Raw)
    except JSON_FAULTS as error:
        if "trailing characters" in str(error):
            return ndjson.decode_utf8(iter([body]), options)
        raise refusal(error, None if b'"records"' in body else 1, body) from None
    if envelope:
        prefix = options.prefix
        if not options.prefix_ignored:
            prefix = prefix_of(envelope.route, envelope.dotted, prefix)
        elif envelope.route or envelope.dotted:
            options.prefix_ignored.set()
        groups = _decode_array([memoryview(envelope.records)], options, prefix)
        return groups or {prefix: JsonRecords([])}
    reader = JsonParser(options, options.prefix)
    reader.add_values([bytes(only or b"")])
    return reader.groups()


def _as_envelope(body: bytes, kind: type[_Envelope]) -> _Envelope | None:
    try:
        envelope = msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        if "$.__destination" in str(error):
            raise
        return None
    if memoryview(envelope.records)[0] != ord("["):
        return None
    # The parser keeps the last of a repeated key, which would drop records without a word.
    room_for_another = len(body) - len(envelope.records) > 2 * len(b'"records":[]')
    repeated = room_for_another and body.count(b'"records"') > 1
    if repeated and [key for key, _ in members(body)].count("records") > 1:
        raise MalformedError("the envelope has more than one `records` key")
    return envelope


def _decode_array(
    text: Iterable[bytes | memoryview], options: Options, prefix: str
) -> dict[str, Records]:
    reader = JsonParser(options, prefix)
    for values in json_array.elements(_in_blocks(text)):
        reader.add_values(values)
    return reader.groups()


def _in_blocks(text: Iterable[bytes | memoryview]) -> Iterator[bytes]:
    for chunk in text:
        for start in range(0, len(chunk), BLOCK_BYTES):
            yield bytes(chunk[start : start + BLOCK_BYTES])
