"""The threads that decode, encode and compress, shared by the whole process."""

import asyncio
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
_Job = tuple[Callable[[], Any], Future[Any]]

# One more than the cores, as one is often waiting for the GIL. At most 4, as each thread's
# working memory comes on top of `bufferBytes`.
WORKERS = min(4, 1 + (os.cpu_count() or 1))
"""How many threads one destination may use at once."""

_pool = ThreadPoolExecutor(WORKERS + 1, thread_name_prefix="work")
_child_waiter = ThreadPoolExecutor(1, thread_name_prefix="child")


class ChildWork(partial[T]):
    """Work that waits for a child process. It runs in a thread of its own, one job at a time."""


class Offload(Protocol):
    """Runs a function in a thread."""

    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]:
        """`work` must not wait for I/O, as there are few threads, unless it is a `ChildWork`."""


class WorkQueue:
    """One destination's `Offload`. It never uses all threads, and alternates with other queues.

    So a destination that compresses for seconds does not delay another's small batches.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[_Job] = deque()
        self._in_pool = 0

    def __call__(self, work: Callable[[], T], /) -> Awaitable[T]:
        if isinstance(work, ChildWork):
            return asyncio.wrap_future(_child_waiter.submit(work))
        future: Future[T] = Future()
        with self._lock:
            if self._in_pool < WORKERS:
                self._in_pool += 1
                _pool.submit(self._run, [(work, future)])
            else:
                self._jobs.append((work, future))
        return asyncio.wrap_future(future)

    def _run(self, job: list[_Job]) -> None:
        """Submits the next job itself, as the event loop may be slow to get the GIL.

        It empties `job`, as an error's traceback leads to the executor's copy of the arguments.
        That cycle would keep all that the work had built until the next garbage collection.
        """
        work, future = job.pop()
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(work())
        except BaseException as error:  # noqa: BLE001 - raised where the future is awaited
            future.set_exception(error)
        del work, future  # an error's traceback keeps this frame
        with self._lock:
            if self._jobs:
                _pool.submit(self._run, [self._jobs.popleft()])
            else:
                self._in_pool -= 1
