"""Finds well-formed rows that are not records: repeated headers, and rows joined by a quote."""

import re
from codecs import BOM_UTF8
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import MalformedError
from ...records.arrow.kernels import as_array, bytes_of, literal
from .dialect import Dialect
from .tokenizer import NUMBER, Row, tokenizer_for

_FILE_BOUNDARY = "\ufeff\x1a"
"""A BOM starts a file and a Ctrl-Z ends one, so either may stand where two files were joined."""
_AROUND_NAME = _FILE_BOUNDARY + ' \t"'
_SEP = "sep="
_SMALL_BYTES = 2**14
"""Below this size, searching the text is faster than calling Arrow's kernels."""
_IN_NUMBERS = b"0123456789.,-:/ "
_COMMA_WITHOUT_SPACE = re.compile(rb",(?! )")


class RepeatedHeader:
    """Finds the header of a second export, whatever its quotes, letter case and outer spaces."""

    def __init__(self, dialect: Dialect, names: Sequence[str]) -> None:
        self._tokenizer = tokenizer_for(dialect)
        self._separator = self._tokenizer.separator
        self._names = [key for key in map(_key, names) if key] if dialect.header else []
        self._first_name = names[0].strip(_AROUND_NAME)
        separator = self._separator.decode()
        self._first_cells = {
            "",
            *self._names,
            *(_key(n.split(separator)[0]) for n in names if separator in n),
        }
        self._sep_line = _SEP.encode() + self._separator if dialect.header else None
        self._named = [index for index, name in enumerate(names) if name]
        numbers = [not name.encode().translate(None, _IN_NUMBERS) for name in self._names]
        self._has_only_words = not any(numbers)
        self._may_be_record = all(numbers)
        """Whether the names are all numbers, like the `0,1,2` that pandas writes by default."""

    def may_be_in(self, table: pa.Table, data: bytes) -> bool:
        """Whether `data` may repeat the header. Tests two columns, and has no false negatives."""
        if not self._names:
            return False
        if b"\xef" in data and b"\n" + BOM_UTF8 in data:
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
        return (
            f"line {row.line} repeats the header; remove it, "
            "or if it is a record, give the column another name"
        )

    def _keys(self, row: Row) -> list[str] | None:
        """The row's filled cells, if they are the header's names, or after a BOM some of them."""
        if not self._names or not row.well_quoted:
            return None
        starts_file = row.text.lstrip(b"\x1a").startswith(BOM_UTF8)
        first = row.text.partition(self._separator)[0].decode(errors="replace")
        if not starts_file and (self._may_be_record or _key(first) not in self._first_cells):
            return None
        text = row.text.decode(errors="replace").lstrip(_FILE_BOUNDARY).encode()
        cells = [
            _key(cell.decode(errors="replace")) for cell in self._tokenizer.cells(text) if cell
        ]
        keys = list(filter(None, cells))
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


def may_join_rows(table: pa.Table, dialect: Dialect) -> bool:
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
            + dialect.quotes_on()
        )
