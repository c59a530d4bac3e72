"""Checks JSON records and gathers them by prefix, passing their bytes through."""

import codecs
import io
import re
from array import array
from collections import defaultdict
from collections.abc import Sequence

import msgspec

from ...errors import ClientError, InvalidRecordError, MalformedError, TooLargeError
from ...records.arrow.kernels import is_utf8
from ...records.base import MAX_PREFIXES, Records
from ...records.json.records import JsonRecords
from ...records.lines import Lines
from ...records.raw import not_utf8
from ..options import Options
from .reserved_keys import (
    UNMARKED,
    ReservedKeys,
    cut_marks,
    cut_usual_marks,
    marks_without_prefix,
    peel_marks,
    prefix_of,
    read_marks,
)

JSON_FAULTS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

FAULT_OFFSET = re.compile(r" \(byte (\d+)\)")

_HABITS = [
    ((b"NaN", b"Infinity"), "JSON has no NaN or Infinity; send null or a string"),
    ((b"//", b"/*", b"#"), "JSON has no comments"),
    ((b"'",), "strings need double quotes"),
]
_LONE_SURROGATE = re.compile(rb"(?i)\\ud[89ab]..(?=[^\\]|\\[^u])")
_NEAR_BYTES = 16


def refusal(error: Exception, record: int | None, text: bytes = b"") -> ClientError:
    """Words one of `JSON_FAULTS` for the caller. `text` is what was being parsed."""
    refused: ClientError
    if isinstance(error, RecursionError):
        refused = TooLargeError("the JSON nests too deeply; 200 levels are always accepted")
    elif isinstance(error, UnicodeDecodeError):
        refused = not_utf8(error)
    elif not isinstance(error, msgspec.ValidationError):
        fault = str(error).removeprefix("JSON is malformed: ")
        refused = MalformedError(f"malformed JSON: {fault}{_likely_cause(error, text)}")
    elif "__destination" in str(error):
        reason = 'the prefix must be a string, as in {"__destination": {"prefix": "a/"}}'
        refused = InvalidRecordError(reason, field="__destination.prefix")
    else:
        refused = InvalidRecordError(
            f"must be a JSON object, not {str(error).rpartition('got ')[2]}"
        )
    refused.record = record
    return refused


def fault_offset(error: Exception, text: bytes) -> int:
    found = FAULT_OFFSET.search(str(error))
    return int(found[1]) if found else len(text)


def _likely_cause(error: Exception, text: bytes) -> str:
    at = fault_offset(error, text)
    if _LONE_SURROGATE.search(text, max(0, at - _NEAR_BYTES), at + _NEAR_BYTES):
        return "; a \\u escape is half of a surrogate pair, as when an emoji is cut"
    if at == len(text) and text.endswith(b"\n") and text.count(b"\n") == 1:
        return "; NDJSON holds a whole record on each line, unlike an application/json array"
    if text[:at].rstrip(b"{").endswith(b"\r"):
        return "; some lines end in CR alone and others in LF; use one kind of line end"
    if text[:at].endswith(b"}{"):
        return "; records need a line each (curl keeps lines with --data-binary, not with -d)"
    return _habit(text, at)


def _habit(text: bytes, at: int) -> str:
    return next((f"; {cause}" for start, cause in _HABITS if text.startswith(start, at)), "")


