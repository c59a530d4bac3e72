"""Mocks of servers that tests cannot run, following what their makers and users report."""

import os
from collections import Counter

import asyncssh

from tests.support.mock_sftp.server import FSYNC, MockSftp

_UNSUPPORTED, _DENIED = asyncssh.FX_OP_UNSUPPORTED, asyncssh.FX_PERMISSION_DENIED


class StrictServer(MockSftp):
    """Keeps in `violations` the calls that break its rules, so that a retry cannot hide one."""

    def __init__(self, **options):
        super().__init__(**options)
        self.violations = []

    def forbid(self, operation, status=_UNSUPPORTED, where=None):
        self.on(operation, self.violations.append, times=None, where=where)
        self.fail(operation, status, times=None, where=where)


class AwsTransfer(StrictServer):
    """AWS Transfer Family: no setstat or read-write opens, and one connection for each file."""

    def __init__(self):
        super().__init__(extensions=(), rename_overwrites=True, host_keys=["rsa"])
        writers = {}
        self.forbid("setstat")
        self.forbid("open", where=lambda call: call.flags & asyncssh.FXF_READ)
        self.forbid(
            "write",
            where=lambda call: writers.setdefault(call.path, call.connection) != call.connection,
        )


class AzureBlob(StrictServer):
    """Azure Blob Storage: writes come in order and hold at most 32 KiB."""

    def __init__(self):
        super().__init__(
            extensions=(), max_write=32 * 1024, host_keys=["ecdsa", "rsa"], sign_in="password"
        )
        sizes = Counter()
        self.forbid("setstat")
        self.forbid("open", where=lambda call: call.flags & asyncssh.FXF_APPEND)
        self.forbid("write", where=lambda call: call.offset != sizes[call.path])
        self.on(
            "write", lambda call: sizes.update({call.path: call.size}), when="after", times=None
        )


class OldWindows(StrictServer):
    """An old OpenSSH for Windows: drive letters in paths, and short reads and writes."""

    def __init__(self):
        super().__init__(extensions=[FSYNC], max_write=100_000, max_read=10_000)
        self.forbid("write", where=lambda call: call.size > self.max_write)

    def __enter__(self):
        super().__enter__()
        self.remote_directory = "/C:/in"
        self.directory = self.local_path(self.remote_directory)
        self.directory.mkdir(parents=True)
        return self


class DropBox(MockSftp):
    """A write-only account, on a server that rekeys in the middle of uploads."""

    def __init__(self, **options):
        super().__init__(ssh_options={"rekey_bytes": 1024}, **options)
        for operation in ("stat", "list", "read", "remove", "rmdir", "setstat"):
            self.fail(operation, _DENIED, times=None)


class Sterling(StrictServer):
    """IBM Sterling: one open file at a time, which cannot be examined while it is open."""

    def __init__(self, status=asyncssh.FX_FAILURE):
        super().__init__(extensions=(), sign_in="keyboard-interactive")
        in_use = set()
        self.forbid("open", status, where=lambda _: in_use)
        self.forbid("stat", status, where=lambda call: call.path in in_use)
        self.on("open", lambda call: in_use.add(call.path), when="after", times=None)
        self.on("close", lambda call: in_use.discard(call.path), times=None)


class Collector(MockSftp):
    """Moves each file to `collected` on its `close` or `rename`, before it responds.

    With `hidden`, it takes dot files too. It leaves folders outside `directory` alone.
    """

    def __init__(self, moment, *, hidden):
        super().__init__()
        self._hidden = hidden
        self.on(moment, self._collect, when="after", times=None)

    @property
    def collected(self):
        return self.folder / "collected"

    def _collect(self, call):
        path = self.local_path(call.target or call.path)
        wanted = self._hidden or not path.name.startswith(".")
        if wanted and path.is_relative_to(self.directory) and path.exists():
            target = self.collected / path.relative_to(self.directory)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)


class NoRename(StrictServer):
    """Refuses every rename with `status`."""

    def __init__(self, status=_UNSUPPORTED):
        super().__init__(extensions=())
        self.forbid("rename", status)


class Jail(StrictServer):
    """Denies every access outside `directory`, even a `stat` of its parents."""

    def __init__(self):
        super().__init__(extensions=())
        for operation in ("mkdir", "open", "stat", "list", "realpath"):
            self.forbid(operation, _DENIED, where=self._is_outside)

    def _is_outside(self, call):
        return not self.local_path(os.path.normpath(call.path)).is_relative_to(self.directory)
