"""Declared columns as a msgspec struct, which checks a small batch without building a table.

The check may fail for records that would fit. It never passes one that `apply_schema` refuses.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import partial
from operator import attrgetter
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, Meta, Raw

from ..config.columns import Column
from ..records.json.split_fields import record_struct
from .convert import column_type
from .types import ColumnType

INT64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
_PATTERN_GROWTH = 12  # %c writes 24 characters
_read_string = msgspec.json.Decoder(str).decode

_Test = Callable[[list[Any]], object]
Fits = Callable[[Column], _Test]
"""Makes a test of whether one or more values, all str, int, bool or `Raw`, fit a column's width."""
_Checks = list[Callable[[list[Any]], None]]
_Reader = tuple[Column, list[str]]  # a column, and the keys that lead to its field


def struct_of(types: dict[str, Any], required: Iterable[str] = ()) -> type:
    defaults = dict.fromkeys(required, msgspec.NODEFAULT)
    return record_struct([(name, types[name], defaults.get(name, UNSET)) for name in types])


def declared_struct(columns: Sequence[Column], fits: Fits | None = None) -> tuple[type, _Checks]:
    """The struct, and further checks of a list of them. Raises ValueError if there is none."""
    readers = [(c, c.from_.split(".") if c.from_ else [c.name]) for c in columns if c.field]
    if any("." in keys[0] for _, keys in readers) and any(c.from_ for c in columns):
        raise ValueError("a name with a dot may be a nested field too")
    checks: _Checks = []
    return _object(readers, (), checks, fits), checks


def growth(columns: Sequence[Column]) -> tuple[int, int]:
    """The most columns that read one field, and the most bytes that the settings add to a row."""
    copies = Counter(column.field for column in columns if column.field)
    texts = [
        (c.value or "")
        + "".join(c.output.values or ())
        + (c.output.pattern or "") * _PATTERN_GROWTH
        for c in columns
    ]
    widths = sum(column.width or 0 for column in columns)
    return max(copies.values(), default=1), len("".join(texts).encode()) + widths


def _object(
    readers: list[_Reader], path: tuple[str, ...], checks: _Checks, fits: Fits | None
) -> type:
    by_key: defaultdict[str, list[_Reader]] = defaultdict(list)
    for column, (key, *rest) in readers:
        by_key[key].append((column, rest))
    types = {}
    required = [key for key, group in by_key.items() if any(c.required for c, _ in group)]
    for index, (key, group) in enumerate(by_key.items()):
        steps, (column, _) = (*path, f"field{index}"), group[0]
        string = Annotated[str, Meta(max_length=column.max_length)]
        dtype: Any = {"string": string, "int64": INT64, "bool": bool}.get(column.type)
        if all(rest for _, rest in group):
            dtype = _object(group, steps, checks, fits)
        elif any(rest for _, rest in group):
            raise ValueError("an object is read both whole and in parts")
        elif dtype is None or len(group) > 1:
            checks += [partial(_check, _text_test(column), steps) for column, _ in group]
            dtype = Raw
        checks += [partial(_check, fits(c), steps) for c, rest in group if fits and not rest]
        types[key] = dtype if dtype is Raw or key in required else dtype | None
    return struct_of(types, required)


def every_value(regex: str) -> _Test:
    """Tests `Raw` values in one call, which is several times faster than one for each."""
    find_other = re.compile(rf"\n(?!(?:{regex})(?:\n|\Z))".encode()).search
    return lambda values: not find_other(b"\n" + b"\n".join(values))


def _check(test: _Test, steps: tuple[str, ...], values: list[Any]) -> None:
    for step in steps:
        values = [v for v in map(attrgetter(step), values) if v is not None and v is not UNSET]
    if values and not test(values):
        raise ValueError


def _text_test(column: Column) -> _Test:
    """Tests whether `Raw` values convert. Most are canonical, and so need not be parsed."""
    target = column_type(column)
    canonical = None if column.pattern or column.type == "bytes" else target.canonical
    null = "" if column.required else "|null"
    are_canonical = every_value(f'"(?:{canonical})"|{canonical}{null}') if canonical else None

    def test(values: list[Raw]) -> bool:
        if not (are_canonical and are_canonical(values)):
            return all(_converts(column, target, text) for text in set(map(bytes, values)))
        if column.type in ("date", "timestamp"):  # 30 February is canonical too, and raises here
            list(map(datetime.fromisoformat, b"".join(values).decode().split('"')[1::2]))
        return True

    return test


def _converts(column: Column, target: ColumnType, text: bytes) -> bool:
    """Returns False or raises ValueError if it may not."""
    if text == b"null":
        return not column.required
    if column.max_length and len(text) > column.max_length:
        return False
    if column.type == "json":
        return True
    is_string = text.startswith(b'"')
    given = _read_string(text) if is_string else text.decode()
    canonical = target.normalise(given)
    if column.type == "timestamp":  # these years may be outside the calendar in another timezone
        return not canonical.startswith(("0001", "9999"))
    return not (column.is_exact and is_string and "e" in given.lower())  # see `possibly_rounded`
