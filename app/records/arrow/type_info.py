"""Facts about an Arrow struct type, computed once and cached."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")
Path = tuple[str | None, ...]
"""The location of a nested field: a name for each struct on the way, and None for each list."""

_MAX_KEY_CHARS, _MAX_CACHE_CHARS = 2**14, 2**17
"""Limits on the length of `str(dtype)`. A type takes up to 80 bytes for each character of it."""


def cached_by_type(compute: Callable[[pa.StructType], T]) -> Callable[[pa.StructType], T]:
    """Memoises `compute`. Unlike `lru_cache`, it bounds the memory that the cached types take."""
    results: dict[str, tuple[pa.StructType, T]] = {}
    size = 0

    def cached(dtype: pa.StructType) -> T:
        nonlocal size
        text = str(dtype)
        entry = results.get(text)
        if entry and entry[0] == dtype:  # unusual names can give two types one text
            return entry[1]
        result = compute(dtype)
        if len(text) <= _MAX_KEY_CHARS:
            if (size := size + len(text)) > _MAX_CACHE_CHARS:
                results.clear()
                size = len(text)
            results[text] = dtype, result
        return result

    return cached


@dataclass(frozen=True, slots=True)
class TypeInfo:
    """The columns of a struct type, by path."""

    dtype: pa.StructType
    leaves: frozenset[Path]
    integers: frozenset[Path]  # the int64 leaves
    doubles: frozenset[Path]  # the float64 leaves
    listed_objects: list[Path]  # list items that are structs, or are null and may become structs
    value_counts: dict[Path, int]  # the values in one row, at (), and in one item of each list
    depth: int
    has_empty_object: bool
    has_timestamp: bool
    max_fixed_width: int  # of fixed-size binary columns, in which a null takes that many bytes
    fields: list[Path]  # every named field, nested or not

    def count_listed_objects(self, rows: pa.StructArray) -> int:
        return sum(len(values_at(rows, path)) for path in self.listed_objects)

    def count_values(self, rows: pa.StructArray) -> int:
        return sum(len(values_at(rows, path)) * n for path, n in self.value_counts.items())


def values_at(rows: pa.Array, path: Path) -> pa.Array:
    """The array at `path`. If `rows` is a slice, lists still give the items of all rows."""
    for step in path:
        rows = rows.values if step is None else rows.field(step)
    return rows


@cached_by_type
def type_info(dtype: pa.StructType) -> TypeInfo:
    nodes = list(_nodes(dtype, (), ()))
    leaves = {path: node for path, node, _ in nodes if path and not node.num_fields}
    return TypeInfo(
        dtype,
        frozenset(leaves),
        frozenset(path for path, leaf in leaves.items() if pa.types.is_int64(leaf)),
        frozenset(path for path, leaf in leaves.items() if pa.types.is_float64(leaf)),
        [path for path, node, _ in nodes if path[-1:] == (None,) and _may_be_object(node)],
        Counter(items for _, _, items in nodes),
        max(map(len, leaves), default=1) - 1,
        any(map(pa.types.is_struct, leaves.values())),
        any(map(pa.types.is_timestamp, leaves.values())),
        max((v.byte_width for v in leaves.values() if pa.types.is_fixed_size_binary(v)), default=0),
        [path for path, _, _ in nodes if path and path[-1] is not None],
    )


def _may_be_object(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_struct(dtype) or pa.types.is_null(dtype))


def _nodes(dtype: pa.DataType, path: Path, items: Path) -> Iterator[tuple[Path, pa.DataType, Path]]:
    """Each type within `dtype`, its path, and the path of the innermost list's items."""
    yield path, dtype, items
    if pa.types.is_struct(dtype):
        for field in dtype:
            yield from _nodes(field.type, (*path, field.name), items)
    elif dtype.num_fields:
        yield from _nodes(dtype.field(0).type, (*path, None), (*path, None))
