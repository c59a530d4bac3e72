"""Sets of lines or records of a file, written as `1-500,901-`."""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import Self

from .batch import InputBatch

_END = sys.maxsize


class Ranges:
    """A set of numbers, by default all. Adjacent ranges are joined, so it stays small."""

    def __init__(self, ranges: Iterable[range] = (range(1, _END),)) -> None:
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
            last = match and int(match[3] or _END - 1 if match[2] else match[1])
            if not match or not last or last < int(match[1]):
                raise ValueError("must be ranges that count from 1, such as 1-500,901-")
            ranges.append(range(int(match[1]), last + 1))
        return cls(ranges)

    def __str__(self) -> str:
        return ",".join(map(_format_range, self.ranges))

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def plus(self, span: range) -> "Ranges":
        return Ranges([*self.ranges, span])

    def minus(self, other: "Ranges") -> "Ranges":
        left = self.ranges
        for removed in other.ranges:
            before = [range(span.start, min(span.stop, removed.start)) for span in left]
            after = [range(max(span.start, removed.stop), span.stop) for span in left]
            left = Ranges(before + after).ranges
        return Ranges(left)

    def up_to(self, stop: int) -> "Ranges":
        return self.minus(Ranges([range(stop, _END)]))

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
    if span.stop == _END:
        return f"{span.start}-"
    return f"{span.start}-{span.stop - 1}" if len(span) > 1 else f"{span.start}"
