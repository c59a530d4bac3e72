"""Tracks which bytes of an upload have arrived, as a client may write them in any order."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter


class WrittenRanges:
    """The parts of a file that have been written: in order, and with gaps between them."""

    def __init__(self) -> None:
        self.ranges: list[tuple[int, int]] = []

    @property
    def prefix(self) -> int:
        """Where the first gap starts."""
        return self.ranges[0][1] if self.ranges and not self.ranges[0][0] else 0

    def add(self, start: int, end: int) -> None:
        first = bisect_left(self.ranges, start, key=itemgetter(1))
        last = bisect_right(self.ranges, end, key=itemgetter(0))
        if first < last:
            start, end = min(start, self.ranges[first][0]), max(end, self.ranges[last - 1][1])
        if start < end:
            self.ranges[first:last] = [(start, end)]

    def cut(self, size: int) -> None:
        self.ranges = [(start, min(end, size)) for start, end in self.ranges if start < size]

    def gaps(self, size: int) -> Iterator[tuple[int, int]]:
        position = 0
        for start, end in [*self.ranges, (size, size)]:
            if position < min(start, size):
                yield position, min(start, size)
            position = end
