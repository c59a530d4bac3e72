"""Holds rows until their file's columns are known, and cuts files by measuring them.

A file has only the columns and types of the batches that have rows in it, as any other batch may
yet fail. So held rows keep their own batch's type, and rows whose type came from several batches
are never cut apart.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa

from ...records.lines import BLOCK_BYTES
from ...records.rows import count_leaves
from ..base import FileBody
from .chunks import AnyPiece, chunks_of, complete_pieces, concatenate, widest_type

_FULL_ENOUGH, _AIM = 0.85, 0.94
_SAMPLE_BYTES = 2 * BLOCK_BYTES
_WORTH_A_CALL = 3 * BLOCK_BYTES // 4
_LARGE_PIECE_BYTES = 8 * BLOCK_BYTES
_BYTES_PER_CELL = 4
"""What encoding takes for a cell, even one that is null."""


def held_size(rows: pa.Array) -> int:
    """Never 0, though rows of nulls have no buffers."""
    return int(rows.nbytes) + len(rows)


def slices_of(rows: pa.Array) -> Iterator[pa.Array]:
    """The rows in slices of at most 2 MiB, however uneven they are, or of one row."""
    if len(rows) < 2 or (size := held_size(rows)) <= 2 * BLOCK_BYTES:
        yield rows
        return
    step = max(1, len(rows) * BLOCK_BYTES // size)
    for start in range(0, len(rows), step):
        yield from slices_of(rows.slice(start, step))


class _Run(NamedTuple):
    rows: pa.StructArray
    size: float
    mixed: bool = False
    """Whether several batches gave the rows their type."""

    def part(self, start: int, count: int) -> "_Run":
        rows = self.rows.slice(start, count)
        return _Run(rows, self.size * len(rows) / len(self.rows))


class TableEncoder:
    def __init__(
        self,
        encode: Callable[[Iterable[pa.StructArray], pa.StructType, bool], FileBody],
        limit: int,
        joins_below: int,
        *,
        keep_whole: bool,
    ) -> None:
        """`keep_whole` cuts nothing before it is certain that all the rows need several files."""
        self._encode = encode
        self._limit = limit
        self._joins_below = joins_below
        self._keep_whole = keep_whole
        self._unconverted: list[AnyPiece] = []
        self._held: list[_Run] = []
        self._size = 0.0
        self._rows = 0
        self._size_per_file = float(limit)
        """How many held bytes the last measurement says will fill a file."""
        self._measured = False

    @property
    def room(self) -> int:
        return max(0, int(self._size_per_file - self._size))

    def write(self, pieces: Sequence[AnyPiece]) -> list[FileBody]:
        pieces = [*self._unconverted, *pieces]
        end = complete_pieces(pieces)
        self._unconverted = pieces[end:]
        self._hold(pieces[:end])
        files = []
        while not self._keep_whole and self._is_full() and (file := self._cut(last=False)):
            files.append(file)
        return files

    def finish(self) -> list[FileBody]:
        self._hold(self._unconverted)
        self._unconverted = []
        files = []
        while self._held and (file := self._cut(last=True)):
            files.append(file)
        return files

    def _hold(self, pieces: list[AnyPiece]) -> None:
        runs = (
            _Run(rows, held_size(rows), mixed)
            for chunk, mixed in chunks_of(pieces)
            for rows in ([chunk] if mixed else slices_of(chunk))
        )
        # Joining copies while `pieces` holds the originals, so a large batch joins only tiny runs.
        is_large = any(piece.size > _LARGE_PIECE_BYTES for piece in pieces)
        enough = _WORTH_A_CALL // 16 if is_large else _WORTH_A_CALL
        for (mixed, _), alike in groupby(runs, lambda run: (run.mixed, run.rows.type)):
            for run in alike if mixed else _in_blocks(alike, enough):
                self._held.append(run)
                self._size += run.size
                self._rows += len(run.rows)

    def _is_full(self) -> bool:
        if not self._measured and self._size >= max(self._size_per_file, 2 * _SAMPLE_BYTES):
            self._measure(self._rows_in(_SAMPLE_BYTES))
        return self._size >= self._size_per_file

    def _cut(self, *, last: bool) -> FileBody | None:
        """The next file; None if it would be far from full, and more rows may come."""
        fits, too_many, best = 0, self._rows + 1, None
        count = self._cut_near(self._rows_in(self._size_per_file * _AIM), 0)
        if last and (not self._measured or self._size <= self._size_per_file):
            count = self._rows
        for attempt in range(self._rows):
            file = self._measure(count)
            if file.size > self._limit:
                too_many = count
            else:
                fits, best = count, file
            is_closest = self._cut_near(fits + 1, fits) >= too_many
            if is_closest or _FULL_ENOUGH <= file.size / self._limit <= 1:
                break
            # Rows of very uneven size defeat the rule of three; halving always ends.
            guess = int(count * _AIM * self._limit / file.size)
            if attempt >= 3:
                guess = min((fits + too_many) // 2, 2 * count)
            count = self._cut_near(min(max(guess, fits + 1), too_many - 1), fits)
        if best and not last and fits == self._rows and best.size < _FULL_ENOUGH * self._limit:
            return None
        best = best or self._file(self._split(self._cut_near(1, 0))[0], bare=True)
        self._held = self._split(best.records)[1]
        self._rows -= best.records
        self._size = sum(run.size for run in self._held)
        return best

    def _measure(self, count: int) -> FileBody:
        runs, _ = self._split(count)
        file = self._file(runs, bare=False)
        self._size_per_file = sum(run.size for run in runs) * self._limit / file.size
        self._measured = True
        return file

    def _file(self, runs: list[_Run], *, bare: bool) -> FileBody:
        kind = widest_type(run.rows.type for run in runs)
        columns = count_leaves(kind)
        per_row = _BYTES_PER_CELL * columns
        widened = (_Run(run.rows, max(run.size, per_row * len(run.rows))) for run in runs)
        blocks = _in_blocks(widened, min(_WORTH_A_CALL, self._joins_below * columns))
        file = self._encode((block.rows for block in blocks), kind, bare)
        return replace(file, records=sum(len(run.rows) for run in runs))

    def _cut_near(self, count: int, above: int) -> int:
        """`count`, unless that cuts a mixed run: then its start if past `above`, else its end."""
        start = 0
        for run in self._held:
            end = start + len(run.rows)
            if run.mixed and start < count < end:
                return start if start > above else end
            start = end
        return count

    def _rows_in(self, size: float) -> int:
        count = 0
        for run in self._held:
            if run.size > size:
                return max(1, count + int(len(run.rows) * size / run.size))
            count += len(run.rows)
            size -= run.size
        return count

    def _split(self, count: int) -> tuple[list[_Run], list[_Run]]:
        for index, run in enumerate(self._held):
            if count < len(run.rows):
                if not count:
                    return self._held[:index], self._held[index:]
                front = [*self._held[:index], run.part(0, count)]
                return front, [run.part(count, len(run.rows)), *self._held[index + 1 :]]
            count -= len(run.rows)
        return self._held, []


def _in_blocks(runs: Iterable[_Run], enough: int) -> Iterator[_Run]:
    """Joins small runs and cuts large ones, so that each is worth a call and none takes long."""
    small: list[_Run] = []
    size = 0.0
    for run in runs:
        alone = run.size > enough
        if small and (alone or size + run.size > 2 * BLOCK_BYTES):
            yield _concatenated(small)
            small, size = [], 0
        if run.size > 2 * BLOCK_BYTES:
            step = max(1, int(len(run.rows) * BLOCK_BYTES / run.size))
            yield from (run.part(start, step) for start in range(0, len(run.rows), step))
        elif alone:  # joining copies, which would double a large batch's memory
            yield run
        else:
            small.append(run)
            size += run.size
    if small:
        yield _concatenated(small)


def _concatenated(runs: list[_Run]) -> _Run:
    return _Run(concatenate([run.rows for run in runs]), sum(run.size for run in runs))
