"""One whole file on its way to the server."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass

from ..delivery.deliverer import Deliverer
from ..delivery.spool import SpooledBody
from ..delivery.upload import DeliveryResult, FileStatus, Upload, UploadBody
from ..errors import GeneratedNameTakenError, NameTakenError
from ..formats.whole_file import WholeFileEncoder
from ..journal.entries import Delivery
from ..metrics import RotationReason
from ..receipts import Outcome
from ..tasks import TaskSet, cancel_and_wait
from ..templates import FileInfo
from .acks import share_of
from .failures import for_client

_NAME_TAKEN = NameTakenError, GeneratedNameTakenError


@dataclass(eq=False)
class FileLanding:
    """Uploads a body, and turns the result into the outcome of its delivery."""

    file: FileInfo
    body: UploadBody
    _deliverer: Deliverer

    def __post_init__(self) -> None:
        self._intent = self._deliverer.journal.new_intent()

    async def land(self, delivery: Delivery) -> Outcome:
        """Call it once the file has been accepted."""
        self._intent.add(delivery, [(0, 0)])
        result = await self._finish_upload()  # cancelling this cancels it; it returns a result
        status = result.status
        if result.error and status is FileStatus.LANDED:
            status = await self._roll_back(result)
        if not result.error:
            self._deliverer.health.metrics.files_landed[RotationReason.BATCH].inc()
        share = [share_of(result, 0)]
        has_landed = status in (FileStatus.LANDED, FileStatus.COMMITTED)
        unconfirmed = share if status is FileStatus.UNKNOWN else []
        return Outcome(result.error, share if has_landed else [], unconfirmed)

    async def _finish_upload(self) -> DeliveryResult:
        return await self._upload()

    async def _roll_back(self, result: DeliveryResult) -> FileStatus:
        """Deletes the file, because its control file has failed."""
        if (task := asyncio.current_task()) and task.cancelling():
            return FileStatus.COMMITTED
        try:
            return await self._deliverer.delete(result)
        except asyncio.CancelledError:  # by the shutdown; the receipt must still settle
            return FileStatus.UNKNOWN

    async def _upload(self) -> DeliveryResult:
        upload = Upload(self.file, self.body, self._intent)
        try:
            return await self._deliverer.deliver(upload)
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 - receipts must settle
            return upload.result(for_client(error, self._deliverer.health.destination))


@dataclass(eq=False)
class FileTransfer(FileLanding):
    """Receives a body into the spool and uploads it meanwhile. Only `land` lets it get its name."""

    body: SpooledBody
    encoder: WholeFileEncoder
    _tasks: TaskSet
    uploading: asyncio.Task[DeliveryResult] | None = None

    async def receive(self, blocks: AsyncIterator[tuple[list[bytes], bool]]) -> None:
        """Reads each block while the one before it is written."""
        writing = None
        try:
            async for block, last in blocks:
                if writing:
                    await writing
                if last:
                    await self.encoder.write(block, last=True)
                else:
                    writing = asyncio.create_task(self.encoder.write(block, last=False))
        finally:
            if writing:
                await cancel_and_wait([writing])

    def start_upload(self) -> None:
        self.uploading = self._tasks.start(self._upload())

    async def close(self) -> None:
        """Frees the copy. An upload that has not landed ends, and removes its temporary file."""
        await self.body.close()
        await self.encoder.close()
        if self.uploading:
            await asyncio.wait([self.uploading])

    async def _finish_upload(self) -> DeliveryResult:
        self.body.complete(self.encoder.stored_sha256)
        early = self.uploading
        if early and early.done() and isinstance(early.result().error, _NAME_TAKEN):
            early = None  # by the first request with this key, which has since been rolled back
        return await (early or self._upload())
