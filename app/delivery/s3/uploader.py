"""Delivers files to a bucket, and checks one for `sftpost check`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing, suppress

from ... import paths
from ...config.destination import S3Destination
from ...errors import InvalidRecordError, RemoteError
from ...journal.destination import DestinationJournal
from ...remote.refusals import RemotePermissionError, RemoteUnsupportedError
from ...remote.s3.session import S3Connector, S3Session, upload_path
from ...remote.sftp.watchdog import CallObserver
from ...templates import FileInfo
from ..health import Health
from ..server.connect import threads_of
from ..server.control_file import control_file_of
from ..server.direct_upload import DirectUpload
from ..server.replacement import Replacement
from ..server.uploader import ServerUploader
from ..upload import FileStatus, Upload
from .bucket import UNUSED_PART, BucketDirectory, UnfinishedUploads
from .object_upload import ObjectUpload

_MAX_KEY_BYTES = 1024


class S3Uploader(ServerUploader):
    """The `Uploader` for S3."""

    directory_class = BucketDirectory
    orphans_class = UnfinishedUploads

    def __init__(
        self, settings: S3Destination, health: Health, journal: DestinationJournal
    ) -> None:
        self._connector = connector = S3Connector(settings, threads_of(settings))
        self._part_slots = asyncio.Semaphore(settings.in_flight)
        super().__init__(settings, health, journal, lambda _, observer: connector.open(observer))

    def check_file(self, file: FileInfo) -> None:
        super().check_file(file)
        control = self._settings.control_file
        for each in [file, control_file_of(control, file)] if control else [file]:
            if len(self._directory.remote(each.path).encode()) > _MAX_KEY_BYTES:
                raise InvalidRecordError(
                    f"the path is too long for a key of {_MAX_KEY_BYTES} bytes"
                )

    async def delete(self, path: str) -> FileStatus:
        """Deleting succeeds for an object that is gone too, but the partner may have that one."""
        if session := self._connection.current:
            with suppress(RemoteError):
                if await self._directory.exists(session, path):
                    return await super().delete(path)
        return FileStatus.COMMITTED

    async def maintain(self) -> None:
        with closing(self._connector):
            await super().maintain()

    def _transfer_for(
        self,
        replacement: Replacement | None,
        upload: Upload,
        control_path: str | None,
        data_resend: DirectUpload | None = None,
    ) -> DirectUpload:
        common = upload, self._directory, self._orphans, control_path, data_resend
        transfer = ObjectUpload(*common, part_slots=self._part_slots)
        transfer.replaces = replacement is not None
        return transfer


async def check_bucket(settings: S3Destination) -> str:
    """Starts an upload and aborts it, so that no object appears and no notification is sent."""
    name = settings.prefix_template.example() + paths.temporary_name("sftpost-check")
    key = BucketDirectory(settings).remote(name)
    with closing(S3Connector(settings, threads_of(settings))) as connector:
        session = await connector.open(CallObserver())
        path = upload_path(key, await session.start_upload(key, ""))
        steps = ["signed in", "started an upload", "wrote a part"]
        try:
            await session.put_part(path, 1, UNUSED_PART)
            notes = [note async for note in _missing_permissions(session, key, path)]
        finally:
            try:
                await session.remove(path)
            except RemoteError:
                steps[-1] += f"; it may not abort uploads, so it keeps that of {key}"
            else:
                steps.append("aborted it")
    return "; ".join([", ".join(steps), *notes])


async def _missing_permissions(session: S3Session, key: str, path: str) -> AsyncIterator[str]:
    try:
        await session.find(key)
    except RemotePermissionError:
        yield "without s3:GetObject and s3:ListBucket, a file whose response is lost may repeat"
    try:
        _ = [each async for each in session.unfinished_uploads(key)]
        _ = [each async for each in session.part_ages(path)]
    except (RemotePermissionError, RemoteUnsupportedError):
        yield "it may not list unfinished uploads, so a crash can leave some behind"
