"""Fixed-width files. Lines are padded and encoded on arrival, so the buffer counts their size."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import Column
from ..config.output import OutputSettings
from ..errors import ConfigError
from ..records.arrow.kernels import as_array, bytes_of, join_texts, literal, true_indexes
from ..records.arrow.records import RowErrors
from ..records.arrow.types import Path
from ..records.base import BLOCK_BYTES, Records, Rejects, Rows
from ..records.limits import expect_memory
from ..schema.output import total_text
from ..templates import EXAMPLE_TIME, FileInfo
from .base import NewFile
from .table.base import Block
from .table.encoder import TableEncoder
from .table.text import TextTable, in_smallest_unit, only_rows

_CONTROLS = map(chr, [*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029])
_REFUSED = dict.fromkeys(_CONTROLS, "is a line break or another control character")
_SHORTEST_TIME = datetime(2028, 5, 1, 1, tzinfo=UTC)  # a Monday in May, which have short names


class Fixed(TextTable):
    """The `fixed` format. A row holds its finished line, and the values that the trailer totals."""

    base_extension = ".txt"

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        super().__init__(settings, limit, _REFUSED)
        self._line_end, unit = settings.file_line_end, self._charset.unit
        self._widths = {
            name: self._checked_width(column, f"columns[{index}]") // unit
            for index, (name, column) in enumerate(self._declared.items())
        }
        self._line_bytes = unit * (sum(self._widths.values()) + len(self._line_end))
        if self._line_bytes > self._capacity:
            raise ConfigError(f"maxObjectBytes: has no room for a line of {self._line_bytes} bytes")
        self._check_settings()
        self._value_checks = {name: self._value_check(c) for name, c in self._declared.items()}
        self.fits = lambda column, values: all(map(self._value_checks[column.name], values))

    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        blocks, size, step = [], 0, max(1, 2 * BLOCK_BYTES // self._line_bytes)
        for rows in records.text_rows(rejects):
            for start in range(0, rows.count, step):
                part = Rows(rows.table.slice(start, step), rows.numbers[start : start + step])
                blocks.append(self._block(part, rejects))
                expect_memory(kept=(size := size + len(blocks[-1][1]) * self._line_bytes))
        return blocks, False

    def check_cells(self, name: str, cells: pa.Array, errors: RowErrors) -> pa.Array:
        """Returns the cells' lengths."""
        self._check_characters(name, cells, errors)
        lengths = self._charset.lengths(cells)
        self._check_width(name, lengths, self._widths[name], "the column's width", errors)
        for summed, width, is_signed in self._frame.total_widths:
            if summed == name:  # or not even a file of this one record could be written
                texts = join_texts("+", pc.ascii_ltrim(cells, "-")) if is_signed else cells
                where = "the width of its total in the trailer"
                self._check_width(name, pc.binary_length(texts), width, where, errors)
        return lengths

    def overhead(self, leaves: frozenset[Path]) -> int:
        return 0

    def lines(self, rows: pa.StructArray) -> tuple[bytes, int]:
        lines, size = rows.field(0), self._line_bytes
        data = lines.buffers()[1].slice(lines.offset * size, len(rows) * size)
        return data.to_pybytes(), len(rows)

    def encoder(self, new_file: NewFile, *, keep_whole: bool = False) -> TableEncoder:
        encoder = super().encoder(new_file, keep_whole=keep_whole)
        encoder.has_room = None if keep_whole else self._has_room
        return encoder

    def _has_room(self, arrays: list[pa.StructArray], file: FileInfo) -> bool:
        totals: dict[str, Decimal] = {}
        for array in arrays:
            self._add_totals(array, totals)
        return self._frame.has_room(file, sum(map(len, arrays)), totals)

    def _summands(self, rows: pa.StructArray, name: str) -> pa.Array:
        return rows.field(f"sum.{name}")

    def _block(self, rows: Rows, rejects: Rejects) -> Block:
        errors = RowErrors(rows.numbers)
        cells = {name: as_array(rows.table[name]) for name in self._declared}
        lengths = {name: self.check_cells(name, cells[name], errors) for name in cells}
        if (valid := errors.report(rejects)) is not None:
            return self._block(only_rows(rows, valid), rejects)
        parts = [part for name in cells for part in self._padded(name, cells[name], lengths[name])]
        data = self._charset.encode(bytes_of(join_texts(*parts, self._line_end)))
        assert len(data) == rows.count * self._line_bytes
        dtype = pa.binary(self._line_bytes)
        columns = {"line": pa.Array.from_buffers(dtype, rows.count, [None, pa.py_buffer(data)])}
        columns |= {
            f"sum.{name}": in_smallest_unit(column, cells[name])
            for name, column in self._frame.summed.items()
        }
        return pa.StructArray.from_arrays(list(columns.values()), list(columns)), rows.numbers

    def _padded(self, name: str, cells: pa.Array, lengths: pa.Array) -> list[pa.Array]:
        """The parts of each cell. Null is blank if the pad is a digit, which would be a value."""
        column, width = self._declared[name], self._widths[name]
        if cells.null_count:
            blank = (" " if column.pad.isdigit() else column.pad) * width
            cells = pc.coalesce(cells, literal(blank))
            lengths = pc.coalesce(lengths, _int32(width))
        is_left = (column.align or ("right" if column.is_number else "left")) == "left"
        if column.is_number and column.pad == "0" and b"-" in bytes_of(cells):
            digits = pc.ascii_lpad(pc.ascii_ltrim(cells, "-"), width, "0")
            negative = pc.binary_replace_slice(digits, 0, 1, "-")
            return [pc.if_else(pc.starts_with(cells, "-"), negative, digits)]
        if column.pad.isascii() and lengths.equals(pc.binary_length(cells)):  # twice as fast
            return [(pc.ascii_rpad if is_left else pc.ascii_lpad)(cells, width, column.pad)]
        padding = pc.binary_repeat(literal(column.pad), pc.subtract(_int32(width), lengths))
        return [cells, padding] if is_left else [padding, cells]

    def _check_width(
        self, name: str, lengths: pa.Array, width: int, where: str, errors: RowErrors
    ) -> None:
        unit = self._charset.unit
        for index in true_indexes(pc.greater(lengths, _int32(width))):
            reason = f"takes {lengths[index].as_py() * unit} bytes, and {where} is {width * unit}"
            self._refuse(errors, [index], name, reason)

    def _value_check(self, column: Column) -> Callable[[Any], object]:
        """For small batches: true only for a JSON value whose cell is sure to fit its width."""
        output, name, length = column.output, column.name, self._charset.length
        totals = [width - signed for of, width, signed in self._frame.total_widths if of == name]
        width = min([self._widths[name], *totals])
        if column.type == "string":
            return lambda value: isinstance(value, str) and length(value) <= width
        if column.type == "int64":
            return lambda value: isinstance(value, int) and len(str(value)) <= width
        if column.digits:
            scale = column.digits[1]
            before = width - scale - (scale > 0 and output.decimal_mark != "")
            plain = rf'null|"?(?=-?\d)[-\d]{{1,{before}}}(?:\.\d*)?"?' if before > 0 else "null"
            return re.compile(plain.encode()).fullmatch
        longest = {"bool": "" if output.values else "false", "date": "2027-01-31"}.get(column.type)
        if output.pattern:  # but for these codes, no time has a longer text than the example
            varies = re.search("%-|%[_^]?[szZ]", output.pattern)
            longest = None if varies else EXAMPLE_TIME.strftime(output.pattern)
        always_fits = longest is not None and length(longest) <= width
        return lambda _: always_fits

    def _checked_width(self, column: Column, place: str) -> int:
        charset, pad = self._charset, column.pad
        charset.require(f"{place}.pad", pad)
        if len(charset.encode(pad.encode())) != charset.unit:
            raise ConfigError(f"{place}.pad: must take as many bytes as a space in the encoding")
        if column.is_number and pad in "-123456789" + "0" * (column.align == "left"):
            raise ConfigError(f"{place}.pad: would change the number; use 0 with align right")
        if not column.width:
            raise ConfigError(f"{place}.width: is required with format fixed")
        if column.width % charset.unit:
            raise ConfigError(f"{place}.width: counts bytes, so needs a multiple of {charset.unit}")
        if column.value is None and (text := _shortest_cell(column)):
            charset.require(f"{place}.output.pattern", text)
            if charset.length(text) * charset.unit > column.width:
                advice = "widen it, or set a shorter form in output"
                raise ConfigError(f"{place}.width: no value fits, not even {text!r}; {advice}")
        return column.width


def _shortest_cell(column: Column) -> str:
    """Empty if the type has values of any length, or `output.values` gives them."""
    if column.type == "date" or column.output.pattern:
        return _SHORTEST_TIME.strftime(column.output.pattern or "%F")
    if column.digits:
        return total_text(column, 0)
    return "true" if column.type == "bool" and not column.output.values else ""


def _int32(number: int) -> pa.Scalar:
    return pa.scalar(number, pa.int32())
