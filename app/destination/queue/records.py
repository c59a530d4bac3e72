"""A destination that queues records."""

import asyncio
from contextlib import closing, suppress
from functools import partial

from ...errors import (
    ClientError,
    DeliveryCancelledError,
    InvalidRecordError,
    QueueFullError,
    RemoteError,
    TooLargeError,
)
from ...formats.pipeline import OutputPipeline
from ...journal.entries import Delivery
from ...journal.queue.rows import Kind, PartitionName
from ...journal.queue.storing import NewDelivery, Piece
from ...receipts import BatchKey, Outcome, Receipt, Series
from ...records.base import Batch
from ...units import KIB
from ..batch_reader import BatchReader, admit, batch_fingerprint
from ..conversion import Conversion
from ..encoding import NOT_ONE_FILE
from ..failures import NOT_STORED, for_client
from ..memory_budget import Lease, MemoryBudget
from ..numbering import Numbering
from ..options import BatchOptions, DestinationOptions
from ..request import BatchRequest, DisconnectWatcher, read_body
from ..source_batches import BatchCheck
from ..validation import ValidatedBatch
from .content import contents_of, empty_content, pack
from .destination import QueuedDestination, QueueParts
from .layouts import RecordLayout
from .naming import QueueNamer
from .runner import QueueRunner

_INLINE_BYTES = 32 * KIB
"""Packing this much takes less time than passing it to a thread."""


