"""Well-formed rows that are not records: a header again, and rows joined by a stray quote."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ..errors import MalformedError
from ..records.arrays import bytes_of, literal, whole
from .csv_dialect import Dialect
from .csv_grammar import NUMBER, Row, grammar_for

_FILE_BORDER = "\ufeff\x1a"
"""A BOM starts a file and a Ctrl-Z ends one, so either may stand where two files were joined."""
_AROUND_NAME = _FILE_BORDER + ' \t"'
_SEP = "sep="
_SMALL_BYTES = 2**14
"""Searching this little text takes less time than calling Arrow's kernels."""


class RepeatedHeader:
    """Finds the header of a second export, whatever its quotes, letter case and outer spaces."""

    def __init__(self, dialect: Dialect, names: Sequence[str]) -> None:
        self._grammar = grammar_for(dialect)
        self._mark = self._grammar.mark
        self._names = [key for key in map(_key, names) if key] if dialect.header else []
        mark = self._mark.decode()
        self._first_cells = {
            "",
            *self._names,
            *(_key(n.split(mark)[0]) for n in names if mark in n),
        }
        self._sep_line = _SEP.encode() + self._mark if dialect.header else None
        named = [index for index, name in enumerate(names) if name]
        self._tested_columns = named[:1] + named[1:][-1:]

    def may_be_in(self, table: pa.Table, data: bytes) -> bool:
        """A quick test of the first and the last column, which misses no such row of `data`."""
        if not self._names:
            return False
        if len(data) < _SMALL_BYTES:
            text, name = data.decode().lower(), max(self._names, key=len).partition('"')[0]
            if name not in text and _SEP not in text:
                return False
        names = pc.utf8_lower(pa.array([*self._names, _SEP], pa.string()))
        for index in self._tested_columns:
            cells = pc.utf8_lower(pc.utf8_trim(whole(table.column(index)), _AROUND_NAME))
            if not (found := pc.is_in(cells, names)).true_count:
                return False
            if pc.index(cells, literal(_SEP)).as_py() >= 0:
                return True
            table = table.filter(found)
        return True

    def is_skipped(self, row: Row) -> bool:
        """In a file of one column, a value may equal the name, so only a BOM settles it there."""
        text = row.text.lstrip(_FILE_BORDER.encode())
        if text.lower() == self._sep_line:
            return True
        return self._keys(row) == self._names and (len(self._names) > 1 or text != row.text)

    def fault(self, row: Row) -> str | None:
        """For a row that is not skipped. Raises if the rows below it would be misread."""
        if not (keys := self._keys(row)):
            return None
        if keys != self._names:
            raise MalformedError(
                f"line {row.line} is a second header, with the columns in another order; "
                "send each export as a file of its own"
            )
        return (
            f"line {row.line} repeats the header; remove it, "
            "or if it is a record, give the column another name"
        )

    def _keys(self, row: Row) -> list[str] | None:
        """The row's filled cells, if they are the header's names in any order."""
        first = row.text.partition(self._mark)[0].decode(errors="replace")
        if not self._names or _key(first) not in self._first_cells or not row.well_quoted:
            return None
        text = row.text.decode(errors="replace").lstrip(_FILE_BORDER).encode()
        cells = [_key(cell.decode(errors="replace")) for cell in self._grammar.cells(text) if cell]
        keys = list(filter(None, cells))
        return keys if sorted(keys) == sorted(self._names) else None


def _key(cell: str) -> str:
    return cell.strip(_AROUND_NAME).lower()


def may_join_rows(table: pa.Table, dialect: Dialect) -> bool:
    """A quick test for `check_quotes`: whether a cell spans lines and holds a row's delimiters."""
    if not dialect.quoted or dialect.trusts_quotes or table.num_columns < 2:
        return False
    for column in map(whole, table.columns):
        text = bytes_of(column)
        if (b"\n" in text or b"\r" in text) and dialect.delimiter.encode() in text:
            counts = pc.count_substring(column, dialect.delimiter)
            wide = column.filter(pc.greater_equal(counts, table.num_columns - 1))
            if dialect.delimiter == ",":
                wide = wide.filter(pc.invert(pc.match_substring_regex(wide, ', |"')))
            if pc.match_substring_regex(wide, r"[\r\n]").true_count:
                return True
    return False


def check_quotes(row: Row, width: int, dialect: Dialect, block: bytes) -> None:
    """Refuses a quoted cell whose lines would each be a whole row if its quotes were ordinary."""
    if width < 2 or dialect.trusts_quotes or len(lines := row.text.splitlines()) < 2:
        return
    grammar = grammar_for(dialect)
    rows = [line.split(grammar.mark) for line in lines if line]
    whole_rows = sum(len(cells) == width for cells in rows)
    if whole_rows < 2 or grammar.has_quoted_cell(row.text):
        return
    if dialect.delimiter == "," and len(grammar.cells(row.text)) == width:
        # Addresses and prose hold commas too, so it takes more to doubt a row that fits.
        has_numbers = any(all(map(NUMBER.fullmatch, cells)) for cells in zip(*rows, strict=False))
        is_prose = b", " in row.text or b'""' in row.text
        if whole_rows < len(rows) or is_prose or not (has_numbers or max(width, len(rows)) > 2):
            return
    if 2 * whole_rows > len(rows):
        raise MalformedError(
            f"a quote on line {row.line} joins lines {row.line} to {row.line + len(lines) - 1} "
            f"into one row, though they look like rows of their own; "
            f"{grammar.quoting_remedy(block)}; "
            f"a cell that does span these lines is read once {dialect.quotes_on()}"
        )
