"""Turns a block of whole CSV rows into a table of text."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ..errors import MalformedError
from ..records.arrow_records import ArrowRecords
from ..records.rejects import Rejects
from .csv_dialect import Dialect
from .csv_grammar import Row, grammar_for
from .csv_header import not_utf8, title_remedy

_AS_TEXT = csv.ConvertOptions(
    default_column_type=pa.string(),
    null_values=[""],
    strings_can_be_null=True,
    quoted_strings_can_be_null=False,
)


class CellReader:
    def __init__(self, dialect: Dialect, names: Sequence[str], *, keep_originals: bool) -> None:
        self._dialect = dialect
        self._grammar = grammar_for(dialect)
        self._names = list(names)
        self._named = [index for index, name in enumerate(names) if name]
        self._unnamed = [index for index, name in enumerate(names) if not name]
        self._keep_originals = keep_originals
        self._keeps_blank_lines = dialect.keep_empty_rows and len(names) == 1

    def records_among(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Leaves out the empty rows, which have no record number."""
        for row in rows:
            if self._grammar.has_no_value(row.text):
                if self._keeps_blank_lines or (self._dialect.keep_empty_rows and row.text):
                    yield row
            elif len(self._names) == 1 or row.text.strip(b" "):
                yield row

    def read_plain(self, data: bytes, first: int) -> ArrowRecords | None:
        """Reads rows that `plain_length` passed; None if any needs a closer look."""
        parsing = csv.ParseOptions(
            delimiter=self._dialect.delimiter,
            quote_char=self._dialect.quoted and '"',
            newlines_in_values=self._dialect.quoted,
            ignore_empty_lines=not self._keeps_blank_lines,
        )
        reading = csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=self._names
        )
        try:
            table = csv.read_csv(pa.py_buffer(data), reading, parsing, _AS_TEXT)
        except pa.ArrowInvalid:
            return None
        if any(table.column(index).null_count < table.num_rows for index in self._unnamed):
            return None
        columns = table.columns
        if not self._dialect.keep_empty_rows and all(column.null_count for column in columns):
            table = table.filter(reduce(pc.or_, [column.is_valid() for column in columns]))
        sent = self._row_texts(data, table.num_rows) if self._keep_originals else []
        return self._records(table, range(first, first + table.num_rows), sent)

    def read_each(self, rows: Sequence[Row], first: int, rejects: Rejects) -> ArrowRecords:
        """Reads the rows that `records_among` gave, and hands bad ones to `rejects`."""
        kept, numbers, sent = [], array("I"), []
        for number, row in enumerate(rows, first):
            cells = self._grammar.cells(row.text) if row.well_quoted else []
            if reason := self._fault(row, len(cells), number):
                rejects.add(MalformedError(reason, record=number))
                continue
            for index in self._unnamed:
                if cells[index]:
                    raise self._no_name(index, row, number)
            kept.append(cells)
            numbers.append(number)
            sent.append(row.text)
        columns = zip(*kept, strict=True) if kept else [()] * len(self._names)
        texts = [pa.array(column, pa.binary()).view(pa.string()) for column in columns]
        return self._records(pa.Table.from_arrays(texts, self._names), numbers, sent)

    def _row_texts(self, data: bytes, count: int) -> list[bytes]:
        if len(lines := data.splitlines()) == count:
            return lines
        return [row.text for row in self.records_among(self._grammar.rows(data, 1, final=True))]

    def _records(self, table: pa.Table, numbers: Sequence[int], sent: list[bytes]) -> ArrowRecords:
        originals = pa.chunked_array([sent], pa.binary()) if self._keep_originals else None
        return ArrowRecords(table.select(self._named), numbers, untyped=True, sent=originals)

    def _fault(self, row: Row, count: int, number: int) -> str | None:
        if not row.well_quoted:
            remedy = self._grammar.quoting_remedy()
            return f"line {row.line} has text after a closing quote; {remedy}"
        if count != len(self._names):
            return self._ragged(row, count, number)
        try:
            row.text.decode()
        except UnicodeDecodeError:
            return not_utf8(row.line, self._dialect)
        return None

    def _ragged(self, row: Row, count: int, number: int) -> str:
        cells = "1 cell" if count == 1 else f"{count} cells"
        reason = f"line {row.line} has {cells}, not {len(self._names)}"
        if count > len(self._names):
            reason += "; a cell that holds the delimiter needs quotes"
        if number == 1 and self._dialect.header:
            reason += f"; {title_remedy(row.line, self._dialect)}"
        return f"{reason}; maxErrorCount lets such rows be left out"

    def _no_name(self, index: int, row: Row, number: int) -> MalformedError:
        """The header is at fault, not the row, so the row is not merely left out."""
        reason = f"header cell {index + 1} is blank, but line {row.line} has a value there; name it"
        return MalformedError(
            f"{reason}, or {title_remedy(row.line, self._dialect)}", record=number
        )
