"""One account's files and folders: in memory, and written through to its index."""

import asyncio
import errno
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from ...units import show_size
from . import names
from .index import AccountIndex, HostedFile, IndexChange

T = TypeVar("T")

MAX_ENTRIES = 100_000
"""Files and folders together."""
_THREADS = 4
_PAUSE_FACTOR = 10
"""A search for room that finds none is followed by a pause of this many times its CPU time."""


class OpenUpload(Protocol):
    """What the store needs to know of a file that is being written."""

    @property
    def written(self) -> int:
        """How many bytes have arrived from its start, with no gap."""

    def fail(self, reason: str) -> None:
        """Makes its later writes, and its close, fail."""

    def count_deleted_base(self) -> None:
        """Call after files were deleted, as it may hold one of them open."""

    async def truncate(self, size: int) -> None: ...

    async def abandon(self) -> None: ...


class NameTree:
    """Files by name, and the folders that their names imply."""

    def __init__(self) -> None:
        self.files: dict[str, int] = {}
        self.folders: dict[str, dict[str, int | None]] = {}
        """A subfolder's key ends in a slash, as a hidden file may have had the same name."""

    def add(self, name: str, file_id: int) -> None:
        self.files[name] = file_id
        name, last = names.split(name)
        self.folders.setdefault(name, {})[last] = file_id
        while name:
            name, last = names.split(name)
            self.folders.setdefault(name, {})[f"{last}/"] = None

    def remove(self, name: str) -> None:
        del self.files[name]
        name, last = names.split(name)
        del self.folders[name][last]
        while name and not self.folders[name]:
            del self.folders[name]
            name, last = names.split(name)
            del self.folders[name][f"{last}/"]


