"""An event loop whose clock jumps to the next timer, so that hours pass in milliseconds."""

import asyncio
import functools
import random
import selectors

_END_OF_TIME = 3 * 86_400


class _Skipping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits, and no timer is set"
        assert self.now < _END_OF_TIME, "something waits for ever"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._skipping = _Skipping()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now


def now():
    return asyncio.get_running_loop().time()


def on_virtual_time(function):
    """Turns a coroutine function that does no real I/O into a plain function."""

    @functools.wraps(function)
    def run(*args, **kwargs):
        random.seed(0)  # Retry jitter and the order of offloaded work must repeat.
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            return runner.run(function(*args, **kwargs))

    return run
