"""The base of every group of settings, and value types that several groups share."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    WithJsonSchema,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import CoreSchema, ValidationError, core_schema
from pydantic_core.core_schema import ValidationInfo, ValidatorFunctionWrapHandler

from .. import paths
from ..templates import EXAMPLES, parse_template
from ..units import show_size
from .advice import for_unknown_setting
from .checks import parse_size

DEFAULT_SECRETS_DIR = Path("/run/secrets")
_DATE_IN_LETTERS = re.compile("yy[-_.]?mm[-_.]?dd|(mm[-_.]?dd|dd[-_.]?mm)[-_.]?yy", re.IGNORECASE)


@dataclass
class LoadContext:
    """What validators share while one file is loaded."""

    secrets_dir: Path = DEFAULT_SECRETS_DIR
    hints: dict[str, str] = field(default_factory=dict)
    """For each unknown setting, the hint that its error ends with."""


class Settings(BaseModel):
    """A group of settings. A field's docstring is its description in docs/settings.md."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
    )

    @model_validator(mode="before")
    @classmethod
    def _note_unknown_names(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, dict) and isinstance(info.context, LoadContext):
            known = [str(f.alias) for f in cls.model_fields.values()]
            for name in map(str, given.keys() - known):
                info.context.hints[name] = for_unknown_setting(name, known)
        return given


class Rule:
    """A check in a setting's annotation. `str()` words it for docs/settings.md."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        return core_schema.with_info_wrap_validator_function(self.check, handler(source))

    def check(self, given: Any, parse: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class MadeOf(Rule):
    """Says in words what the `pattern` before it allows."""

    characters: str

    def __str__(self) -> str:
        return self.characters

    def check(self, given: Any, parse: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        try:
            return parse(given)
        except ValidationError:
            if isinstance(given, str):
                raise ValueError(f"must be {self}") from None
            raise


@dataclass(frozen=True)
class Between(Rule):
    """A range whose error names both ends."""

    low: float
    high: float
    size: bool = False

    def __str__(self) -> str:
        ends = (show_size(int(end)) if self.size else str(end) for end in (self.low, self.high))
        return " to ".join(ends)

    def check(self, given: Any, parse: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        value = parse(given)
        if isinstance(given, bool) or not self.low <= value <= self.high:  # pydantic reads yes as 1
            raise ValueError(f"must be from {self}")
        return value


@dataclass(frozen=True)
class OnlyWith(Rule):
    """Refuses a value other than None or `harmless` unless `setting` is one of `choices`."""

    setting: str
    choices: tuple[str, ...]
    harmless: object = None

    def __str__(self) -> str:
        *others, last = self.choices
        return f"{self.setting} {', '.join(others)}{' or ' if others else ''}{last}"

    def check(self, given: Any, parse: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        value = parse(given)
        chosen = info.data.get(self.setting, self.choices[0])  # missing if it has its own error
        if value not in (None, self.harmless) and chosen.partition("(")[0] not in self.choices:
            raise ValueError(f"applies only to {self}")
        return value


def refuse_unquoted_template(given: Any) -> Any:
    """YAML reads `{name}` without quotes as a map."""
    if isinstance(given, dict) and any(key in EXAMPLES for key in given):
        raise ValueError('needs quotes around a placeholder, as in "{name}"')
    return given


@dataclass(frozen=True)
class TextTemplate(Rule):
    """A template that may hold time codes and `fields`."""

    fields: tuple[str, ...]

    def __str__(self) -> str:
        fields = ", ".join(f"`{{{name}}}`" for name in self.fields).replace("sum", "sum.COLUMN")
        return f"a [template](names.md#templates) with {fields}"

    def check(self, given: Any, parse: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        text = parse(refuse_unquoted_template(given))
        parse_template(text).check(self.fields)
        return text


class NameTemplate(TextTemplate):
    """A template for a file's name."""

    def check(self, given: Any, parse: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        if _DATE_IN_LETTERS.search(str(given)):
            raise ValueError("needs time codes for a date: %Y%m%d for YYYYMMDD, %H%M%S for HHMMSS")
        text = super().check(given, parse, info)
        example = parse_template(text).example()
        if "/" in example:
            raise ValueError(f"gives {example!r}, but a name holds no /; put folders in prefix")
        if problem := paths.name_problem(example):
            raise ValueError(problem)
        return text


def _zone_exists(name: str) -> str:
    try:
        return ZoneInfo(name).key
    except (KeyError, ValueError, OSError):
        city = name.lower().replace(" ", "_").rpartition("/")[2]
        same = (zone for zone in available_timezones() if zone.lower().endswith(f"/{city}"))
        example = min(same, default="Europe/Paris or America/Chicago")
        raise ValueError(f"must be an IANA time zone, such as {example}") from None


Size = Annotated[int, BeforeValidator(parse_size), WithJsonSchema({"type": ["integer", "string"]})]
Id = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,127}$"),
    MadeOf("up to 128 letters, digits and _.-, starting with a letter or digit"),
]
Text = Annotated[str, Field(min_length=1)]
TimeZone = Annotated[Text, AfterValidator(_zone_exists)]
Port = Annotated[int, Between(1, 65535)]
