"""Reads CSV of any size a block at a time, from its start or from where an earlier read ended."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice

import pyarrow as pa

from ...config.columns import input_fields
from ...errors import ClientError
from ...records.arrow.records import ArrowRecords, concat_records
from ...records.base import BLOCK_BYTES
from ...records.limits import expect_memory
from ..base import MAX_LINE_BYTES, Blocks, Position, ReadContext, RecordBlock, RecordLocation
from ..lookalikes import is_like_records
from ..tables import body_block, by_prefix, check_name_bytes
from ..text_input import TextWindow, open_window
from ..trailer import Trailer
from . import header as csv_header
from .dialect import Dialect, dialect_of, from_parameters
from .to_table import CellReader, check_quotes
from .tokenizer import LINE_END, Row, Tokenizer, count_lines, tokenizer_for

_TOP_BYTES = 2**13
_SEP_LINE = re.compile(rb'"?sep=([\t !#-~])"?[,;\t]*+(?:\r\n?|\n)', re.IGNORECASE)


def read(chunks: Iterable[bytes], context: ReadContext, delimiter: str = ",") -> Blocks:
    """`delimiter` is the default for a body, whose Content-Type may name another."""
    if not context.is_body:
        for block in CsvReader(dialect_of(context.settings), context).blocks(chunks):
            yield RecordBlock(by_prefix(block.records, context), block.end, block.locate)
        return
    reader = CsvReader(from_parameters(context.parameters, delimiter), context)
    parts, size = [], 0
    for block in reader.blocks(chunks):
        row_names = sum(len(name) + 4 for name in reader.names)
        check_name_bytes(block.end.count * row_names, context.max_bytes)
        parts.append(block.records)
        expect_memory(working=(size := size + block.records.size))
    if not parts:
        columns = {name: pa.array([], pa.string()) for name in reader.names if name}
        parts = [ArrowRecords(pa.table(columns), [])]
    yield body_block(concat_records(parts), context)


read_tsv = partial(read, delimiter="\t")


@dataclass(frozen=True)
class CsvBlock:
    """The records between two positions, and their text, in which to locate them."""

    records: ArrowRecords
    """May be empty. Still has sftpost's own columns, which `by_prefix` takes out."""
    start: Position
    end: Position
    _data: bytes
    _cells: CellReader

    def locate(self, number: int) -> RecordLocation:
        row = self._rows[number - self.start.count - 1]
        return RecordLocation(number, row.line, self.start.offset + row.start, row.text)

    @cached_property
    def _rows(self) -> list[Row]:
        rows = self._cells.tokenizer.rows(self._data, self.start.line, final=True)
        return list(self._cells.records_among(rows))


@dataclass
class CsvReader:
    """Reads one body or file. Records are numbered from its start, and cells stay text."""

    dialect: Dialect
    context: ReadContext
    header: Row | None = field(default=None, init=False)
    """The header, once this reader has passed it."""
    names: Sequence[str] = field(default=(), init=False)
    """The columns' names, once they are known."""

    def blocks(self, chunks: Iterable[bytes]) -> Iterator[CsvBlock]:
        context, charset, origin = self.context, self.context.charset, self.dialect.origin
        text = open_window(chunks, charset, origin, context.first_byte, growing=context.growing)
        # A `sep=` line is not known yet, and may name any of the usual delimiters.
        delimiters = f'{self.dialect.delimiter},;"'.encode()
        if (trailer := Trailer(context.settings.skip_last_lines, delimiter=delimiters)).lines:
            text.filter(trailer.strip)
        if start := context.resume:  # also skip the LF of a CRLF whose CR ended the last read
            text.skip(start.offset - 1 - text.offset)
            text.skip(2 if text.starts_with(b"\r\n") else start.offset - text.offset)
            start = replace(start, offset=text.offset)
        elif not (start := self._read_top(text)):
            return
        self.names = start.names
        dialect = replace(self.dialect, delimiter=start.delimiter)
        sample, _ = text.peek(csv_header.SAMPLE_BYTES)
        cells = CellReader(dialect, start.names, context.keep_originals, sample)
        # Long names get smaller blocks, as JSON output repeats them in every record.
        size = BLOCK_BYTES // max(1, sum(map(len, start.names)) // (32 * len(start.names)))
        while block := self._next_block(text, size, cells, start):
            yield block
            start = block.end
        if trailer.starts_with_record(start.count, partial(_is_like_records, cells.tokenizer)):
            context.skipped_record.set()

    def _next_block(
        self, text: TextWindow, size: int, cells: CellReader, start: Position
    ) -> CsvBlock | None:
        tokenizer, first = cells.tokenizer, start.count + 1
        for data, final in _windows(text, size, start.line):
            length = tokenizer.plain_length(data)
            if length and (records := cells.read_plain(data[:length], first)):
                count = len(records.numbers)
            elif every := list(tokenizer.rows(data, start.line, final=final)):
                rows = list(cells.records_among(every))
                length, count = every[-1].end, len(rows)
                records = cells.read_each(rows, first, self.context.rejects)
            else:
                continue
            text.skip(length)
            line = start.line + count_lines(taken := data[:length])
            end = replace(start, offset=text.offset, line=line, count=start.count + count)
            return CsvBlock(records, start, end, taken, cells)
        return None

    def _read_top(self, text: TextWindow) -> Position | None:
        """Reads as far as the first record; None if there is not even a header yet."""
        dialect, line = _skip_preamble(text, self.dialect)
        declared = input_fields(self.context.columns)
        tokenizer = tokenizer_for(dialect)
        rows: list[Row] = []
        for data, final in _windows(text, _TOP_BYTES, line):
            csv_header.check_format(data, dialect, declared)
            filled = (r for r in tokenizer.rows(data, line, final=final) if r.text or not r.start)
            rows = list(islice(filled, csv_header.SAMPLE_ROWS))
            if len(rows) > 2 or (rows and len(data) > BLOCK_BYTES):
                break
        if not rows:
            return None
        dialect = csv_header.with_optional_space(rows[0], dialect, declared)
        names = csv_header.column_names(rows, dialect, declared)
        if dialect.header:
            check_quotes(rows[0], len(names), dialect, data)
            self.header = rows[0]
            text.skip(rows[0].end)
            line += count_lines(rows[0].text) + 1
        return Position(text.offset, line, 0, names, dialect.delimiter)


def _is_like_records(tokenizer: Tokenizer, line: bytes, before: list[bytes]) -> bool:
    def cells(text: bytes) -> list[str]:
        with suppress(ClientError):  # such as one line of a row that has several
            if all(row.well_quoted for row in tokenizer.rows(text + b"\n", 1, final=True)):
                return [(cell or b"").decode(errors="replace") for cell in tokenizer.cells(text)]
        return []

    return is_like_records(cells(line), list(map(cells, before)))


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
    too_long = f"the row on line {line} is longer than {MAX_LINE_BYTES >> 20} MiB"
    return text.widening(size, MAX_LINE_BYTES, f"{too_long}, or has a quote that is never closed")