class AccountStore:
    """Whoever calls `commit` holds `lock` from before it looks at what it will change.

    Each account has threads of its own, so a slow or busy one delays no other.
    """

    def __init__(
        self, folder: Path, quota_bytes: int, now: Callable[[], float] = time.time
    ) -> None:
        self.index = AccountIndex(folder)
        self.quota_bytes = quota_bytes
        self.lock = asyncio.Lock()
        self.files: dict[int, HostedFile] = {}
        self.folders: dict[str, dict[str, int | None]] = {"": {}}
        """What the partner sees in each folder: a file's id, or None for a folder."""
        self.offered = NameTree()
        """What the source sees, by `offered_as`."""
        self.misplaced: set[int] = set()
        """The finished uploads that the source does not list under their present names."""
        self.hidden: set[int] = set()
        self.open_uploads: dict[int, OpenUpload] = {}
        self.used_bytes = 0
        """Also of uploads that are open."""
        self.buffered_bytes = 0
        """Of writes that were acknowledged and have not reached the disk."""
        self.on_change: Callable[[], None] = lambda: None
        self.free_space: Callable[[], Awaitable[object]] = partial(asyncio.sleep, 0)
        """Deletes the hidden files that need not be read. Call it without `lock`."""
        self.now = now
        self._last_id, self._last_time = 0, 0.0
        self._hidden_folders = 0
        """The folders in the names of hidden files. They take memory even if they were removed."""
        self._making_room, self._next_search = asyncio.Lock(), 0.0
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="hosted")

    async def open(self, *, read_only: bool = False) -> None:
        self.apply(await self.on_disk(self.index.peek if read_only else self.index.open))
        self._last_id = max(self.files, default=0)
        times = (max(file.time, file.hidden or 0) for file in self.files.values())
        self._last_time = max(times, default=0)

    async def aclose(self) -> None:
        await asyncio.to_thread(self._threads.shutdown)
        self.index.close()

    def on_disk(self, work: Callable[..., T], *arguments: object) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)

    @property
    def entry_count(self) -> int:
        return len(self.files) + len(self.folders) - 1 + self._hidden_folders

    def next_time(self) -> float:
        """Later than every earlier result, even if the clock is set back."""
        self._last_time = max(self.now(), self._last_time + 1e-5)
        return self._last_time

    def new_file(self, name: str) -> HostedFile:
        self._last_id += 1
        return HostedFile(self._last_id, name, 0, self.next_time(), int(self.now()))

    def file_at(self, name: str) -> HostedFile | None:
        folder, last = names.split(name)
        file_id = self.folders.get(folder, {}).get(last)
        return None if file_id is None else self.files[file_id]

    def offered_file(self, name: str) -> HostedFile | None:
        return self.files[self.offered.files[name]] if name in self.offered.files else None

    async def make_room(self) -> None:
        """Calls `free_space`, which may list all files. Retries must not keep it doing so."""
        if not self.hidden:
            return
        async with self._making_room:
            await asyncio.sleep(self._next_search - time.monotonic())
            started, count = time.thread_time(), len(self.hidden)
            await self.free_space()
            if len(self.hidden) >= count:
                pause = (time.thread_time() - started) * _PAUSE_FACTOR
                self._next_search = time.monotonic() + pause

    def has_room(self, size: int) -> bool:
        return self.used_bytes + size <= self.quota_bytes

    def reserve(self, size: int) -> None:
        """Counts `size` more bytes against the quota."""
        if not self.has_room(size):
            reason = f"This account may hold at most {show_size(self.quota_bytes)}"
            raise OSError(errno.EDQUOT, f"{reason}; remove some files")
        self.used_bytes += size

    def check_entry_count(self, adding: int = 1) -> None:
        if self.entry_count + adding > MAX_ENTRIES:
            reason = f"This account may hold at most {MAX_ENTRIES:,} files and folders"
            raise OSError(errno.EDQUOT, f"{reason}; remove some")

    def hiding(self, file: HostedFile | None, *also_put: HostedFile) -> IndexChange:
        """The change that takes `file` out of the partner's sight."""
        if file is None:
            return IndexChange(put=also_put)
        if file.id in self.open_uploads or (file.complete and not file.done):
            return IndexChange(put=[file._replace(hidden=self.next_time()), *also_put])
        return IndexChange(put=also_put, drop=[file])

    async def make_folders(self, folder: str) -> None:
        """`mkdir -p`, for the source. It holds `lock`."""
        missing = []
        while folder not in self.folders:
            if self.file_at(folder):
                raise FileExistsError(errno.EEXIST, f"{folder} is a file")
            missing.append(folder)
            folder = names.split(folder)[0]
        if missing:
            await self.commit(IndexChange(put_folders=missing))

    async def commit(self, change: IndexChange) -> None:
        """Nothing shows in memory until it is synced."""
        assert self.lock.locked()
        await self.on_disk(self.index.write, change)
        self.apply(change)
        if change.drop:
            with suppress(OSError):  # the next start deletes what is left
                await self.on_disk(self.index.delete, change.drop)

    def apply(self, change: IndexChange) -> None:
        for file in (*change.drop, *change.put):
            if old := self.files.pop(file.id, None):
                self._remove(old)
        for folder in sorted(change.drop_folders, reverse=True):
            parent, last = names.split(folder)
            del self.folders[folder], self.folders[parent][last]
        for folder in sorted(change.put_folders):
            parent, last = names.split(folder)
            self.folders[folder], self.folders[parent][last] = {}, None
        for file in change.put:
            self._add(file)
        for upload in self.open_uploads.values() if change.drop else ():
            upload.count_deleted_base()

    def _add(self, file: HostedFile) -> None:
        self.files[file.id] = file
        self.used_bytes += file.size
        if file.hidden is None:
            folder, last = names.split(file.name)
            self.folders[folder][last] = file.id
        else:
            self.hidden.add(file.id)
            self._hidden_folders += file.name.count("/")
        if file.complete and not file.done and file.offered_as != file.name:
            self.misplaced.add(file.id)
        if file.offered_as:
            self.offered.add(file.offered_as, file.id)

    def _remove(self, file: HostedFile) -> None:
        self.used_bytes -= file.size
        self.hidden.discard(file.id)
        self.misplaced.discard(file.id)
        if file.hidden is None:
            folder, last = names.split(file.name)
            del self.folders[folder][last]
        else:
            self._hidden_folders -= file.name.count("/")
        if file.offered_as:
            self.offered.remove(file.offered_as)
