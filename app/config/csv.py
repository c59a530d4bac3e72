"""How CSV files are written."""

from typing import Literal

from pydantic import Field, field_validator

from .types import Settings

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t"}
_LINE_ENDS = {"\r\n": "\r\n", "\\r\\n": "\r\n", "crlf": "\r\n", "\n": "\n", "\\n": "\n", "lf": "\n"}


class CsvOptions(Settings):
    delimiter: str = ","
    """One character between cells, or `tab`."""
    header: bool = True
    """Whether each file starts with the names of its columns."""
    quote: Literal["needed", "all"] = "needed"
    """Which cells get quotation marks. Null never does."""
    line_end: str = Field(default="crlf", validate_default=True)
    """What ends each row: `crlf` or `lf`."""
    formulas: Literal["escape", "keep"] = "escape"
    """Whether text that a spreadsheet would run gets a leading apostrophe."""

    @field_validator("delimiter")
    @classmethod
    def _one_mark(cls, given: str) -> str:
        mark = _DELIMITER_NAMES.get(given.lower(), given)
        if len(mark) != 1:
            raise ValueError("must be one character, or tab")
        if mark in "\"'\r\n\0" or mark.isalnum() or not (mark.isascii() or mark.isprintable()):
            raise ValueError("cannot be a letter, a digit, a quotation mark or a line break")
        return mark

    @field_validator("line_end")
    @classmethod
    def _known_line_end(cls, given: str) -> str:
        if given.lower() not in _LINE_ENDS:
            raise ValueError("must be crlf or lf")
        return _LINE_ENDS[given.lower()]
