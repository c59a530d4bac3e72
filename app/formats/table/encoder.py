"""Buffers the rows of a table file, and splits them into files within `maxObjectBytes`.

The compressed size cannot be predicted, so rows are encoded on trial until a file is 85-100% full.
A file must have only the columns and types of the batches in it, as any other batch may still fail.
Buffered rows therefore keep their own batch's type, and a table shared by batches is never split.
"""

from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa

from ...records.arrow.types import concatenate, widest_type
from ...records.base import BLOCK_BYTES
from ...records.limits import count_leaves
from ...templates import FileInfo
from ..base import FileBody, NewFile
from .chunks import AnyChunk, count_ready, to_arrays
from .schema import memory_size, small_slices

_MIN_FILL, _TARGET_FILL = 0.85, 0.94  # as fractions of the limit
_SAMPLE_BYTES = 2 * BLOCK_BYTES
_CONCAT_BYTES = 3 * BLOCK_BYTES // 4
_LARGE_CHUNK_BYTES = 8 * BLOCK_BYTES
_BYTES_PER_CELL = 4  # the memory for encoding a cell, even a null one


class FilePlan(NamedTuple):
    """What is known of a file before its rows are encoded."""

    file: FileInfo | None  # None if only the size of the header and rows is wanted
    records: int
    minimal: bool = False  # turns off internal compression and optional metadata


class _Part(NamedTuple):
    rows: pa.StructArray
    size: float
    shared: bool = False  # whether the type comes from several batches

    def slice(self, start: int, count: int) -> "_Part":
        rows = self.rows.slice(start, count)
        return _Part(rows, self.size * len(rows) / len(self.rows))


