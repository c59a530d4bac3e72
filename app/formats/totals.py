"""`{sum.COLUMN}`: adds a column's cells exactly, and writes the total as its format spec says."""

import re
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import Column
from ..schema.output import total_text

MAX_FLOAT_DIGITS = 3000
"""A float64 lies between 1e-324 and 1e309, and may be sent with 2,000 digits."""
EXACT = Context(prec=MAX_FLOAT_DIGITS)
SPEC = re.compile(
    r"(?:[^1-9]?[<>=^])?(?P<sign>[-+ ]?)(?P<width>[0-9]*)"
    r"(?:d|(?P<grouping>,?)\.(?P<places>[0-9]{1,2})f)?"
)
_SWAP_MARKS = str.maketrans(".,", ",.")


@dataclass(frozen=True)
class Total:
    """An amount of a column, for `format` with a spec that matches `SPEC`."""

    column: Column
    amount: Decimal

    def __format__(self, spec: str) -> str:
        if spec.endswith("f"):
            text = format(self.amount or Decimal(0), spec)
            return text.translate(_SWAP_MARKS) if self.column.output.decimal_mark == "," else text
        # Python pads a whole number of the same length and sign, which the digits then replace.
        text = total_text(self.column, self.amount)
        digits = text.removeprefix("-")
        ones = "1" * len(digits)
        return format(int(text.replace(digits, ones)), spec).replace(ones, digits)


def safe_length(column: Column, spec: str) -> int:
    """A cell of up to this many characters is sure to fit the spec's width as a total."""
    found = SPEC.fullmatch(spec)
    if not found or not column.is_exact:  # `1e30` has 31 digits
        return 0
    width = int(found["width"] or 0) - (found["sign"] in ("+", " "))
    if found["places"]:
        width -= int(found["places"]) + 2 + (width // 4 if found["grouping"] else 0)
    return width


def cell_value(column: Column, cell: str) -> Decimal:
    value = Decimal(cell.replace(",", ".")) or Decimal(0)  # a zero may have any exponent
    is_implied = column.output.decimal_mark == ""
    return value.scaleb(-column.scale, EXACT) if is_implied else value


def summands(column: Column, cells: pa.Array) -> pa.Array:
    """An exact column's cells as whole numbers, in a type so wide that their sum cannot overflow.

    A decimal's cell has all its places, so without the mark it counts the smallest unit.
    """
    if not column.is_exact:
        return cells
    if column.scale and column.output.decimal_mark != "":
        cells = pc.binary_replace_slice(cells, -column.scale - 1, -column.scale, "")
    if column.digits and column.digits[0] > 18:
        return cells.cast(pa.decimal256(76, 0))
    return cells.cast(pa.int64()).cast(pa.decimal128(38, 0))


def sum_of(column: Column, values: pa.Array) -> Decimal:
    """Adds `summands`. A float64 counts with the digits in its cell, so 0.1 + 0.2 is 0.3."""
    if column.is_exact:
        return EXACT.scaleb(pc.sum(values, min_count=0).as_py(), -column.scale)
    cells = values.drop_null().to_pylist()
    return reduce(EXACT.add, (cell_value(column, cell) for cell in cells), Decimal(0))
