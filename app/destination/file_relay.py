"""Lands a source's file without the spool. It is named, keyed and uploaded as a PUT's is."""

import asyncio
import posixpath
from contextlib import AsyncExitStack
from dataclasses import dataclass

from ..config.destination import ServerDestination
from ..delivery.deliverer import Deliverer
from ..delivery.spool import IN_MEMORY_BYTES
from ..delivery.upload import MemoryBody, UploadBody
from ..errors import SftpostError
from ..formats.whole_file import Output, WholeFileEncoder, WholeFileFormat
from ..journal.entries import Delivery
from ..receipts import FileContent, Outcome, RelayedFile
from ..templates import FileInfo
from ..threads import Offload
from .failures import for_client, outcome_label
from .file_request import RELAYED_FINGERPRINT, FileHeaders, check_file_size
from .file_transfer import FileLanding
from .idempotency import Repeats
from .relayed_body import RelayedBody
from .relayed_request import headers_of
from .whole_file_name import WholeFileNamer


@dataclass
class RelayIntake:
    """Claims a file's key before it reads the file, so one that has landed is not downloaded."""

    _settings: ServerDestination
    _format: WholeFileFormat
    _namer: WholeFileNamer
    _repeats: Repeats
    _deliverer: Deliverer
    _offload: Offload
    _disk: Offload

    def __post_init__(self) -> None:
        self._is_unchanged = self._format.compression == "none" and not self._format.encryptor
        self._metrics = self._deliverer.health.metrics
        self._stream_slots = asyncio.Semaphore(max(1, self._deliverer.parallel_files // 2))
        """Large files get half of the upload slots, so that a slow source cannot delay others."""

    def needs_spool(self, file: RelayedFile) -> bool:
        """Whether the whole file must be here before its upload, or be the same in each attempt.

        With `rename: false` the partner sees it from the first byte. A control file gives its
        digest, which would not fit a second copy that was encrypted or compressed anew.
        """
        settings = self._settings
        has_fixed_digest = bool(settings.control_file) and not self._is_unchanged
        return file.content.data is None and (not settings.rename or has_fixed_digest)

    async def deliver(self, file: RelayedFile) -> Outcome:
        is_new = True
        try:
            if file.content.data is None:
                async with self._stream_slots:
                    outcome, is_new = await self._claim_and_land(file)
            else:
                outcome, is_new = await self._claim_and_land(file)
        except SftpostError as error:
            outcome = Outcome(error.with_traceback(None))
        self._metrics.batches[outcome_label(outcome, is_new=is_new)].inc()
        return outcome

    async def _claim_and_land(self, file: RelayedFile) -> tuple[Outcome, bool]:
        """Returns the outcome, and whether this call wrote anything."""
        headers = headers_of(file)
        file.content.raise_if_failed()
        named = self._namer.name(headers, file.prefix)
        if "max_file_bytes" in self._settings.model_fields_set:  # the default guards the spool
            check_file_size(file.content.size, self._settings.max_file_bytes)
        own = self._deliverer.journal
        wanted = own.new_source_delivery(file.key)
        wanted.fingerprint = RELAYED_FINGERPRINT
        if file.is_new and own.journal.lease:
            attempt, is_new = self._repeats.with_new_key(wanted), True
        else:
            attempt, is_new = await self._repeats.with_key(wanted)
        if is_new and attempt.is_replay:
            attempt.settle(Outcome())
        elif is_new:
            try:
                attempt.accept(0)
                outcome = await self._land(file.content, headers, named, attempt.delivery)
            except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 - it must settle
                outcome = Outcome(for_client(error, self._settings.id))
            attempt.settle(outcome)
        response: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        attempt.response.when_settled(response.set_result)
        return await asyncio.shield(response), is_new and not attempt.is_replay

    async def _land(
        self, content: FileContent, headers: FileHeaders, file: FileInfo, delivery: Delivery
    ) -> Outcome:
        self._deliverer.fail_fast(file.prefix)
        if self._namer.needs_numbers(headers):
            file = await self._namer.number(headers, file, delivery)

        def new_encoder(output: Output) -> WholeFileEncoder:
            incoming, encryptor = posixpath.basename(headers.path), self._format.encryptor
            compressor = self._format.compressor(file, incoming, content.size)
            return WholeFileEncoder(None, self._offload, self._disk, compressor, encryptor, output)

        body: UploadBody
        async with AsyncExitStack() as stack:
            if content.data is not None and self._is_unchanged and content.size <= IN_MEMORY_BYTES:
                body = MemoryBody([content.data])
            else:
                body = RelayedBody(content, None if self._is_unchanged else new_encoder, self._disk)
                stack.push_async_callback(body.close)
                if content.data is not None:
                    body = MemoryBody([chunk async for chunk in body.read()], body.sha256)
            return await FileLanding(file, body, self._deliverer).land(delivery)