@dataclass(eq=False)
class TableEncoder:
    """The `Encoder` of the table formats."""

    encode: Callable[[Iterable[pa.StructArray], pa.StructType, FilePlan], FileBody]
    new_file: NewFile
    limit: int
    concat_below: int
    keep_whole: bool  # whether rows are split into files only in `finish`, and only if need be
    has_room: Callable[[list[pa.StructArray], FileInfo], bool] | None = None
    """Whether the rows' count and totals fit their widths, as one row's always do. A format that
    sets it has the same columns for all batches, so its shared tables may be split."""

    def __post_init__(self) -> None:
        self._file: FileInfo | None = None
        self._unconverted: list[AnyChunk] = []
        self._parts: list[_Part] = []
        self._full: list[FileBody] = []
        self._size, self._rows = 0.0, 0
        self._size_per_file = float(self.limit)  # the `_size` that fills a file, by the last trial
        self._measured = False

    @property
    def free_bytes(self) -> int:
        return max(0, int(self._size_per_file - self._size))

    def write(self, chunks: Sequence[AnyChunk]) -> list[FileBody]:
        chunks = [*self._unconverted, *chunks]
        end = count_ready(chunks)
        self._unconverted = chunks[end:]
        self._add(chunks[:end])
        while not self.keep_whole and self._is_full() and (file := self._next_file(last=False)):
            self._full.append(file)
        files, self._full = self._full, []
        return files

    def finish(self) -> list[FileBody]:
        self._add(self._unconverted)
        self._unconverted = []
        while self._parts and (file := self._next_file(last=True)):
            self._full.append(file)
        files, self._full = self._full, []
        return files

    def _add(self, chunks: list[AnyChunk]) -> None:
        parts = (
            _Part(rows, memory_size(rows), shared and not self.has_room)
            for array, shared in to_arrays(chunks)
            for rows in ([array] if shared else small_slices(array))
        )
        # Concatenating copies rows that `chunks` still holds, so do less of it for a large batch.
        is_large = any(chunk.size > _LARGE_CHUNK_BYTES for chunk in chunks)
        threshold = _CONCAT_BYTES // 16 if is_large else _CONCAT_BYTES
        for (shared, _), group in groupby(parts, lambda part: (part.shared, part.rows.type)):
            for part in group if shared else _in_blocks(group, threshold):
                self._parts.append(part)
                self._size += part.size
                self._rows += len(part.rows)

    def _is_full(self) -> bool:
        if not self._measured and self._size >= max(self._size_per_file, 2 * _SAMPLE_BYTES):
            self._try_encode(self._rows_with_room(self._rows_within(_SAMPLE_BYTES), 1))
        return self._size >= self._size_per_file

    def _next_file(self, *, last: bool) -> FileBody | None:
        """Searches for a row count that fills a file. None if it is better to wait for more."""
        fits, too_many, best = 0, self._rows + 1, None
        count = self._boundary(self._rows_within(self._size_per_file * _TARGET_FILL), 0)
        if last and (not self._measured or self._size <= self._size_per_file):
            count = self._rows
        for attempt in range(self._rows):
            if (fewer := self._rows_with_room(count, max(1, fits))) < count:
                count, too_many = fewer, fewer + 1
            file = self._try_encode(count)
            if file.size > self.limit:
                too_many = count
            else:
                fits, best = count, file
            is_closest = self._boundary(fits + 1, fits) >= too_many
            if is_closest or _MIN_FILL <= file.size / self.limit <= 1:
                break
            # Scale the count in proportion. That can fail for uneven rows, so later bisect.
            guess = int(count * _TARGET_FILL * self.limit / file.size)
            if attempt >= 3:
                guess = min((fits + too_many) // 2, 2 * count)
            count = self._boundary(min(max(guess, fits + 1), too_many - 1), fits)
        if best and not last and fits == self._rows and best.size < _MIN_FILL * self.limit:
            return None
        best = best or self._encode_parts(self._split(self._boundary(1, 0))[0], minimal=True)
        self._parts = self._split(best.records)[1]
        self._rows -= best.records
        self._size = sum(part.size for part in self._parts)
        self._file = None
        return best

    def _current_file(self) -> FileInfo:
        """Every trial of one file has the same name, moment and `{random}`."""
        self._file = self._file or self.new_file()
        return self._file

    def _rows_with_room(self, count: int, known: int) -> int:
        """`count`, or fewer if a count or total would be too wide. `known` rows have room."""

        def overflows(rows: int) -> bool:
            arrays = [part.rows for part in self._split(rows)[0]]
            return bool(self.has_room and not self.has_room(arrays, self._current_file()))

        if not overflows(count):
            return count
        return bisect(range(count), False, known + 1, key=overflows) - 1

    def _try_encode(self, count: int) -> FileBody:
        parts, _ = self._split(count)
        file = self._encode_parts(parts, minimal=False)
        self._size_per_file = sum(part.size for part in parts) * self.limit / file.size
        self._measured = True
        return file

    def _encode_parts(self, parts: list[_Part], *, minimal: bool) -> FileBody:
        dtype = widest_type(part.rows.type for part in parts)
        columns = count_leaves(dtype)
        per_row = _BYTES_PER_CELL * columns
        padded = (_Part(part.rows, max(part.size, per_row * len(part.rows))) for part in parts)
        blocks = _in_blocks(padded, min(_CONCAT_BYTES, self.concat_below * columns))
        plan = FilePlan(self._current_file(), sum(len(part.rows) for part in parts), minimal)
        body = self.encode((block.rows for block in blocks), dtype, plan)
        return replace(body, records=plan.records, file=plan.file)

    def _boundary(self, count: int, above: int) -> int:
        """Moves a cut at row `count` out of a shared part: to its start if past `above`, or end."""
        start = 0
        for part in self._parts:
            end = start + len(part.rows)
            if part.shared and start < count < end:
                return start if start > above else end
            start = end
        return count

    def _rows_within(self, size: float) -> int:
        count = 0
        for part in self._parts:
            if part.size > size:
                return max(1, count + int(len(part.rows) * size / part.size))
            count += len(part.rows)
            size -= part.size
        return count

    def _split(self, count: int) -> tuple[list[_Part], list[_Part]]:
        for index, part in enumerate(self._parts):
            if count < len(part.rows):
                if not count:
                    return self._parts[:index], self._parts[index:]
                front = [*self._parts[:index], part.slice(0, count)]
                return front, [part.slice(count, len(part.rows)), *self._parts[index + 1 :]]
            count -= len(part.rows)
        return self._parts, []


def _in_blocks(parts: Iterable[_Part], threshold: int) -> Iterator[_Part]:
    """Concatenates parts up to `threshold` bytes, and splits those over 2 MiB."""
    small: list[_Part] = []
    size = 0.0
    for part in parts:
        alone = part.size > threshold
        if small and (alone or size + part.size > 2 * BLOCK_BYTES):
            yield _concatenated(small)
            small, size = [], 0
        if part.size > 2 * BLOCK_BYTES:
            step = max(1, int(len(part.rows) * BLOCK_BYTES / part.size))
            yield from (part.slice(start, step) for start in range(0, len(part.rows), step))
        elif alone:  # concatenating would copy it, and double a large batch's memory
            yield part
        else:
            small.append(part)
            size += part.size
    if small:
        yield _concatenated(small)


def _concatenated(parts: list[_Part]) -> _Part:
    return _Part(concatenate([part.rows for part in parts]), sum(part.size for part in parts))
