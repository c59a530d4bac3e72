"""The trigger file that follows each data file."""

import re
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
)

from .. import paths
from .credentials import Credential, CredentialError
from .types import Settings, made_of

PLACEHOLDER = re.compile(r"\{(\w+)\}")
_PLACEHOLDERS = ("name", "path", "records", "bytes", "sha256", "recordType")


class SecretValue(Settings):
    credential: Credential

    def read(self) -> str:
        secret = self.credential.read()
        if not secret.isprintable():
            raise CredentialError("must be one line of text")
        return secret


def _value(given: Any, info: ValidationInfo) -> str | BaseModel:
    if isinstance(given, dict):
        if any(key in _PLACEHOLDERS for key in given):
            raise ValueError('needs quotes around a placeholder, as in "{name}"')
        secret = SecretValue.model_validate(given, context=info.context)
        secret.read()
        return secret
    if isinstance(given, bool) or not isinstance(given, str | int):
        raise ValueError("must be text in quotes, or {credential: ...}")
    text = str(given)
    if not text.isprintable():
        raise ValueError("must be one line of text")
    if not set(PLACEHOLDER.findall(text)) <= set(_PLACEHOLDERS):
        raise ValueError("may hold only " + ", ".join(f"{{{name}}}" for name in _PLACEHOLDERS))
    return text


Key = Annotated[str, Field(pattern=r"^[^=\x00-\x1f]+$"), made_of("one line of text without =")]
Value = Annotated[
    str | SecretValue, PlainValidator(_value, json_schema_input_type=str | int | SecretValue)
]


class ControlFile(Settings):
    directory: str | None = None
    """Its folder, under the destination's directory. By default, the data file's folder."""
    extension: Annotated[
        str,
        Field(pattern=r"^\.[A-Za-z0-9._-]{1,31}$"),
        made_of("a dot, then up to 31 letters, digits and _.-, as in .ctl"),
    ] = ".ctl"
    """Appended to the data file's name."""
    lines: dict[Key, Value] = {}
    """Written in order as key=value. With none, the file is an empty marker."""

    def uses(self, placeholder: str) -> bool:
        return any(isinstance(v, str) and f"{{{placeholder}}}" in v for v in self.lines.values())

    @field_validator("directory")
    @classmethod
    def _under_directory(cls, folder: str | None) -> str | None:
        if folder in (None, "", "."):
            return folder and ""
        prefix = f"{str(folder).removesuffix('/')}/"
        if fault := paths.prefix_fault(prefix, 0):
            raise ValueError(f"must be a folder under the destination's directory, but {fault}")
        return prefix
