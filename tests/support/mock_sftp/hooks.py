"""Holding, failing and dropping the calls that a `MockSftp` server receives."""

import asyncio
import inspect
import threading
from dataclasses import dataclass
from fnmatch import fnmatchcase

import asyncssh

from tests.support.programs import wait_until

OPERATIONS = frozenset(
    {"mkdir", "open", "write", "fsync", "close", "rename", "remove", "stat", "list", "read"}
    | {"setstat", "rmdir", "realpath"}
)


@dataclass(frozen=True)
class Call:
    """One request, with its paths as the client spelled them."""

    operation: str
    path: str
    target: str | None = None  # of a rename
    posix: bool = False  # whether that rename is posix-rename
    flags: int | None = None  # of an open: asyncssh.FXF_*
    offset: int | None = None
    size: int | None = None
    connection: int = 0  # counted from 1


class Hook:
    """Acts on the calls that it matches, and keeps them in `calls`.

    when   `before` the server acts, or `after` it has acted and before it responds
    times  how many calls to act on; None for all
    skip   how many matching calls to let pass first
    path   a glob for the whole path (or a rename's target), such as `*/bad/*`
    where  a predicate on the `Call`
    """

    def __init__(self, operation, action, *, when="before", times=1, skip=0, path="*", where=None):
        assert operation in OPERATIONS, f"no operation {operation!r}"
        assert when in {"before", "after"}
        self.action = action
        self.calls = []
        self.released = threading.Event()
        self._moment = (operation, when)
        self._times, self._skip, self._path, self._where = times, skip, path, where

    def wait(self, count=1, timeout=30):
        """Block until it has matched `count` calls, and return the last of those."""
        wait_until(lambda: len(self.calls) >= count, timeout, what=f"a call at {self._moment}")
        return self.calls[count - 1]

    def release(self):
        """Let held calls go on, and act on no more."""
        self.released.set()

    def claim(self, call, when):
        if self.released.is_set() or len(self.calls) == self._times:
            return False
        if (call.operation, when) != self._moment or not self._matches(call):
            return False
        if self._skip:
            self._skip -= 1
            return False
        self.calls.append(call)
        return True

    def _matches(self, call):
        paths = [call.path] if call.target is None else [call.path, call.target]
        on_path = any(fnmatchcase(path, self._path) for path in paths)
        return on_path and (self._where is None or self._where(call))


class DropConnectionError(Exception):
    """Raised by an action to end the connection without a response."""


class Hooks:
    """Logs `calls`. `on`, `hold`, `fail` and `drop` add a `Hook`, and take its options."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self._hooks = []

    def calls_to(self, operation):
        return [call for call in self.calls if call.operation == operation]

    def on(self, operation, action, **options):
        """Run `action(call)`, a function or coroutine function, in the server's thread."""
        return self._add(Hook(operation, action, **options))

    def hold(self, operation, **options):
        """Keep the call waiting until `release`. As on OpenSSH, its session's later calls wait."""

        async def until_released(_):
            while not hook.released.is_set():
                await asyncio.sleep(0.005)

        hook = Hook(operation, until_released, **options)
        return self._add(hook)

    def fail(self, operation, status=asyncssh.FX_FAILURE, reason="Failure", **options):
        """Respond with an SFTP status, one of asyncssh.FX_*."""
        return self.on(operation, _raising(asyncssh.SFTPError, status, reason), **options)

    def drop(self, operation, **options):
        """End the connection instead of responding."""
        return self.on(operation, _raising(DropConnectionError), **options)

    def release_all(self):
        for hook in self._hooks:
            hook.release()

    async def run_hooks(self, call, when):
        for hook in self._hooks:
            if hook.claim(call, when) and inspect.isawaitable(result := hook.action(call)):
                await result

    def _add(self, hook):
        self._hooks.append(hook)
        return hook


def _raising(error_type, *args):
    def action(_):
        raise error_type(*args)

    return action
