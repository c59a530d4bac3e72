"""Declared columns: what each record must hold, and the layout of tabular files."""

import re
from collections import Counter
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

from pydantic import Field, ValidationInfo, field_validator

from ..units import GIB
from .sql_names import sql_name_error
from .types import Settings, Text, between

MAX_PRECISION = 38
OWN_KEYS = frozenset({"__destination", "__destination.prefix", "__source", "__source.bytes"})
"""The top-level keys that speak to sftpost, and are never written out."""

_TYPES = ("string", "int64", "float64", "bool", "date", "timestamp", "bytes", "json")
_DECIMAL = re.compile(r"decimal\( *([0-9]{1,9}) *, *([0-9]{1,9}) *\)")
_ONLY_WITH = {
    "max_length": ("string", "bytes", "json"),
    "pattern": ("date", "timestamp"),
    "timezone": ("timestamp",),
    "decimal_mark": ("int64", "float64", "decimal"),
}
_SAMPLE_TIME = datetime(2027, 11, 23, 15, 46, 57, tzinfo=UTC)


class Column(Settings):
    name: Text
    """The top-level field, or the CSV header cell."""
    type: str = "string"
    """string, int64, float64, decimal(p,s), bool, date, timestamp, bytes or json."""
    required: bool = False
    """Refuses a record in which the field is missing, null or an empty CSV cell."""
    max_length: Annotated[int, between(1, GIB)] | None = None
    """The most characters of a string or json value, or the most bytes of a bytes value."""
    pattern: Text | None = None
    """How a date or timestamp is written if not in ISO 8601, in strptime codes: %d/%m/%Y."""
    timezone: Text | None = None
    """The zone of timestamps that carry no offset, such as Europe/Paris; by default UTC."""
    decimal_mark: Literal[".", ","] = "."
    """What stands before the fraction of a number in CSV input."""

    @property
    def digits(self) -> tuple[int, int] | None:
        """A decimal's precision and scale."""
        match = _DECIMAL.fullmatch(self.type)
        return (int(match[1]), int(match[2])) if match else None

    @property
    def is_exact(self) -> bool:
        """Whether it holds numbers of which every digit counts."""
        return self.type == "int64" or self.type.startswith("decimal")

    @field_validator("name")
    @classmethod
    def _is_written(cls, name: str) -> str:
        if name in OWN_KEYS:
            raise ValueError(f"{name} is sftpost's own key, and is never written")
        return name

    @field_validator("type")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name in _TYPES:
            return name
        match = _DECIMAL.fullmatch(name)
        if not match:
            raise ValueError(f"must be {', '.join(_TYPES)} or decimal(p,s); quote that in {{...}}")
        precision, scale = map(int, match.groups())
        if not 1 <= precision <= MAX_PRECISION or scale > precision:
            raise ValueError(f"decimal(p,s) needs p from 1 to {MAX_PRECISION}, and s from 0 to p")
        return f"decimal({precision},{scale})"

    @field_validator(*_ONLY_WITH)
    @classmethod
    def _suits_type(cls, value: Any, info: ValidationInfo) -> Any:
        types = _ONLY_WITH[str(info.field_name)]
        if value not in (None, ".") and not info.data.get("type", types[0]).startswith(types):
            raise ValueError(f"applies only to type {' or '.join(types)}")
        return value

    @field_validator("pattern")
    @classmethod
    def _reads_a_whole_date(cls, pattern: str | None) -> str | None:
        if pattern is None:
            return None
        if "%Z" in pattern:
            raise ValueError("zone names (%Z) are ambiguous; use %z, or set timezone")
        try:
            read = datetime.strptime(_SAMPLE_TIME.strftime(pattern), pattern)  # noqa: DTZ007
        except (ValueError, re.error):
            read = None
        if read is None or read.date() != _SAMPLE_TIME.date():
            raise ValueError("must give year, month and day in strptime codes, as in '%d/%m/%Y'")
        if read.hour not in (0, _SAMPLE_TIME.hour):
            raise ValueError("a 12-hour clock (%I) needs %p; %H is the 24-hour clock")
        return pattern

    @field_validator("timezone")
    @classmethod
    def _zone_exists(cls, name: str | None) -> str | None:
        try:
            return name and ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError("must be an IANA time zone, such as Europe/Paris") from None


class ColumnRules(Settings):
    """What records must look like; shared by destinations and sources."""

    column_names: Literal["any", "sql"] = "any"
    """sql allows only names that a warehouse takes without quotes, declared or not."""
    columns: Annotated[list[Column], Field(min_length=1, max_length=2000)] | None = None
    """Fixes the columns, their order and their types. Without it they are inferred."""
    extra_fields: Literal["refuse", "drop", "append"] = "refuse"
    """What happens to a field that is not among the declared columns."""
    max_error_count: Annotated[int, between(0, 1_000_000)] = 0
    """How many bad records of a batch may be left out and listed, rather than refuse it."""

    @field_validator("columns")
    @classmethod
    def _names_are_fit(cls, columns: list[Column] | None, info: ValidationInfo) -> Any:
        names = [column.name for column in columns or ()]
        faults = []
        if info.data.get("column_names") == "sql":
            faults = [f"{name!r} {fault}" for name in names if (fault := sql_name_error(name))]
            names = [name.lower() for name in names]
        faults += [f"{name!r} is declared twice" for name, n in Counter(names).items() if n > 1]
        if faults:
            raise ValueError("; ".join(faults))
        return columns

    @field_validator("extra_fields")
    @classmethod
    def _needs_columns(cls, choice: str, info: ValidationInfo) -> str:
        if choice == "drop" and info.data.get("columns", ()) is None:
            raise ValueError("drop needs columns, which name the fields to keep")
        return choice
