"""Reads CSV of any size a block at a time, from its start or from where an earlier read ended."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

from ...config.charsets import codec_name
from ...config.columns import Column
from ...errors import TooLargeError
from ...records.arrow.records import ArrowRecords
from ...records.lines import BLOCK_BYTES
from ...records.rejects import Rejects
from ..base import Position
from ..text_input import TextWindow
from . import header as csv_header
from .delimiter import check_separator
from .dialect import Dialect
from .row_checks import check_quotes
from .to_table import CellReader
from .tokenizer import LINE_END, Row, count_lines, tokenizer_for

MAX_ROW_BYTES = 16 * 2**20

_TOP_BYTES = 2**13
_SEP_LINE = re.compile(rb'"?sep=([\t !#-~])"?[,;\t]*+(?:\r\n?|\n)', re.IGNORECASE)


@dataclass(frozen=True)
class CsvBlock:
    records: ArrowRecords
    """May be empty. Still has sftpost's own columns, which `routing.by_prefix` takes out."""
    start: Position
    end: Position
    _data: bytes
    _dialect: Dialect

    def line_of(self, number: int) -> int:
        """The line on which a record of this block, good or bad, starts."""
        return self._rows[number - self.start.count - 1].line

    def offset_of(self, number: int) -> int:
        return self.start.offset + self._rows[number - self.start.count - 1].start

    @cached_property
    def _rows(self) -> list[Row]:
        rows = tokenizer_for(self._dialect).rows(self._data, self.start.line, final=True)
        cells = CellReader(self._dialect, self.start.names, keep_originals=False)
        return list(cells.records_among(rows))


@dataclass
class CsvReader:
    """Reads one body or file. Records are numbered from its start, and cells stay text."""

    dialect: Dialect
    rejects: Rejects
    columns: Sequence[Column] | None = None
    """Declared columns: the names of cells when there is no header."""
    keep_originals: bool = False
    resume: Position | None = None
    """The `end` of the last block that an earlier reader gave."""
    growing: bool = False
    """Whether more may be appended, so that an unfinished last row waits."""
    header: Row | None = field(default=None, init=False)
    """The header, once this reader has passed it."""
    names: Sequence[str] = field(default=(), init=False)
    """The columns' names, once they are known."""

    @property
    def first_byte(self) -> int:
        """Where in the file the chunks must start. Only UTF-8 can be entered midway."""
        if not self.resume or codec_name(self.dialect.charset):
            return 0
        return max(0, self.resume.offset - 1)

    def blocks(self, chunks: Iterable[bytes]) -> Iterator[CsvBlock]:
        charset, origin = self.dialect.charset, self.dialect.origin
        text = TextWindow.open(chunks, charset, origin, self.first_byte, growing=self.growing)
        start = _resume(text, self.resume) if self.resume else self._read_top(text)
        if start is None:
            return
        self.names = start.names
        dialect = replace(self.dialect, delimiter=start.delimiter)
        cells = CellReader(dialect, start.names, keep_originals=self.keep_originals)
        # JSON repeats the names in each row, so long ones call for smaller blocks.
        size = BLOCK_BYTES // max(1, sum(map(len, start.names)) // (32 * len(start.names)))
        while block := self._next_block(text, size, dialect, cells, start):
            yield block
            start = block.end

    def _next_block(
        self, text: TextWindow, size: int, dialect: Dialect, cells: CellReader, start: Position
    ) -> CsvBlock | None:
        grammar, first = tokenizer_for(dialect), start.count + 1
        for data, final in _windows(text, size, start.line):
            length = grammar.plain_length(data)
            if length and (records := cells.read_plain(data[:length], first)):
                count = len(records.numbers)
            elif every := list(grammar.rows(data, start.line, final=final)):
                rows = list(cells.records_among(every))
                length, count = every[-1].end, len(rows)
                records = cells.read_each(rows, first, self.rejects, data[:length])
            else:
                continue
            text.skip(length)
            line = start.line + count_lines(taken := data[:length])
            end = replace(start, offset=text.offset, line=line, count=start.count + count)
            return CsvBlock(records, start, end, taken, dialect)
        return None

    def _read_top(self, text: TextWindow) -> Position | None:
        """Reads as far as the first record; None if there is not even a header yet."""
        dialect, line = _skip_preamble(text, self.dialect)
        declared = [column.name for column in self.columns or ()]
        grammar = tokenizer_for(dialect)
        rows: list[Row] = []
        for data, final in _windows(text, _TOP_BYTES, line):
            whole_lines = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
            csv_header.check_format(data, dialect)
            check_separator(whole_lines, dialect, declared)
            filled = (r for r in grammar.rows(data, line, final=final) if r.text or not r.start)
            rows = list(islice(filled, csv_header.SAMPLE_ROWS))
            if len(rows) > 2 or (rows and len(data) > BLOCK_BYTES):
                break
        if not rows:
            return None
        dialect = csv_header.spaced(rows[0], dialect, declared)
        names = csv_header.column_names(rows, dialect, declared)
        if dialect.header:
            check_quotes(rows[0], len(names), dialect, data)
            self.header = rows[0]
            text.skip(rows[0].end)
            line += count_lines(rows[0].text) + 1
        return Position(text.offset, line, 0, names, dialect.delimiter)


def _resume(text: TextWindow, position: Position) -> Position:
    """Moves to `position`, and past the LF of a CRLF whose CR ended the last read."""
    text.skip(position.offset - 1 - text.offset)
    text.skip(2 if text.starts_with(b"\r\n") else position.offset - text.offset)
    return replace(position, offset=text.offset)


def _skip_preamble(text: TextWindow, dialect: Dialect) -> tuple[Dialect, int]:
    """Passes `skipLines`, a `sep=` line and empty rows; gives the dialect and the next line."""
    line = 1
    while True:
        views = (data for data, _ in _windows(text, _TOP_BYTES, line))
        data = next(filter(LINE_END.search, views), b"")
        if line <= dialect.skip_lines:
            ends = islice(LINE_END.finditer(data), dialect.skip_lines - line + 1)
            length = max((end.end() for end in ends), default=0)
            for skipped in data[:length].splitlines(keepends=True):
                if sep := _SEP_LINE.match(skipped):
                    dialect = replace(dialect, delimiter=sep[1].decode())
        elif dialect.cells:
            length = 0
        elif sep := _SEP_LINE.match(data):
            dialect, length = replace(dialect, delimiter=sep[1].decode()), sep.end()
        elif dialect.keep_empty_rows and not dialect.header:
            length = 0
        else:
            length = tokenizer_for(dialect).spacing_length(data)
        if not length:
            return dialect, line
        text.skip(length)
        line += count_lines(data[:length])


def _windows(text: TextWindow, size: int, line: int) -> Iterator[tuple[bytes, bool]]:
    """Ever longer views of what comes next, for as long as the caller finds no whole row."""
    while True:
        data, final = text.peek(size)
        yield data, final
        if final or len(data) < size - 1:
            return
        if size > MAX_ROW_BYTES:
            raise TooLargeError(
                f"the row on line {line} is longer than {MAX_ROW_BYTES >> 20} MiB, "
                "or has a quote that is never closed"
            )
        size = min(4 * size, MAX_ROW_BYTES + 3)
