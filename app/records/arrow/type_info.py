"""What a table's type says about it, worked out once for each type that recurs."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")

_LONGEST_REMEMBERED, _ALL_REMEMBERED = 2**14, 2**17
"""In characters of a type's text. A character stands for up to about 80 bytes of memory."""


def cached_by_type(work: Callable[[pa.StructType], T]) -> Callable[[pa.StructType], T]:
    """Unlike `lru_cache`, this keeps no large type alive."""
    results: dict[str, tuple[pa.StructType, T]] = {}
    size = 0

    def recall(kind: pa.StructType) -> T:
        nonlocal size
        text = str(kind)
        known = results.get(text)
        if known and known[0] == kind:  # odd names can make two types read alike
            return known[1]
        result = work(kind)
        if len(text) <= _LONGEST_REMEMBERED:
            if (size := size + len(text)) > _ALL_REMEMBERED:
                results.clear()
                size = len(text)
            results[text] = kind, result
        return result

    return recall


Path = tuple[str | None, ...]
"""The way to a nested field: a name for each object, and None for each list."""


@dataclass(frozen=True, slots=True)
class TypeInfo:
    kind: pa.StructType
    leaves: frozenset[Path]
    integers: frozenset[Path]
    """The int64 leaves."""
    doubles: frozenset[Path]
    listed: list[Path]
    """The objects that are items of lists, and the nulls there that may yet become objects."""
    values: dict[Path, int]
    """For the rows and for each list's items, how many values each is made of."""
    depth: int
    has_empty_object: bool
    has_timestamp: bool
    widest: int
    """The width of the widest fixed-size binary column, whose nulls take that many bytes each."""
    names: list[Path]
    """The path of each field, nested or not."""

    def count_listed(self, rows: pa.StructArray) -> int:
        return sum(len(values_at(rows, path)) for path in self.listed)

    def count_values(self, rows: pa.StructArray) -> int:
        return sum(len(values_at(rows, path)) * each for path, each in self.values.items())


def values_at(rows: pa.Array, path: Path) -> pa.Array:
    """Inside a list, this includes the items that a slice hides."""
    for step in path:
        rows = rows.values if step is None else rows.field(step)
    return rows


@cached_by_type
def type_info(kind: pa.StructType) -> TypeInfo:
    nodes = list(_nodes(kind, (), ()))
    leaves = {path: node for path, node, _ in nodes if path and not node.num_fields}
    return TypeInfo(
        kind,
        frozenset(leaves),
        frozenset(path for path, leaf in leaves.items() if pa.types.is_int64(leaf)),
        frozenset(path for path, leaf in leaves.items() if pa.types.is_float64(leaf)),
        [path for path, node, home in nodes if home and path == home and _may_be_object(node)],
        Counter(home for _, _, home in nodes),
        max(map(len, leaves), default=1) - 1,
        any(map(pa.types.is_struct, leaves.values())),
        any(map(pa.types.is_timestamp, leaves.values())),
        max((v.byte_width for v in leaves.values() if pa.types.is_fixed_size_binary(v)), default=0),
        [path for path, _, _ in nodes if path and path[-1] is not None],
    )


def _may_be_object(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) or pa.types.is_null(kind))


def _nodes(kind: pa.DataType, path: Path, home: Path) -> Iterator[tuple[Path, pa.DataType, Path]]:
    """Each type within `kind`, its path, and the path of the innermost list's items."""
    yield path, kind, home
    if pa.types.is_struct(kind):
        for field in kind:
            yield from _nodes(field.type, (*path, field.name), home)
    elif kind.num_fields:
        yield from _nodes(kind.field(0).type, (*path, None), (*path, None))
