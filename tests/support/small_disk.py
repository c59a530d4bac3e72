"""An OpenSSH server and a service whose disks can run full."""

import os
import resource
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.openssh import OpenSSH
from tests.support.programs import IS_ROOT, child_process, wait_until
from tests.support.service import Service

_DISK_BYTES = 2**32
_MOUNT = f'mount -t tmpfs -o size={_DISK_BYTES} disk "$0" && touch "$0/../mounted" && exec sleep 1d'


class _SmallDisk:
    """A daemon's `directory` is a tmpfs in a private mount namespace, which outlives restarts.

    Where that is not allowed, a limit on the size of files makes its writes fail instead.
    """

    def prepare(self):
        super().prepare()
        self._namespace_holder, self._mount_point = None, self.directory
        self._mounts = ExitStack()
        if IS_ROOT and self._can_mount():
            command = ["unshare", "-m", "sh", "-c", _MOUNT, self.directory]
            self._namespace_holder = self._mounts.enter_context(child_process(command))
            wait_until((self.directory.parent / "mounted").exists, what="the tmpfs")
            self.directory = Path(f"/proc/{self._namespace_holder.pid}/root{self.directory}")

    def __exit__(self, *exception):
        self._mounts.close()
        super().__exit__(*exception)

    def command(self):
        start = (
            self._inside()
            if self._namespace_holder
            else ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh"]
        )
        return [*start, *super().command()]

    def fill_disk(self):
        if self._namespace_holder:
            wait_until(lambda: self._resize(self._used()), what="a full disk")
        else:
            self._limit_files(64)

    def free_disk(self):
        if self._namespace_holder:
            assert self._resize(_DISK_BYTES)
        else:
            self._limit_files(resource.RLIM_INFINITY)

    def _can_mount(self):
        trial = 'unshare -m nsenter --mount=/proc/self/ns/mnt mount -t tmpfs disk "$0"'
        run = subprocess.run(["sh", "-c", trial, self.directory], capture_output=True, check=False)
        return run.returncode == 0

    def _inside(self):
        return ["nsenter", "--mount", "--target", str(self._namespace_holder.pid)]

    def _used(self):
        disk = os.statvfs(self.directory)
        return max(1, disk.f_blocks - disk.f_bfree) * disk.f_frsize

    def _resize(self, size):
        """Returns False if the files no longer fit in `size`, as after a concurrent write."""
        command = [*self._inside(), "mount", "-o", f"remount,size={size}", self._mount_point]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0

    def _limit_files(self, size):
        """Limits each process before listing its children, so that none forks unseen."""
        processes = [psutil.Process(self.pid)]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
                processes += process.children()


class SmallDiskOpenSSH(_SmallDisk, OpenSSH):
    """Its inbox can run full."""


class SmallDiskService(_SmallDisk, Service):
    """Its `stateDir` can run full."""

    def prepare(self):
        self.directory = self.config["stateDir"] = self.folder / "state"
        self.directory.mkdir()
        super().prepare()
