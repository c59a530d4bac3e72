"""Validates JSON records, groups them by prefix and removes their reserved keys (`OWN_KEYS`).

The keys are cut out of the text, so every other byte of a record stays as it was sent. There are
three ways, fastest first: `_cut_trailing_keys`, `_cut_plain_keys`, and `_cut_keys`, which always
works but takes ten times as long as the second.
"""

import codecs
import dataclasses
import io
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat
from operator import contains

import msgspec
from msgspec import UNSET, Raw, UnsetType, field

from ...config.columns import OWN_KEYS
from ...errors import ClientError, InvalidRecordError, MalformedError, TooLargeError
from ...records.arrow.kernels import is_utf8
from ...records.base import Lines, Records
from ...records.json.records import JsonRecords
from ...records.raw import not_utf8
from ..base import ReadContext
from ..body import add_group
from ..text_input import CR, JSON_ERRORS

_ERROR_OFFSET = re.compile(r" \(byte (\d+)\)")
_MISTAKES = [
    ((b"NaN", b"Infinity"), "JSON has no NaN or Infinity; send null or a string"),
    ((b"//", b"/*", b"#"), "JSON has no comments"),
    ((b"'",), "strings need double quotes"),
]
_LONE_SURROGATE = re.compile(rb"(?i)\\ud[89ab]..(?=[^\\]|\\[^u])")
_NEAR_BYTES = 16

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

_Sent = Sequence[bytes] | None
"""Each record as it arrived."""


class _Destination(msgspec.Struct, gc=False):
    """The value of `__destination`."""

    prefix: str | None = None


class PrefixKeys(msgspec.Struct, gc=False, kw_only=True):
    """The two keys that can give a record or an envelope its prefix."""

    destination: _Destination | UnsetType | None = field(name="__destination", default=UNSET)
    dotted_prefix: str | UnsetType | None = field(name="__destination.prefix", default=UNSET)

    def prefix(self, default: str) -> str:
        if self.destination and self.destination.prefix is not None:
            return self.destination.prefix
        return self.dotted_prefix if isinstance(self.dotted_prefix, str) else default


class _OwnKeys(PrefixKeys):
    """A record's `OWN_KEYS`. Decoding as this checks all the syntax, and builds no other field."""

    source: Raw = field(name="__source", default=_ABSENT)
    source_bytes: Raw = field(name="__source.bytes", default=_ABSENT)


class _OnlyOwnKeys(_OwnKeys, forbid_unknown_fields=True):
    """The end of a record, from its first reserved key on."""


_NO_KEYS = _OwnKeys()
_read_keys = msgspec.json.Decoder(_OwnKeys).decode
_read_only_keys = msgspec.json.Decoder(_OnlyOwnKeys).decode


def json_error(error: Exception, record: int | None, text: bytes, cut: bool = False) -> ClientError:
    """Words one of `JSON_ERRORS` in `text`. If that was `cut` from more, no offset is given."""
    result: ClientError
    if isinstance(error, RecursionError):
        result = TooLargeError("the JSON nests too deeply; 200 levels are always accepted")
    elif isinstance(error, UnicodeDecodeError):
        result = not_utf8(error)
    elif not isinstance(error, msgspec.ValidationError):
        reason = str(error).removeprefix("JSON is malformed: ")
        reason = _ERROR_OFFSET.sub("", reason) if cut else reason
        result = MalformedError(f"malformed JSON: {reason}{_likely_cause(error, text)}")
    elif "__destination" in str(error):
        reason = 'the prefix must be a string, as in {"__destination": {"prefix": "a/"}}'
        result = InvalidRecordError(reason, field="__destination.prefix")
    else:
        actual = str(error).rpartition("got ")[2]
        result = InvalidRecordError(f"must be a JSON object, not {actual}")
    result.record = record
    return result


def error_offset(error: Exception, text: bytes) -> int:
    found = _ERROR_OFFSET.search(str(error))
    return int(found[1]) if found else len(text)


def _likely_cause(error: Exception, text: bytes) -> str:
    at = error_offset(error, text)
    if _LONE_SURROGATE.search(text, max(0, at - _NEAR_BYTES), at + _NEAR_BYTES):
        return "; a \\u escape is half of a surrogate pair, as when an emoji is cut"
    if at == len(text) and text.endswith(b"\n") and text.count(b"\n") == 1:
        return "; NDJSON holds a whole record on each line, unlike an application/json array"
    if text[:at].rstrip(b"{").endswith(b"\r"):
        return "; some lines end in CR alone and others in LF; use one kind of line end"
    if text[:at].endswith(b"}{"):
        return "; records need a line each (curl keeps lines with --data-binary, not with -d)"
    return next((f"; {cause}" for start, cause in _MISTAKES if text.startswith(start, at)), "")


