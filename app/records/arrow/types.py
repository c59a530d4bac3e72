"""Nested Arrow arrays and their types: taking them apart, and finding one type for several."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import accumulate

import pyarrow as pa
import pyarrow.compute as pc


def running_total(values: pa.Array) -> pa.Array:
    """0, and then the sum of the values so far, with nulls counted as 0."""
    zero = pa.scalar(0, values.type)
    sums = pc.cumulative_sum_checked(pc.coalesce(values, zero))
    return pa.concat_arrays([pa.repeat(zero, 1), sums])


def null_mask(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


def offsets_and_items(lists: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The offsets and the items of a list or a map, without what a null or a slice hides."""
    if pa.types.is_map(lists.type):
        lists = _relabelled(lists, pa.list_(lists.type.field(0)))
    offsets = running_total(pc.list_value_length(lists).cast(pa.int32()))
    # With no items, `flatten` builds a new array, which it cannot if that holds a UUID or JSON.
    return offsets, lists.flatten() if offsets[-1].as_py() else lists.values[:0]


def _relabelled(lists: pa.Array, kind: pa.DataType) -> pa.Array:
    """A map as a list, or a list as a map. Arrow's `view` has the same fault as its cast."""
    own = lists.buffers()[:2]
    return pa.Array.from_buffers(kind, len(lists), own, -1, lists.offset, [lists.values])


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """The type that holds the values of both, if there is one; fields keep their order.

    int64 beside float64 gives float64: the caller must see to it that this is exact.
    """
    if first == second or pa.types.is_null(second):
        return first
    if pa.types.is_null(first):
        return second
    if first.id != second.id:
        numbers = (pa.int64(), pa.float64())
        return pa.float64() if first in numbers and second in numbers else None
    if pa.types.is_struct(first):
        return _common_struct(first, second)
    if pa.types.is_list(first):
        item = common_type(first.value_type, second.value_type)
        return None if item is None else pa.list_(item)
    return None


