"""Nested Arrow arrays and their types: unpacking, casting, and finding a type that holds two."""

from collections.abc import Callable
from functools import cache, partial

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
    """Unpacks a list or map array, leaving out the items under a null or outside the slice."""
    if pa.types.is_map(lists.type):
        lists = _with_list_type(lists, pa.list_(lists.type.field(0)))
    offsets = running_total(pc.list_value_length(lists).cast(pa.int32()))
    # `flatten` fails if there are no items and their type contains a UUID or JSON.
    return offsets, lists.flatten() if offsets[-1].as_py() else lists.values[:0]


def _with_list_type(lists: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Views a map as a list, or a list as a map. Arrow's `view` has the bug in `cast_nested`."""
    own = lists.buffers()[:2]
    return pa.Array.from_buffers(dtype, len(lists), own, -1, lists.offset, [lists.values])


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """The type that holds the values of both, if there is one; fields keep their order.

    int64 and float64 give float64: the caller must check that no integer is rounded.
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


def _common_struct(first: pa.StructType, second: pa.StructType) -> pa.StructType | None:
    others = dict(zip(second.names, second, strict=True))
    fields = []
    for field in first:
        other = others.pop(field.name, None)
        if other is None:
            fields.append(field.with_nullable(True))
        elif field.equals(other):
            fields.append(field)
        elif (dtype := common_type(field.type, other.type)) is not None:
            fields.append(pa.field(field.name, dtype, field.nullable or other.nullable))
        else:
            return None
    return pa.struct(fields + [field.with_nullable(True) for field in others.values()])


def cast_nested(array: pa.Array, dtype: pa.DataType, *, safe: bool = False) -> pa.Array:
    """Casts an array to a type of the same shape. Fields that the array lacks are null.

    With `safe`, raises `ArrowInvalid` if a number might change. Arrow's own cast is used only for
    leaves, because of a bug: it gives a null column inside a list the wrong length.
    """
    if array.type == dtype:
        return array
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), dtype)
    if isinstance(array, pa.ExtensionArray) and dtype.num_fields:
        return cast_nested(array.storage, dtype, safe=safe)
    if not dtype.num_fields:
        return array.cast(options=pc.CastOptions(dtype, allow_float_truncate=not safe))
    if pa.types.is_struct(dtype):
        own = dict(zip(array.type.names, array.flatten(), strict=True))
        absent = cache(partial(pa.nulls, len(array)))  # fields of one type share their nulls
        children = [
            cast_nested(own[f.name], f.type, safe=safe) if f.name in own else absent(f.type)
            for f in dtype
        ]
        return pa.StructArray.from_arrays(children, type=dtype, mask=null_mask(array))
    offsets, items = offsets_and_items(array)
    items = cast_nested(items, dtype.field(0).type, safe=safe)
    return _with_list_type(pa.ListArray.from_arrays(offsets, items, mask=null_mask(array)), dtype)


def replace_type(dtype: pa.DataType, old: pa.DataType, new: pa.DataType) -> pa.DataType:
    """A type with `new` wherever it has `old`."""
    if isinstance(dtype, pa.StructType):
        return pa.struct([field.with_type(replace_type(field.type, old, new)) for field in dtype])
    if isinstance(dtype, pa.MapType):
        return pa.map_(
            replace_type(dtype.key_type, old, new), replace_type(dtype.item_type, old, new)
        )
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
    if pa.types.is_struct(dtype):
        children = [map_leaves(child, change) for child in values.flatten()]
        return pa.StructArray.from_arrays(children, dtype.names, mask=null_mask(values))
    offsets, items = offsets_and_items(values)
    items = map_leaves(items, change)
    if pa.types.is_map(dtype):
        return pa.MapArray.from_arrays(offsets, *items.flatten(), mask=null_mask(values))
    return pa.ListArray.from_arrays(offsets, items, mask=null_mask(values))


def cast_exactly(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Casts to a type of the same shape. Raises ArrowInvalid if a value would change."""
    try:
        return cast_nested(values, dtype, safe=True)
    except pa.ArrowTypeError:  # Arrow casts between extension types only by way of their storage
        storage = map_leaves(values, lambda leaf: getattr(leaf, "storage", leaf))
        return cast_nested(storage, dtype, safe=True)
