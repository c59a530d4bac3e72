"""The least that Arrow values grow by as JSON, found without writing them."""

from collections.abc import Iterator

import pyarrow as pa

from .kernels import bytes_of
from .types import offsets_and_items

NAME_OVERHEAD = len('"":,')
_ESCAPE_GROWTH = len("\\u0001") - 1
_NOT_ESCAPED_IN_HEX = bytes(range(32, 256)) + b"\b\t\n\f\r"


def name_bytes(values: pa.Array) -> int:
    """The names of nested fields, which JSON repeats for each object."""
    return sum(
        (len(part) - part.null_count) * sum(len(name) + NAME_OVERHEAD for name in part.type.names)
        for part in _parts(values)
        if pa.types.is_struct(part.type)
    )


def escape_bytes(values: pa.Array) -> int:
    """What escaping adds for control characters, which take six bytes each."""
    texts = (bytes_of(part) for part in _parts(values) if pa.types.is_string(part.type))
    return _ESCAPE_GROWTH * sum(len(text.translate(None, _NOT_ESCAPED_IN_HEX)) for text in texts)


def _parts(values: pa.Array) -> Iterator[pa.Array]:
    """The array and all within it, but for a map's entries, whose names are not written."""
    yield values
    children = []
    if pa.types.is_struct(values.type):
        children = values.flatten()
    elif values.type.num_fields:
        _, items = offsets_and_items(values)
        children = items.flatten() if pa.types.is_map(values.type) else [items]
    for child in children:
        yield from _parts(child)
