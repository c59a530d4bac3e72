"""An event loop whose clock jumps to the next timer, so that hours pass in milliseconds."""

import asyncio
import functools
import random
import selectors
from contextvars import Context, ContextVar

PROCESS = ContextVar("process", default=None)
"""The simulated process that the running code belongs to, where there are several."""
_MAX_SECS = 3 * 86_400


class _ClockSelector(selectors.SelectSelector):
    """Advances `now` by the timeout instead of waiting for I/O."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task waits, and no timer is set"
        assert self.now < _MAX_SECS, "still running after three simulated days"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop on the simulated clock. It cannot do real I/O."""

    def __init__(self):
        self._clock = _ClockSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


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