@dataclasses.dataclass(slots=True)
class JsonParser:
    """Collects records with `add_lines` or `add_values`."""

    context: ReadContext
    prefix: str
    count: int = 0
    """The number of the last record so far, good or bad."""
    groups: dict[str, Records] = dataclasses.field(default_factory=dict)
    """The good records by prefix."""

    def add_values(self, values: Sequence[bytes]) -> None:
        """Takes JSON values, which may span lines."""
        self.add_lines(as_lines(values), values)

    def add_lines(self, block: bytes, sent: _Sent = None) -> None:
        """Takes lines that each end in a line feed, and `sent` if they arrived in another form."""
        # Line by line, as msgspec's decode_lines would let a record span lines or share one.
        lines = io.BytesIO(block).readlines()
        numbers: Sequence[int] = range(self.count + 1, self.count + 1 + len(lines))
        has_cr = CR in block
        try:
            if not is_utf8(block):
                block.decode()  # raises the error that says where
            routed = None if has_cr else _cut_trailing_keys(lines, self.prefix)
            keys = [] if routed else list(map(_read_keys, lines))
            self.count += len(lines)
        except JSON_ERRORS:
            routed = None
            lines = [line.removeprefix(codecs.BOM_UTF8) for line in lines]  # from joined files
            kept, numbers, keys = self._check_each(lines)
            lines = [lines[index] for index in kept]
            sent = sent and [sent[index] for index in kept]
            block = b"".join(lines)
        if not self.context.keep_originals:
            sent = None
        elif sent is None:
            sent = block.split(b"\n")[:-1]
        if has_cr:  # white space in JSON, but a line end to many readers
            block = block.replace(b"\r", b" ")
        if routed or keys.count(_NO_KEYS) < len(keys):
            self._keep_by_prefix(*(routed or self._cut(block, keys)), list(numbers), sent)
        else:
            self._keep(self.prefix, Lines(block, numbers), sent)

    def _check_each(self, lines: list[bytes]) -> tuple[list[int], Sequence[int], list[_OwnKeys]]:
        """Rejects the bad lines. Gives the indexes, numbers and reserved keys of the good ones."""
        kept, numbers, keys = [], array("I"), []
        for index, line in enumerate(lines):
            if line.isspace():
                continue
            self.count += 1
            try:
                keys.append(_checked_keys(line, self.context))
            except JSON_ERRORS as error:
                self.context.rejects.add(json_error(error, self.count, line))
            else:
                kept.append(index)
                numbers.append(self.count)
        return kept, numbers, keys

    def _cut(self, block: bytes, keys: list[_OwnKeys]) -> tuple[list[bytes], list[str]]:
        """Each line without its reserved keys, and each line's prefix."""
        if cut := _cut_plain_keys(block, keys):
            lines = io.BytesIO(cut).readlines()
        else:
            pairs = zip(io.BytesIO(block), keys, strict=True)
            lines = [line if found == _NO_KEYS else _cut_keys(line) for line, found in pairs]
        return lines, [found.prefix(self.prefix) for found in keys]

    def _keep_by_prefix(
        self, lines: list[bytes], prefixes: list[str], numbers: list[int], sent: _Sent
    ) -> None:
        if (ignored := self.context.prefix_ignored) and set(prefixes) != {self.prefix}:
            ignored.set()
            prefixes = [self.prefix] * len(lines)
        by_prefix: defaultdict[str, list[int]] = defaultdict(list)
        for index, prefix in enumerate(prefixes):
            by_prefix[prefix].append(index)
        for prefix, indexes in by_prefix.items():
            data = b"".join([lines[index] for index in indexes])
            group = Lines(data, array("I", [numbers[index] for index in indexes]))
            self._keep(prefix, group, sent and [sent[index] for index in indexes])

    def _keep(self, prefix: str, block: Lines, sent: _Sent) -> None:
        if block.numbers:
            records = JsonRecords([block], [b"\0".join(sent)] if sent else None)
            add_group(self.groups, prefix, records)


def _checked_keys(line: bytes, context: ReadContext) -> _OwnKeys:
    line.decode()
    try:
        return _read_keys(line)
    except msgspec.ValidationError:
        msgspec.json.decode(line, type=Raw)  # a syntax error is reported first
        if not context.prefix_ignored:
            raise
    # The prefix is not a string, which does not matter to a source that ignores prefixes.
    get = msgspec.json.decode(line, type=dict[str, Raw]).get
    context.prefix_ignored.set()
    return _OwnKeys(get("__source", _ABSENT), get("__source.bytes", _ABSENT), destination=None)


def as_lines(values: Sequence[bytes]) -> bytes:
    """The values, one on each line. A value that spans lines loses its white space."""
    block = b"\n".join([*values, b""])
    if block.count(b"\n") == len(values):
        return block
    return b"\n".join([*(msgspec.json.format(value, indent=-1) for value in values), b""])


def _cut_trailing_keys(lines: list[bytes], default: str) -> tuple[list[bytes], list[str]] | None:
    """Validates lines that all end in their reserved keys, which is where most senders add them.

    Gives the lines without those keys, and their prefixes; None for any other lines. A line is
    valid if both of its parts are, and each distinct ending is parsed only once.
    """
    if not lines or not (found := _TRAILING_KEY.search(lines[0])):
        return None
    heads, _, tails = zip(*map(bytes.rpartition, lines, repeat(found[0])), strict=True)
    bare = [head + b"}\n" for head in heads]
    try:
        prefixes = {t: _read_only_keys(b'{"__destination' + t).prefix(default) for t in set(tails)}
        without_keys = list(map(_read_keys, bare)).count(_NO_KEYS)
    except (ValueError, RecursionError):
        return None
    # A head without a quote has no member, so the comma after it was a syntax error.
    if without_keys < len(bare) or not all(map(contains, heads, repeat(_QUOTE))):
        return None
    return bare, list(map(prefixes.__getitem__, tails))


def _cut_plain_keys(block: bytes, keys: list[_OwnKeys]) -> bytes | None:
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


def _cut_keys(record: bytes) -> bytes:
    kept = [text for key, text in members(record) if key not in OWN_KEYS]
    return b"{%b}\n" % b",".join(kept)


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
