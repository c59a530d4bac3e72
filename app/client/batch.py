"""A run of whole records cut from a file, which knows where in the file it came from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from ..decoding.text_input import TextWindow
from ..units import MIB

LONGEST_RECORD = 64 * MIB
"""The service's default `maxBodyBytes`. A larger batch size raises it."""

BatchSize = Callable[[], int]
"""Asked before each cut, as a 413 lowers it."""


class InputLayout(ABC):
    """Where one file's records begin and end. Checking them is left to the service."""

    content_type: str
    unit = "line"
    """What the user knows a line as."""
    is_binary = False
    head_lines = 0
    """The lines that `body` puts before the data."""

    @abstractmethod
    def batches(self, size: BatchSize) -> Iterator["InputBatch"]: ...

    @abstractmethod
    def starts(self, data: bytes) -> list[int]:
        """The offset of each record, counted as the service counts. Slow, and seldom needed."""

    def body(self, data: bytes) -> list[bytes]:
        return [data]

    def count_lines(self, data: bytes) -> int:
        """The last one counts even without its line feed."""
        return data.count(b"\n", 0, -1) + bool(data)


@dataclass(eq=False)
class InputBatch:
    """The records of one request."""

    layout: InputLayout
    data: bytes
    line: int
    """The line on which the data starts."""
    span: range
    """Its share of the file's lines. A file's spans leave no gaps."""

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


def cut(
    layout: InputLayout,
    text: TextWindow,
    size: BatchSize,
    whole_length: Callable[[bytes, int, bool], int],
) -> Iterator[InputBatch]:
    """`whole_length(data, line, final)` measures the whole records that `data` starts with."""
    first, line = 1, layout.head_lines + 1
    while True:
        message = (
            f"{layout.unit} {line} is longer than {max(size(), LONGEST_RECORD) // MIB} MiB; "
            "check --format and, in CSV, that each quote is closed, "
            "or raise --batch-size and the service's maxBodyBytes"
        )
        for data, final in text.widening(size(), LONGEST_RECORD, message):
            if data and (length := whole_length(data, line, final)):
                break
        else:
            return
        text.skip(length)
        end = line + layout.count_lines(data := data[:length])
        yield InputBatch(layout, data, line, range(first, end))
        first = line = end
