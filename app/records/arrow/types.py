"""Nested Arrow types: what they hold, the type that holds two of them, and casts between them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

T = TypeVar("T")
Path = tuple[str | None, ...]
"""The location of a nested field: a name for each struct on the way, and None for each list."""
Resolve = Callable[[pa.DataType, pa.DataType, Path], pa.DataType]
ToText = Callable[[pa.Array], pa.Array]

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


class TypeInfo:
    """The columns of a struct type, by path. `type_info` caches it."""

    def __init__(self, dtype: pa.StructType) -> None:
        nodes = list(_nodes(dtype, (), ()))
        leaves = {path: node for path, node, _ in nodes if path and not node.num_fields}
        self.dtype = dtype
        self.fields = [path for path, _, _ in nodes if path and path[-1] is not None]
        self.leaves = frozenset(leaves)
        self.integers = frozenset(path for path in leaves if types.is_int64(leaves[path]))
        self.doubles = frozenset(path for path in leaves if types.is_float64(leaves[path]))
        self.depth = max(map(len, leaves), default=1) - 1
        self.has_empty_object = any(map(types.is_struct, leaves.values()))
        self.has_timestamp = any(map(types.is_timestamp, leaves.values()))
        widths = (leaf.byte_width for leaf in leaves.values() if types.is_fixed_size_binary(leaf))
        self.max_fixed_width = max(widths, default=0)  # even a null takes that many bytes
        objects = (path for path, node, _ in nodes if types.is_struct(node) or types.is_null(node))
        self.listed_objects = [path for path in objects if path[-1:] == (None,)]
        """The list items that are structs, or are null and may become structs."""
        self.value_counts = Counter(items for _, _, items in nodes)
        """The values in one row, at (), and in one item of each list."""

    def count_listed_objects(self, rows: pa.StructArray) -> int:
        return sum(len(values_at(rows, path)) for path in self.listed_objects)

    def count_values(self, rows: pa.StructArray) -> int:
        return sum(len(values_at(rows, path)) * n for path, n in self.value_counts.items())


type_info = cached_by_type(TypeInfo)


def values_at(rows: pa.Array, path: Path) -> pa.Array:
    """The array at `path`. If `rows` is a slice, lists still give the items of all rows."""
    for step in path:
        rows = rows.values if step is None else rows.field(step)
    return rows


def _nodes(dtype: pa.DataType, path: Path, items: Path) -> Iterator[tuple[Path, pa.DataType, Path]]:
    """Each type within `dtype`, its path, and the path of the innermost list's items."""
    yield path, dtype, items
    if types.is_struct(dtype):
        for field in dtype:
            yield from _nodes(field.type, (*path, field.name), items)
    elif dtype.num_fields:
        yield from _nodes(dtype.field(0).type, (*path, None), (*path, None))


def running_total(values: pa.Array) -> pa.Array:
    """0, and then the sum of the values so far, with nulls counted as 0."""
    zero = pa.scalar(0, values.type)
    sums = pc.cumulative_sum_checked(pc.coalesce(values, zero))
    return pa.concat_arrays([pa.repeat(zero, 1), sums])


