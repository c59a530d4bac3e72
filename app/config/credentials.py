"""Credentials: where a secret is kept, never the secret itself."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator, ValidationInfo, WithJsonSchema

from ..errors import SftpostError
from .types import LoadContext, Settings

_FORMS = "the name of an environment variable, {file: PATH} or {secret: NAME, version: N}"


class CredentialError(SftpostError, ValueError):
    """A credential cannot be read. The message repeats nothing that could be a pasted secret."""


@dataclass(frozen=True)
class SecretRef:
    """Where a secret is kept."""

    place: str | Path = field(repr=False)
    """An environment variable's name, or a file. Sources' stored digests include `place`."""

    def read_bytes(self) -> bytes:
        """Reads the secret at each call, so that changing it needs no restart."""
        if isinstance(self.place, Path):
            try:
                value = self.place.read_bytes()
            except (OSError, ValueError) as error:
                reason = getattr(error, "strerror", "not a path")
                raise CredentialError(f"its file cannot be read: {reason}") from None
        elif self.place in os.environ:
            value = os.fsencode(os.environ[self.place])
        else:
            hint = f"a credential is {_FORMS}, never the secret itself"
            raise CredentialError(f"names an environment variable that is not set; {hint}")
        if not value.strip():
            raise CredentialError("is empty")
        return value

    def read(self) -> str:
        try:
            text = self.read_bytes().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise CredentialError("is not UTF-8 text") from None
        return re.sub(r"\r?\n\Z", "", text) if isinstance(self.place, Path) else text


def _locate(given: Any, info: ValidationInfo) -> SecretRef:
    context = info.context if isinstance(info.context, LoadContext) else LoadContext()
    match given:
        case str() if given.isidentifier():
            credential = SecretRef(given)
        case {"file": str(path), **rest} if not rest:
            credential = SecretRef(Path(path))
        case {"secret": str(name), **rest} if rest.keys() <= {"version"}:
            credential = SecretRef(context.secrets_dir / name / str(rest.get("version", "")))
        case _:
            raise ValueError(f"must be {_FORMS}, never the secret itself")
    credential.read_bytes()
    return credential


def _form(required: str, **optional: dict[str, Any]) -> dict[str, Any]:
    """The JSON schema of a map with the text `required`."""
    schema = {"type": "object", "properties": {required: {"type": "string"}} | optional}
    return schema | {"required": [required], "additionalProperties": False}


_SCHEMAS = [{"type": "string"}, _form("file"), _form("secret", version={"type": "integer"})]
Credential = Annotated[SecretRef, PlainValidator(_locate), WithJsonSchema({"anyOf": _SCHEMAS})]


class SecretValue(Settings):
    """A secret in a place where plain text is allowed too."""

    credential: Credential
    """Where the secret is kept."""

    def read(self) -> str:
        secret = self.credential.read()
        if not secret.isprintable():
            raise CredentialError("must be one line of text")
        return secret


def _text_or_secret(given: Any, info: ValidationInfo) -> str | SecretValue:
    if isinstance(given, dict):
        return SecretValue.model_validate(given, context=info.context)
    if isinstance(given, bool) or not isinstance(given, str | int):
        raise ValueError("must be text in quotes, or {credential: ...}")
    return str(given)


TextOrSecret = Annotated[
    str | SecretValue,
    PlainValidator(_text_or_secret, json_schema_input_type=str | int | SecretValue),
]
