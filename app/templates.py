"""The template language of names, prefixes, preambles, trailers and control files.

A template holds `strftime` codes, and `{field}` or `{field:spec}` with Python's format spec.
`{{`, `}}` and `%%` escape. It is parsed once, so a value is never read as a template.
"""

import posixpath
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import NamedTuple

from .errors import InvalidRecordError

EXAMPLES: Mapping[str, object] = {
    "random": "0123456789abcdef" * 2,
    "epoch": 1_800_000_000,
    "recordType": "orders",
    "name": "orders.csv",
    "stem": "orders",
    "path": "orders.csv",
    "seq": 1,
    "daySeq": 1,
    "records": 1,
    "bytes": 1,
    "sha256": "0123456789abcdef" * 4,
    "lines": 1,
    "sum": 1,
}
"""Every field, with a value of its type. `sum` stands for each `sum.COLUMN`."""
EXAMPLE_TIME = datetime(2027, 9, 22, 15, 46, 57, tzinfo=UTC)
"""A Wednesday in September, which have the longest names."""
BEFORE_THE_NAME = ("random", "epoch", "recordType")
COUNTERS = ("seq", "daySeq")
OF_THE_NAME = (*BEFORE_THE_NAME, *COUNTERS, "name", "stem")
OF_THE_FILE = (*OF_THE_NAME, "path", "records", "bytes", "sha256")

_TOKEN = re.compile(
    r"\{\{|\}\}|%%|(?P<code>%[-_^]?[aAbBcCdDefFgGhHIjklmMpPrRsSTuUVwWxXyYzZ])"
    r"|\{(?P<field>sum\.[^{}:]+|\w+)(?::(?P<spec>[^{}]*))?\}|[{%]"
)
_FROM_CLIENTS = ("recordType", "name", "stem", "path")
_LINE_BREAK = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_SEPARATORS = "\"'<>,;|^~*"
_MAX_WIDTH = 9999
_DAYS_TO_COMPARE = 800


class Field(NamedTuple):
    """A `{name:spec}` in a template, or a time code such as `%Y`, which has no spec."""

    name: str
    spec: str = ""


class Template:
    """A parsed template. The constructor and `check` raise `ValueError` with advice."""

    def __init__(self, text: str, *, lenient: bool = False) -> None:
        """With `lenient`, a `{` or `%` that starts nothing known is text and not an error."""
        self.text = text
        self.parts: list[str | Field] = []
        end = escaped_braces = 0
        for token in _TOKEN.finditer(text):
            self.parts.append(text[end : token.start()])
            end, found, field = token.end(), token[0], token["field"]
            if token["code"]:
                self.parts.append(Field(found))
            elif field and (not lenient or field.partition(".")[0] in EXAMPLES):
                self.parts.append(Field(field, token["spec"] or ""))
            elif found in ("{{", "%%") or (found == "}}" and (escaped_braces > 0 or not lenient)):
                escaped_braces += {"{{": 1, "}}": -1}.get(found, 0)
                self.parts.append(found[0])
            elif lenient:
                self.parts.append(found)
            else:
                what = "time code" if found == "%" else "field"
                shown = text[token.start() : end + 1]
                raise ValueError(f"{shown!r} starts no {what}; write {found * 2} for a {found}")
        self.parts.append(text[end:])
        self.fields = [p for p in self.parts if isinstance(p, Field) and p.name[0] != "%"]
        self.names = frozenset(field.name for field in self.fields)
        literal = "".join(part for part in self.parts if isinstance(part, str))
        self._separators = {char for char in _SEPARATORS if char in literal}
        self._separators |= {"&"} if "<" in literal else set()

    def check(self, allowed: Collection[str]) -> None:
        """Raises unless every field is one of `allowed`, and has a spec that suits its type."""
        for name, spec in self.fields:
            if (kind := name.partition(".")[0]) not in allowed or name == "sum":
                listed = ", ".join(f"{{{each}}}" for each in allowed).replace("sum", "sum.COLUMN")
                why = "cannot be known here" if kind in EXAMPLES else "is not a field"
                listed += " and time codes such as %Y%m%d"
                raise ValueError(f"{{{name}}} {why}; it may hold only {listed}")
            try:
                # The type `c` would turn a count into any character, and `n` follows the locale.
                if spec.endswith(("c", "n")) or _largest_number(spec) > _MAX_WIDTH:
                    raise ValueError
                format(EXAMPLES[kind], spec)
            except ValueError:
                raise ValueError(f"{{{name}:{spec}}} is not a format spec for this field") from None

    @cached_property
    def has_full_date(self) -> bool:
        """Whether it gives each day of several years another text."""
        values = {name: EXAMPLES[name.partition(".")[0]] for name in self.names}
        days = [EXAMPLE_TIME + timedelta(days) for days in range(_DAYS_TO_COMPARE)]
        return len({self.render(day, values) for day in days}) == len(days)

    def example(self) -> str:
        values = {name: EXAMPLES[name.partition(".")[0]] for name in self.names}
        return self.render(EXAMPLE_TIME, values)

    def render(self, time: datetime, values: Mapping[str, object]) -> str:
        """Raises `InvalidRecordError` if a client's value is missing, or would break the line."""
        return "".join([p if isinstance(p, str) else _fill(p, time, values) for p in self.parts])

    def check_separators(self, values: Mapping[str, object], setting: str, more: str = "") -> None:
        """For a file's content: raises if a client's value could end its cell, string or tag.

        That is so if it holds one of `more`, or a quote or separator that the template has too.
        """
        for name in self.names.intersection(_FROM_CLIENTS):
            if found := self._separators.union(more).intersection(str(values[name])):
                reason = (
                    f"{{{name}}} would hold {min(found)!r}, which separates values in {setting}"
                )
                raise InvalidRecordError(f"{reason}; choose a name without it")


