"""Cuts a file into batches of whole records, and chooses among them by ranges of lines."""

import io
import re
import sys
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise
from typing import Self

from ..decoding.registry import BY_NAME, Decoder
from ..decoding.text_input import TextWindow, first_block, sniff_json, with_line_feeds
from ..errors import TooLargeError
from ..units import MIB

LONGEST_RECORD = 64 * MIB
"""The service's default `maxBodyBytes`. A larger batch size raises it."""
END = sys.maxsize
"""Where a range without a last number stops."""
_ARRAY_OF_OBJECTS = re.compile(rb"\s*+\[\s*+\{")

BatchSize = Callable[[], int]
"""Returns the bytes of the next batch. It is called before each cut, as a 413 lowers the size."""


class InputLayout(ABC):
    """Where one file's records begin and end. Checking them is left to the service."""

    content_type: str
    unit = "line"
    """The word for one line of the file in messages."""
    is_binary = False
    head_lines = 0
    """The lines that `body` puts before the data."""

    @abstractmethod
    def batches(self, size: BatchSize) -> Iterator["InputBatch"]: ...

    def starts(self, data: bytes) -> list[int]:
        """Each record's offset, or none if they cannot be told apart. Slow, and seldom needed."""
        return []

    def body(self, data: bytes) -> list[bytes]:
        return [data]

    def count_lines(self, data: bytes) -> int:
        """The last line counts even without a line feed."""
        return data.count(b"\n", 0, -1) + bool(data)


@dataclass(eq=False)
class InputBatch:
    """The records of one request."""

    layout: InputLayout
    data: bytes
    line: int
    """The line on which the data starts."""
    span: range
    """The lines that it covers. The first batch covers any header too, so spans leave no gaps."""

    @cached_property
    def starts(self) -> list[int]:
        return self.layout.starts(self.data)

    @cached_property
    def lines(self) -> list[int]:
        """The line on which each record starts."""
        gaps = (self.data[start:end] for start, end in pairwise([0, *self.starts]))
        return list(accumulate(map(self.layout.count_lines, gaps), initial=self.line))[1:]

    def split(self, count: int) -> tuple["InputBatch", "InputBatch"]:
        """The first `count` records, and the rest."""
        at, line = self.starts[count], self.lines[count]
        return (
            InputBatch(self.layout, self.data[:at], self.line, range(self.span.start, line)),
            InputBatch(self.layout, self.data[at:], line, range(line, self.span.stop)),
        )

    def describe(self, record: int | None) -> str:
        """Where a record is, given its number in this batch; without one, where the batch is."""
        unit, first, last = self.layout.unit, self.span.start, self.span.stop - 1
        if record is None and self.layout.is_binary:
            return "the whole file"
        if record is None:
            return f"{unit} {first}" if first >= last else f"{unit}s {first}-{last}"
        if 0 < record <= len(self.lines):
            return f"{unit} {self.lines[record - 1]}"
        return f"record {record}"


class Ranges:
    """A set of lines, written as `1-500,901-`; by default all. Adjacent ranges are joined."""

    def __init__(self, ranges: Iterable[range] = (range(1, END),)) -> None:
        self.ranges: list[range] = []
        for span in sorted(filter(None, ranges), key=lambda span: span.start):
            if self.ranges and span.start <= (last := self.ranges[-1]).stop:
                self.ranges[-1] = range(last.start, max(last.stop, span.stop))
            else:
                self.ranges.append(span)

    @classmethod
    def parse(cls, text: str) -> Self:
        ranges = []
        for part in text.split(","):
            match = re.fullmatch(r"([1-9]\d{0,17})(?:(-)(\d{0,18}))?", part.strip())
            last = match and int(match[3] or END - 1 if match[2] else match[1])
            if not match or not last or last < int(match[1]):
                raise ValueError("must be ranges that count from 1, such as 1-500,901-")
            ranges.append(range(int(match[1]), last + 1))
        return cls(ranges)

    def __str__(self) -> str:
        return ",".join(map(_format_range, self.ranges))

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def minus(self, other: "Ranges") -> "Ranges":
        left = self.ranges
        for removed in other.ranges:
            before = [range(span.start, min(span.stop, removed.start)) for span in left]
            after = [range(max(span.start, removed.stop), span.stop) for span in left]
            left = Ranges(before + after).ranges
        return Ranges(left)

    def select(self, batch: InputBatch) -> Iterator[InputBatch]:
        """The parts of a batch whose records start within these ranges."""
        for span in self.ranges:
            if span.start <= batch.span.start and batch.span.stop <= span.stop:
                yield batch
            elif span.start < batch.span.stop and batch.span.start < span.stop:
                first, stop = (bisect_left(batch.lines, at) for at in (span.start, span.stop))
                if first < stop:
                    part = batch.split(stop)[0] if stop < len(batch.lines) else batch
                    yield part.split(first)[1] if first else part


