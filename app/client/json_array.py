"""A JSON array of any length, cut between elements with its text left as it is."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from ..decoding.json_array import elements
from ..decoding.marks import separators
from ..errors import RefusedError
from .batch import LONGEST_RECORD, Batch, BatchSize, Layout, too_long

_gap = re.compile(rb"\s*+[\[,]?\s*+").match
_comma = re.compile(rb"\s*+,?\s*+").match


class JsonArray(Layout):
    content_type = "application/json"
    unit = "record"
    """An array is often all on one line."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = chunks
        self._held = bytearray()
        """What the parser has been given, and no batch has taken."""
        self._line = 1
        self._taken = 0
        self._found = 0
        """How many whole elements `_held` starts with."""
        self._end = 0
        """Where they end."""

    def batches(self, size: BatchSize) -> Iterator[Batch]:
        try:
            for block in elements(self._noted(size)):
                limit = size()
                for length in map(len, block):
                    start = self._after_gap(self._end)
                    if self._found and start + length > limit:
                        start -= self._end
                        yield self._take()
                    self._end = start + length
                    self._found += 1
        except RefusedError as error:
            raise self._located(error) from None
        if self._found:
            yield self._take()

    def starts(self, data: bytes) -> list[int]:
        starts, end = [], 0
        for block in elements(self.body(data)):
            for element in block:
                gap = _comma(data, end)
                assert gap, "the pattern matches the empty text"
                starts.append(gap.end())
                end = gap.end() + len(element)
        return starts

    def body(self, data: bytes) -> list[bytes]:
        return [b"[", data.rstrip(b", \t\r\n"), b"]"]

    def _noted(self, size: BatchSize) -> Iterator[bytes]:
        for chunk in self._chunks:
            # The parser looks for a cut only each time that its text has grown by half.
            if len(self._held) - self._end > 3 * (limit := max(size(), LONGEST_RECORD)):
                raise too_long(f"record {self._taken + self._found + 1}", limit)
            self._held += chunk
            yield chunk

    def _after_gap(self, offset: int) -> int:
        """Passes the bracket or comma before an element."""
        gap = _gap(self._held, offset)
        assert gap, "the pattern matches the empty text"
        return gap.end()

    def _take(self) -> Batch:
        start, first = self._after_gap(0), self._taken + 1
        line = self._line + self._held.count(b"\n", 0, start)
        with memoryview(self._held) as held:
            data = bytes(held[start : self._end])
        del self._held[: self._end]
        self._line = line + data.count(b"\n")
        self._taken += self._found
        self._found = self._end = 0
        return Batch(self, data, line, range(first, self._taken + 1))

    def _located(self, error: RefusedError) -> RefusedError:
        if error.record is None:
            return error
        start = self._after_gap(self._end)
        skipped = max(0, error.record - self._taken - self._found - 1)
        comma = next(islice(separators(b"[" + self._held[start:]), skipped, None), 0)
        start = self._after_gap(start + comma - 1) if comma else start
        line = self._line + self._held.count(b"\n", 0, start)
        return type(error)(f"line {line}, " + re.sub(r" \(byte \d+\)", "", str(error)))
