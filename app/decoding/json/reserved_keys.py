"""Reads the prefix from the reserved keys of a JSON record (`OWN_KEYS`), and removes them.

They are cut out of the text, so every other byte of the record stays as it was sent. There are
three ways, fastest first: `cut_trailing_keys`, `cut_plain_keys`, and `cut_keys`, which always works
but takes ten times as long as the second.
"""

import re
from collections.abc import Iterator
from itertools import pairwise, repeat
from operator import contains

import msgspec
from msgspec import UNSET, Raw, UnsetType, field

from ...config.columns import OWN_KEYS

_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_TOKEN = re.compile(_STRING + rb"|[][{},]")
_KEY = re.compile(_STRING)
_FLAT_VALUE = rb'(?:%b|\{[^"{}]*+(?:%b[^"{}]*+)*+\}|null)' % (_STRING, _STRING)
_PLAIN_MEMBER = {
    name: re.compile(rb'%b(?:\.%b)?": *+%b *+,? *+(?=["}])' % (name, part, _FLAT_VALUE))
    for name, part in [(b"__destination", b"prefix"), (b"__source", b"bytes")]
}
_TRAILING_KEY = re.compile(rb', ?"__destination')
_ESCAPED_LETTER = re.compile(rb"\\u00(?:5[fF]|6|7[2-5])")
_ABSENT = Raw()
_CLOSE, _QUOTE = b'}"'


class DestinationKey(msgspec.Struct, gc=False):
    """The value of `__destination`."""

    prefix: str | None = None


class ReservedKeys(msgspec.Struct, gc=False):
    """A record's `OWN_KEYS`. Decoding as this checks all the syntax, and builds no other field."""

    destination: DestinationKey | UnsetType | None = field(name="__destination", default=UNSET)
    dotted_prefix: str | UnsetType | None = field(name="__destination.prefix", default=UNSET)
    source: Raw = field(name="__source", default=_ABSENT)
    source_bytes: Raw = field(name="__source.bytes", default=_ABSENT)


class _OnlyReservedKeys(ReservedKeys, forbid_unknown_fields=True):
    """The end of a record, from its first reserved key on."""


NO_KEYS = ReservedKeys()

read_keys = msgspec.json.Decoder(ReservedKeys).decode
_read_only_keys = msgspec.json.Decoder(_OnlyReservedKeys).decode


def keys_without_prefix(record: bytes) -> ReservedKeys:
    """Reads a record whose prefix is not a string, for a source that ignores prefixes."""
    get = msgspec.json.decode(record, type=dict[str, Raw]).get
    return ReservedKeys(None, None, get("__source", _ABSENT), get("__source.bytes", _ABSENT))


def prefix_of(
    destination: DestinationKey | UnsetType | None,
    dotted_prefix: str | UnsetType | None,
    default: str,
) -> str:
    if destination and destination.prefix is not None:
        return destination.prefix
    return dotted_prefix if isinstance(dotted_prefix, str) else default


def cut_trailing_keys(lines: list[bytes], default: str) -> tuple[list[bytes], list[str]] | None:
    """Validates lines that all end in their reserved keys, which is where most senders add them.

    Gives the lines without those keys, and their prefixes; None for any other lines. A line is
    valid if both of its parts are, and each distinct ending is parsed only once.
    """
    if not lines or not (found := _TRAILING_KEY.search(lines[0])):
        return None
    heads, _, tails = zip(*map(bytes.rpartition, lines, repeat(found[0])), strict=True)
    bare = [head + b"}\n" for head in heads]
    prefixes = {}
    try:
        for tail in set(tails):
            keys = _read_only_keys(b'{"__destination' + tail)
            prefixes[tail] = prefix_of(keys.destination, keys.dotted_prefix, default)
        without_keys = list(map(read_keys, bare)).count(NO_KEYS)
    except (ValueError, RecursionError):
        return None
    # A head without a quote has no member, so the comma after it was a syntax error.
    if without_keys < len(bare) or not all(map(contains, heads, repeat(_QUOTE))):
        return None
    return bare, list(map(prefixes.__getitem__, tails))


def cut_plain_keys(block: bytes, keys: list[ReservedKeys]) -> bytes | None:
    """Cuts the keys out of a whole block at once. None if one has escapes or a nested value."""
    if b"\\" in block and _ESCAPED_LETTER.search(block):
        return None
    with_prefix = len([k for k in keys if not (k.destination is k.dotted_prefix is UNSET)])
    with_source = len([k for k in keys if k.source or k.source_bytes])
    cut = _cut_members(block, b"__destination", with_prefix)
    return cut and _cut_members(cut, b"__source", with_source)


def _cut_members(block: bytes, name: bytes, count: int) -> bytes | None:
    """Cuts the key `name`, which `count` records have at their top level.

    If that many members are cut and the name is left nowhere, no nested member was cut by mistake.
    """
    if not count:
        return block
    parts = _PLAIN_MEMBER[name].split(block)
    if len(parts) != count + 1:
        return None
    # Each part ends in the key's opening quote; before a last member, a comma must go too.
    kept = [a[:-1].rstrip(b", \t") if b[0] == _CLOSE else a[:-1] for a, b in pairwise(parts)]
    cut = b"".join([*kept, parts[-1]])
    return None if name in cut else cut


def cut_keys(record: bytes) -> bytes:
    kept = [text for key, text in members(record) if key not in OWN_KEYS]
    return b"{%b}" % b",".join(kept)


def members(record: bytes) -> Iterator[tuple[str, bytes]]:
    """Each top-level key of a valid JSON object, with the text of its whole member."""
    for start, end in pairwise(separators(record)):
        text = record[start + 1 : end].strip()
        if key := _KEY.match(text):
            yield msgspec.json.decode(key[0]), text


def separators(text: bytes) -> Iterator[int]:
    """Where the outermost brackets of a JSON value are, and the commas directly inside them."""
    depth = 0
    for token in _TOKEN.finditer(text):
        character = text[token.start()]
        depth += character in b"[{"
        if depth == 1 and character in b"[{,}]":
            yield token.start()
        depth -= character in b"]}"