def _format_range(span: range) -> str:
    if span.stop == END:
        return f"{span.start}-"
    return f"{span.start}-{span.stop - 1}" if len(span) > 1 else f"{span.start}"


class TextLines(InputLayout):
    """Text, of which every line is a record. The base of all layouts that are cut between lines."""

    content_type = "text/plain"
    _record = re.compile(rb".+\n?|\n")

    def __init__(self, chunks: Iterable[bytes], unit: str = "line") -> None:
        self._text, self.unit = TextWindow(chunks), unit

    def batches(self, size: BatchSize) -> Iterator[InputBatch]:
        first, line = 1, self.head_lines + 1
        while True:
            message = (
                f"{self.unit} {line} is longer than {max(size(), LONGEST_RECORD) // MIB} MiB; "
                "check --format and, in CSV, that each quote is closed, "
                "or raise --batch-size and the service's maxBodyBytes"
            )
            for data, final in self._text.widening(size(), LONGEST_RECORD, message):
                if data and (length := self._whole_length(data, line, final)):
                    break
            else:
                return
            self._text.skip(length)
            end = line + self.count_lines(data := data[:length])
            yield InputBatch(self, data, line, range(first, end))
            first = line = end

    def starts(self, data: bytes) -> list[int]:
        return [record.start() for record in self._record.finditer(data)]

    def _whole_length(self, data: bytes, line: int, final: bool) -> int:
        """The bytes of the whole records that `data`, which starts on `line`, starts with."""
        return len(data) if final else data.rfind(b"\n") + 1


class JsonLines(TextLines):
    """NDJSON, in which a blank line is not a record."""

    content_type = "application/x-ndjson"
    _record = re.compile(rb"(?m)^[^\S\n]*+\S.*")


class Document(InputLayout):
    """A file that is sent whole: one JSON object or envelope, bytes, Parquet or Avro."""

    def __init__(self, chunks: Iterable[bytes], decoder: Decoder) -> None:
        self.content_type, self.is_binary = decoder.media_types[0], decoder.is_binary
        self._chunks = chunks

    def batches(self, size: BatchSize) -> Iterator[InputBatch]:
        limit = max(size(), LONGEST_RECORD)
        held = io.BytesIO()
        for chunk in self._chunks:
            held.write(chunk)
            if held.tell() > limit:
                raise TooLargeError(
                    f"the file cannot be cut between records, and is longer than {limit // MIB} "
                    "MiB; check --format, or raise --batch-size and the service's maxBodyBytes"
                )
        if data := held.getvalue():
            yield InputBatch(self, data, 1, range(1, self.count_lines(data) + 1))


def json_layout(text: Iterator[bytes], *, named_lines: bool) -> InputLayout:
    """A file whose name says NDJSON is taken as lines, unless it is an array of objects."""
    top = first_block(text)
    chunks, shape = chain([top], text), sniff_json(top, lenient=True)
    if shape == "array" and (not named_lines or _ARRAY_OF_OBJECTS.match(top)):
        from ..decoding.json import parser, reader  # slow to load

        # `elements` tries a cut only when its text has grown by half, so it may hold three records.
        lines = map(parser.as_lines, reader.elements(chunks, 3 * LONGEST_RECORD))
        return JsonLines(lines, unit="record")  # each line is one element of the array
    if shape == "lines" or named_lines:
        return JsonLines(with_line_feeds(chunks, is_json=True))
    return Document(chunks, BY_NAME["json"])
