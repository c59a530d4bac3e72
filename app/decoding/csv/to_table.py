"""Turns a block of whole CSV rows into a table of text, and finds the rows that are not records.

Those are malformed rows, repeats of the header, and rows that a stray quote has joined.
"""

import re
from array import array
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property, reduce

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ...errors import MalformedError
from ...records.arrow.kernels import as_array, bytes_of, literal
from ...records.arrow.records import ArrowRecords
from ...records.base import Rejects
from ..hints import parameter_hint
from .dialect import Dialect
from .header import TITLE_HINT, utf8_hint
from .tokenizer import NUMBER, QUOTING_RULE, Row, tokenizer_for

_FILE_BOUNDARY = "\ufeff\x1a"
"""A BOM starts a file and a Ctrl-Z ends one, so either may stand where two files were joined."""
_AROUND_NAME = _FILE_BOUNDARY + ' \t"'
_SEP = "sep="
_SMALL_BYTES = 2**14
"""Below this size, searching the text is faster than calling Arrow's kernels."""
_IN_NUMBERS = b"0123456789.,-:/ "
_QUOTES_ON = parameter_hint("Content-Type sets quoted to true", "quoted", "true")
_COMMA_WITHOUT_SPACE = re.compile(rb",(?! )")


@cache
def _as_text(null_values: tuple[str, ...]) -> csv.ConvertOptions:
    return csv.ConvertOptions(
        default_column_type=pa.string(),
        null_values=["", *null_values],
        strings_can_be_null=True,
        quoted_strings_can_be_null=False,
    )


class CellReader:
    """Reads rows with Arrow's parser (`read_plain`), or one at a time (`read_each`)."""

    def __init__(
        self, dialect: Dialect, names: Sequence[str], keep_originals: bool, sample: bytes = b""
    ) -> None:
        """`sample` is the first rows. A bad row's hint depends on them, and not on its block."""
        self.tokenizer = tokenizer_for(dialect)
        self._dialect, self._names, self._sample = dialect, list(names), sample
        self._named = [index for index, name in enumerate(names) if name]
        self._unnamed = [index for index, name in enumerate(names) if not name]
        self._keep_originals = keep_originals
        self._keeps_blank_lines = dialect.keep_empty_rows and len(names) == 1
        self._header = _RepeatedHeader(dialect, names)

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
        as_text = _as_text(self._dialect.null_values)
        try:
            table = csv.read_csv(pa.py_buffer(data), read_options, parse_options, as_text)
        except pa.ArrowInvalid:
            return None
        if any(table.column(index).null_count < table.num_rows for index in self._unnamed):
            return None
        if self._header.may_be_in(table, data) or (not self._dialect.header and BOM_UTF8 in data):
            return None
        if b'"' in data and _may_join_rows(table, self._dialect):
            return None
        columns = table.columns
        if not self._dialect.keep_empty_rows and all(column.null_count for column in columns):
            has_value = reduce(pc.or_, [column.is_valid() for column in columns])
            if self._dialect.null_values and not pc.all(has_value).as_py():
                return None  # `NULL,NULL` is a record, and `,` is not
            table = table.filter(has_value)
        sent = self._row_texts(data, table.num_rows) if self._keep_originals else []
        return self._records(table, range(first, first + table.num_rows), sent)

    def read_each(self, rows: Sequence[Row], first: int, rejects: Rejects) -> ArrowRecords:
        """Reads the rows that `records_among` found, and hands bad ones to `rejects`."""
        kept, numbers, sent = [], array("I"), []
        for number, row in enumerate(rows, first):
            check_quotes(row, len(self._names), self._dialect, self._sample)
            # Where files without a header were joined, a row starts with its file's BOM.
            text = row.text if self._dialect.header else row.text.removeprefix(BOM_UTF8)
            cells = self.tokenizer.values(text) if row.well_quoted else []
            if reason := self._header.problem(row) or self._problem(row, len(cells), number):
                rejects.add(MalformedError(reason, record=number))
                continue
            for index in self._unnamed:
                if cells[index]:  # the mistake is the header's, so the whole input is refused
                    hint = "name it; " + TITLE_HINT if number == 1 else "name it"
                    reason = f"cell {index + 1} is blank, but line {row.line} has a value there"
                    raise MalformedError(f"header {reason}; " + hint, record=number)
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


