"""Limits the memory that a batch takes while it is converted.

A 200 KB body can become 500 MB of table or text, so code calls `expect_memory` before it builds
anything large. If the batch has not reserved that much of `bufferBytes`, `NeedsMemoryError` stops
the work, and the destination reserves more and starts again. Outside `run_within`, as when a source
reads a file, there is no limit.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol, TypeVar

from ..errors import TooLargeError
from ..units import MIB, show_size

T = TypeVar("T")

UNRESERVED_BYTES = 16 * MIB
"""The memory that any batch may take without reserving it from `bufferBytes`."""


class SizeLimits(Protocol):
    """A destination's `bufferBytes` and `maxObjectBytes`."""

    @property
    def buffer_bytes(self) -> int: ...

    @property
    def max_object_bytes(self) -> int: ...


class NeedsMemoryError(Exception):
    """The conversion needs `size` bytes, which is more than has been reserved."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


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


def never_fits(buffer_bytes: int) -> TooLargeError:
    limit = show_size(buffer_bytes)
    return TooLargeError(f"the batch can never fit in bufferBytes, {limit}; split it")
