"""Declared columns and CSV output options."""

from typing import Annotated, Literal

from .values import Settings, Text, between


class Column(Settings):
    name: Text
    type: str = "string"
    required: bool = False
    max_length: int | None = None
    pattern: str | None = None


class ColumnRules(Settings):
    """What records must look like; shared by destinations and sources."""

    column_names: Literal["any", "sql"] = "any"
    columns: list[Column] | None = None
    extra_fields: Literal["refuse", "drop", "append"] = "refuse"
    max_error_count: Annotated[int, between(0, 1_000_000)] = 0
    """How many bad records of a batch may be left out and listed, rather than refuse it."""


class CsvOptions(Settings):
    delimiter: str = ","
    header: bool = True
    quote: Literal["needed", "all"] = "needed"
    line_end: str = "\r\n"
    formulas: Literal["escape", "keep"] = "escape"
