"""The `FileSystem` of a hosted source: the finished uploads of its account."""

import asyncio
import errno
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from contextlib import contextmanager

from ...config.hosted import HostedSource
from ...errors import ServerRefusalError
from ...remote.filesystem import DirEntry, EntryType
from ...remote.hosted import names
from ...remote.hosted.index import HostedFile
from ...remote.hosted.store import AccountStore, NameTree
from ...remote.refusals import RemoteNotFoundError, RemoteUnsupportedError
from ...units import MIB

_READ_BYTES = 2 * MIB
_ENTRIES_AT_ONCE = 1000


class UploadsView:
    """Shows the files in `tree`, and changes nothing.

    A file's modification time is when its upload ended, which no client can set or repeat.
    """

    def __init__(self, settings: HostedSource, store: AccountStore, tree: NameTree) -> None:
        self._home = settings.home
        self._store = store
        self._tree = tree

    async def connect(self) -> None:
        pass

    async def entries(self, folder: str) -> list[DirEntry]:
        children, entries = self._tree.folders.get(self._name(folder), {}), []
        for count, last in enumerate(list(children)):
            if not count % _ENTRIES_AT_ONCE:
                await asyncio.sleep(0)  # lets other work in
            if last.endswith("/"):
                entries.append(_folder(last[:-1]))
            elif file := self._store.files.get(children.get(last) or 0):
                entries.append(_entry(last, file))
        return entries

    async def links(self, folder: str, names: Sequence[str]) -> dict[str, str]:
        return {}

    async def stat(self, path: str) -> DirEntry:
        name = self._name(path)
        last = names.split(name)[1]
        if name in self._tree.files:
            return _entry(last, self._file(path))
        if name in self._tree.folders or name in self._store.folders:
            return _folder(last)
        if self._store.file_at(name):  # it is not to be read, but `moveTo` must not replace it
            return DirEntry(last, EntryType.SPECIAL, None, None)
        raise RemoteNotFoundError(f"{path} does not exist")

    async def real_path(self, path: str) -> str:
        return names.absolute(self._home, path)

    identity = real_path

    async def read(self, path: str, start: int, end: int) -> AsyncGenerator[bytes, None]:
        store, file = self._store, self._file(path)
        for offset in range(start, end := min(end, file.size), _READ_BYTES):
            with as_refusal(f"reading {path}"):
                size = min(_READ_BYTES, end - offset)
                data = await store.on_disk(store.index.read, file.id, offset, size)
            yield data

    async def remove(self, path: str) -> None:
        raise RemoteUnsupportedError("only the running source changes an account's files")

    async def rename(self, old: str, new: str) -> None:
        await self.remove(old)

    async def make_folder(self, path: str) -> None:
        await self.remove(path)

    async def aclose(self) -> None:
        pass

    def _name(self, path: str) -> str:
        with as_refusal(path):
            return names.name_in(self._home, path)

    def _file(self, path: str) -> HostedFile:
        if (file_id := self._tree.files.get(self._name(path))) is None:
            raise RemoteNotFoundError(f"{path} does not exist")
        return self._store.files[file_id]


class StoredUploads(UploadsView):
    """What the partner sees of its finished uploads, for `check` and `schema`.

    It reads the index once and takes no lock, so `serve` may be running.
    """

    def __init__(self, settings: HostedSource) -> None:
        super().__init__(settings, AccountStore(settings.folder, settings.quota_bytes), NameTree())
        self._is_loaded = False

    async def connect(self) -> None:
        if not self._is_loaded:
            with as_refusal(str(self._store.index.folder)):
                await self._store.open(read_only=True)
            files = self._store.files.values()
            self._tree = tree_of((f.name, f) for f in files if f.complete and f.hidden is None)
            self._is_loaded = True

    async def stat(self, path: str) -> DirEntry:
        await self.connect()
        return await super().stat(path)

    async def aclose(self) -> None:
        await self._store.aclose()


def tree_of(files: Iterable[tuple[str, HostedFile]]) -> NameTree:
    tree = NameTree()
    for name, file in files:
        tree.add(name, file.id)
    return tree


@contextmanager
def as_refusal(action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cls = RemoteNotFoundError if error.errno == errno.ENOENT else ServerRefusalError
        raise cls(f"{action}: {error.strerror}") from None


def _entry(last: str, file: HostedFile) -> DirEntry:
    return DirEntry(last, EntryType.FILE, file.size, file.time)


def _folder(last: str) -> DirEntry:
    return DirEntry(last, EntryType.FOLDER, None, None)
