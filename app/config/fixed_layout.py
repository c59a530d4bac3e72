"""The columns of a source with `format: fixed`, which may be those of the file's writer."""

import re
from collections.abc import Iterator, Sequence

from .columns import Column, ColumnRules, input_pattern_error

_STRPTIME_CODES = {
    "F": "%Y-%m-%d",
    "T": "%H:%M:%S",
    "R": "%H:%M",
    "D": "%m/%d/%y",
    "r": "%I:%M:%S %p",
    "e": "%d",
    "k": "%H",
    "l": "%I",
    "h": "%b",
    "P": "%p",
}
"""`strftime` codes that `strptime` knows only in another spelling."""


def input_pattern(column: Column) -> str | None:
    """The column's `pattern`, or else the one that reads what its `output.pattern` writes."""
    if column.pattern or not (written := column.output.pattern):
        return column.pattern
    return re.sub("%[-_^]?(.)", lambda code: _STRPTIME_CODES.get(code[1], f"%{code[1]}"), written)


def reading_output(rules: ColumnRules) -> ColumnRules:
    """The same rules, but their columns read the pattern and the decimal mark of their `output`."""
    if not rules.columns:
        return rules
    columns = [_reading_output(column) if column.field else column for column in rules.columns]
    return rules.model_copy(update={"columns": columns})


def _reading_output(column: Column) -> Column:
    mark = column.output.decimal_mark or column.decimal_mark
    return column.model_copy(update={"pattern": input_pattern(column), "decimal_mark": mark})


def layout_errors(columns: Sequence[Column], unit_bytes: int) -> Iterator[str]:
    if not any(column.field for column in columns):
        yield "format fixed needs columns, each with a width"
    fields = set()
    for column in columns:
        name, is_new = f"column {column.name!r}", column.field and column.field not in fields
        fields.add(column.field)
        if is_new and not column.width:
            yield f"{name} needs a width with format fixed"
        if column.field and column.width and not is_new:
            yield f"{name} reads the field of an earlier column; drop its from or its width"
        if (column.width or 0) % unit_bytes:
            yield f"{name}: width counts bytes, so needs a multiple of {unit_bytes}"
        if column.is_number and column.pad in "-123456789" + "0" * column.is_left_aligned:
            yield f"{name}: pad could be part of the number; use 0 with align right"
        if column.pad == "0" and column.type == "string" and column.field and not column.align:
            yield f"{name}: set align to say which zeros are padding, or drop pad to keep them all"
        pattern = column.field and input_pattern(column)
        if pattern and (error := input_pattern_error(pattern)):
            yield f"{name}: output.pattern cannot be read back ({error}); make it a string column"
