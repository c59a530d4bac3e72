"""Records that a format with columns has accepted."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import pyarrow as pa

from ..records.base import Records
from ..records.lines import BLOCK_BYTES, Lines
from ..records.rejects import Rejects
from ..records.survey import survey
from .layout import Layout


@dataclass(frozen=True, slots=True)
class TablePiece:
    chunks: list[pa.StructArray]
    layout: Layout
    size: int

    @property
    def count(self) -> int:
        return sum(map(len, self.chunks))

    @property
    def cells(self) -> int:
        """Unlike the layout's, this gives an object in a list only its own columns."""
        return sum(map(survey(self.layout.kind).count_values, self.chunks)) - self.count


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


@dataclass(frozen=True, slots=True)
class Part:
    """One batch's rows in a table that several share."""

    whole: TablePiece
    rows: range
    layout: Layout
    size: int

    @property
    def count(self) -> int:
        return len(self.rows)


AnyPiece = TablePiece | Postponed | Part
Prepare = Callable[[Records, Rejects], list[TablePiece]]


def chunks_of(pieces: Iterable[AnyPiece]) -> Iterator[pa.StructArray]:
    """The rows, in order. Neighbours that belong together are converted, or cut out, at once."""
    run: list[AnyPiece] = []
    size = 0
    for piece in pieces:
        if run and not _continues(run[-1], piece, size):
            yield from _chunks(run)
            run, size = [], 0
        run.append(piece)
        size += piece.lines.size if isinstance(piece, Postponed) else 0
    if run:
        yield from _chunks(run)


def _continues(last: AnyPiece, piece: AnyPiece, size: int) -> bool:
    if isinstance(last, Postponed) and isinstance(piece, Postponed):
        return piece.tables == last.tables and size < BLOCK_BYTES
    if isinstance(last, Part) and isinstance(piece, Part):
        return piece.whole is last.whole and piece.rows.start == last.rows.stop
    return False


def _chunks(run: list[AnyPiece]) -> list[pa.StructArray]:
    first, count = run[0], sum(piece.count for piece in run)
    if isinstance(first, TablePiece):
        return first.chunks
    if isinstance(first, Part):
        if count == first.whole.count:
            return first.whole.chunks
        return list(pa.chunked_array(first.whole.chunks).slice(first.rows.start, count).chunks)
    data = b"".join(piece.lines.data for piece in run if isinstance(piece, Postponed))
    tables = first.tables(Lines(data, range(1, count + 1)))
    return [chunk for table in tables for chunk in table.chunks]
