"""Limits the memory that a batch takes while it is converted, and the shape of its table.

A 200 KB body can become 500 MB of table or text, so code calls `expect_memory` before it builds
anything large. If the batch has not reserved that much of `bufferBytes`, `NeedsMemoryError` stops
the work, and the destination reserves more and starts again. Outside `run_within`, as when a source
reads a file, there is no limit.
"""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol, TypeVar

import pyarrow as pa

from ..errors import InvalidRecordError, TooLargeError
from ..units import MIB, show_size

T = TypeVar("T")

UNRESERVED_BYTES = 16 * MIB
"""The memory that any batch may take without reserving it from `bufferBytes`."""
MAX_COLUMNS = 2000
MAX_CELLS = 10_000_000
"""How many cells any batch may have. A large one may have one for every two of its bytes."""
CELL_BYTES = 9
"""The memory that a cell of a typed table takes, even if it is null."""
MAX_DEPTH = 32
"""How deeply objects and lists may nest in a column."""


class SizeLimits(Protocol):
    """A destination's `bufferBytes` and `maxObjectBytes`."""

    @property
    def buffer_bytes(self) -> int: ...

    @property
    def max_object_bytes(self) -> int: ...


@dataclass(eq=False)
class NeedsMemoryError(Exception):
    """The conversion needs `size` bytes, which is more than has been reserved."""

    size: int


@dataclass(slots=True)
class _Allowance:
    limit: float
    settings: SizeLimits
    kept: int = 0


_current: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


def run_within(limit: float, settings: SizeLimits, work: Callable[[], T]) -> T:
    """Raises `NeedsMemoryError` if `work` expects to take more than `limit` bytes."""
    token = _current.set(_Allowance(limit, settings))
    try:
        return work()
    except NeedsMemoryError as error:
        size = error.size
    finally:
        _current.reset(token)
    raise NeedsMemoryError(size)  # a new one, as the first one's traceback holds what was built


def expect_memory(*, working: int = 0, kept: int = 0) -> None:
    """Declares the total memory that converting the current prefix's records will take.

    `kept` is a lower bound on what stays until the batch lands; more than `bufferBytes` is a 413.
    `working` estimates temporary memory, which must be reserved but never fails a batch.
    """
    if allowance := _current.get():
        kept += allowance.kept
        if kept > allowance.settings.buffer_bytes:
            raise never_fits(allowance.settings.buffer_bytes)
        if kept + working > allowance.limit:
            raise NeedsMemoryError(kept + working)


def keep(size: int) -> None:
    """Adds the size of one prefix's converted records to every later `expect_memory`."""
    if allowance := _current.get():
        allowance.kept += size
        expect_memory()


def fits_a_file(size: int) -> bool:
    allowance = _current.get()
    return allowance is None or size <= allowance.settings.max_object_bytes


def record_too_large(size: int, number: int | None = None) -> InvalidRecordError:
    reason = f"its {size} bytes do not fit in maxObjectBytes (for http, maxBatchBytes)"
    return InvalidRecordError(reason, record=number)


def never_fits(buffer_bytes: int) -> TooLargeError:
    limit = show_size(buffer_bytes)
    return TooLargeError(f"the batch can never fit in bufferBytes, {limit}; split it")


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
