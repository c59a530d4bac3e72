"""The settings of the control file that follows each data file."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from .. import paths
from ..templates import OF_THE_FILE, OF_THE_NAME, Template, parse_template
from .credentials import SecretValue, TextOrSecret
from .types import MadeOf, NameTemplate, Settings, TextTemplate, refuse_unquoted_template

_BARE_FIELD = re.compile(r"(?<!\{)\{(\w+)\}")


def _fits_a_line(value: str | SecretValue) -> str | SecretValue:
    if isinstance(value, SecretValue):
        value.read()
    elif not value.isprintable():
        raise ValueError("must be one line of text")
    else:
        for field in _BARE_FIELD.finditer(value):  # the lenient parser would keep a misspelt one
            parse_template(field[0]).check(OF_THE_FILE)
        parse_template(value, lenient=True).check(OF_THE_FILE)
    return value


_Key = Annotated[str, Field(pattern=r"^[^=\x00-\x1f]+$"), MadeOf("one line of text without =")]
_Value = Annotated[
    TextOrSecret, BeforeValidator(refuse_unquoted_template), AfterValidator(_fits_a_line)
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
    name: Annotated[str, NameTemplate(OF_THE_NAME)] | None = None
    """The control file's whole name, such as `"{stem}.fin"`, in place of `extension`."""
    lines: dict[_Key, _Value] = {}
    """Written in order as `key=value`, each ending in LF; with none, the file is empty. Each text
    is a template, with the fields of `text`. The value of a `{credential: ...}` is in no log,
    response or metric."""
    text: Annotated[str, TextTemplate(OF_THE_FILE)] | None = None
    """The control file's whole content, in place of `lines`. It is written in UTF-8, as it is."""

    @property
    def templates(self) -> list[Template]:
        lines = [parse_template(v, lenient=True) for v in self.lines.values() if isinstance(v, str)]
        return lines + [parse_template(text) for text in (self.name, self.text) if text]

    def uses(self, field: str) -> bool:
        return any(field in template.names for template in self.templates)

    @field_validator("directory")
    def _under_directory(cls, folder: str | None) -> str | None:
        if folder in (None, "", "."):
            return folder and ""
        prefix = f"{str(folder).removesuffix('/')}/"
        if error := paths.prefix_problem(prefix, 0):
            raise ValueError(f"must be a folder under the destination's directory, but {error}")
        return prefix

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.name is not None and "extension" in self.model_fields_set:
            raise ValueError("set only one of name and extension")
        if self.text is not None and self.lines:
            raise ValueError("set only one of text and lines")
        if self.name == "{name}" and self.directory is None:
            raise ValueError("name is the data file's own; change it, or set directory")
        return self
