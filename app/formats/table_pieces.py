"""Records that a format with columns has accepted."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from ..records.lines import BLOCK_BYTES, Lines
from .layout import Layout


@dataclass(frozen=True, slots=True)
class TablePiece:
    chunks: list[pa.StructArray]
    layout: Layout
    size: int

    @property
    def count(self) -> int:
        return sum(map(len, self.chunks))


@dataclass(frozen=True, slots=True)
class Postponed:
    """JSON that is known to fit `layout`. Its table may turn out to need less than that."""

    lines: Lines
    layout: Layout
    size: int
    tables: Callable[[Lines], list[TablePiece]]

    @property
    def count(self) -> int:
        return self.lines.count


AnyPiece = TablePiece | Postponed


def as_tables(pieces: Iterable[AnyPiece]) -> Iterator[TablePiece]:
    """In order, with each run of postponed pieces converted at once."""
    run: list[Postponed] = []
    size = 0
    for piece in pieces:
        alike = isinstance(piece, Postponed) and run and piece.tables == run[0].tables
        if run and not (alike and size < BLOCK_BYTES):
            yield from _converted(run)
            run, size = [], 0
        if isinstance(piece, Postponed):
            run.append(piece)
            size += piece.lines.size
        else:
            yield piece
    if run:
        yield from _converted(run)


def _converted(run: list[Postponed]) -> list[TablePiece]:
    count = sum(piece.count for piece in run)
    return run[0].tables(Lines(b"".join(piece.lines.data for piece in run), range(1, count + 1)))
