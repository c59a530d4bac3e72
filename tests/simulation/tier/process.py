"""Several processes on one event loop, each of which can be paused as by SIGSTOP."""

import asyncio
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

    def spawn(self, work):
        return self._loop.create_task(work, context=self._context.copy())

    def pause(self):
        if self.held is None:
            self.held = []

    def resume(self):
        held, self.held = self.held, None
        self._loop._ready.extend(held or ())
