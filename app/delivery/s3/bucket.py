"""A destination's folder in a bucket, and the unfinished multipart uploads in it."""

import hashlib
import posixpath
import re
from contextlib import suppress
from typing import Literal

from ...remote.filesystem import DirEntry
from ...remote.refusals import RemoteNotFoundError, RemotePermissionError, RemoteUnsupportedError
from ...remote.s3.session import S3Session, key_of
from ...remote.upload_session import UploadSession
from ...templates import FileInfo
from ..server.directory import RemoteDirectory
from ..server.orphans import MAX_TRACKED, Orphans

UNUSED_PART = b"sftpost will not complete this upload.\n"
_MARK = re.compile(r"(?:^|/)\.sftpost-([0-9a-f]{16})$")


def mark_of(path: str) -> str:
    """The path of an empty upload that marks the upload at `path` as ours. It is never completed.

    A listing does not show who started an upload, and a sweep must leave other programs' alone.
    An extra part cannot be the mark, as Ceph refuses to complete an upload without all its parts.
    """
    return posixpath.join(posixpath.dirname(key_of(path)), f".sftpost-{_tag(path)}")


def _tag(path: str) -> str:
    """A digest of the upload's id, which can be long and hold any character."""
    return hashlib.sha256(path.removeprefix(key_of(path)).encode()).hexdigest()[:16]


def as_s3(session: UploadSession) -> S3Session:
    assert isinstance(session, S3Session)
    return session


class BucketDirectory(RemoteDirectory):
    """Gives `Recovery` its evidence from a bucket."""

    def remote(self, path: str) -> str:
        return posixpath.join(self.settings.directory, path)

    def withdrawn_path(self, temporary: str) -> str:
        return temporary

    async def withdraw(self, session: UploadSession, temporary: str) -> bool:
        """Overwrites the first part, so that a late request to complete the upload is refused.

        An abort would leave nothing to show a second call that the upload was never completed.
        """
        try:
            await as_s3(session).put_part(self.remote(temporary), 1, UNUSED_PART)
        except RemoteNotFoundError:
            return False
        return True

    async def holds(
        self, session: UploadSession, file: FileInfo, size: int, sha256: str, *, was_free: bool
    ) -> bool | None:
        """The object's metadata shows which upload wrote it, so nothing is read back."""
        if not (entry := await self.stat(session, file.path)):
            return None if entry is None else False
        return (entry.unique, entry.size) == (file.random, size)

    async def stat(self, session: UploadSession, path: str) -> DirEntry | Literal[False] | None:
        """Raises for any refusal but a lack of permission, as others pass."""
        try:
            return await session.find(self.remote(path)) or False
        except RemotePermissionError:
            return None

    async def raise_if_missing(self, session: UploadSession) -> None:
        """A folder in a bucket is only the start of its keys."""


class UnfinishedUploads(Orphans):
    """The orphans of a bucket. An upload of one part has no mark, as the journal has its id."""

    async def sweep(self, session: UploadSession) -> None:
        try:
            abandoned, unneeded_marks = await self._list_abandoned(as_s3(session))
        except (RemotePermissionError, RemoteUnsupportedError):
            self._health.sweep = "off: the store forbids listing"
            return
        spared = {*await self._journal.open_temporary_files()} if abandoned else set()
        old = [path for path in abandoned if not (path in spared or path in self.in_use)]
        removes = self._directory.settings.orphans == "remove"
        for path in old:
            self.track(path, certain=True, remove=removes)
        await self._end_sweep(session, old)
        if removes:
            for mark in unneeded_marks + [abandoned[p] for p in old if p not in self._to_remove]:
                await self._directory.try_remove(session, mark)

    async def _list_abandoned(self, session: S3Session) -> tuple[dict[str, str], list[str]]:
        """Our uploads with no new part for `orphan_age` and their marks; marks with no upload."""
        root, limit = self._directory.remote(""), self._directory.settings.orphan_age
        marks: dict[str, str] = {}
        async for path, age in session.unfinished_uploads(root):
            if age > limit and (match := _MARK.search(key_of(path))):
                marks[match[1]] = path.removeprefix(root)
            if len(marks) == MAX_TRACKED:
                break
        abandoned: dict[str, str] = {}
        if marks:
            async for path, _ in session.unfinished_uploads(root):
                if mark := marks.pop(_tag(path), None):
                    with suppress(RemoteNotFoundError):
                        if all([age > limit async for age in session.part_ages(path)]):
                            abandoned[path.removeprefix(root)] = mark
        return abandoned, [*marks.values()]
