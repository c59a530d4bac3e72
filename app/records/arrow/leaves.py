"""Changes the innermost values of nested Arrow arrays."""

from collections.abc import Callable

import pyarrow as pa

from .types import conform, items_of, null_mask


def map_leaves(values: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Calls `change` once for each array that is not nested, in the order of the fields."""
    kind = values.type
    if not kind.num_fields:
        return change(values)
    if pa.types.is_struct(kind):
        children = [map_leaves(child, change) for child in values.flatten()]
        return pa.StructArray.from_arrays(children, kind.names, mask=null_mask(values))
    offsets, items = items_of(values)
    items = map_leaves(items, change)
    if pa.types.is_map(kind):
        return pa.MapArray.from_arrays(offsets, *items.flatten(), mask=null_mask(values))
    return pa.ListArray.from_arrays(offsets, items, mask=null_mask(values))


def cast_exactly(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """Casts to a type of the same shape. Raises ArrowInvalid if a value would change."""
    try:
        return conform(values, kind, safe=True)
    except pa.ArrowTypeError:  # Arrow casts between extension types only by way of their storage
        stored = map_leaves(values, lambda leaf: getattr(leaf, "storage", leaf))
        return conform(stored, kind, safe=True)
