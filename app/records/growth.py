"""Counts the memory that a batch grows into, before it is built.

A 200 KB body can become a 500 MB table or text. Code that is about to build something that may be
far larger than its input calls `expect`. If the batch has not reserved that much of `bufferBytes`,
the work stops, and the destination runs it again once it has. Outside `run_within`, as when a
source reads a file, `expect` does nothing.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from ..config.destination import PoolSettings
from ..errors import TooLargeError
from ..units import MIB, show_size

T = TypeVar("T")

UNRESERVED_BYTES = 16 * MIB
"""What any batch may build before the buffer has counted it."""


class NeedsMemoryError(Exception):
    """The work stopped before it would have held `size` bytes."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.size = size


@dataclass(slots=True)
class _Allowance:
    limit: float
    settings: PoolSettings
    kept: int = 0


_current: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


def run_within(limit: float, settings: PoolSettings, work: Callable[[], T]) -> T:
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
    """Announces memory for one prefix's records, counted from the start of their conversion.

    `kept` is the least that will stay until the batch lands; more than `bufferBytes` is a 413.
    `working` is an estimate of the rest, and never refuses a batch.
    """
    if allowance := _current.get():
        kept += allowance.kept
        if kept > allowance.settings.buffer_bytes:
            raise never_fits(allowance.settings.buffer_bytes)
        if kept + working > allowance.limit:
            raise NeedsMemoryError(kept + working)


def keep(size: int) -> None:
    """Counts one prefix's finished records towards each later `expect`."""
    if allowance := _current.get():
        allowance.kept += size
        expect_memory()


def fits_a_file(size: int) -> bool:
    allowance = _current.get()
    return allowance is None or size <= allowance.settings.max_object_bytes


def never_fits(buffer_bytes: int) -> TooLargeError:
    limit = show_size(buffer_bytes)
    return TooLargeError(f"the batch can never fit in bufferBytes, {limit}; split it")
