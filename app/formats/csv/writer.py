"""CSV, from each field's exact text."""

from collections.abc import Callable, Iterable

import pyarrow as pa
import pyarrow.compute as pc

from ...compression.endings import EXTENSIONS
from ...compression.writing import max_input_size
from ...config.output import OutputSettings
from ...records.arrow.kernels import as_array, bytes_of, join_texts, literal
from ...records.arrow.type_info import Path
from ...records.base import Records
from ...records.rejects import Rejects
from ..base import FileBody
from ..sized_stream import streams
from ..table.base import Block, TableFormat, blocks_of
from .formulas import formulas, may_hold_formula

_ZERO = pa.scalar(0, pa.int32())
_NULL_AS_EMPTY = pc.JoinOptions("replace", "")


class Csv(TableFormat):
    def __init__(self, settings: OutputSettings, limit: int) -> None:
        super().__init__(settings, limit, max_input_size(settings.compression, limit))
        self.extension = ".csv" + EXTENSIONS[settings.compression]
        self._new_stream = streams(settings, limit)
        self._options = settings.csv
        marks = '"\r\n' + settings.csv.delimiter
        self._marks = [mark.encode() for mark in marks]
        self._needs_quotes = "^$|[" + "".join(f"\\x{{{ord(mark):x}}}" for mark in marks) + "]"

    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        return [block for rows in records.text_rows(rejects) for block in blocks_of(rows)], False

    def name_key(self, name: str) -> str:
        return name.lower().removeprefix("'")  # `=a` is written as `'=a`

    def overhead(self, leaves: frozenset[Path]) -> int:
        names = [str(name) for (name,) in leaves]
        header = 2 * len("".join(names).encode()) if self._options.header else 0
        return 32 + header + len(names) * (3 + 2 * len(self._marks[-1]))

    def write(
        self, chunks: Iterable[pa.StructArray], kind: pa.StructType, *, bare: bool
    ) -> FileBody:
        stream = self._new_stream()
        if self._options.header:
            (names,) = self._cells([pa.array(kind.names, pa.string())])
            header = self._options.delimiter.join(names.to_pylist()) + self._options.line_end
            stream.write(header.encode())
        for chunk in chunks:
            stream.write(self._lines(self._cells(chunk.flatten())))
        return stream.finish(0)

    def empty_file(self, columns: pa.StructType) -> FileBody:
        return super().empty_file(columns) if columns else self._new_stream().finish(0)

    def _cells(self, columns: list[pa.Array]) -> list[pa.Array]:
        """The columns as they are written: formulas escaped, and quotes added."""
        if self._options.formulas == "escape":
            chosen = [index for index, cells in enumerate(columns) if may_hold_formula(cells)]
            columns = _in_one_call(_escaped, columns, chosen)
        return _in_one_call(self._quoted, columns, self._unplain(columns))

    def _quoted(self, cells: pa.Array) -> pa.Array:
        if b'"' in bytes_of(cells):
            cells = pc.replace_substring(cells, '"', '""')
        if self._options.quote == "all":
            return join_texts('"', cells, '"')
        return _changed(cells, pc.match_substring_regex(cells, self._needs_quotes), '"', '"')

    def _unplain(self, columns: list[pa.Array]) -> list[int]:
        """The columns in which some cell may need quotes."""
        if self._options.quote == "all":
            return list(range(len(columns)))
        empty = pc.equal(pc.binary_length(pa.chunked_array(columns)), _ZERO)
        empty, count = as_array(empty), len(columns[0])
        return [
            index
            for index, data in enumerate(map(bytes_of, columns))
            if any(map(data.__contains__, self._marks))
            or empty.slice(index * count, count).true_count
        ]

    def _lines(self, columns: list[pa.Array]) -> bytes:
        # Most readers skip an empty line, and would lose the record.
        last = pc.coalesce(columns[-1], literal('""' if len(columns) == 1 else ""))
        cells = [*columns[:-1], join_texts(last, self._options.line_end)]
        delimiter = literal(self._options.delimiter)
        return bytes_of(pc.binary_join_element_wise(*cells, delimiter, options=_NULL_AS_EMPTY))


def _in_one_call(
    change: Callable[[pa.Array], pa.Array], columns: list[pa.Array], chosen: list[int]
) -> list[pa.Array]:
    """Changes the chosen columns as one array, as each call has a fixed cost."""
    if not chosen:
        return columns
    cells, count = change(pa.concat_arrays([columns[index] for index in chosen])), len(columns[0])
    done = {index: cells.slice(at * count, count) for at, index in enumerate(chosen)}
    return [done.get(index, column) for index, column in enumerate(columns)]


def _escaped(cells: pa.Array) -> pa.Array:
    return _changed(cells, formulas(cells), "'", "")


def _changed(cells: pa.Array, chosen: pa.Array, before: str, after: str) -> pa.Array:
    if not chosen.true_count:
        return cells
    if chosen.false_count == 0:
        return join_texts(before, cells, after)
    return pc.if_else(chosen, join_texts(before, cells, after), cells)
