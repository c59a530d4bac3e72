"""The control file that a destination writes after each data file."""

import re
from typing import Annotated, Any

from pydantic import Field, PlainValidator, ValidationInfo, field_validator

from .. import paths
from .credentials import SecretValue, text_or_secret
from .types import MadeOf, Settings

PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PLACEHOLDERS = ("name", "path", "records", "bytes", "sha256", "recordType")


def _line_value(given: Any, info: ValidationInfo) -> str | SecretValue:
    if isinstance(given, dict) and any(key in _PLACEHOLDERS for key in given):
        raise ValueError('needs quotes around a placeholder, as in "{name}"')
    value = text_or_secret(given, info)
    if isinstance(value, SecretValue):
        value.read()
    elif not value.isprintable():
        raise ValueError("must be one line of text")
    elif not set(PLACEHOLDER.findall(value)) <= set(_PLACEHOLDERS):
        raise ValueError("may hold only " + ", ".join(f"{{{name}}}" for name in _PLACEHOLDERS))
    return value


Key = Annotated[str, Field(pattern=r"^[^=\x00-\x1f]+$"), MadeOf("one line of text without =")]
Value = Annotated[
    str | SecretValue, PlainValidator(_line_value, json_schema_input_type=str | int | SecretValue)
]


class ControlFile(Settings):
    """A small file that tells the partner that a data file is complete."""

    directory: str | None = None
    """A folder under the destination's `directory`, made if missing; by default the data file's."""
    extension: Annotated[
        str,
        Field(pattern=r"^\.[A-Za-z0-9._-]{1,31}$"),
        MadeOf("a dot, then up to 31 letters, digits and _.-, as in .ctl"),
    ] = ".ctl"
    """Added to the data file's name to give the control file's name."""
    lines: dict[Key, Value] = {}
    """Written in order as `key=value`, each ending in LF; with none, the file is empty. In text,
    `{name}`, `{path}`, `{records}`, `{bytes}`, `{sha256}` and `{recordType}` stand for those of the
    data file. The value of a `{credential: ...}` is in no log, response or metric."""

    def uses(self, placeholder: str) -> bool:
        return any(isinstance(v, str) and f"{{{placeholder}}}" in v for v in self.lines.values())

    @field_validator("directory")
    @classmethod
    def _under_directory(cls, folder: str | None) -> str | None:
        if folder in (None, "", "."):
            return folder and ""
        prefix = f"{str(folder).removesuffix('/')}/"
        if error := paths.prefix_problem(prefix, 0):
            raise ValueError(f"must be a folder under the destination's directory, but {error}")
        return prefix
