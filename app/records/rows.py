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
"""The memory that a cell of a typed table takes, even if it is null."""
MAX_DEPTH = 32
"""How deeply objects and lists may nest in a column."""


@dataclass(frozen=True, slots=True)
class Rows:
    """A table, with its records' positions in the batch (counted from 1) as `numbers`."""

    table: pa.Table
    """A row for each record. With no columns its `num_rows` means nothing: use `count`."""
    numbers: Sequence[int]
    inferred: bool = False
    """Whether the types were inferred from JSON. If so, int64 may later be widened to float64."""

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
    """The number of columns once nested fields are flattened."""
    types = (field.type for field in fields)
    return sum(count_leaves(map(dtype.field, range(dtype.num_fields))) or 1 for dtype in types)
