"""Several processes on one event loop, each of which can be paused as by SIGSTOP."""

import asyncio
from collections import deque
from contextvars import Context

from tests.simulation.virtual_time import PROCESS


class Process:
    """Its tasks, and all tasks, timers and callbacks that they start, belong to it."""

    def __init__(self):
        self.held = None
        """While it is paused, the callbacks that have become due."""
        self._loop = asyncio.get_running_loop()
        self._context = Context()
        self._context.run(PROCESS.set, self)
        if not isinstance(self._loop._ready, _ReadyQueue):
            self._loop._ready = _ReadyQueue(self._loop)

    def spawn(self, work):
        return self._loop.create_task(work, context=self._context.copy())

    def pause(self):
        if self.held is None:
            self.held = []

    def resume(self):
        held, self.held = self.held, None
        self._loop._ready.extend(held or ())


class _ReadyQueue(deque):
    """The loop's queue of callbacks to run. It sets aside those of paused processes."""

    def __init__(self, loop):
        super().__init__(loop._ready)
        self._nothing = asyncio.Handle(bool, (), loop, Context())

    def popleft(self):
        handle = super().popleft()
        process = None if handle.cancelled() else handle._context.get(PROCESS)
        if process is None or process.held is None:
            return handle
        process.held.append(handle)
        return self._nothing