@lru_cache(maxsize=4096)
def parse_template(text: str, *, lenient: bool = False) -> Template:
    return Template(text, lenient=lenient)


def _largest_number(spec: str) -> int:
    return max((int(digits[:12]) for digits in re.findall(r"[1-9][0-9]*", spec)), default=0)


def _fill(field: Field, time: datetime, values: Mapping[str, object]) -> str:
    if field.name == "epoch" or field.name in ("%s", "%-s"):  # strftime's %s ignores the zone
        return format(int(time.timestamp()), field.spec)
    if field.name[0] == "%":
        return time.strftime(field.name)
    value = values[field.name]
    if field.name == "recordType" and not value:
        raise InvalidRecordError("the destination needs a record type; send X-Record-Type")
    if isinstance(value, str) and _LINE_BREAK.search(value):
        raise InvalidRecordError(f"{{{field.name}}} would hold a line break")
    return format(value, field.spec)


class NameOrigin(Enum):
    """Where a file's name comes from, which says whether another file may have it."""

    RANDOM = auto()
    TEMPLATE = auto()
    """From a `fileName` that can give the same name twice."""
    CLIENT = auto()


@dataclass(frozen=True, slots=True)
class FileInfo:
    """A file's name, and the values that all of its templates share."""

    prefix: str
    name: str
    origin: NameOrigin = NameOrigin.RANDOM
    time: datetime = EXAMPLE_TIME
    """In the destination's `timezone`."""
    random: str = ""
    record_type: str = ""
    seq: int = 1
    day_seq: int = 1

    @property
    def path(self) -> str:
        return self.prefix + self.name

    @property
    def values(self) -> dict[str, object]:
        known: dict[str, object]
        known = {"random": self.random, "recordType": self.record_type, "path": self.path}
        known |= {"seq": self.seq, "daySeq": self.day_seq}
        return known | name_values(posixpath.basename(self.path))

    def render(self, template: Template, values: Mapping[str, object] = {}) -> str:
        return template.render(self.time, {**self.values, **values})


def name_values(name: str) -> dict[str, object]:
    return {"name": name, "stem": posixpath.splitext(name)[0]}
