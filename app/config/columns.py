"""Declared columns: what each record must hold, and the layout of tabular files."""

import json
import re
from collections import Counter
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from .. import templates
from ..units import GIB
from .types import Between, MadeOf, OnlyWith, Settings, Text, TimeZone

MAX_PRECISION = 38
OWN_KEYS = frozenset({"__destination", "__destination.prefix", "__source", "__source.bytes"})
"""A record's top-level keys that are instructions to sftpost. They are never written out."""

_TYPES = ("string", "int64", "float64", "bool", "date", "timestamp", "bytes", "json")
_NUMBERS = ("int64", "float64", "decimal")
_SIZED = ("string", "bytes", "json")
_DECIMAL = re.compile(r"decimal\( *([0-9]{1,9}) *, *([0-9]{1,9}) *\)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_SAMPLE_TIME = datetime(2027, 11, 23, 15, 46, 57, tzinfo=UTC)

# Amazon Redshift's reserved words.
_SQL_RESERVED_WORDS = """
aes128 aes256 all allowoverwrite analyse analyze and any array as asc authorization az64 backup
between binary blanksasnull both bytedict bzip2 case cast check collate column constraint create
credentials cross current_date current_time current_timestamp current_user current_user_id default
deferrable deflate defrag delta delta32k desc disable distinct do else emptyasnull enable encode
encrypt encryption end except explicit false for foreign freeze from full globaldict256
globaldict64k grant group gzip having identity ignore ilike in initially inner intersect interval
into is isnull join leading left like limit localtime localtimestamp lun luns lzo lzop minus
mostly16 mostly32 mostly8 natural new not notnull null nulls off offline offset oid old on only
open or order outer overlaps parallel partition percent permissions pivot placing primary raw
readratio recover references rejectlog resort respect restore right select session_user similar
snapshot some sysdate system table tag tdes text255 text32k then timestamp to top trailing true
truncatecolumns union unique unnest unpivot user using verbose wallet when where with without
"""
_SQL_RESERVED = frozenset(_SQL_RESERVED_WORDS.split())
_MAX_SQL_NAME = 127
_SQL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_$]*")


def sql_name_error(name: str) -> str | None:
    """Why a warehouse would not take this name without quotes, or None if it would."""
    if len(name) > _MAX_SQL_NAME:
        return f"is longer than {_MAX_SQL_NAME} characters"
    if not _SQL_NAME.fullmatch(name):
        return "must start with a letter or _, and hold only ASCII letters, digits, _ and $"
    return "is a reserved SQL word" if name.lower() in _SQL_RESERVED else None


def pattern_parts(pattern: str) -> list[str | templates.Field]:
    """The plain text and the time codes of an output pattern, in which braces are plain text."""
    return templates.parse_template(re.sub("([{}])", r"\1\1", pattern)).parts


def _as_typed(given: Any) -> Any:
    """The YAML loader keeps these settings as text. In JSON, `1.10` has become `1.1` by now."""
    if given is None:
        raise ValueError('is blank; write "" for no text, or "null" for that word')
    return json.dumps(given) if isinstance(given, int) else given


def _two_texts(given: Any) -> Any:
    texts = tuple(map(_as_typed, given)) if isinstance(given, list | tuple) else ()
    if len(texts) != 2 or texts[0] == texts[1]:
        raise ValueError("must be two different texts, for true and for false, as in [Y, N]")
    return texts


_OneCharacter = Annotated[str, Field(pattern=r"^[^\p{C}\p{Zl}\p{Zp}]$"), MadeOf("one character")]


class ColumnOutput(Settings):
    """How a column's values are written to CSV and fixed-width files."""

    pattern: Text | None = None
    """For a `date` or `timestamp`: `strftime` codes, such as `%d.%m.%Y`. A timestamp is written in
    the destination's `timezone`."""
    decimal_mark: Literal[".", ",", ""] | None = None
    """For a `decimal` or `float64`: the character before the fraction. `""` writes a `decimal` as a
    whole number of its smallest unit: 12.50 as `1250`, and -0.05 as `-5`."""
    values: Annotated[tuple[str, str] | None, BeforeValidator(_two_texts)] = None
    """For a `bool`: the texts for true and for false, such as `[Y, N]`."""

    @field_validator("pattern")
    def _has_time_codes(cls, pattern: str | None) -> str | None:
        if pattern and all(isinstance(part, str) for part in pattern_parts(pattern)):
            raise ValueError("needs strftime codes, as in '%d.%m.%Y'")
        return pattern

    @model_validator(mode="after")
    def _stays_in_its_cell(self) -> Self:
        if _CONTROL.search("".join([self.pattern or "", *(self.values or ())])):
            raise ValueError("cannot hold a line break, a tab or another control character")
        return self


