"""Thread pools whose jobs run in step with the simulated clock, so that a seed always replays."""

import asyncio
import contextvars
import random
import threading
from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

_current = threading.local()


@contextmanager
def simulated_threads(*, may_block):
    """Each job takes a moment, in which anything else may happen, and belongs to its process.

    With `may_block`, a source's jobs get real threads, as they can wait for a download.
    """
    waiting = defaultdict(deque)  # by pool of one thread: its jobs, the first of which is running

    def submit(pool, work, /, *args, **options):
        jobs = waiting[pool] if pool._max_workers == 1 else deque()
        needs_thread = may_block and pool._thread_name_prefix == "source"
        jobs.append(job := _Job(lambda: work(*args, **options), jobs, needs_thread))
        if len(jobs) == 1:
            job.start()
        return job.future

    with (
        patch.multiple(ThreadPoolExecutor, submit=submit, shutdown=lambda *_, **__: None),
        patch("app.sources.reader.queue", SimpleNamespace(SimpleQueue=_Pipe)),
    ):
        yield


class _Job:
    """If it has a thread, then either that thread runs or the event loop does, and never both."""

    def __init__(self, work, jobs, needs_thread):
        self.future = Future()
        self._work, self._jobs, self._needs_thread = work, jobs, needs_thread
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._may_run, self._has_stopped = threading.Semaphore(0), threading.Semaphore(0)

    def start(self):
        self._loop.call_later(random.choice([0, 0.001, 0.02]), self._begin, context=self._context)

    def block(self):
        self._has_stopped.release()
        self._may_run.acquire()

    def unblock(self):
        self._loop.call_soon(self._let_run, context=self._context)

    def _begin(self):
        if self._needs_thread:
            context = self._context.copy()
            threading.Thread(target=context.run, args=[self._run_in_thread], daemon=True).start()
            self._let_run()
        else:
            self._run()

    def _let_run(self):
        self._may_run.release()
        self._has_stopped.acquire()

    def _run_in_thread(self):
        _current.job = self
        self._may_run.acquire()
        try:
            self._run()
        finally:
            self._has_stopped.release()

    def _run(self):
        if self.future.set_running_or_notify_cancel():
            try:
                self.future.set_result(self._work())
            except Exception as error:  # noqa: BLE001 - raised where the future is awaited
                self.future.set_exception(error)
        self._jobs.popleft()
        if self._jobs:
            self._jobs[0].start()


class _Pipe:
    """A `queue.SimpleQueue` from the event loop to a job."""

    def __init__(self):
        self._items, self._blocked = deque(), None

    def put(self, item):
        self._items.append(item)
        job, self._blocked = self._blocked, None
        if job:
            job.unblock()

    def get(self):
        if not self._items:
            self._blocked = _current.job
            self._blocked.block()
        return self._items.popleft()
