"""sftpost's own keys in a JSON record: reading the prefix from them, and cutting them out.

They are cut out of the text, not decoded away, so every other byte of the record stays as sent.
"""

import re
from collections.abc import Iterator
from itertools import pairwise, repeat
from operator import contains

import msgspec
from msgspec import UNSET, Raw, UnsetType, field

OWN_KEYS = frozenset({"__destination", "__destination.prefix", "__source", "__source.bytes"})

_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_TOKEN = re.compile(_STRING + rb"|[][{},]")
_KEY = re.compile(_STRING)
_FLAT_VALUE = rb'(?:%b|\{[^"{}]*+(?:%b[^"{}]*+)*+\}|null)' % (_STRING, _STRING)
_PLAIN_MEMBER = {
    name: re.compile(rb'%b(?:\.%b)?": *+%b *+,? *+(?=["}])' % (name, part, _FLAT_VALUE))
    for name, part in [(b"__destination", b"prefix"), (b"__source", b"bytes")]
}
_LAST_JOINT = re.compile(rb', ?"__destination')
_ESCAPED_LETTER = re.compile(rb"\\u00(?:5[fF]|6|7[2-5])")
_ABSENT = Raw()
_CLOSE, _QUOTE = b'}"'


class DestinationKey(msgspec.Struct, gc=False):
    prefix: str | None = None


class ReservedKeys(msgspec.Struct, gc=False):
    """Decoding a record as this checks its syntax and builds nothing for its other fields."""

    route: DestinationKey | UnsetType | None = field(name="__destination", default=UNSET)
    dotted: str | UnsetType | None = field(name="__destination.prefix", default=UNSET)
    source: Raw = field(name="__source", default=_ABSENT)
    source_bytes: Raw = field(name="__source.bytes", default=_ABSENT)


class _OnlyReservedKeys(ReservedKeys, forbid_unknown_fields=True):
    pass


UNMARKED = ReservedKeys()

read_marks = msgspec.json.Decoder(ReservedKeys).decode
_read_only_marks = msgspec.json.Decoder(_OnlyReservedKeys).decode


def marks_without_prefix(record: bytes) -> ReservedKeys:
    """For a record whose prefix is no string, where that is ignored."""
    keys = msgspec.json.decode(record, type=dict[str, Raw])
    return ReservedKeys(
        None, None, keys.get("__source", _ABSENT), keys.get("__source.bytes", _ABSENT)
    )


def prefix_of(
    route: DestinationKey | UnsetType | None, dotted: str | UnsetType | None, other: str
) -> str:
    if route and route.prefix is not None:
        return route.prefix
    return dotted if isinstance(dotted, str) else other


def peel_marks(lines: list[bytes], other: str) -> tuple[list[bytes], list[str]] | None:
    """Checked lines without their marks, and their prefixes, if each line ends in its marks.

    That is where a sender adds them. A line is valid if both of its parts are, and the marks'
    part repeats, so it is seldom parsed.
    """
    if not lines or not (joint := _LAST_JOINT.search(lines[0])):
        return None
    heads, _, tails = zip(*map(bytes.rpartition, lines, repeat(joint[0])), strict=True)
    bare = [head + b"}\n" for head in heads]
    prefixes = {}
    try:
        for tail in set(tails):
            marks = _read_only_marks(b'{"__destination' + tail)
            prefixes[tail] = prefix_of(marks.route, marks.dotted, other)
        unmarked = list(map(read_marks, bare)).count(UNMARKED)
    except (ValueError, RecursionError):
        return None
    # A comma may only follow a member.
    if unmarked < len(bare) or not all(map(contains, heads, repeat(_QUOTE))):
        return None
    return bare, list(map(prefixes.__getitem__, tails))


def cut_usual_marks(block: bytes, marks: list[ReservedKeys]) -> bytes | None:
    """Cuts the marks out of a block of lines all at once, if they are all plainly spelled."""
    if b"\\" in block and _ESCAPED_LETTER.search(block):
        return None
    routed = len([1 for mark in marks if mark.route is not UNSET or mark.dotted is not UNSET])
    sourced = len([1 for mark in marks if mark.source or mark.source_bytes])
    cut = _cut_members(block, b"__destination", routed)
    return cut and _cut_members(cut, b"__source", sourced)


def _cut_members(block: bytes, name: bytes, count: int) -> bytes | None:
    """`count` records have a top-level key of that name.

    If cutting that many members leaves the name nowhere, they were those and no others.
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


def cut_marks(record: bytes) -> bytes:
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