class Column(Settings):
    """A declared column."""

    name: Text
    """The column's name. Without `from` or `value`, also that of the record's top-level field, or
    of the column in a CSV header, that it reads."""
    from_: Annotated[Text | None, Field(alias="from")] = None
    """The field to read, with dots for a nested one, as in `payment.amount`."""
    value: Annotated[str | None, BeforeValidator(_as_typed)] = None
    """A constant for every record, in place of a field. It is read as a CSV cell would be."""
    type: str = "string"
    """`string`, `int64`, `float64`, `bool`, `date`, `timestamp`, `bytes`, `json`, or `decimal(p,s)`
    for up to p digits (at most 38), s of them after the point."""
    required: bool = False
    """Refuses a record in which the field is missing, null or an empty CSV cell (`""` too), and
    makes the column not nullable. Otherwise a missing field is null."""
    max_length: Annotated[Annotated[int, Between(1, GIB)] | None, OnlyWith("type", _SIZED)] = None
    """The most characters in a `string` or `json` value, or the most bytes in a `bytes` value."""
    pattern: Annotated[Text | None, OnlyWith("type", ("date", "timestamp"))] = None
    """How the value is written if not in ISO 8601, in Python's `strptime` codes, such as
    `%d/%m/%Y`. It must give year, month and day. Numbers with no separator need all their digits:
    `%d%m%Y` takes `01022027` and refuses `1022027`."""
    timezone: Annotated[TimeZone | None, OnlyWith("type", ("timestamp",))] = None
    """The zone of timestamps that have no offset, such as `Europe/Paris`; UTC by default. A time
    that the zone skips or repeats when its clocks change is refused."""
    decimal_mark: Annotated[Literal[".", ","], OnlyWith("type", _NUMBERS, harmless=".")] = "."
    """The character before a fraction in CSV input. `","` reads `1,5` and refuses `1.250`."""
    output: ColumnOutput = ColumnOutput()
    """How the values are written to CSV and fixed-width files. On a source with `format: fixed`,
    how they were written."""
    width: Annotated[int, Between(1, 65_535)] | None = None
    """For `format: fixed`: the column's size, in bytes of the encoding."""
    align: Literal["left", "right"] | None = None
    """The side of `width` that a value is on. By default `right` for numbers, and else `left`."""
    pad: Annotated[_OneCharacter, BeforeValidator(_as_typed)] = " "
    """What fills the rest of `width`. With `0`, a number's sign goes first."""

    @property
    def field(self) -> str | None:
        """The input field that it reads. None for a constant."""
        return (self.from_ or self.name) if self.value is None else None

    @property
    def is_number(self) -> bool:
        return self.type.startswith(_NUMBERS)

    @property
    def is_left_aligned(self) -> bool:
        return self.align == "left" if self.align else not self.is_number

    @property
    def has_layout(self) -> bool:
        return not self.model_fields_set.isdisjoint({"width", "align", "pad", "output"})

    @property
    def digits(self) -> tuple[int, int] | None:
        """A decimal's precision and scale."""
        match = _DECIMAL.fullmatch(self.type)
        return (int(match[1]), int(match[2])) if match else None

    @property
    def scale(self) -> int:
        return digits[1] if (digits := self.digits) else 0

    @property
    def is_exact(self) -> bool:
        """Whether it holds numbers that must never be rounded."""
        return self.type == "int64" or self.type.startswith("decimal")

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        output, scale = self.output, self.scale
        if self.from_ and self.value is not None:
            raise ValueError("has both from and value; remove one")
        if output.pattern and self.type not in ("date", "timestamp"):
            raise ValueError("output.pattern applies only to type date or timestamp")
        if self.type == "date" and re.search(
            "%[-_^]?[szZ]", (output.pattern or "").replace("%%", "")
        ):
            raise ValueError("output.pattern has %s, %z or %Z, but a date has no time zone")
        if output.values and self.type != "bool":
            raise ValueError("output.values applies only to type bool")
        if output.decimal_mark == "" and not scale:
            raise ValueError('output.decimalMark "" needs a type decimal(p,s) with s above 0')
        if output.decimal_mark and not scale and self.type != "float64":
            raise ValueError(
                "output.decimalMark needs type float64, or decimal(p,s) with s above 0"
            )
        return self

    @field_validator("name", "from_")
    def _is_written(cls, name: str | None) -> str | None:
        if name in OWN_KEYS:
            raise ValueError(f"{name} is sftpost's own key, and is never written")
        return name

    @field_validator("type")
    def _is_known(cls, name: str) -> str:
        if name in _TYPES:
            return name
        match = _DECIMAL.fullmatch(name)
        if not match and name.startswith("decimal"):  # in {...}, YAML ends the value at the comma
            raise ValueError('must be decimal(p,s) in quotes, as in "decimal(10,2)"')
        if not match:
            raise ValueError(f"must be {', '.join(_TYPES)} or decimal(p,s)")
        precision, scale = map(int, match.groups())
        if not 1 <= precision <= MAX_PRECISION or scale > precision:
            raise ValueError(f"decimal(p,s) needs p from 1 to {MAX_PRECISION}, and s from 0 to p")
        return f"decimal({precision},{scale})"

    @field_validator("pattern")
    def _reads_a_whole_date(cls, pattern: str | None) -> str | None:
        if pattern and (error := input_pattern_error(pattern)):
            raise ValueError(error)
        return pattern


