"""Uploads one file to a bucket, with the invariants of `AtomicUpload`.

A multipart upload is the temporary file, and completing it is the rename. A small file takes one
PUT instead, unless it has keys or replaces another: a PUT that is late cannot be stopped, and one
that got no response leaves no evidence that it failed.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ...errors import RemoteError, ServerRefusalError, SftpostError
from ...remote.refusals import RemoteExistsError, RemoteNotFoundError, RemotePermissionError
from ...remote.s3.failures import NotSentError, StartAgainError
from ...remote.s3.session import S3Session, upload_path
from ...remote.upload_session import UploadSession, in_blocks
from ...units import MIB
from ..server.atomic_upload import AtomicUpload, Phase, TemporaryFile, UnconfirmedError
from ..server.direct_upload import name_taken
from ..upload import FileStatus
from .bucket import as_s3, mark_of
from .parts import PART_BYTES, Parts, TooManyPartsError, part_size

_MAX_CONTROL_BYTES = MIB


@dataclass(kw_only=True)
class ObjectUpload(AtomicUpload):
    """The state of one file across its attempts."""

    part_slots: asyncio.Semaphore

    def __post_init__(self) -> None:
        super().__post_init__()
        self._key = self._directory.remote(self.upload.path)
        self._parts: Parts | None = None
        self._mark: str | None = None
        """The path of the upload from `mark_of`."""
        self._old_control: bytes | None = None
        """The content of the control file that was deleted to make way."""
        self._control_is_gone = False

    async def write_early(self, session: UploadSession) -> None:
        body = self.upload.body
        while body.is_arriving and body.size < PART_BYTES:
            await body.wait_for_more()
        if body.is_arriving:
            await self._check_names_are_free(session)
            with suppress(TooManyPartsError):  # `attempt` knows the size
                await self._write_parts(as_s3(session))

    async def attempt(self, session: UploadSession) -> None:
        while not await self._upload_and_rename(session):
            self._temporary, self._resending = None, True
        self._mark_landed(may_delete=not self._resending)
        await self._remove_mark(session)

    async def clean_up(self, session: UploadSession | None) -> None:
        old, path = self._old_control, self._control_path
        if session and path and old is not None and self.upload.status is FileStatus.ABSENT:
            with suppress(SftpostError):
                await self.upload.intent.confirm()  # the name is still this file's to replace
                await as_s3(session).put(self._directory.remote(path), old, "", replace=False)
        await super().clean_up(session)
        await self._remove_mark(session)

    async def _upload_and_rename(self, session: UploadSession) -> bool:
        s3, upload = as_s3(session), self.upload
        is_in_doubt = upload.status is FileStatus.UNKNOWN
        if is_in_doubt and await self._is_in_place(session, temporary_is_gone=True):
            return True
        if is_in_doubt and not self._temporary:
            await self._resend_data_file_if_gone(session)
        await self._check_names_are_free(session)
        if not (self._temporary and self._temporary.phase in (Phase.CLOSED, Phase.RENAMING)):
            if (whole := await self._write_parts(s3)) is not None:
                return await self._put(s3, whole)
            if upload.body.size >= PART_BYTES:  # for a store that ignores If-None-Match
                await self._check_names_are_free(session)
        return await self._complete(s3)

    async def _raise_if_taken(self, session: UploadSession, path: str) -> None:
        """A request of ours that got no response may have taken the name just now."""
        if path != self.upload.path or self.upload.status is FileStatus.ABSENT:
            await super()._raise_if_taken(session, path)
        elif not self.replaces:
            entry = await self._directory.stat(session, path)
            if entry and entry.unique != self.upload.file.random:
                raise name_taken(path)

    async def _write_parts(self, session: S3Session) -> bytes | None:
        """Returns the file's bytes instead, if one PUT is to land it."""
        upload, parts = self.upload, self._parts if self._temporary else None
        size = parts.size if parts else part_size(upload.body.size)
        blocks = in_blocks(upload.body.read(), size)
        first = [await anext(blocks, b"")]
        is_small = len(first[0]) < size
        needs_evidence = (
            upload.intent.is_keyed or self._directory.settings.if_unconfirmed != "resend"
        )
        if is_small and not (parts or needs_evidence or self.replaces):
            return first[0]
        self._parts = parts = parts or await self._start(session, size)
        file = self._temporary
        assert file
        # A sweep counts an upload's age from its last part, so none aborts it before this time.
        file.sweepable_at = self._now() + self._directory.settings.orphan_age
        try:
            if is_small:
                upload.intent.entry.intent.may_assume = False
                await upload.record_intent(file.path)  # so that settling aborts it after a crash
                await parts.send_only(session, first[0])
            else:
                await self._add_mark(session, file.path)
                await parts.send(session, _chained(first, blocks))
        except TooManyPartsError:
            await self._remove_temporary_file(session)
            raise
        except RemoteNotFoundError as error:
            raise self._start_again(error) from None
        file.phase = Phase.CLOSED
        upload.resends += self._resending
        return None

    async def _start(self, session: S3Session, size: int) -> Parts:
        await self._remove_mark(session)
        upload_id = await session.start_upload(self._key, self.upload.file.random)
        path = upload_path(self.upload.path, upload_id)
        self.opened, self._temporary = True, TemporaryFile(path, session, Phase.WRITING)
        self._orphans.in_use[path] = self._temporary
        return Parts(self._directory.remote(path), size, self.part_slots)

    async def _add_mark(self, session: S3Session, path: str) -> None:
        """The file lands without it if the store refuses its key for good."""
        if not self._mark:
            mark = mark_of(path)
            try:
                upload_id = await session.start_upload(self._directory.remote(mark), "mark")
                self._mark = upload_path(mark, upload_id)
            except ServerRefusalError as error:
                if not error.permanent:
                    raise

    async def _remove_mark(self, session: UploadSession | None) -> None:
        """If this fails, a sweep removes it."""
        mark, self._mark = self._mark, None
        if session and mark:
            await self._directory.try_remove(session, mark)

    def _start_again(self, error: RemoteError) -> RemoteError:
        self._temporary = None
        return ServerRefusalError(f"{error}: something aborted the multipart upload")

    async def _put(self, session: S3Session, data: bytes) -> bool:
        upload = self.upload
        if upload.status is FileStatus.UNKNOWN:  # the partner may have collected the first copy
            upload.resends, upload.intent.entry.decided = 1, "resend"
            self._resending = True
        await upload.record_intent(upload.path)
        put = partial(session.put, self._key, data, upload.file.random, replace=False)
        return await self._land(session, put)

    async def _complete(self, session: S3Session) -> bool:
        upload, file, parts = self.upload, self._temporary, self._parts
        assert file
        assert parts
        upload.intent.entry.intent.may_assume = True
        await upload.record_intent(file.path)
        if self.replaces and self._control_path and not self._control_is_gone:
            await self._remove_old_control_file(session, self._control_path)
        is_repeat, file.phase = file.phase is Phase.RENAMING, Phase.RENAMING
        complete = partial(session.complete, parts.path, parts.all, replace=self.replaces)
        try:
            return await self._land(session, complete)
        except (ServerRefusalError, NotSentError) as error:
            if isinstance(error, RemoteNotFoundError) and is_repeat:
                if await self._is_in_place(session, temporary_is_gone=True):
                    return True
                return await self._decide_without_evidence(session, file, may_assume=True)
            if not is_repeat:
                upload.intent.entry.intent.may_assume = False
                file.phase = Phase.CLOSED
            if isinstance(error, RemoteNotFoundError):
                raise self._start_again(error) from None
            if isinstance(error, StartAgainError) and not is_repeat:
                await upload.record_intent(None)
                await self._remove_temporary_file(session)
            raise

    async def _land(self, session: S3Session, request: Callable[[], Awaitable[None]]) -> bool:
        upload = self.upload
        before, upload.status = upload.status, FileStatus.UNKNOWN
        try:
            await request()
        except (ServerRefusalError, NotSentError) as error:
            upload.status = before
            if not isinstance(error, RemoteExistsError):
                raise
            if before is FileStatus.ABSENT:
                raise name_taken(upload.path) from None
            await self._raise_unless_ours(session)
        return True

    async def _raise_unless_ours(self, session: S3Session) -> None:
        """The key is taken, and an earlier request of ours got no response."""
        upload = self.upload
        entry = await self._directory.stat(session, upload.path)
        if entry and entry.unique != upload.file.random:
            raise name_taken(upload.path)
        if not (entry or upload.name_is_random):
            reason = "the connection broke, and the store now refuses the name as taken"
            raise UnconfirmedError(self._directory, upload.path, reason)
        upload.resends = 0  # the first copy is still there
        if not upload.intent.is_control:
            upload.intent.entry.decided = None
        await self._remove_temporary_file(session)

    async def _remove_old_control_file(self, session: UploadSession, path: str) -> None:
        """So that it never describes the new data. `clean_up` writes it again if that fails."""
        key = self._directory.remote(path)
        with suppress(RemoteNotFoundError):
            with suppress(RemotePermissionError):
                self._old_control = await as_s3(session).get(key, _MAX_CONTROL_BYTES)
            await session.remove(key)
        self._control_is_gone = True


async def _chained(first: list[bytes], rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Empties `first`, so that its block is freed once it has been sent."""
    yield first.pop()
    async for block in rest:
        first.append(block)
        del block
        yield first.pop()
