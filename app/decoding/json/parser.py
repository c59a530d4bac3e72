"""Validates JSON records and groups them by prefix. Their bytes are kept as they were sent."""

import codecs
import io
import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from ...errors import ClientError, InvalidRecordError, MalformedError, TooLargeError
from ...records.arrow.kernels import is_utf8
from ...records.base import Lines, Records
from ...records.json.records import JsonRecords
from ...records.raw import not_utf8
from ..base import ReadContext
from ..body import add_group
from ..text_input import CR, JSON_ERRORS
from .reserved_keys import (
    NO_KEYS,
    ReservedKeys,
    cut_keys,
    cut_plain_keys,
    cut_trailing_keys,
    keys_without_prefix,
    prefix_of,
    read_keys,
)

ERROR_OFFSET = re.compile(r" \(byte (\d+)\)")

_MISTAKES = [
    ((b"NaN", b"Infinity"), "JSON has no NaN or Infinity; send null or a string"),
    ((b"//", b"/*", b"#"), "JSON has no comments"),
    ((b"'",), "strings need double quotes"),
]
_LONE_SURROGATE = re.compile(rb"(?i)\\ud[89ab]..(?=[^\\]|\\[^u])")
_NEAR_BYTES = 16


def json_error(error: Exception, record: int | None, text: bytes = b"") -> ClientError:
    """Turns one of `JSON_ERRORS` into a message for the client. `text` is what was parsed."""
    result: ClientError
    if isinstance(error, RecursionError):
        result = TooLargeError("the JSON nests too deeply; 200 levels are always accepted")
    elif isinstance(error, UnicodeDecodeError):
        result = not_utf8(error)
    elif not isinstance(error, msgspec.ValidationError):
        reason = str(error).removeprefix("JSON is malformed: ")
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
    found = ERROR_OFFSET.search(str(error))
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


@dataclass(slots=True)
class JsonParser:
    """Collects records with `add_lines` or `add_values`."""

    context: ReadContext
    prefix: str
    count: int = 0
    """The number of the last record so far, good or bad."""
    groups: dict[str, Records] = field(default_factory=dict)
    """The good records by prefix."""

    def add_values(self, values: Sequence[bytes]) -> None:
        """Takes JSON values, which may span lines."""
        self.add_lines(as_lines(values), values)

    def add_lines(self, block: bytes, sent: Sequence[bytes] | None = None) -> None:
        """Takes lines that each end in a line feed. `sent` is each as it arrived, if different."""
        # Line by line, as msgspec's decode_lines would let a record span lines or share one.
        lines = io.BytesIO(block).readlines()
        numbers: Sequence[int] = range(self.count + 1, self.count + 1 + len(lines))
        has_cr = CR in block
        try:
            if not is_utf8(block):
                block.decode()  # raises the error that says where
            routed = None if has_cr else cut_trailing_keys(lines, self.prefix)
            keys = [] if routed else list(map(read_keys, lines))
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
        if routed or keys.count(NO_KEYS) < len(keys):
            self._keep_by_prefix(*(routed or self._cut(block, keys)), numbers, sent)
        else:
            self._keep(self.prefix, Lines(block, numbers), sent)

    def _check_each(
        self, lines: list[bytes]
    ) -> tuple[list[int], Sequence[int], list[ReservedKeys]]:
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

    def _cut(self, block: bytes, keys: list[ReservedKeys]) -> tuple[list[bytes], list[str]]:
        """Each line without its reserved keys, and each line's prefix."""
        cut = cut_plain_keys(block, keys)
        lines = io.BytesIO(cut or block).readlines()
        if not cut:
            pairs = zip(lines, keys, strict=True)
            lines = [line if found == NO_KEYS else cut_keys(line) + b"\n" for line, found in pairs]
        return lines, [prefix_of(k.destination, k.dotted_prefix, self.prefix) for k in keys]

    def _keep_by_prefix(
        self,
        lines: list[bytes],
        prefixes: list[str],
        numbers: Sequence[int],
        sent: Sequence[bytes] | None,
    ) -> None:
        if (ignored := self.context.prefix_ignored) and set(prefixes) != {self.prefix}:
            ignored.set()
            prefixes = [self.prefix] * len(lines)
        by_prefix: defaultdict[str, list[int]] = defaultdict(list)
        for index, prefix in enumerate(prefixes):
            by_prefix[prefix].append(index)
        numbers = list(numbers)
        for prefix, indexes in by_prefix.items():
            data = b"".join([lines[index] for index in indexes])
            group = Lines(data, array("I", [numbers[index] for index in indexes]))
            self._keep(prefix, group, sent and [sent[index] for index in indexes])

    def _keep(self, prefix: str, block: Lines, sent: Sequence[bytes] | None) -> None:
        if block.numbers:
            add_group(
                self.groups, prefix, JsonRecords([block], [b"\0".join(sent)] if sent else None)
            )


def _checked_keys(line: bytes, context: ReadContext) -> ReservedKeys:
    line.decode()
    try:
        return read_keys(line)
    except msgspec.ValidationError:
        msgspec.json.decode(line, type=msgspec.Raw)  # a syntax error is reported first
        if not context.prefix_ignored:
            raise
        keys = keys_without_prefix(line)
        context.prefix_ignored.set()
        return keys


def as_lines(values: Sequence[bytes]) -> bytes:
    """The values, one on each line. A value that spans lines loses its white space."""
    block = b"\n".join([*values, b""])
    if block.count(b"\n") == len(values):
        return block
    return b"\n".join([*(msgspec.json.format(value, indent=-1) for value in values), b""])
