"""Work that depends only on a table's type is done once for each type that recurs."""

from collections.abc import Callable
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")

_REMEMBERED, _LONGEST_REMEMBERED = 256, 2**14


def remembered(work: Callable[[pa.StructType], T]) -> Callable[[pa.StructType], T]:
    """Unlike `lru_cache`, this keeps no large type alive."""
    results: dict[str, tuple[pa.StructType, T]] = {}

    def recall(kind: pa.StructType) -> T:
        text = str(kind)
        known = results.get(text)
        if known and known[0] == kind:  # odd names can make two types read alike
            return known[1]
        result = work(kind)
        if len(text) <= _LONGEST_REMEMBERED:
            if len(results) >= _REMEMBERED:
                results.clear()
            results[text] = kind, result
        return result

    return recall
