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
from ..schema.quick_check import every_value
from ..templates import EXAMPLE_TIME, FileInfo
from .base import NewFile
from .table.base import Block
from .table.encoder import TableEncoder
from .table.text import TextTable, only_rows
from .totals import Total, cell_value, safe_length, summands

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
        self.fits = self._width_check

    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        expect_memory(kept=(len(records.numbers) - rejects.limit) * self._line_bytes)
        blocks, size, step = [], 0, max(1, 2 * BLOCK_BYTES // self._line_bytes)
        for rows in records.text_rows(rejects):
            for start in range(0, rows.count, step):
                part = Rows(rows.table.slice(start, step), rows.numbers[start : start + step])
                blocks.append(self._block(part, rejects))
                expect_memory(kept=(size := size + len(blocks[-1][1]) * self._line_bytes))
        return blocks, False

    def check_cells(self, name: str, cells: pa.Array, errors: RowErrors) -> pa.Array:
        """Returns the cells' lengths."""
        self._check_values(name, cells, errors)
        column, unit = self._declared[name], self._charset.unit
        lengths = self._charset.lengths(cells)
        for index in _longer(lengths, self._widths[name]):
            reason = f"takes {lengths[index].as_py() * unit} bytes, and the column's width is"
            self._refuse(errors, [index], name, f"{reason} {column.width}")
        # If a value alone is too wide as a total, no file could hold its record.
        for summed, spec, width in self._frame.total_widths:
            for index in _longer(lengths, safe_length(column, spec)) if summed == name else ():
                value = cell_value(column, cells[index].as_py())
                if value.is_finite() and (size := len(format(Total(column, value), spec))) > width:
                    reason = f"takes {size * unit} bytes, and the width of its total in the trailer"
                    self._refuse(errors, [index], name, f"{reason} is {width * unit}")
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
            self.add_totals(array, totals)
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
            f"sum.{name}": summands(column, cells[name])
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
        if column.pad == "0" and not is_left and b"-" in bytes_of(cells):
            is_negative = pc.starts_with(cells, "-")
            if not column.is_number:
                is_negative = pc.match_substring_regex(cells, "^-[0-9][0-9.,]*$")
            digits = pc.ascii_lpad(pc.ascii_ltrim(cells, "-"), width, "0")
            cells = pc.if_else(is_negative, pc.binary_replace_slice(digits, 0, 1, "-"), cells)
            lengths = pc.if_else(is_negative, _int32(width), lengths)
        counts_bytes = self._charset.is_utf8 or lengths.equals(pc.binary_length(cells))
        if counts_bytes and column.pad.isascii():  # twice as fast
            return [(pc.ascii_rpad if is_left else pc.ascii_lpad)(cells, width, column.pad)]
        padding = pc.binary_repeat(literal(column.pad), pc.subtract(_int32(width), lengths))
        return [cells, padding] if is_left else [padding, cells]

    def _width_check(self, column: Column) -> Callable[[list[Any]], object]:
        """For small batches: true only for JSON values whose cells are sure to fit the width."""
        output, charset = column.output, self._charset
        specs = [spec for name, spec, _ in self._frame.total_widths if name == column.name]
        width = min([self._widths[column.name], *(safe_length(column, spec) for spec in specs)])
        if column.type == "string":
            return lambda texts: type(texts[0]) is str and charset.longest(texts) <= width
        if column.type == "int64":
            low, high = (-(10 ** (width - 1)), 10**width) if width > 0 else (0, 0)
            return lambda ints: type(ints[0]) is int and low < min(ints) and max(ints) < high
        if column.digits:
            before = width - column.scale - (column.scale > 0 and output.decimal_mark != "")
            plain = rf'null|"?(?=-?\d)[-\d]{{1,{before}}}(?:\.\d*)?"?' if before > 0 else "null"
            return every_value(plain)
        longest = {"bool": "" if output.values else "false", "date": "2027-01-31"}.get(column.type)
        if output.pattern:  # but for these codes, no time has a longer text than the example
            varies = re.search("%-|%[_^]?[szZ]", output.pattern)
            longest = None if varies else EXAMPLE_TIME.strftime(output.pattern)
        always_fits = longest is not None and charset.length(longest) <= width
        return lambda _: always_fits

    def _checked_width(self, column: Column, place: str) -> int:
        charset, pad = self._charset, column.pad
        charset.require(f"{place}.pad", pad)
        if len(charset.encode(pad.encode())) != charset.unit:
            raise ConfigError(f"{place}.pad: must take as many bytes as a space in the encoding")
        if column.is_number and pad in "-123456789" + "0" * (column.align == "left"):
            raise ConfigError(f"{place}.pad: would change the number; use 0 with align right")
        if pad == "0" and column.type == "string" and column.field and not column.align:
            advice = "set align to right (0012) or left (1200), or declare a number type"
            raise ConfigError(f"{place}.pad: zeros after a text could change its meaning; {advice}")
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
    if default := {"date": "%F", "timestamp": "%FT%T"}.get(column.type):
        return _SHORTEST_TIME.strftime(column.output.pattern or default)
    if column.digits:
        return total_text(column, 0)
    return "true" if column.type == "bool" and not column.output.values else ""


def _longer(lengths: pa.Array, limit: int) -> list[int]:
    return true_indexes(pc.greater(lengths, _int32(limit)))


def _int32(number: int) -> pa.Scalar:
    return pa.scalar(number, pa.int32())
