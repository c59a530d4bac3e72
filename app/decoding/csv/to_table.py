"""Turns a block of whole CSV rows into a table of text."""

from array import array
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ...errors import MalformedError
from ...records.arrow.records import ArrowRecords
from ...records.base import Rejects
from .dialect import Dialect
from .header import TITLE_HINT, utf8_hint
from .row_checks import RepeatedHeader, check_quotes, may_join_rows
from .tokenizer import QUOTING_RULE, Row, tokenizer_for

_AS_TEXT = csv.ConvertOptions(
    default_column_type=pa.string(),
    null_values=[""],
    strings_can_be_null=True,
    quoted_strings_can_be_null=False,
)


class CellReader:
    """Reads rows with Arrow's parser (`read_plain`), or one at a time (`read_each`)."""

    def __init__(
        self, dialect: Dialect, names: Sequence[str], keep_originals: bool, sample: bytes = b""
    ) -> None:
        """A bad row's hint depends on the row and on `sample`, but never on the row's block."""
        self.tokenizer = tokenizer_for(dialect)
        self._dialect, self._names, self._sample = dialect, list(names), sample
        self._named = [index for index, name in enumerate(names) if name]
        self._unnamed = [index for index, name in enumerate(names) if not name]
        self._keep_originals = keep_originals
        self._keeps_blank_lines = dialect.keep_empty_rows and len(names) == 1
        self._header = RepeatedHeader(dialect, names)

    def records_among(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Leaves out empty rows and repeats of the header, which have no record number."""
        is_one_column = len(self._names) == 1
        for row in rows:
            if self.tokenizer.has_no_value(row.text):
                if self._keeps_blank_lines or (self._dialect.keep_empty_rows and row.text):
                    yield row
            elif (is_one_column or row.text.strip(b" ")) and not self._header.is_skipped(row):
                yield row

    def read_plain(self, data: bytes, first: int) -> ArrowRecords | None:
        """Reads rows that `plain_length` passed; None if any must go through `read_each`."""
        parse_options = csv.ParseOptions(
            delimiter=self._dialect.delimiter,
            quote_char=self._dialect.quoted and '"',
            newlines_in_values=self._dialect.quoted,
            ignore_empty_lines=not self._keeps_blank_lines,
        )
        read_options = csv.ReadOptions(
            use_threads=False, block_size=len(data) + 1, column_names=self._names
        )
        try:
            table = csv.read_csv(pa.py_buffer(data), read_options, parse_options, _AS_TEXT)
        except pa.ArrowInvalid:
            return None
        if any(table.column(index).null_count < table.num_rows for index in self._unnamed):
            return None
        if self._header.may_be_in(table, data) or (not self._dialect.header and BOM_UTF8 in data):
            return None
        if b'"' in data and may_join_rows(table, self._dialect):
            return None
        columns = table.columns
        if not self._dialect.keep_empty_rows and all(column.null_count for column in columns):
            table = table.filter(reduce(pc.or_, [column.is_valid() for column in columns]))
        sent = self._row_texts(data, table.num_rows) if self._keep_originals else []
        return self._records(table, range(first, first + table.num_rows), sent)

    def read_each(self, rows: Sequence[Row], first: int, rejects: Rejects) -> ArrowRecords:
        """Reads the rows that `records_among` found, and hands bad ones to `rejects`."""
        kept, numbers, sent = [], array("I"), []
        for number, row in enumerate(rows, first):
            check_quotes(row, len(self._names), self._dialect, self._sample)
            # Where files without a header were joined, a row starts with its file's BOM.
            text = row.text if self._dialect.header else row.text.removeprefix(BOM_UTF8)
            cells = self.tokenizer.cells(text) if row.well_quoted else []
            if reason := self._header.problem(row) or self._problem(row, len(cells), number):
                rejects.add(MalformedError(reason, record=number))
                continue
            for index in self._unnamed:
                if cells[index]:
                    raise self._unnamed_error(index, row, number)
            kept.append(cells)
            numbers.append(number)
            sent.append(text)
        columns = zip(*kept, strict=True) if kept else [()] * len(self._names)
        texts = [pa.array(column, pa.binary()).view(pa.string()) for column in columns]
        return self._records(pa.Table.from_arrays(texts, self._names), numbers, sent)

    def _row_texts(self, data: bytes, count: int) -> list[bytes]:
        if len(lines := data.splitlines()) == count:
            return lines
        return [row.text for row in self.records_among(self.tokenizer.rows(data, 1, final=True))]

    def _records(self, table: pa.Table, numbers: Sequence[int], sent: list[bytes]) -> ArrowRecords:
        originals = pa.chunked_array([sent], pa.binary()) if self._keep_originals else None
        return ArrowRecords(table.select(self._named), numbers, untyped=True, sent=originals)

    def _problem(self, row: Row, count: int, number: int) -> str | None:
        """Why a row of `count` cells is bad, if it is."""
        if not row.well_quoted:
            hint = QUOTING_RULE if self._uses_quotes else self.tokenizer.quoting_hint(row.text)
            return f"line {row.line} has text after a closing quote; " + hint
        if count != len(self._names):
            return self._wrong_width(row, count, number)
        try:
            row.text.decode()
        except UnicodeDecodeError:
            hint = self._utf8_hint or utf8_hint(row.text, self._dialect)
            return f"line {row.line} is not valid UTF-8; " + hint
        return None

    @cached_property
    def _uses_quotes(self) -> bool:
        return self.tokenizer.has_quoted_cell(self._sample)

    @cached_property
    def _utf8_hint(self) -> str | None:
        return None if self._sample.isascii() else utf8_hint(self._sample, self._dialect)

    def _wrong_width(self, row: Row, count: int, number: int) -> str:
        cells = "1 cell" if count == 1 else f"{count} cells"
        reason = f"line {row.line} has {cells}, not {len(self._names)}"
        if count < len(self._names):
            ending = ", and the other rows end in a delimiter" if not self._names[-1] else ""
            return f"{reason}; an empty cell needs its delimiter too{ending}"
        reason += "; a cell that holds the delimiter needs quotes"
        if row.text.endswith(self.tokenizer.separator):
            return f"{reason}; if every row ends in a delimiter, the header must end in one too"
        return f"{reason}; " + TITLE_HINT if number == 1 and self._dialect.header else reason

    def _unnamed_error(self, index: int, row: Row, number: int) -> MalformedError:
        """An error for the whole input, as the mistake is in the header and not in the row."""
        reason = f"header cell {index + 1} is blank, but line {row.line} has a value there; name it"
        return MalformedError(f"{reason}; " + TITLE_HINT if number == 1 else reason, record=number)
