"""The threads that decode, encode and compress, shared by the whole process."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

T = TypeVar("T")

# One more than the cores, as one is often waiting for the GIL. Few on purpose: each thread's
# working memory comes on top of `bufferBytes`.
WORKERS = min(4, 1 + (os.cpu_count() or 1))

_pool = ThreadPoolExecutor(WORKERS, thread_name_prefix="work")


class Offload(Protocol):
    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]: ...


def offload(work: Callable[[], T], /) -> Awaitable[T]:
    """Runs computation off the event loop. It must not wait for I/O."""
    return asyncio.get_running_loop().run_in_executor(_pool, work)
