"""Writes declared columns as the cells of CSV and fixed-width files, as their `output` says."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import Column
from ..records.arrow.kernels import literal
from ..records.arrow.to_text import text_of
from .strftime import format_times


def cell_texts(
    column: Column, values: pa.Array, zone: str, parsed: pa.Array | None = None
) -> pa.Array:
    """Each value's text. Null stays null, and `unwritable_rows` finds a time that has no text.

    `parsed` is the text that the values came from. It is kept where no setting says otherwise, so
    that a float keeps its digits, and a timestamp its offset.
    """
    output = column.output
    if output.pattern or (column.type == "timestamp" and zone != "UTC"):
        return format_times(values, output.pattern, zone if column.type == "timestamp" else "UTC")
    if output.values:
        return pc.if_else(values, *map(literal, output.values))
    if output.decimal_mark == "":
        return values.view(pa.decimal128(values.type.precision, 0)).cast(pa.string())
    texts = text_of(values) if parsed is None or column.digits else parsed
    return pc.replace_substring(texts, ".", ",") if output.decimal_mark == "," else texts


def total_text(column: Column, total: Decimal | int) -> str:
    """A sum of the column's values, written as they are. It may have any number of digits."""
    exact = Decimal(total or 0)  # not -0
    text = f"{exact:.{column.scale}f}" if column.digits else f"{exact:f}"
    if column.output.decimal_mark == "":
        return str(int(text.replace(".", "")))
    return text.replace(".", column.output.decimal_mark or ".")
