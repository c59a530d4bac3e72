"""Measuring and limiting the memory of a running `Service`. Linux only."""

import re
import threading
from contextlib import contextmanager
from pathlib import Path

from app.units import MIB


def memory(service, field="VmRSS"):
    """Resident bytes, or another field of /proc/PID/status."""
    status = Path(f"/proc/{service.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+)", status)[1]) * 1024


def peak_memory(service):
    """Peak resident bytes, from the kernel's high-water mark, so that no spike is missed."""
    return memory(service, "VmHWM")


@contextmanager
def memory_cap(service, above_now):
    """Kills the service, as a container's limit would, if it grows by more than `above_now`."""
    start, done, peaks = memory(service), threading.Event(), []

    def watch():
        while not peaks or not done.is_set():
            done.wait(0.01)
            peaks[:] = [peak_memory(service) - start]
            if peaks[0] > above_now:
                service.process.kill()
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        assert peaks[0] <= above_now, f"killed at {peaks[0] // MIB} MiB above its idle size"