class JsonParser:
    """Takes one batch's records, a block at a time."""

    def __init__(self, options: Options, prefix: str) -> None:
        self.count = 0
        self._options = options
        self._prefix = prefix
        self._blocks: defaultdict[str, list[Lines]] = defaultdict(list)
        self._sent: defaultdict[str, list[bytes]] = defaultdict(list)

    def groups(self) -> dict[str, Records]:
        return {p: JsonRecords(blocks, self._sent.get(p)) for p, blocks in self._blocks.items()}

    def add_values(self, values: Sequence[bytes]) -> None:
        """Takes JSON values, which may span lines."""
        self.add_lines(one_a_line(values), values)

    def add_lines(self, block: bytes, sent: Sequence[bytes] | None = None) -> None:
        """Takes lines that each end in a line feed. `sent` is each as it arrived, if different."""
        # Line by line, as msgspec's decode_lines would let a record span lines or share one.
        lines = io.BytesIO(block).readlines()
        numbers: Sequence[int] = range(self.count + 1, self.count + 1 + len(lines))
        try:
            if not is_utf8(block):
                block.decode()  # for its error
            peeled = None if b"\r" in block else peel_marks(lines, self._prefix)
            marks = [] if peeled else list(map(read_marks, lines))
            self.count += len(lines)
        except JSON_FAULTS:
            peeled = None
            lines = [line.removeprefix(codecs.BOM_UTF8) for line in lines]  # of joined files
            kept, numbers, marks = self._check_each(lines)
            lines = [lines[index] for index in kept]
            sent = sent and [sent[index] for index in kept]
            block = b"".join(lines)
        if not self._options.keep_originals:
            sent = None
        elif sent is None:
            sent = block.split(b"\n")[:-1]
        if b"\r" in block:  # white space in JSON, but a line end to many readers
            block = block.replace(b"\r", b" ")
        if peeled or marks.count(UNMARKED) < len(marks):
            self._route(*(peeled or self._cut(block, marks)), numbers, sent)
        else:
            self._keep(self._prefix, Lines(block, numbers), sent)

    def _check_each(
        self, lines: list[bytes]
    ) -> tuple[list[int], Sequence[int], list[ReservedKeys]]:
        kept, numbers, marks = [], array("I"), []
        for index, line in enumerate(lines):
            if line.isspace():
                continue
            self.count += 1
            try:
                marks.append(_checked_marks(line, self._options))
            except JSON_FAULTS as error:
                self._options.rejects.add(refusal(error, self.count, line))
            else:
                kept.append(index)
                numbers.append(self.count)
        return kept, numbers, marks

    def _cut(self, block: bytes, marks: list[ReservedKeys]) -> tuple[list[bytes], list[str]]:
        """Each line without its marks, and each line's prefix."""
        cut = cut_usual_marks(block, marks)
        lines = io.BytesIO(cut or block).readlines()
        if not cut:
            pairs = zip(lines, marks, strict=True)
            lines = [line if mark == UNMARKED else cut_marks(line) + b"\n" for line, mark in pairs]
        return lines, [prefix_of(mark.route, mark.dotted, self._prefix) for mark in marks]

    def _route(
        self,
        lines: list[bytes],
        prefixes: list[str],
        numbers: Sequence[int],
        sent: Sequence[bytes] | None,
    ) -> None:
        if (ignored := self._options.prefix_ignored) and set(prefixes) != {self._prefix}:
            ignored.set()
            prefixes = [self._prefix] * len(lines)
        places: defaultdict[str, list[int]] = defaultdict(list)
        for index, prefix in enumerate(prefixes):
            places[prefix].append(index)
        numbers = list(numbers)
        for prefix, indexes in places.items():
            data = b"".join([lines[index] for index in indexes])
            group = Lines(data, array("I", [numbers[index] for index in indexes]))
            self._keep(prefix, group, sent and [sent[index] for index in indexes])

    def _keep(self, prefix: str, block: Lines, sent: Sequence[bytes] | None) -> None:
        if not block.numbers:
            return
        self._blocks[prefix].append(block)
        if len(self._blocks) > MAX_PREFIXES:
            reason = f"the batch has more than {MAX_PREFIXES} prefixes; split it"
            raise TooLargeError(reason, record=block.numbers[0])
        if sent:
            self._sent[prefix].append(b"\0".join(sent))


def _checked_marks(line: bytes, options: Options) -> ReservedKeys:
    line.decode()
    try:
        return read_marks(line)
    except msgspec.ValidationError:
        msgspec.json.decode(line, type=msgspec.Raw)  # bad syntax is the better thing to report
        if not options.prefix_ignored:
            raise
        marks = marks_without_prefix(line)
        options.prefix_ignored.set()
        return marks


def one_a_line(values: Sequence[bytes]) -> bytes:
    block = b"\n".join([*values, b""])
    if block.count(b"\n") == len(values):
        return block
    return b"\n".join([*(msgspec.json.format(value, indent=-1) for value in values), b""])
