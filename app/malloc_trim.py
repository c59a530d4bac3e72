"""Keeps the size of the process close to the memory that it uses."""

import ctypes
import mmap
import platform
from pathlib import Path

import pyarrow as pa

from .runtime import Runtime
from .units import MIB

_SLACK_BYTES = 32 * MIB
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


class HeapTrimmer:
    """Returns free heap memory to the system. Without glibc it does nothing.

    Each thread has a heap of its own, and Arrow would have one more. Bodies are read on one thread
    and converted on others, so each heap would grow to `bufferBytes` in turn and stay there. One
    shared heap would avoid that, but waiting for its lock slows wide tables by a third.
    """

    def __init__(self, runtime: Runtime) -> None:
        """Call before threads start. From then on, a freed block of 2 MiB or more is unmapped."""
        self._budgets = [destination.budget for destination in runtime.sinks.values()]
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        if self._libc:
            pa.set_memory_pool(pa.system_memory_pool())
            self._libc.mallopt(_M_MMAP_THRESHOLD, 2 * MIB)
            self._libc.mallopt(_M_TRIM_THRESHOLD, 16 * MIB)
            self._idle_bytes = _resident_bytes()

    def trim_if_needed(self) -> None:
        """Trims only when the process is 32 MiB over its budgets, as regrowing costs time."""
        if not (self._libc and any(budget.used for budget in self._budgets)):
            return
        allowed = sum(budget.limit for budget in self._budgets)
        if any(budget.used > budget.limit // 2 for budget in self._budgets):
            allowed = sum(min(budget.limit, 2 * budget.used) for budget in self._budgets)
        if _resident_bytes() > self._idle_bytes + allowed + _SLACK_BYTES:
            self._libc.malloc_trim(0)


def _resident_bytes() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:  # connections may have used up the file descriptors
        return 0