def null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def offsets_and_items(lists: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Unpacks a list or map array, leaving out the items under a null or outside the slice."""
    if types.is_map(lists.type):
        lists = _with_list_type(lists, pa.list_(lists.type.field(0)))
    offsets = running_total(pc.list_value_length(lists).cast(pa.int32()))
    # `flatten` fails if there are no items and their type contains a UUID or JSON.
    return offsets, lists.flatten() if offsets[-1].as_py() else lists.values[:0]


def _with_list_type(lists: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Views a map as a list, or a list as a map. Arrow's `view` has the bug in `cast_nested`."""
    own = lists.buffers()[:2]
    return pa.Array.from_buffers(dtype, len(lists), own, -1, lists.offset, [lists.values])


def common_type(
    first: pa.DataType, second: pa.DataType, resolve: Resolve | None = None, path: Path = ()
) -> pa.DataType | None:
    """The type that holds the values of both, if there is one; fields keep their order.

    `resolve` gives it for types that differ in more than their fields. Without it, only int64 and
    float64 have one, float64: the caller must check that no integer is rounded.
    """
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    if types.is_struct(first) and types.is_struct(second):
        return _common_struct(first, second, resolve, path)
    if types.is_list(first) and types.is_list(second):
        item = common_type(first.value_type, second.value_type, resolve, (*path, None))
        return None if item is None else pa.list_(item)
    if resolve:
        return resolve(first, second, path)
    numbers = (pa.int64(), pa.float64())
    return pa.float64() if first in numbers and second in numbers else None


def _common_struct(
    first: pa.StructType, second: pa.StructType, resolve: Resolve | None, path: Path
) -> pa.StructType | None:
    others = dict(zip(second.names, second, strict=True))
    fields = []
    for field in first:
        other = others.pop(field.name, None)
        if other is None:
            fields.append(field.with_nullable(True))
        elif field.equals(other):
            fields.append(field)
        elif (dtype := common_type(field.type, other.type, resolve, (*path, field.name))) is None:
            return None
        else:
            fields.append(pa.field(field.name, dtype, field.nullable or other.nullable))
    return pa.struct(fields + [field.with_nullable(True) for field in others.values()])


def cast_nested(
    array: pa.Array, dtype: pa.DataType, *, safe: bool = False, to_text: ToText | None = None
) -> pa.Array:
    """Casts an array to a type of the same shape. Fields that the array lacks are null.

    With `safe`, raises `ArrowInvalid` if a number might change. Arrow's own cast is used only for
    leaves, because of a bug: it gives a null column inside a list the wrong length. `to_text`
    converts the values of any other type where `dtype` has a string.
    """
    if array.type == dtype:
        return array
    if types.is_null(array.type):
        return pa.nulls(len(array), dtype)
    if to_text and types.is_string(dtype):
        return to_text(array)
    cast = partial(cast_nested, safe=safe, to_text=to_text)
    if isinstance(array, pa.ExtensionArray) and dtype.num_fields:
        return cast(array.storage, dtype)
    if not dtype.num_fields:
        return array.cast(options=pc.CastOptions(dtype, allow_float_truncate=not safe))
    if types.is_struct(dtype):
        own = dict(zip(array.type.names, array.flatten(), strict=True))
        absent = cache(partial(pa.nulls, len(array)))  # fields of one type share their nulls
        children = [cast(own[f.name], f.type) if f.name in own else absent(f.type) for f in dtype]
        return pa.StructArray.from_arrays(children, type=dtype, mask=null_mask(array))
    offsets, items = offsets_and_items(array)
    items = cast(items, dtype.field(0).type)
    return _with_list_type(pa.ListArray.from_arrays(offsets, items, mask=null_mask(array)), dtype)


def replace_type(dtype: pa.DataType, old: pa.DataType, new: pa.DataType) -> pa.DataType:
    """A type with `new` wherever it has `old`."""
    if isinstance(dtype, pa.StructType):
        return pa.struct([field.with_type(replace_type(field.type, old, new)) for field in dtype])
    if isinstance(dtype, pa.MapType):
        key = replace_type(dtype.key_type, old, new)
        return pa.map_(key, replace_type(dtype.item_type, old, new))
    if isinstance(dtype, pa.ListType):
        return pa.list_(replace_type(dtype.value_type, old, new))
    return new if dtype == old else dtype


def any_magnitude_reaches(arrays: list[pa.Array], bound: int) -> bool:
    """Whether `abs(value) >= bound` for any value. The arrays must have the same type."""
    if not arrays:
        return False
    ends = pc.min_max(arrays[0] if len(arrays) == 1 else pa.chunked_array(arrays))
    return bool(abs(ends[0].as_py() or 0) >= bound or abs(ends[1].as_py() or 0) >= bound)


def map_leaves(values: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Calls `change` once for each array that is not nested, in the order of the fields."""
    dtype = values.type
    if not dtype.num_fields:
        return change(values)
    if types.is_struct(dtype):
        children = [map_leaves(child, change) for child in values.flatten()]
        return pa.StructArray.from_arrays(children, dtype.names, mask=null_mask(values))
    offsets, items = offsets_and_items(values)
    items = map_leaves(items, change)
    if types.is_map(dtype):
        return pa.MapArray.from_arrays(offsets, *items.flatten(), mask=null_mask(values))
    return pa.ListArray.from_arrays(offsets, items, mask=null_mask(values))


def cast_exactly(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Casts to a type of the same shape. Raises ArrowInvalid if a value would change."""
    try:
        return cast_nested(values, dtype, safe=True)
    except pa.ArrowTypeError:  # Arrow casts between extension types only by way of their storage
        storage = map_leaves(values, lambda leaf: getattr(leaf, "storage", leaf))
        return cast_nested(storage, dtype, safe=True)


def widest_type(dtypes: Iterable[pa.DataType]) -> pa.DataType:
    """The common type of several that are known to have one."""
    # Merging halves keeps the time near linear when each type adds a field.
    every = list(dtypes)
    if len(every) < 2:
        return every[0] if every else pa.null()
    half = len(every) // 2
    widest = common_type(widest_type(every[:half]), widest_type(every[half:]))
    assert widest is not None
    return widest


def concatenate(arrays: Sequence[pa.Array]) -> pa.Array:
    """Joins arrays into one of their widest type.

    It works field by field. Casting each array first would make an Arrow array for every field
    that it lacks: a million of them for 1,000 rows that each have a field of their own.
    """
    if len(arrays) == 1:
        return arrays[0]
    if all(array.type == arrays[0].type for array in arrays):
        return pa.concat_arrays(arrays)
    return _concatenate_as(arrays, widest_type(array.type for array in arrays))


def _concatenate_as(arrays: Sequence[pa.Array], dtype: pa.DataType) -> pa.Array:
    *starts, length = accumulate(map(len, arrays), initial=0)
    return _scatter(list(zip(starts, arrays, strict=True)), length, dtype)


def _scatter(parts: list[tuple[int, pa.Array]], length: int, dtype: pa.DataType) -> pa.Array:
    """An array that has each part at its start index, and is null everywhere else."""
    parts = [(start, part) for start, part in parts if not types.is_null(part.type)]
    differ = any(part.type != dtype for _, part in parts)
    if differ and types.is_struct(dtype):
        fields = defaultdict(list)
        for start, part in parts:
            for name, child in zip(part.type.names, part.flatten(), strict=True):
                fields[name].append((start, child))
        children = [_scatter(fields.pop(f.name, []), length, f.type) for f in dtype]
        nulls = _scatter([(start, part.is_null()) for start, part in parts], length, pa.bool_())
        mask = nulls.fill_null(True) if nulls.false_count < length else None
        return pa.StructArray.from_arrays(children, type=dtype, mask=mask)
    if differ and types.is_list(dtype):
        counts = [(start, pc.list_value_length(part)) for start, part in parts]
        lengths = _scatter(counts, length, pa.int32())
        items = _concatenate_as([offsets_and_items(part)[1] for _, part in parts], dtype.value_type)
        return pa.ListArray.from_arrays(running_total(lengths), items, mask=null_mask(lengths))
    filled, end = [], 0
    for start, part in parts:
        if start > end:
            filled.append(pa.nulls(start - end, dtype))
        filled.append(cast_nested(part, dtype))
        end = start + len(part)
    if end < length or not filled:
        filled.append(pa.nulls(length - end, dtype))
    return pa.concat_arrays(filled)
