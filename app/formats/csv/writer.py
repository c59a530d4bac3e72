"""CSV, from each field's exact text."""

from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from ...compression.endings import EXTENSIONS
from ...compression.writing import max_input_size
from ...config.output import OutputSettings
from ...records.arrow.kernels import as_array, bytes_of, join_texts, literal
from ...records.arrow.type_info import Path
from ...records.base import Records, Rejects
from ..base import FileBody
from ..sized_stream import stream_factory
from ..table.base import Block, TableFormat, blocks_of
from .formulas import formulas, may_hold_formula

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

    def empty_file(self, columns: pa.StructType) -> FileBody:
        return super().empty_file(columns) if columns else self._new_stream().finish(0)

    def _cells(self, columns: list[pa.Array]) -> list[pa.Array]:
        """The columns as they are written: formulas escaped, and quotes added."""
        if self._options.formulas == "escape":
            selected = [index for index, cells in enumerate(columns) if may_hold_formula(cells)]
            columns = _map_columns(_escaped, columns, selected)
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


def _escaped(cells: pa.Array) -> pa.Array:
    return _surround(cells, formulas(cells), "'", "")


def _surround(cells: pa.Array, selected: pa.Array, before: str, after: str) -> pa.Array:
    if not selected.true_count:
        return cells
    if selected.false_count == 0:
        return join_texts(before, cells, after)
    return pc.if_else(selected, join_texts(before, cells, after), cells)