def input_pattern_error(pattern: str) -> str | None:
    """Why `strptime` could not read a whole date with this pattern, or None if it can."""
    if "%Z" in pattern:
        return "zone names (%Z) are ambiguous; use %z, or set timezone"
    try:
        parsed = datetime.strptime(_SAMPLE_TIME.strftime(pattern), pattern)  # noqa: DTZ007
    except (ValueError, re.error):
        parsed = None
    if parsed is None or parsed.date() != _SAMPLE_TIME.date():
        return "must give year, month and day in strptime codes, as in '%d/%m/%Y'"
    if parsed.hour not in (0, _SAMPLE_TIME.hour):
        return "a 12-hour clock (%I) needs %p; %H is the 24-hour clock"
    return None


def input_fields(columns: Iterable[Column] | None) -> list[str]:
    """The fields that the columns read, in order and once each."""
    return list(dict.fromkeys(filter(None, (column.field for column in columns or ()))))


class ColumnRules(Settings):
    """What records must look like; shared by destinations and sources."""

    column_names: Literal["any", "sql"] = "any"
    """`sql` allows only names, declared or not, that a warehouse takes without quotes: up to 127
    ASCII letters, digits, `_` and `$`, starting with a letter or `_`, not reserved in Amazon
    Redshift, and differing by more than letter case."""
    columns: Annotated[list[Column], Field(min_length=1, max_length=2000)] | None = None
    """Up to 2,000 columns. Each record is checked against them, and they fix the order and types in
    Parquet, Avro and CSV files. Without them, columns are inferred from the records."""
    extra_fields: Literal["refuse", "drop", "append"] = "refuse"
    """What happens to a field that is not in `columns`: refuse its record, leave the field out, or
    write it after the declared columns. An appended column of CSV input is text."""
    max_error_count: Annotated[int, Between(0, 1_000_000)] = 0
    """How many bad records of a batch may be left out and listed in the response. One more refuses
    the whole batch."""

    @property
    def renames(self) -> bool:
        """Whether some column has `from` or `value`."""
        return any(column.from_ or column.value is not None for column in self.columns or ())

    @property
    def cell_zone(self) -> str | None:
        """The time zone if columns are written as cells of text, and so may have `output`."""
        return None

    @property
    def may_be_fixed_input(self) -> bool:
        """Whether the columns may give the layout of a source's files, which the source checks."""
        return False

    @model_validator(mode="after")
    def _column_settings_apply(self) -> Self:
        for column in () if self.may_be_fixed_input else self.columns or ():
            if "output" in column.model_fields_set and not self.cell_zone:
                where = "a destination with format csv or fixed"
                raise ValueError(
                    f"column {column.name!r} has output, which applies only to {where}"
                )
            unused = column.model_fields_set & {"width", "align", "pad"}
            if unused and getattr(self, "format", None) != "fixed":
                raise ValueError(
                    f"column {column.name!r} has {max(unused)}, which needs format fixed"
                )
        return self

    @field_validator("columns")
    def _names_are_valid(cls, columns: list[Column] | None, info: ValidationInfo) -> Any:
        names = [column.name for column in columns or ()]
        errors = []
        if info.data.get("column_names") == "sql":
            errors = [f"{name!r} {error}" for name in names if (error := sql_name_error(name))]
            names = [name.lower() for name in names]
        errors += [f"{name!r} is declared twice" for name, n in Counter(names).items() if n > 1]
        if errors:
            raise ValueError("; ".join(errors))
        return columns

    @field_validator("extra_fields")
    def _needs_columns(cls, choice: str, info: ValidationInfo) -> str:
        if choice == "drop" and info.data.get("columns", ()) is None:
            raise ValueError("drop needs columns, which name the fields to keep")
        return choice
