"""An event loop whose clock jumps to the next timer, so that hours pass in milliseconds."""

import asyncio
import functools
import itertools
import random
from contextvars import Context, ContextVar
from heapq import heappop, heappush

PROCESS = ContextVar("process", default=None)
"""The simulated process that the running code belongs to, where there are several."""
_MAX_SECS = 3 * 86_400


class VirtualLoop(asyncio.BaseEventLoop):
    """An event loop on the simulated clock. It cannot do real I/O.

    Timers that are due at one moment run in the order in which they were set. The callbacks of a
    paused process are set aside.
    """

    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._timers = []  # a heap of (time, number, handle)
        self._numbers = itertools.count()

    def time(self):
        return self._now

    def call_soon(self, callback, *args, context=None):
        self._ready.append(handle := asyncio.Handle(callback, args, self, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_later(self, delay, callback, *args, context=None):
        return self._add_timer(self._now + delay, callback, args, context)

    def call_at(self, when, callback, *args, context=None):
        return self._add_timer(when, callback, args, context)

    async def shutdown_default_executor(self, timeout=None):
        """There are no threads to wait for."""

    def _add_timer(self, when, callback, args, context):
        handle = asyncio.TimerHandle(when, callback, args, self, context)
        heappush(self._timers, (when, next(self._numbers), handle))
        return handle

    def _run_once(self):
        ready, timers = self._ready, self._timers
        if not (ready or self._stopping):
            while timers and timers[0][2]._cancelled:
                heappop(timers)
            assert timers, "deadlock: every task waits, and no timer is set"
            assert self._now < _MAX_SECS, "still running after three simulated days"
            self._now = max(self._now, timers[0][0])
        while timers and timers[0][0] <= self._now:
            ready.append(heappop(timers)[2])
        for _ in range(len(ready)):
            if not (handle := ready.popleft())._cancelled:
                process = handle._context.get(PROCESS)
                if process is None or process.held is None:
                    handle._run()
                else:
                    process.held.append(handle)


def now():
    return asyncio.get_running_loop().time()


def call_outside(seconds, callback, *args):
    """Like `call_later`, for what goes on even if the calling process is paused or killed."""
    asyncio.get_running_loop().call_later(seconds, callback, *args, context=Context())


def on_virtual_time(function):
    """Turns a coroutine function that does no real I/O into a plain function."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        random.seed(0)  # Retry jitter and the order of offloaded work must repeat.
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            return runner.run(function(*args, **kwargs))

    return run
