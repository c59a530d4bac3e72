"""Finding, starting and stopping the programs that tests run."""

import atexit
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.tiers import forbid_in_quick_tier

CHECKOUT = Path(__file__).resolve().parents[2]
LOOPBACK = "127.0.0.1"
IS_ROOT = os.geteuid() == 0

_TOOLS = CHECKOUT / ".tools"
_OFF_PATH = ["/usr/sbin", _TOOLS, _TOOLS / "bin", _TOOLS / "usr/bin", _TOOLS / "usr/sbin"]
_MAX_RESERVED_PORTS = 100
_reserved = deque()


def require(program, debian_package):
    """The program's path; without it, the test is skipped."""
    forbid_in_quick_tier(program)
    folders = [*os.get_exec_path(), *map(str, _OFF_PATH)]
    found = shutil.which(program, path=os.pathsep.join(folders))
    return found or skip_for(program, debian_package)


def skip_for(missing, debian_package):
    pytest.skip(f"needs {missing}: install Debian's {debian_package}, or run .ci/debian-packages")


def free_port():
    """A loopback port that refuses connections until a server (with SO_REUSEADDR) takes it.

    On Linux it stays bound here, so that the kernel gives it to no parallel test, not even
    while its server restarts.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((LOOPBACK, 0))
    port = holder.getsockname()[1]
    _reserved.append(holder)
    _release_ports(keep=_MAX_RESERVED_PORTS if sys.platform == "linux" else 0)
    return port


@atexit.register
def _release_ports(keep=0):
    while len(_reserved) > keep:
        _reserved.popleft().close()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def wait_until(condition, timeout=30, *, what=None):
    """Poll `condition` and return its first true result. This blocks the calling thread."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what or condition}")
        time.sleep(0.02)
    return result


@contextmanager
def child_process(command, *, log=None, **popen_options):
    """Run `command`, appending its output to the file `log`; end all its processes on exit."""
    with Path(log or os.devnull).open("ab") as output:
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, **popen_options}
        process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    with process:
        try:
            yield process
        finally:
            end_tree(process)


def end_tree(process):
    """Kill a `child_process` and its descendants, also those in a session of their own."""
    if process.returncode is not None:
        return
    tree = _suspend_tree(process.pid)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for member in tree:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    wait_until(lambda: all(map(has_ended, tree)), what="killed processes to end")


def _suspend_tree(pid):
    """Stop each process before listing its children, so that none forks unseen."""
    try:
        parent = psutil.Process(pid)
        parent.suspend()
        children = parent.children()
    except psutil.NoSuchProcess:
        return []
    return [parent, *(member for child in children for member in _suspend_tree(child.pid))]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
