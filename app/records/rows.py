"""Records as an Arrow table, and the limits on a table's shape."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ..errors import TooLargeError
from .growth import expect_memory

MAX_COLUMNS = 2000
MAX_CELLS = 10_000_000
"""How many cells any batch may have. A large one may have one for every two of its bytes."""
CELL_BYTES = 9
"""What a cell of a typed table takes, even an empty one."""
MAX_DEPTH = 32
"""How many objects and lists may lie inside one another in a column."""


@dataclass(frozen=True, slots=True)
class Rows:
    table: pa.Table
    """A row for each record. With no columns its `num_rows` means nothing: use `count`."""
    numbers: Sequence[int]
    """Each record's place in its batch, counted from 1."""
    inferred: bool = False
    """Whether the types were found from JSON, so that integers may yet become doubles."""

    @property
    def count(self) -> int:
        return len(self.numbers)


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise TooLargeError(
            f"the batch has more than {MAX_COLUMNS} columns, nested fields included; "
            "send each kind of record on its own, or send data as values rather than as keys"
        )


def cell_limit(size: int) -> int:
    return max(MAX_CELLS, size // 2)


def check_cells(count: int, size: int) -> None:
    """Call before building a table of `count` cells, empty ones included, from `size` bytes."""
    check_sparse(count, size)
    expect_memory(working=CELL_BYTES * count)


def check_sparse(count: int, size: int) -> None:
    if count > (limit := cell_limit(size)):
        raise TooLargeError(
            f"the batch is too sparse: its rows times its columns are more than {limit}; "
            "send fewer records at a time"
        )


def count_leaves(fields: Iterable[pa.Field]) -> int:
    """How many columns these are once nested fields are spread out."""
    return sum(_leaves(field.type) for field in fields)


def _leaves(kind: pa.DataType) -> int:
    return count_leaves(map(kind.field, range(kind.num_fields))) or 1
