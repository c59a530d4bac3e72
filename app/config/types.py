"""The base of every group of settings, and value types that several groups share."""

import difflib
import re
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)
from pydantic.alias_generators import to_camel

from ..units import show_size

DEFAULT_SECRETS_DIR = Path("/run/secrets")

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


@dataclass
class LoadContext:
    """What validators share while one file is loaded."""

    secrets_dir: Path = DEFAULT_SECRETS_DIR
    hints: dict[str, str] = field(default_factory=dict)
    """What to say of each unknown name."""


class Settings(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
    )

    @model_validator(mode="before")
    @classmethod
    def _note_unknown_names(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, dict) and isinstance(info.context, LoadContext):
            known = {str(f.alias).lower(): str(f.alias) for f in cls.model_fields.values()}
            for name in map(str, given.keys() - known.values()):
                nearest = difflib.get_close_matches(name.lower(), known, n=1)
                info.context.hints[name] = (
                    f"did you mean {known[nearest[0]]}?"
                    if nearest
                    else f"the settings here are {', '.join(known.values())}"
                )
        return given


def _parse_size(given: object) -> int:
    if isinstance(given, int) and not isinstance(given, bool):
        return given
    match = _SIZE.fullmatch(given.strip()) if isinstance(given, str) else None
    if not match:
        raise ValueError("must be a number of bytes, or a size such as '128 MiB' or '32 MB'")
    number, unit, binary = match.groups()
    power = "kmgt".index(unit.lower()) + 1 if unit else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)


def made_of(characters: str) -> WrapValidator:
    """Says in words what the `pattern` before it allows."""

    def check(given: object, read: ValidatorFunctionWrapHandler) -> object:
        try:
            return read(given)
        except ValidationError:
            if isinstance(given, str):
                raise ValueError(f"must be {characters}") from None
            raise

    return WrapValidator(check)


Size = Annotated[int, BeforeValidator(_parse_size), WithJsonSchema({"type": ["integer", "string"]})]
Id = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$"),
    made_of("up to 128 letters, digits and _.-, starting with a letter or digit"),
]
Text = Annotated[str, Field(min_length=1)]


def between(low: float, high: float, *, size: bool = False) -> WrapValidator:
    """A range whose error names both ends."""
    ends = [show_size(int(end)) if size else f"{end}" for end in (low, high)]

    def check(given: object, read: ValidatorFunctionWrapHandler) -> object:
        value = read(given)
        if isinstance(given, bool) or not low <= value <= high:  # pydantic reads `yes` as 1
            raise ValueError(f"must be from {ends[0]} to {ends[1]}")
        return value

    return WrapValidator(check)


Port = Annotated[int, between(1, 65535)]
