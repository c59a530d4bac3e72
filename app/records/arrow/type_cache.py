"""Work that depends only on a table's type is done once for each type that recurs."""

from collections.abc import Callable
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")

_LONGEST_REMEMBERED, _ALL_REMEMBERED = 2**14, 2**17
"""In characters of a type's text. A character stands for up to about 80 bytes of memory."""


def remembered(work: Callable[[pa.StructType], T]) -> Callable[[pa.StructType], T]:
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