def widest_type(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """The common type of several that are known to have one."""
    # Merging halves keeps the time near linear when each type adds a field.
    every = list(kinds)
    if len(every) < 2:
        return every[0] if every else pa.null()
    half = len(every) // 2
    widest = common_type(widest_type(every[:half]), widest_type(every[half:]))
    assert widest is not None
    return widest


def _common_struct(first: pa.StructType, second: pa.StructType) -> pa.StructType | None:
    others = dict(zip(second.names, second, strict=True))
    fields = []
    for field in first:
        other = others.pop(field.name, None)
        if other is None:
            fields.append(field.with_nullable(True))
        elif field.equals(other):
            fields.append(field)
        elif (kind := common_type(field.type, other.type)) is not None:
            fields.append(pa.field(field.name, kind, field.nullable or other.nullable))
        else:
            return None
    return pa.struct(fields + [field.with_nullable(True) for field in others.values()])


def cast_nested(array: pa.Array, kind: pa.DataType, *, safe: bool = False) -> pa.Array:
    """Gives an array another type of the same shape; fields that it lacks are null.

    `safe` raises `ArrowInvalid` where a number might change. Arrow's own cast is for leaves only:
    it gives a null column inside a list the wrong length.
    """
    if array.type == kind:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if isinstance(array, pa.ExtensionArray) and kind.num_fields:
        return cast_nested(array.storage, kind, safe=safe)
    if not kind.num_fields:
        return array.cast(options=pc.CastOptions(kind, allow_float_truncate=not safe))
    if pa.types.is_struct(kind):
        own = dict(zip(array.type.names, array.flatten(), strict=True))
        absent = cache(partial(pa.nulls, len(array)))  # fields of one type share their nulls
        children = [
            cast_nested(own[f.name], f.type, safe=safe) if f.name in own else absent(f.type)
            for f in kind
        ]
        return pa.StructArray.from_arrays(children, type=kind, mask=null_mask(array))
    offsets, items = offsets_and_items(array)
    items = cast_nested(items, kind.field(0).type, safe=safe)
    return _relabelled(pa.ListArray.from_arrays(offsets, items, mask=null_mask(array)), kind)


def concatenate(arrays: Sequence[pa.Array]) -> pa.Array:
    """Joins arrays into one of their widest type.

    It works field by field. Conforming each array first would make an Arrow array for every field
    that it lacks: a million of them for 1,000 rows that each have a field of their own.
    """
    if len(arrays) == 1:
        return arrays[0]
    if all(array.type == arrays[0].type for array in arrays):
        return pa.concat_arrays(arrays)
    return _end_to_end(arrays, widest_type(array.type for array in arrays))


def _end_to_end(arrays: Sequence[pa.Array], kind: pa.DataType) -> pa.Array:
    *starts, length = accumulate(map(len, arrays), initial=0)
    return _among_nulls(list(zip(starts, arrays, strict=True)), length, kind)


def _among_nulls(parts: list[tuple[int, pa.Array]], length: int, kind: pa.DataType) -> pa.Array:
    """An array that has each part at its start index, and is null everywhere else."""
    parts = [(start, part) for start, part in parts if not pa.types.is_null(part.type)]
    differ = any(part.type != kind for _, part in parts)
    if differ and pa.types.is_struct(kind):
        fields = defaultdict(list)
        for start, part in parts:
            for name, child in zip(part.type.names, part.flatten(), strict=True):
                fields[name].append((start, child))
        children = [_among_nulls(fields.pop(f.name, []), length, f.type) for f in kind]
        nulls = _among_nulls([(start, part.is_null()) for start, part in parts], length, pa.bool_())
        mask = nulls.fill_null(True) if nulls.false_count < length else None
        return pa.StructArray.from_arrays(children, type=kind, mask=mask)
    if differ and pa.types.is_list(kind):
        counts = [(start, pc.list_value_length(part)) for start, part in parts]
        lengths = _among_nulls(counts, length, pa.int32())
        items = _end_to_end([offsets_and_items(part)[1] for _, part in parts], kind.value_type)
        return pa.ListArray.from_arrays(running_total(lengths), items, mask=null_mask(lengths))
    filled, end = [], 0
    for start, part in parts:
        if start > end:
            filled.append(pa.nulls(start - end, kind))
        filled.append(cast_nested(part, kind))
        end = start + len(part)
    if end < length or not filled:
        filled.append(pa.nulls(length - end, kind))
    return pa.concat_arrays(filled)


def replace_type(kind: pa.DataType, old: pa.DataType, new: pa.DataType) -> pa.DataType:
    """A type with `new` wherever it has `old`."""
    if isinstance(kind, pa.StructType):
        return pa.struct([field.with_type(replace_type(field.type, old, new)) for field in kind])
    if isinstance(kind, pa.MapType):
        return pa.map_(
            replace_type(kind.key_type, old, new), replace_type(kind.item_type, old, new)
        )
    if isinstance(kind, pa.ListType):
        return pa.list_(replace_type(kind.value_type, old, new))
    return new if kind == old else kind


def any_magnitude_reaches(arrays: list[pa.Array], bound: int) -> bool:
    """Whether any number in these arrays of one type is at least `bound` away from 0."""
    if not arrays:
        return False
    ends = pc.min_max(arrays[0] if len(arrays) == 1 else pa.chunked_array(arrays))
    return bool(abs(ends[0].as_py() or 0) >= bound or abs(ends[1].as_py() or 0) >= bound)


def map_leaves(values: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Calls `change` once for each array that is not nested, in the order of the fields."""
    kind = values.type
    if not kind.num_fields:
        return change(values)
    if pa.types.is_struct(kind):
        children = [map_leaves(child, change) for child in values.flatten()]
        return pa.StructArray.from_arrays(children, kind.names, mask=null_mask(values))
    offsets, items = offsets_and_items(values)
    items = map_leaves(items, change)
    if pa.types.is_map(kind):
        return pa.MapArray.from_arrays(offsets, *items.flatten(), mask=null_mask(values))
    return pa.ListArray.from_arrays(offsets, items, mask=null_mask(values))


def cast_exactly(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts to a type of the same shape. Raises ArrowInvalid if a value would change."""
    try:
        return cast_nested(values, kind, safe=True)
    except pa.ArrowTypeError:  # Arrow casts between extension types only by way of their storage
        stored = map_leaves(values, lambda leaf: getattr(leaf, "storage", leaf))
        return cast_nested(stored, kind, safe=True)