class QueuedRecords(QueuedDestination):
    """Checks each batch as any destination does, and stores the records that pass.

    To sources it is a `receipts.Sink`.
    """

    def __init__(
        self, options: DestinationOptions, parts: QueueParts, *, keeps_order: bool
    ) -> None:
        settings, deliverer = options.output, parts.deliverer
        self._output = output = OutputPipeline(settings)
        self._namer = namer = QueueNamer(
            options.prefix, settings, output.extension, is_scheduled=bool(parts.spec.schedule)
        )
        layout = RecordLayout(settings, output, namer, deliverer, parts.builder())
        numbering = Numbering(settings, namer, deliverer.journal)
        runner = QueueRunner(parts.spec, settings, layout, numbering, deliverer, keeps_order)
        super().__init__(parts, runner, options.buffer_bytes, output.encryptor)
        self.budget = MemoryBudget(options.buffer_bytes, options.buffer_timeout_secs, lambda: None)
        self._reader = BatchReader(options, output, namer, deliverer, self.budget, parts.offload)
        self._kind = Kind.BATCH if options.rotation.keep_whole else Kind.GATHERED
        self._file_name_repeats = options.file_name_repeats and self._kind is Kind.BATCH
        self._in_order = asyncio.Lock()
        self.needs_originals = output.format.needs_originals
        self.max_error_count = settings.max_error_count
        self.default_prefix = namer.prefix
        self.is_queued = True
        self.validate = BatchCheck(options, self._reader.validator, deliverer, parts.offload)
        self.release_key = deliverer.journal.release_source_key

    @property
    def buffer_bytes(self) -> int:
        return self.budget.used

    async def ingest(self, request: BatchRequest) -> Outcome:
        lease = self.budget.lease()
        try:
            return await self._respond(self._accept(request, lease))
        finally:
            lease.release()

    async def submit(
        self, batch: Batch, series: Series | None = None, key: BatchKey | None = None
    ) -> Receipt:
        """Batches are stored one after another, so that a source's records keep their order."""
        receipt, lease = Receipt(series), self.budget.lease()
        try:
            checked = await self._check(
                Conversion(lambda: batch, batch.size, BatchOptions(0)), lease
            )
        except BaseException as error:
            lease.release()
            if not isinstance(error, Exception):
                raise
            receipt.settle(Outcome(for_client(error, self._deliverer.health.destination)))
        else:
            self._held += 1
            self._tasks.start(self._store_in_order(*checked, lease, receipt, key))
        return receipt

    def flush(self) -> None:
        """Nothing waits to be stored."""

    async def stop(self) -> None:
        self.budget.close(NOT_STORED)
        await super().stop()
        await self._reader.converter.coalescer.wait()

    async def _accept(self, request: BatchRequest, lease: Lease) -> Outcome:
        admit(self._held, is_draining=self.draining)
        reader, headers = self._reader, request.headers()
        options = reader.batch_options(request, headers)
        body = await read_body(request, headers.length, lease, reader.converter)
        if headers.codecs or lease.waited:
            with closing(DisconnectWatcher(request, self._tasks)) as client:
                body = await reader.unpack(request, headers, body, lease, client)
        token = request.token.name if request.token else None
        wanted = self._own.new_delivery(token, request.id, headers.idempotency_key)
        if wanted.key:
            wanted.fingerprint = batch_fingerprint(request, headers, body)
        try:
            checked = await self._check(reader.conversion(request, headers, body, options), lease)
            return await self._store(wanted, *checked)
        except (ClientError, QueueFullError):
            # The first request with this key may have met other settings, or an emptier queue.
            if not (earlier := await self._intake.earlier(wanted)):
                raise
            return earlier

    async def _check(
        self, conversion: Conversion, lease: Lease
    ) -> tuple[list[Piece], list[ClientError]]:
        """Returns what is to be stored, and the records that are left out."""
        decoded: list[Batch] = []
        decode = conversion.decode

        def decode_and_keep() -> Batch:
            decoded[:] = [decode()]
            return decoded[0]

        conversion.decode = decode_and_keep
        validated = await self._reader.converter.convert(conversion, lease)
        for prefix in validated.chunks:
            with suppress(RemoteError):  # the queue is there for a server that fails
                self._deliverer.fail_fast(prefix)
        batch, options = decoded.pop(), conversion.options
        work = partial(self._pieces, batch, validated, options)
        is_small = batch.size <= _INLINE_BYTES and self._kind is Kind.GATHERED
        pieces = work() if is_small else await self._offload(work)
        await lease.resize(min(lease.size, sum(len(piece.data) for piece in pieces)))
        return pieces, validated.rejected

    def _pieces(
        self, batch: Batch, validated: ValidatedBatch, options: BatchOptions
    ) -> list[Piece]:
        rejected, pieces = {error.record or 0 for error in validated.rejected}, []
        for own_prefix, records in batch.groups.items():
            prefix, record_type = options.tenant_prefix + own_prefix, batch.record_type
            if validated.make_empty:
                contents = [empty_content(records)]
            elif prefix in validated.chunks:
                self._check_is_one_file(validated, prefix, options)
                contents = contents_of(records, rejected, originals=self.needs_originals)
            else:
                continue
            stored = self._namer.stored(prefix, options.tenant_prefix, record_type)
            partition = PartitionName(self._kind, stored, record_type, options.file_name)
            for content in contents:
                block, size = pack(content)
                pieces.append(Piece(partition, content.count, size, block))
        assert sum(piece.records for piece in pieces) == validated.count
        return pieces

    def _check_is_one_file(self, batch: ValidatedBatch, prefix: str, options: BatchOptions) -> None:
        """With `filePerBatch`, only encoding it shows whether it fits, and its totals do."""
        if self._kind is Kind.BATCH:
            name = options.file_name
            file = self._namer.new_file(prefix, batch.record_type, name)
            encoder = self._output.for_name(name).format.encoder(lambda: file, keep_whole=True)
            if len(encoder.write(batch.chunks[prefix]) + encoder.finish()) > 1:
                raise TooLargeError(NOT_ONE_FILE)

    async def _store(
        self, delivery: Delivery, pieces: list[Piece], rejected: list[ClientError]
    ) -> Outcome:
        delivery.records, delivery.rejected = sum(piece.records for piece in pieces), len(rejected)
        new = NewDelivery(delivery)
        try:
            await self._intake.add(new, pieces)
            outcome = await self._intake.store(new, rejected)
        finally:
            self._intake.discard(new)
        if rejected and not (outcome.error or outcome.replayed):
            self._metrics.records_rejected.inc(len(rejected))
        return outcome

    async def _store_once(
        self, key: BatchKey | None, pieces: list[Piece], rejected: list[ClientError]
    ) -> Outcome:
        if not key:
            return await self._store(self._own.new_delivery(None, None), pieces, rejected)
        wanted = self._own.new_source_delivery(key.text)
        outcome = None if key.is_new else await self._intake.earlier(wanted)
        if outcome and isinstance(outcome.error, InvalidRecordError):
            # Part of it landed before there was a queue, which can store only whole batches.
            wanted, outcome = self._own.new_source_delivery(key.text, "queued"), None
        outcome = outcome or await self._store(wanted, pieces, rejected)
        return Outcome() if isinstance(outcome.error, DeliveryCancelledError) else outcome

    async def _store_in_order(
        self,
        pieces: list[Piece],
        rejected: list[ClientError],
        lease: Lease,
        receipt: Receipt,
        key: BatchKey | None,
    ) -> None:
        series = receipt.series or Series()
        try:
            async with self._in_order:
                if series.not_queued:
                    raise series.not_queued
                outcome = await self._store_once(key, pieces, rejected)
                series.not_queued = outcome.error
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 - receipts must settle
            series.not_queued = for_client(error, self._deliverer.health.destination)
            outcome = Outcome(series.not_queued)
        lease.release()
        self._held -= 1
        receipt.settle(outcome)
