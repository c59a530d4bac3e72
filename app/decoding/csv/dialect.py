"""How a CSV body or file is written, from Content-Type or from a source's settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...errors import UnsupportedError
from ..hints import Origin, setting_hint

if TYPE_CHECKING:  # `send` starts faster without pydantic
    from ...config.source_format import FileSettings

DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
MAX_DELIMITER = 8
_CODE_POINT = re.compile(r"U\+((?!D[89A-F])[0-9A-F]{4})", re.IGNORECASE)
_SWITCHES = {
    "header": {"present": True, "absent": False, "true": True, "false": False},
    "quoted": {"true": True, "false": False},
    "emptyrows": {"skip": False, "keep": True},
}
_PARAMETERS = ("charset", "delimiter", "header", "quoted", "skipLines", "emptyRows", "cells")


@dataclass(frozen=True)
class Dialect:
    """The options of the CSV reader."""

    delimiter: str = ","
    """See `check_delimiter`. A `sep=;` line overrides it. In `, ` the space is optional."""
    header: bool = True
    quoted: bool = True
    trusts_quotes: bool = False
    """Whether `quoted` was set to true, so that a cell may span lines that look like rows."""
    skip_lines: int = 0
    keep_empty_rows: bool = False
    """Whether a row with no value is a record of nulls, rather than a spreadsheet's spacing."""
    cells: int = 0
    """The cells in each row, if there is no header. The first rows are then not examined."""
    null_values: tuple[str, ...] = ()
    """Texts that are null unless they are in quotes."""
    origin: Origin = "body"
    """Decides whether hints name Content-Type parameters or a source's settings."""

    def hint(self, name: str, value: str) -> str:
        """Advises the Content-Type parameter `name`, or the source's setting for it."""
        if name == "delimiter" and self.origin != "source":
            value = delimiter_name(value)
        return setting_hint(self.origin, name, value)


def check_delimiter(given: str) -> str:
    """The delimiter that `given` is or names. Raises ValueError if it cannot be one."""
    delimiter = {**DELIMITERS, "\\t": "\t"}.get(given.lower(), given)
    delimiter = _CODE_POINT.sub(lambda code: chr(int(code[1], 16)), delimiter)
    if not 0 < len(delimiter) <= MAX_DELIMITER or set(delimiter) & set('"\r\n'):
        other = f"up to {MAX_DELIMITER} characters without a quote or line break"
        raise ValueError(f"must be {', '.join(DELIMITERS)}, or {other}")
    return delimiter


def delimiter_name(delimiter: str) -> str:
    """Spells a delimiter for an HTTP header: by name, as itself, or as a code such as U+001F."""
    spelled = re.sub("[^ -~\U00010000-\U0010ffff]", lambda c: f"U+{ord(c[0]):04X}", delimiter)
    return next((name for name, known in DELIMITERS.items() if known == delimiter), spelled)


def dialect_of(settings: "FileSettings") -> Dialect:
    """The dialect that a source sets. Raises ValueError if its delimiter is not valid."""
    return Dialect(
        check_delimiter(settings.delimiter or ("\t" if settings.format == "tsv" else ",")),
        header=settings.header is not False,
        quoted=settings.quoted is not False,
        trusts_quotes=bool(settings.quoted),
        skip_lines=settings.skip_lines,
        keep_empty_rows=settings.empty_rows == "keep",
        null_values=tuple(settings.null_values),
        origin="source",
    )


def from_parameters(parameters: Mapping[str, str], delimiter: str) -> Dialect:
    """Reads a media type's parameters, whose names are in lower case."""
    if unknown := parameters.keys() - {name.lower() for name in _PARAMETERS} - {""}:
        known = ", ".join(_PARAMETERS)
        raise UnsupportedError(f"Content-Type parameter {min(unknown)!r} is not one of {known}")
    try:
        delimiter = check_delimiter(parameters.get("delimiter", delimiter))
    except ValueError as error:
        raise UnsupportedError(f'delimiter {error}, as in `; delimiter=";"`') from None
    header, cells = _switch(parameters, "header", "present"), _count(parameters, "cells", "cells")
    if header and cells:
        raise UnsupportedError("Content-Type parameter cells needs header=absent")
    return Dialect(
        delimiter,
        header=header,
        quoted=_switch(parameters, "quoted", "true"),
        trusts_quotes=_switch(parameters, "quoted", "false"),
        skip_lines=_count(parameters, "skipLines", "lines"),
        keep_empty_rows=_switch(parameters, "emptyrows", "skip"),
        cells=cells,
    )


def _count(parameters: Mapping[str, str], name: str, unit: str) -> int:
    text = parameters.get(name.lower(), "0")
    if not (text.isdecimal() and len(text) < 10):
        raise UnsupportedError(f"Content-Type parameter {name} must be a number of {unit}")
    return int(text)


def _switch(parameters: Mapping[str, str], name: str, default: str) -> bool:
    choices = _SWITCHES[name]
    if (choice := parameters.get(name, default).lower()) not in choices:
        raise UnsupportedError(f"Content-Type parameter {name} must be {' or '.join(choices)}")
    return choices[choice]
