"""Runs requests in threads, several at once, and ends them on an interrupt."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ..errors import SftpostError
from .http import INTERRUPTED, ServiceClient


class RequestThreads:
    """At most `parallel` threads. Once `errors`, an ordered set, has an entry, none is started."""

    def __init__(self, service: ServiceClient, parallel: int, errors: dict[str, None]) -> None:
        self._service, self._parallel, self._errors = service, parallel, errors
        self._slots = threading.Semaphore(parallel)
        self._threads: list[threading.Thread] = []

    def run(self, start_all: Callable[[], None]) -> None:
        """Calls `start_all`, and waits for the threads that it starts."""
        try:
            start_all()
            self.wait()
        except KeyboardInterrupt:
            self._errors[INTERRUPTED] = None
        finally:
            self._stop()

    def start(self, work: Callable[[], None]) -> bool:
        """Waits for a free slot. Returns False if an error has come first."""
        self._slots.acquire()
        if self._errors:
            self._slots.release()
            return False
        thread = threading.Thread(target=self._work, args=(work,), daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        return True

    def wait(self) -> None:
        for _ in range(self._parallel):
            self._slots.acquire()
        self._slots.release(self._parallel)

    def _work(self, work: Callable[[], None]) -> None:
        try:
            work()
        except SftpostError as error:
            self._errors[str(error)] = None
        except BaseException:
            self._errors["sftpost failed"] = None
            raise
        finally:
            self._slots.release()

    def _stop(self) -> None:
        """Aborts any request in flight and joins the threads, for at most 1 s in all.

        A thread that is blocked in connecting cannot be woken. It is a daemon, and sends nothing.
        """
        self._service.abort()
        deadline = time.monotonic() + 1
        with suppress(KeyboardInterrupt):
            for thread in self._threads:
                thread.join(deadline - time.monotonic())
