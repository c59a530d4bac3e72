"""A destination's folder in a bucket, and the unfinished multipart uploads in it."""

import posixpath
from contextlib import suppress
from typing import Literal

from ...remote.filesystem import DirEntry
from ...remote.refusals import RemoteNotFoundError, RemotePermissionError, RemoteUnsupportedError
from ...remote.s3.session import S3Session
from ...remote.upload_session import UploadSession
from ...templates import FileInfo
from ..server.directory import RemoteDirectory
from ..server.orphans import MAX_TRACKED, Orphans

MARK_PART = 10_000
MARK = b"This part marks an upload by sftpost, and is left out of the object.\n"
"""A listing does not show who started an upload, and a sweep must leave other programs' alone."""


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
            await as_s3(session).put_part(self.remote(temporary), 1, MARK)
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
            old = await self._list_abandoned(as_s3(session))
        except (RemotePermissionError, RemoteUnsupportedError):
            self._health.sweep = "off: the store forbids listing"
            return
        spared = {*await self._journal.open_temporary_files()} if old else set()
        old = [path for path in old if not (path in spared or path in self.in_use)]
        for path in old:
            self.track(path, certain=True, remove=self._directory.settings.orphans == "remove")
        await self._end_sweep(session, old)

    async def _list_abandoned(self, session: S3Session) -> list[str]:
        """Our uploads that have had no new part for `orphan_age`."""
        root, limit = self._directory.remote(""), self._directory.settings.orphan_age
        old: list[str] = []
        async for path, age in session.unfinished_uploads(root):
            if age > limit:
                old.append(path)
            if len(old) == MAX_TRACKED:
                break
        abandoned = []
        for path in old:
            with suppress(RemoteNotFoundError):
                parts = [part async for part in session.parts(path)]
                is_ours = any(part[:2] == (MARK_PART, len(MARK)) for part in parts)
                if is_ours and min(age for _, _, age in parts) > limit:
                    abandoned.append(path.removeprefix(root))
        return abandoned