class _RepeatedHeader:
    """Finds the header of a second export, whatever its quotes, letter case and outer spaces."""

    def __init__(self, dialect: Dialect, names: Sequence[str]) -> None:
        self._tokenizer = tokenizer_for(dialect)
        self._separator = self._tokenizer.separator
        self._names = [key for key in map(_key, names) if key] if dialect.header else []
        self._first_name = names[0].strip(_AROUND_NAME)
        separator = self._separator.decode()
        starts = (_key(name.split(separator)[0]) for name in names if separator in name)
        self._first_cells = {"", *self._names, *starts}
        self._sep_line = _SEP.encode() + self._separator if dialect.header else None
        self._named = [index for index, name in enumerate(names) if name]
        numbers = [not name.encode().translate(None, _IN_NUMBERS) for name in self._names]
        self._has_only_words = not any(numbers)
        self._has_null_name = not set(map(_key, dialect.null_values)).isdisjoint(self._names)
        """Whether Arrow would turn a cell of a repeated header into null."""
        self._may_be_record = all(numbers)
        """Whether the names are all numbers, like the `0,1,2` that pandas writes by default."""

    def may_be_in(self, table: pa.Table, data: bytes) -> bool:
        """Whether `data` may repeat the header. Tests two columns, and has no false negatives."""
        if not self._names:
            return False
        if self._has_null_name or (b"\xef" in data and b"\n" + BOM_UTF8 in data):
            return True
        if self._may_be_record:
            return False
        if len(data) < _SMALL_BYTES:
            text, name = data.decode().lower(), max(self._names, key=len).partition('"')[0]
            if name not in text and _SEP not in text:
                return False
        # With two columns, a `sep=,` line fits the table and leaves the second one empty.
        columns = self._named if len(self._named) > 2 else self._named[:1]
        if self._has_only_words and any(_is_numeric(as_array(table.column(n))) for n in columns):
            return False
        names = pc.utf8_lower(pa.array([*self._names, _SEP], pa.string()))
        for index in self._named[:1] + self._named[1:][-1:]:
            cells = pc.utf8_lower(pc.utf8_trim(as_array(table.column(index)), _AROUND_NAME))
            if not (found := pc.is_in(cells, names)).true_count:
                return False
            if pc.index(cells, literal(_SEP)).as_py() >= 0:
                return True
            table = table.filter(found)
        return True

    def is_skipped(self, row: Row) -> bool:
        """Whether the row repeats the header. A single name needs a BOM, as it may be a value."""
        text = row.text.lstrip(_FILE_BOUNDARY.encode())
        if text.lower() == self._sep_line:
            return True
        return self._keys(row) == self._names and (len(self._names) > 1 or text != row.text)

    def problem(self, row: Row) -> str | None:
        """Why a row that is not skipped is bad. Raises for a header with other columns."""
        if not (keys := self._keys(row)):
            return None
        if keys != self._names:
            raise MalformedError(
                f"line {row.line} is a second header, with other columns or in another order; "
                "send each export as a file of its own"
            )
        hint = "remove it, or if it is a record, give the column another name"
        return f"line {row.line} repeats the header; {hint}"

    def _keys(self, row: Row) -> list[str] | None:
        """The row's filled cells, if they are the header's names, or after a BOM some of them."""
        if not self._names or not row.well_quoted:
            return None
        starts_file = row.text.lstrip(b"\x1a").startswith(BOM_UTF8)
        first = row.text.partition(self._separator)[0].decode(errors="replace")
        if not starts_file and (self._may_be_record or _key(first) not in self._first_cells):
            return None
        text = row.text.decode(errors="replace").lstrip(_FILE_BOUNDARY).encode()
        cells = filter(None, self._tokenizer.cells(text))
        keys = [key for cell in cells if (key := _key(cell.decode(errors="replace")))]
        if starts_file:
            return None if set(keys).isdisjoint(self._names) else keys
        if len(self._names) == 1 and first.strip(_AROUND_NAME) != self._first_name:
            return None  # a list headed `Word` may hold `word`
        return keys if sorted(keys) == sorted(self._names) else None


def _is_numeric(column: pa.Array) -> bool:
    """Tests the first 8 cells first, which rules out most text without copying the column."""
    return not any(bytes_of(cells).translate(None, _IN_NUMBERS) for cells in (column[:8], column))


def _key(cell: str) -> str:
    return cell.strip(_AROUND_NAME).lower()


def _may_join_rows(table: pa.Table, dialect: Dialect) -> bool:
    """A quick test for `check_quotes`: whether a cell spans lines and holds a row's delimiters."""
    if not dialect.quoted or dialect.trusts_quotes or table.num_columns < 2:
        return False
    for column in map(as_array, table.columns):
        text = bytes_of(column)
        if (b"\n" in text or b"\r" in text) and dialect.delimiter.encode() in text:
            if dialect.delimiter == "," and not _COMMA_WITHOUT_SPACE.search(text):
                continue
            counts = pc.count_substring(column, dialect.delimiter)
            wide = column.filter(pc.greater_equal(counts, table.num_columns - 1))
            if dialect.delimiter == ",":
                wide = wide.filter(pc.invert(pc.match_substring_regex(wide, ', |"')))
            if pc.match_substring_regex(wide, r"[\r\n]").true_count:
                return True
    return False


def check_quotes(row: Row, width: int, dialect: Dialect, sample: bytes) -> None:
    """Refuses a quoted cell whose lines would each be a whole row if its quotes were ordinary."""
    if width < 2 or dialect.trusts_quotes or len(lines := row.text.splitlines()) < 2:
        return
    tokenizer = tokenizer_for(dialect)
    rows = [line.split(tokenizer.separator) for line in lines if line]
    whole_rows = sum(len(cells) == width for cells in rows)
    if whole_rows < 2 or tokenizer.has_quoted_cell(row.text):
        return
    if dialect.delimiter == "," and len(tokenizer.cells(row.text)) == width:
        # Addresses and prose hold commas too, so a row of the right width needs more evidence.
        has_numbers = any(all(map(NUMBER.fullmatch, cells)) for cells in zip(*rows, strict=False))
        is_prose = b", " in row.text or b'""' in row.text
        if whole_rows < len(rows) or is_prose or not (has_numbers or max(width, len(rows)) > 2):
            return
    if 2 * whole_rows > len(rows):
        raise MalformedError(
            f"a quote on line {row.line} joins lines {row.line} to {row.line + len(lines) - 1} "
            f"into one row, though they look like rows of their own; "
            + tokenizer.quoting_hint(sample)
            + "; a cell that does span these lines is read once "
            + ("the source sets quoted to true" if dialect.origin == "source" else _QUOTES_ON)
        )
