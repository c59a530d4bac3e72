"""Keeps the process's size close to what it holds, where the C library is glibc.

Each thread has a heap of its own, and Arrow would have one more. Bodies are read on one thread and
converted on others, so each heap would grow to `bufferBytes` in turn and stay there. One heap for
all is no cure: waiting for its lock slows wide tables by a third.
"""

import ctypes
import mmap
import platform
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from ..destination.memory_budget import MemoryBudget
from ..units import MIB

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SLACK_BYTES = 32 * MIB


class Heap:
    def __init__(self, budgets: Sequence[MemoryBudget]) -> None:
        """Make it before threads start. Blocks are reused; anything larger goes straight back."""
        self._budgets = budgets
        self._libc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
        if self._libc:
            pa.set_memory_pool(pa.system_memory_pool())
            self._libc.mallopt(_M_MMAP_THRESHOLD, 2 * MIB)
            self._libc.mallopt(_M_TRIM_THRESHOLD, 16 * MIB)
            self._idle = _resident()

    def trim_if_crowded(self) -> None:
        """Returns the gaps between blocks. Taking them back costs time, so only near the limit."""
        if not (self._libc and any(budget.used for budget in self._budgets)):
            return
        allowed = sum(budget.limit for budget in self._budgets)
        if any(budget.used > budget.limit // 2 for budget in self._budgets):
            allowed = sum(min(budget.limit, 2 * budget.used) for budget in self._budgets)
        if _resident() > self._idle + allowed + _SLACK_BYTES:
            self._libc.malloc_trim(0)


def _resident() -> int:
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    except OSError:  # callers may have taken every descriptor
        return 0
