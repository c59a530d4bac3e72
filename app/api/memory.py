"""Keeps the process's size close to what it holds.

By default glibc gives each thread a heap of its own, and Arrow has one more. Bodies are read on
one thread and converted on others, so each heap would grow to `bufferBytes` in turn and stay there.
"""

import ctypes
import platform

import pyarrow as pa

from ..config.values import MIB

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def share_one_heap() -> None:
    """Call before threads start. Blocks are reused, and anything larger goes straight back."""
    if platform.libc_ver()[0] == "glibc":
        pa.set_memory_pool(pa.system_memory_pool())
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 2 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 16 * MIB)
