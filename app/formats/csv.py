"""CSV, from each field's exact text, with the cells that a spreadsheet would run escaped.

A cell that starts with `=` is a formula. Many ordinary values start with `+`, `-` or `@`, so such
a cell counts only if it calls a function, refers to another sheet or program, or calculates.
The patterns are in RE2's syntax. Arrow compiles them at every call, so they use ranges instead of
Unicode classes, which take milliseconds to compile.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ..compression.endings import EXTENSIONS
from ..compression.writing import max_input_size
from ..config.output import OutputSettings
from ..records.arrow.kernels import as_array, bytes_of, join_texts, literal
from ..records.arrow.types import Path
from ..records.base import Records, Rejects
from ..templates import FileInfo
from .base import FileBody, stream_factory
from .table.base import Block, TableFormat, blocks_of

_ZERO = pa.scalar(0, pa.int32())
_NULL_AS_EMPTY = pc.JoinOptions("replace", "")


class Csv(TableFormat):
    """The `csv` format."""

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        super().__init__(limit, max_input_size(settings.compression, limit))
        self.extension = ".csv" + EXTENSIONS[settings.compression]
        self._new_stream = stream_factory(settings, limit)
        self._options = settings.csv
        special = '"\r\n' + settings.csv.delimiter
        self._special = [char.encode() for char in special]
        self._needs_quotes = "^$|[" + "".join(f"\\x{{{ord(char):x}}}" for char in special) + "]"

    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        return [block for rows in records.text_rows(rejects) for block in blocks_of(rows)], False

    def name_key(self, name: str) -> str:
        return name.lower().removeprefix("'")  # `=a` is written as `'=a`

    def overhead(self, leaves: frozenset[Path]) -> int:
        names = [str(name) for (name,) in leaves]
        header = 2 * len("".join(names).encode()) if self._options.header else 0
        return 32 + header + len(names) * (3 + 2 * len(self._special[-1]))

    def write(self, arrays: Iterable[pa.Array], dtype: pa.StructType, *, minimal: bool) -> FileBody:
        stream = self._new_stream()
        if self._options.header:
            (names,) = self._cells([pa.array(dtype.names, pa.string())])
            header = self._options.delimiter.join(names.to_pylist()) + self._options.line_end
            stream.write(header.encode())
        for array in arrays:
            stream.write(self._lines(self._cells(array.flatten())))
        return stream.finish(0)

    def empty_file(self, columns: pa.StructType, file: FileInfo) -> FileBody:
        if columns:
            return super().empty_file(columns, file)
        return replace(self._new_stream().finish(0), file=file)

    def _cells(self, columns: list[pa.Array]) -> list[pa.Array]:
        """The columns as they are written: formulas escaped, and quotes added."""
        if self._options.formulas == "escape":
            selected = [index for index, cells in enumerate(columns) if _may_hold_formula(cells)]
            columns = _map_columns(_escape_formulas, columns, selected)
        return _map_columns(self._quoted, columns, self._columns_to_quote(columns))

    def _quoted(self, cells: pa.Array) -> pa.Array:
        if b'"' in bytes_of(cells):
            cells = pc.replace_substring(cells, '"', '""')
        if self._options.quote == "all":
            return join_texts('"', cells, '"')
        return _surround(cells, pc.match_substring_regex(cells, self._needs_quotes), '"', '"')

    def _columns_to_quote(self, columns: list[pa.Array]) -> list[int]:
        """The columns in which some cell may need quotes."""
        if self._options.quote == "all":
            return list(range(len(columns)))
        empty = pc.equal(pc.binary_length(pa.chunked_array(columns)), _ZERO)
        empty, count = as_array(empty), len(columns[0])
        return [
            index
            for index, data in enumerate(map(bytes_of, columns))
            if any(map(data.__contains__, self._special))
            or empty.slice(index * count, count).true_count
        ]

    def _lines(self, columns: list[pa.Array]) -> bytes:
        # Most readers skip an empty line, and would lose the record.
        last = pc.coalesce(columns[-1], literal('""' if len(columns) == 1 else ""))
        cells = [*columns[:-1], join_texts(last, self._options.line_end)]
        delimiter = literal(self._options.delimiter)
        return bytes_of(pc.binary_join_element_wise(*cells, delimiter, options=_NULL_AS_EMPTY))


def _map_columns(
    change: Callable[[pa.Array], pa.Array], columns: list[pa.Array], selected: list[int]
) -> list[pa.Array]:
    """Applies `change` to the selected columns as one array, as each call has a fixed cost."""
    if not selected:
        return columns
    cells, count = change(pa.concat_arrays([columns[index] for index in selected])), len(columns[0])
    changed = {index: cells.slice(at * count, count) for at, index in enumerate(selected)}
    return [changed.get(index, column) for index, column in enumerate(columns)]


def _surround(cells: pa.Array, selected: pa.Array, before: str, after: str) -> pa.Array:
    if not selected.true_count:
        return cells
    if selected.false_count == 0:
        return join_texts(before, cells, after)
    return pc.if_else(selected, join_texts(before, cells, after), cells)


_BLANK = r"[\x00-\x20\x{a0}\x{2000}-\x{200f}\x{2028}-\x{202f}\x{2060}\x{3000}\x{feff}]*"
"""White space and invisible characters."""
_SIGNS = "-+=@\uff0d\uff0b\uff1d\uff20"  # and their full-width forms
_STARTS_WITH_SIGN = f"^{_BLANK}[{_SIGNS}]"

_LETTERS = r"A-Za-z\x{c0}-\x{52f}"  # Latin, Greek and Cyrillic, as in functions' local names
_NAME = rf"[{_LETTERS}][\d_.]*"
# After a space, brackets that hold only words are a remark, as in `- item (optional)`.
_CALL = rf"{_NAME}(?:\(|\s+\((?:\s*\)|[{_LETTERS}\s]*[^{_LETTERS}\s)]))"
_LINK = r"\S\||\|\s*'|\|.*!|\S![\w$']|'\s*[!#]"  # DDE, or a cell of another sheet or file
_CELL = r"\$?[A-Za-z]{1,3}\$?\d+"
_NUMBER = r"(?:\d+(?:[.,]\d+)*|\.\d+)(?:[eE][-+]?\d+)?%?"
_OPERAND = rf'[-+(\s]*(?:{_NUMBER}|{_CELL}(?::{_CELL})?|"(?:[^"]|"")*"|(?i:true|false))[)\s]*'
_CALCULATION = rf"{_OPERAND}(?:(?:[-+*/^&=<>]|<>|<=|>=){_OPERAND})+$"
_FORMULA = (
    rf"(?s)^{_BLANK}(?:[-+@]*=|[-+@](?:.*(?:{_CALL}|{_LINK})|{_CALCULATION})"
    rf"|[-+]{_CELL}[*&^]"  # with a named range
    r"|[-+]\$?[A-Z]{1,2}\$?\d+(?::\$?[A-Z]{1,2}\$?\d+)?$)"  # a bare reference
)


def _base64_regex(digit: str) -> str:
    """Matches base64. Without padding, the last digit must be one that an encoder can end with."""
    digit = rf"(?:{digit}(?:\r?\n)?)"
    last = f"{digit}{{2}}==|{digit}{{3}}=|{digit}[AQgw]|{digit}{{2}}[AEIMQUYcgkosw048]"
    return rf"(?:{digit}{{4}})*(?:{last})?(?:\r?\n)?"


_PHONE = r"\+(?:[-./() ]*\d){7,}(?: *(?i:x|ext\.?) *\d+)?"
_DATE = r"[-+]\d{4,}-\d\d-\d\d"
_HANDLE = r"@[\w.-]+"
_ORDINARY_VALUES = (_base64_regex("[A-Za-z0-9+/]"), _base64_regex(r"[\w-]"), _PHONE, _DATE, _HANDLE)
_ORDINARY = f"^(?:{'|'.join(_ORDINARY_VALUES)})$"
"""Never escaped, though they may look like arithmetic: none can call a function or link."""

_SIGN_BYTES = {sign.encode()[:1] for sign in _SIGNS}
_FIRST_BYTES = {*_SIGNS[:4].encode(), *range(0x21), *b"\xc2\xe2\xe3\xef"}
"""What a sign or a blank can start with in UTF-8."""
_OTHER_BYTES = bytes(set(range(256)) - _FIRST_BYTES)


def _escape_formulas(cells: pa.Array) -> pa.Array:
    signed = pc.match_substring_regex(cells, _STARTS_WITH_SIGN).fill_null(False)
    if not signed.true_count:
        return cells
    texts = cells.filter(signed)
    if pc.string_is_ascii(texts).false_count:
        texts = pc.utf8_normalize(texts, "NFKC")  # full-width characters become ASCII
    matches = pc.match_substring_regex(texts, _FORMULA)
    if matches.true_count:
        matches = pc.and_not(matches, pc.match_substring_regex(texts, _ORDINARY))
    return _surround(cells, pc.replace_with_mask(signed, signed, matches), "'", "")


def _may_hold_formula(cells: pa.Array) -> bool:
    """A quick test that rules out most columns."""
    data = bytes_of(cells)
    if not any(map(data.__contains__, _SIGN_BYTES)):
        return False
    firsts = _first_bytes(cells).translate(None, _OTHER_BYTES)
    if not firsts:
        return False
    # A column of numbers is safe: it has only digits, points, and a minus at the start of a cell.
    return bool(firsts.strip(b"-")) or data.translate(None, b"0123456789.") != firsts


def _first_bytes(cells: pa.Array) -> bytes:
    """The first byte of each cell that has one."""
    _, offsets, data = cells.buffers()
    bounds = pa.Array.from_buffers(pa.int32(), len(cells) + 1, [None, offsets], offset=cells.offset)
    starts = bounds[:-1]
    if (filled := pc.less(starts, bounds[1:])).false_count:
        starts = starts.filter(filled)
    firsts = pa.Array.from_buffers(pa.uint8(), data.size, [None, data]).take(starts)
    return bytes(firsts.buffers()[1][: len(firsts)])
