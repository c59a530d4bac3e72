"""What a partner can do with its account's files and folders. A refusal is an `OSError`."""

import errno
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from weakref import WeakSet

from . import names
from .index import HostedFile, IndexChange
from .store import MAX_ENTRIES, AccountStore
from .upload import BaseFile, UploadWriter

_TAKEN_STAT_SECS = 60
"""How long `stat` finds a file after the source has deleted or moved it."""
_TAKEN_SECS = 3600
"""How long such a file can be renamed, removed or given a time."""
_MAX_TAKEN = 10_000
_MAX_MOVED_ENTRIES = 10_000


def not_found() -> OSError:
    return FileNotFoundError(errno.ENOENT, "No such file or folder")


@dataclass(eq=False)
class FileHandle:
    """A file that a session has open."""

    file: HostedFile
    """Its name follows the partner's renames, but not the source's move to a `moveTo` folder."""


class AccountTree:
    """The account as its partner sees it, by the names of `names.py`."""

    def __init__(self, store: AccountStore) -> None:
        self.store = store
        self.fixed_folders: set[str] = set()
        """The folders that the source's settings name, which cannot be removed or renamed."""
        self.open_files: WeakSet[FileHandle] = WeakSet()
        self._taken: dict[str, tuple[HostedFile, float]] = {}

    def remember_taken(self, file: HostedFile) -> None:
        """The source has deleted or moved `file`, but its client may yet stat or rename it."""
        self._taken.pop(file.name, None)
        self._taken[file.name] = file, self.store.now()
        if len(self._taken) > _MAX_TAKEN:
            del self._taken[next(iter(self._taken))]

    def stat(self, name: str) -> HostedFile | None:
        """None for a folder."""
        if name in self.store.folders:
            return None
        if file := self.store.file_at(name):
            return self.current(file)
        return self._was_taken(name, _TAKEN_STAT_SECS)

    def current(self, file: HostedFile) -> HostedFile:
        """An open upload shows the size from which it could be resumed."""
        upload = self.store.open_uploads.get(file.id)
        return file._replace(size=upload.written) if upload else file

    def existing_file(self, name: str) -> HostedFile:
        if name in self.store.folders:
            raise IsADirectoryError(errno.EISDIR, "That is a folder")
        if not (file := self.store.file_at(name)):
            raise not_found()
        return file

    async def create(
        self, name: str, *, exclusive: bool = False, base: HostedFile | None = None
    ) -> UploadWriter:
        """Starts a new upload, with the content of `base`. A file of that name is hidden."""
        store = self.store
        if store.entry_count >= MAX_ENTRIES:
            await store.make_room()
        async with store.lock:
            self._check_target(name, may_replace=not exclusive)
            store.check_entry_count()
            opened = None
            if base and base.id in store.files:  # or else the source has just deleted it
                opened = await store.on_disk(self._open_base, base)
            try:
                if replaced := store.file_at(name):
                    await store.commit(store.hiding(replaced))
            except OSError:
                if opened:
                    os.close(opened.descriptor)
                raise
            file = store.new_file(name)
            store.apply(IndexChange(put=[file]))  # a crash may lose it until it is closed
            self._taken.pop(name, None)
            writer = UploadWriter(store, file, opened)
        if replaced:
            store.on_change()
        return writer

    async def resume(self, file: HostedFile) -> UploadWriter:
        """Its earlier session may be dead without the server knowing, so this one takes over."""
        store = self.store
        if earlier := store.open_uploads.get(file.id):
            await earlier.abandon()
        async with store.lock:
            current = store.files.get(file.id)
            if not current or current.complete or file.id in store.open_uploads:
                raise OSError(errno.EBUSY, "Another session has just changed the file")
            return UploadWriter(store, current)

    async def set_time(self, file: HostedFile, modified: int) -> None:
        store = self.store
        async with store.lock:
            current = store.files.get(file.id)
            if current and file.id in store.open_uploads:
                store.apply(IndexChange(put=[current._replace(modified=modified)]))
            elif current and current.modified != modified:
                await store.commit(IndexChange(put=[current._replace(modified=modified)]))
            if (taken := self._taken.get(file.name)) and taken[0].id == file.id:
                self.remember_taken(taken[0]._replace(modified=modified))

    async def set_attributes(self, name: str, size: int | None, modified: int | None) -> None:
        if name in self.store.folders:
            return
        file = self.store.file_at(name) or self._was_taken(name, _TAKEN_SECS)
        if size is not None and (upload := self.store.open_uploads.get(file.id)):
            await upload.truncate(size)
        elif size not in (None, file.size):
            if file.complete:
                raise PermissionError(errno.EACCES, "A finished upload cannot be resized")
            writer = await self.resume(file)
            try:
                await writer.truncate(size or 0)
            finally:
                await writer.abandon()
        if modified is not None:
            await self.set_time(file, modified)

    async def remove(self, name: str) -> None:
        """A finished upload is read even so. Many clients remove a file only to replace it."""
        store = self.store
        async with store.lock:
            if name not in store.folders and not store.file_at(name):
                self._was_taken(name, _TAKEN_SECS)
                del self._taken[name]
                return
            file = self.existing_file(name)
            await store.commit(store.hiding(file))
            if upload := store.open_uploads.get(file.id):
                upload.fail("The file was removed before it was closed")
        store.on_change()

    async def rename(self, old: str, new: str, *, may_replace: bool) -> None:
        store = self.store
        async with store.lock:
            if old in store.folders:
                await self._commit_rename(self._moving_folder(old, new))
            elif file := store.file_at(old):
                if old != new:
                    self._check_target(new, may_replace=may_replace)
                    renamed = file._replace(name=new)
                    await self._commit_rename(store.hiding(store.file_at(new), renamed))
                    self._taken.pop(new, None)
            else:
                file = self._was_taken(old, _TAKEN_SECS)
                self._check_target(new, may_replace=True)
                del self._taken[old]
                self.remember_taken(file._replace(name=new))
        store.on_change()

    async def make_folder(self, name: str) -> None:
        async with self.store.lock:
            if name in self.store.folders:
                raise FileExistsError(errno.EEXIST, "The folder exists already")
            self._check_target(name, may_replace=False)
            self.store.check_entry_count()
            await self.store.commit(IndexChange(put_folders=[name]))

    async def remove_folder(self, name: str) -> None:
        async with self.store.lock:
            if name not in self.store.folders:
                raise not_found()
            self._check_movable(name)
            if self.store.folders[name]:
                raise OSError(errno.ENOTEMPTY, "The folder is not empty")
            await self.store.commit(IndexChange(drop_folders=[name]))

    async def _commit_rename(self, change: IndexChange) -> None:
        await self.store.commit(change)
        renamed = {file.id: file for file in change.put if file.hidden is None}
        for opened in self.open_files:
            opened.file = renamed.get(opened.file.id, opened.file)

    def _open_base(self, file: HostedFile) -> BaseFile:
        return BaseFile(file.id, file.size, os.open(self.store.index.path_of(file.id), os.O_RDONLY))

    def _was_taken(self, name: str, seconds: float) -> HostedFile:
        with suppress(KeyError):
            file, since = self._taken[name]
            if self.store.now() - since < seconds:
                return file
        raise not_found()

    def _check_target(self, name: str, *, may_replace: bool) -> None:
        names.check_new(name)
        if name in self.store.folders:
            raise IsADirectoryError(errno.EISDIR, "A folder has that name")
        if names.split(name)[0] not in self.store.folders:
            raise FileNotFoundError(errno.ENOENT, "No such folder")
        if not may_replace and self.store.file_at(name):
            raise FileExistsError(errno.EEXIST, "A file has that name")

    def _check_movable(self, folder: str) -> None:
        if not folder or any(names.below(folder, f) is not None for f in self.fixed_folders):
            raise PermissionError(errno.EACCES, "The server needs this folder")

    def _moving_folder(self, old: str, new: str) -> IndexChange:
        self._check_movable(old)
        self._check_target(new, may_replace=False)
        self.store.check_entry_count(adding=0)  # hidden files keep their folders' old names
        if names.below(old, new) is not None:
            raise OSError(errno.EINVAL, "A folder cannot be moved into itself")
        files, folders = [], []
        for count, (name, file_id) in enumerate(self._walk(old)):
            if count > _MAX_MOVED_ENTRIES:
                reason = f"A folder with over {_MAX_MOVED_ENTRIES:,} entries cannot be renamed"
                raise OSError(errno.EMLINK, reason)
            names.check_new(renamed := new + name[len(old) :])
            if file_id is None:
                folders.append(name)
            else:
                files.append(self.store.files[file_id]._replace(name=renamed))
        renamed_folders = [new + name[len(old) :] for name in folders]
        return IndexChange(put=files, put_folders=renamed_folders, drop_folders=folders)

    def _walk(self, folder: str) -> Iterator[tuple[str, int | None]]:
        yield folder, None
        for last, file_id in self.store.folders[folder].items():
            name = names.join(folder, last)
            yield from self._walk(name) if file_id is None else [(name, file_id)]
