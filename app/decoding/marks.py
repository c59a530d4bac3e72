"""sftpost's own keys in a JSON record: reading the prefix from them, and cutting them out.

They are cut out of the text, not decoded away, so every other byte of the record stays as sent.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

import msgspec
from msgspec import UNSET, Raw, UnsetType, field

OWN_KEYS = frozenset({"__destination", "__destination.prefix", "__source", "__source.bytes"})

_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_TOKEN = re.compile(_STRING + rb"|[][{},]")
_KEY = re.compile(_STRING)
_USUAL_MARK = re.compile(
    rb'__destination(?:": *+\{ *+"prefix": *+%b *+\}|\.prefix": *+%b) *+,? *+(?=["}])'
    % (_STRING, _STRING)
)
_ESCAPED_LETTER = re.compile(rb"\\u00(?:5[fF]|6|7[34])")
_ABSENT = Raw()


class Route(msgspec.Struct, gc=False):
    prefix: str | None = None


class Marks(msgspec.Struct, gc=False):
    """Decoding a record as this checks its syntax and builds nothing for its other fields."""

    route: Route | UnsetType | None = field(name="__destination", default=UNSET)
    dotted: str | UnsetType | None = field(name="__destination.prefix", default=UNSET)
    source: Raw = field(name="__source", default=_ABSENT)
    source_bytes: Raw = field(name="__source.bytes", default=_ABSENT)


UNMARKED = Marks()


def prefix_of(route: Route | UnsetType | None, dotted: str | UnsetType | None, other: str) -> str:
    if route and route.prefix is not None:
        return route.prefix
    return dotted if isinstance(dotted, str) else other


def cut_usual_marks(block: bytes, marks: list[Marks]) -> bytes | None:
    """Cuts the marks out of a block of lines in one pass, if they are all plainly spelled.

    With no key spelled in escapes, a record that has a prefix holds the text `__destination`. If
    the block holds that text no more often than that, each is a top-level key.
    """
    marked = len(marks) - marks.count(UNMARKED)
    if b"\\" in block and _ESCAPED_LETTER.search(block):
        return None
    if any(mark.source or mark.source_bytes for mark in marks):
        return None
    parts = _USUAL_MARK.split(block)
    if len(parts) != marked + 1:
        return None
    # Each part ends in the key's opening quote; before a last member, a comma must go too.
    kept = [a[:-1].rstrip(b", \t") if b.startswith(b"}") else a[:-1] for a, b in pairwise(parts)]
    cut = b"".join([*kept, parts[-1]])
    return None if b"__destination" in cut else cut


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
