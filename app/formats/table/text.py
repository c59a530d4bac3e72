"""The base of CSV and fixed width: checks that each cell can be written, and frames the file."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from decimal import Decimal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ...compression.endings import EXTENSIONS
from ...compression.writing import max_input_size
from ...config.output import OutputSettings
from ...errors import ConfigError
from ...records.arrow.kernels import bytes_of, true_indexes
from ...records.arrow.records import ArrowRecords, RowErrors
from ...records.base import Rejects, Rows
from ...schema.convert import constant, constant_errors
from ...schema.output import cell_texts
from ...templates import FileInfo
from ..base import FileBody, stream_factory
from ..charset import Charset
from ..frame import Frame
from ..totals import EXACT, sum_of, summands
from .base import TableFormat
from .encoder import FilePlan

_JSON_ESCAPE = re.compile(rb"\\(?:u....|.)")


class TextTable(TableFormat):
    """Subclasses say which cells they refuse (`check_cells`), and how rows become `lines`."""

    base_extension: str

    def __init__(self, settings: OutputSettings, limit: int, refused: Mapping[str, str]) -> None:
        """`refused` gives the reason for each character that no value may hold."""
        self.extension = self.base_extension + EXTENSIONS[settings.compression]
        self._new_stream = stream_factory(settings, limit)
        self._settings = settings
        self._declared = {column.name: column for column in settings.columns or ()}
        self._charset = Charset(settings, refused)
        capacity = max_input_size(settings.compression, limit)
        self._frame = Frame(settings, self._charset, capacity)
        self._summed_floats = {name for name, c in self._frame.summed.items() if not c.is_exact}
        super().__init__(limit, capacity - self._frame.max_bytes)

    @abstractmethod
    def lines(self, rows: pa.StructArray) -> tuple[bytes, int]:
        """The rows in the file's encoding, and their number of lines if the trailer needs it."""

    def header(self, names: list[str]) -> tuple[bytes, int]:
        return b"", 0

    def takes_unchecked(self, json: bytes) -> bool:
        if self._charset.takes_all:
            return True
        try:
            escapes = b"".join(_JSON_ESCAPE.findall(json)) if b"\\" in json else b""
            escaped = msgspec.json.decode(b'"%b"' % escapes).encode() if escapes else b""
        except ValueError:  # half of a surrogate pair
            return False
        return not self._charset.problem(json.replace(b"\n", b"") + escaped)

    def check_file(self, file: FileInfo) -> None:
        self._frame.check_file(file)

    def writer(self, dtype: pa.StructType, plan: FilePlan) -> "_TextWriter":
        return _TextWriter(self, self._frame, dtype, plan)

    def write(self, arrays: Iterable[pa.Array], dtype: pa.StructType, plan: FilePlan) -> FileBody:
        stream, writer = self._new_stream(), self.writer(dtype, plan)
        for array in arrays:
            for data in writer.write(array):
                stream.write(data)
        stream.write(b"".join(writer.finish()))
        return stream.finish(0)

    def empty_file(self, columns: pa.StructType, file: FileInfo) -> FileBody:
        return replace(self.write([], columns, FilePlan(file, 0)), file=file)

    def _summands(self, rows: pa.StructArray, name: str) -> pa.Array:
        return summands(self._declared[name], rows.field(name))

    def add_totals(self, rows: pa.StructArray, totals: dict[str, Decimal]) -> None:
        for name, column in self._frame.summed.items():
            totals[name] = EXACT.add(
                totals.get(name, 0), sum_of(column, self._summands(rows, name))
            )

    def _check_values(self, name: str, cells: pa.Array, errors: RowErrors) -> None:
        """Refuses the characters that cannot be written, and floats that have no total."""
        if name in self._summed_floats:
            not_finite = true_indexes(pc.match_substring(cells, "n", ignore_case=True))
            self._refuse(errors, not_finite, name, "is NaN or infinite, and the trailer totals it")
        if self._charset.problem(bytes_of(cells)):
            for index, text in enumerate(cells.cast(pa.binary()).to_pylist()):
                if text and (reason := self._charset.problem(text)):
                    self._refuse(errors, [index], name, reason)

    def _refuse(self, errors: RowErrors, indexes: list[int], name: str, reason: str) -> None:
        """The error names the input field, which a column's `from` may choose."""
        field = self._declared[name].field if name in self._declared else None
        for index in indexes:
            errors.add(index, field or name, reason)

    def _check_settings(self) -> None:
        """Stops the start if a constant, or a text of a column's `output`, cannot be written."""
        if any(constant_errors(self._settings)):  # those are reported first, on their own
            return
        for index, column in enumerate(self._declared.values()):
            self._charset.require(f"columns[{index}].output.pattern", column.output.pattern or "")
            setting, cells = "output.values", pa.array(column.output.values or (), pa.string())
            if column.value is not None:
                value, text, _ = constant(column)
                setting, cells = "value", cell_texts(column, value, self._settings.timezone, text)
            self.check_cells(column.name, cells, errors := RowErrors(range(len(cells))))
            errors.report(rejects := Rejects(len(cells)))
            if rejects.errors:
                raise ConfigError(f"columns[{index}].{setting}: {rejects.errors[0].reason}")

    @abstractmethod
    def check_cells(self, name: str, cells: pa.Array, errors: RowErrors) -> object:
        """Adds an error for each of a column's cells that cannot be written."""


class _TextWriter:
    def __init__(
        self, table: TextTable, frame: Frame, dtype: pa.StructType, plan: FilePlan
    ) -> None:
        self._table, self._frame, self._file = table, frame, plan.file
        header, self._lines = table.header(dtype.names)
        self._start = [(frame.opening(plan.file, plan.records) if plan.file else b"") + header]
        self._records = 0
        self._totals: dict[str, Decimal] = {}

    def write(self, rows: pa.StructArray) -> list[bytes]:
        data, lines = self._table.lines(rows)
        self._lines, self._records = self._lines + lines, self._records + len(rows)
        self._table.add_totals(rows, self._totals)
        start, self._start = self._start, []
        return [*start, data]

    def finish(self) -> list[bytes]:
        if not self._file:
            return self._start
        counts = self._records, self._lines, self._totals
        return [*self._start, self._frame.closing(self._file, *counts)]


def only_rows(rows: Rows, indexes: pa.Array | None) -> Rows:
    """The rows at `indexes`; all of them for None."""
    return ArrowRecords(rows.table, rows.numbers).take(indexes).typed_rows(Rejects())
