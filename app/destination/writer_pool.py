"""The writer pool: gathers validated batches into files, encodes them, and has them delivered."""

import asyncio
import math
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from ..delivery.deliverer import Deliverer
from ..delivery.upload import DeliveryResult, FileStatus, MemoryBody, Upload
from ..errors import SftpostError, ShuttingDownError
from ..formats.base import LARGE_RECORD_BYTES, Chunk, FileBody
from ..formats.pipeline import OutputPipeline
from ..metrics import RotationReason
from ..receipts import Outcome, Receipt
from ..records.base import BLOCK_BYTES
from ..tasks import TaskSet
from .acks import AckTracker, BatchSlice, PendingBatch, TrackedFile, add_shares
from .attempts import DeliveryAttempt
from .encoding import NamingEncoder, with_sha256
from .failures import NOT_LANDED, for_client
from .memory_budget import Lease, MemoryBudget
from .naming import FileNamer
from .numbering import Numbering
from .options import BatchOptions, DestinationOptions
from .ordering import AnyOrder
from .rotation import OpenFile, OpenFiles, PartitionKey, deadline
from .validation import BATCH_OVERHEAD, CHUNK_OVERHEAD, FILE_OVERHEAD, ValidatedBatch

_ENCODE_STEP_BYTES = 8 * BLOCK_BYTES
"""The most to encode in one call. More would be in memory twice, and keep a shared thread busy."""


@dataclass
class WriterPool:
    """Owns a destination's open files, its memory budget, and the tasks that encode and upload."""

    _options: DestinationOptions
    _output: OutputPipeline
    _namer: FileNamer
    _deliverer: Deliverer
    _order: AnyOrder

    def __post_init__(self) -> None:
        options, output = self._options, self._output
        numbering = Numbering(options.output, self._namer, self._deliverer.journal)
        self._tools = self._namer, numbering, self._order
        new_encoder = partial(NamingEncoder, output, *self._tools)
        self._files = OpenFiles(
            output.format, new_encoder, self._max_uploading, self._start_encoding
        )
        free_memory = partial(self._files.finish_all, RotationReason.BUFFER)
        self.budget = MemoryBudget(options.buffer_bytes, options.buffer_timeout_secs, free_memory)
        self.draining = False
        self.landing_secs = 0.0  # a moving average of the time to encrypt and deliver a file
        self._loop = asyncio.get_running_loop()
        self._tasks = TaskSet()
        self._acks = AckTracker(lambda file: self._tasks.start(self._delete(file)))
        self._separates_types = output.format.tabular or options.separates_record_types
        self._encoding: set[OpenFile] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._stopped = False

    @property
    def open_files(self) -> int:
        return len(self._files)

    def overhead(self, batch: ValidatedBatch) -> int:
        """What to reserve beyond `batch.cost`: for its receipt, its files and large records."""
        wanted = FILE_OVERHEAD * len(batch.chunks) + BATCH_OVERHEAD + batch.rejects_size
        if batch.cost > LARGE_RECORD_BYTES:
            every = (chunk for chunks in batch.chunks.values() for chunk in chunks)
            wanted += sum(map(self._output.format.encoding_memory, every))
        return max(0, min(wanted, self.budget.max_for_estimates - batch.cost))

    def add(
        self, batch: ValidatedBatch, lease: Lease, options: BatchOptions, attempt: DeliveryAttempt
    ) -> None:
        """Takes over the batch and the bytes of `lease`, which cover its cost and overhead.

        If a folder failed recently, its records are uploaded first, and the rest only if they
        land. Otherwise each retry by the client would repeat the records of the other folders.
        """
        overhead = self.budget.transfer_to_files(lease) - batch.cost
        failing = [prefix for prefix in batch.chunks if self._deliverer.is_failing(prefix)]
        if failing or self._deliverer.health.has_permanent_error:
            options = replace(options, hold=0)  # the client should learn of the error at once
        if 0 < len(failing) < len(batch.chunks):
            probe, rest = batch.split(failing)
            receipt, probe_overhead = Receipt(), min(overhead, self.overhead(probe))
            receipt.when_settled(
                partial(self._add_rest, rest, overhead - probe_overhead, options, attempt)
            )
            pending = PendingBatch(receipt, attempt.delivery, probe.count)
            self._add(probe, probe_overhead, options, pending)
        else:
            pending = PendingBatch(attempt, attempt.delivery, batch.count, batch.rejected)
            self._add(batch, overhead, options, pending)
        if self.draining:
            self._files.finish_all(RotationReason.SHUTDOWN)

    def flush(self) -> None:
        self._files.finish_all(RotationReason.FLUSH)

    def drain(self) -> None:
        """Finishes every open file, and from now on each new one at once."""
        self.draining = True
        self._files.finish_all(RotationReason.SHUTDOWN)

    async def stop(self) -> None:
        """Fails whatever has not landed."""
        self._stopped = True
        self.budget.close(NOT_LANDED)
        self._files.finish_all(RotationReason.SHUTDOWN)
        await self._tasks.cancel_and_wait()
        if self._timer:
            self._timer.cancel()

    def _add_rest(
        self,
        rest: ValidatedBatch,
        overhead: int,
        options: BatchOptions,
        attempt: DeliveryAttempt,
        probe: Outcome,
    ) -> None:
        if probe.error:
            self.budget.release(rest.cost + overhead)
            attempt.settle(probe)
            return
        pending = PendingBatch(attempt, attempt.delivery, rest.count, rest.rejected)
        for file in probe.files:
            result = DeliveryResult(file.path, file.bytes, FileStatus.COMMITTED, None, file.sha256)
            pending.files.append((TrackedFile(result, result.status), file.records))
        self._add(rest, overhead, options, pending)

    def _add(
        self, batch: ValidatedBatch, overhead: int, options: BatchOptions, pending: PendingBatch
    ) -> None:
        due = deadline(self._loop.time(), options.hold, self._options.interval_secs)
        record_type = batch.record_type if self._separates_types else ""
        keys = [PartitionKey(prefix, record_type) for prefix in batch.chunks]
        if batch.make_empty:
            empty = self._own_file(keys[0], batch, options, pending)
            empty.slices.append((BatchSlice(pending, 0, batch.cost + overhead), due))
            self._files.finish(empty, RotationReason.BATCH)
            return
        format_ = self._output.for_name(options.file_name).format
        # Each slice carries a part of `overhead`, and releases it when its file has a result: the
        # receipt's goes to the batch's first slice, and a file's to that file's first slice.
        for_receipt = BATCH_OVERHEAD + batch.rejects_size
        # Partitions that have an open file come first, so that opening others does not close it.
        keys.sort(key=lambda key: key not in self._files)
        is_shared = self._options.rotation.shares_files
        if not self._deliverer.journal.journal.up:  # a file with keyed records cannot land now
            self._files.finish_keyed()
            is_shared &= pending.delivery.key is None
        for key in keys:
            own_file = None if is_shared else self._own_file(key, batch, options, pending)
            for index, chunk in enumerate(batch.chunks[key.prefix]):
                file = own_file or self._files.file_for(key, chunk)
                cost = chunk.size - format_.freed_by_encoding(chunk) + CHUNK_OVERHEAD
                extra, for_receipt = for_receipt + (0 if file.slices else FILE_OVERHEAD), 0
                extra += format_.encoding_memory(chunk) if cost > LARGE_RECORD_BYTES else 0
                extra = min(extra, overhead)
                overhead -= extra
                start = batch.starts[key.prefix][index] if batch.starts else 0
                file.add(BatchSlice(pending, chunk.count, cost + extra, start), chunk, due)
            if own_file:
                self._files.finish(own_file, RotationReason.BATCH)
                continue
            self._wake_at(self._files.due(file))
            if self._has_enough_to_encode(file):
                self._start_encoding(file)
        self.budget.release(overhead)  # it was reserved for files that were open already
        if self._stopped:
            self._files.finish_all(RotationReason.SHUTDOWN)
        elif self.budget.has_waiters:
            self._files.finish_all(RotationReason.BUFFER)

    def _own_file(
        self, key: PartitionKey, batch: ValidatedBatch, options: BatchOptions, pending: PendingBatch
    ) -> OpenFile:
        name, output = options.file_name, self._output.for_name(options.file_name)
        whole = pending.delivery if self._options.rotation.keep_whole else None
        return OpenFile(
            key, NamingEncoder(output, *self._tools, *key, name, whole, batch.make_empty)
        )

    def _max_uploading(self) -> int:
        """A file that waits for its next attempt holds no upload slot, so it is not counted."""
        return 2 * self._deliverer.parallel_files + self._deliverer.retrier.in_backoff

    def _wake_at(self, time: float) -> None:
        if time < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self._loop.call_at(time, self._finish_due), time

    def _finish_due(self) -> None:
        now = max(self._loop.time(), self._timer_due)
        self._timer_due = math.inf
        self._wake_at(self._files.finish_due(now))

    def _has_enough_to_encode(self, file: OpenFile) -> bool:
        """Encoding starts once the records take more memory than a compressor, or fill the file."""
        enough = max(BLOCK_BYTES, self._output.format.compressor_bytes)
        return file.unencoded_size > max(0, min(enough, file.encoder.free_bytes))

    def _start_encoding(self, file: OpenFile) -> None:
        if file not in self._encoding:
            self._encoding.add(file)
            self._tasks.start(self._encode(file))

    async def _encode(self, file: OpenFile) -> None:
        """The only task that uses this file's encoder."""
        step = math.inf if file.encoder.only_file_of else _ENCODE_STEP_BYTES
        try:
            finished = None
            while not finished and (file.finished or self._has_enough_to_encode(file)):
                chunks = file.take_unencoded(step)
                finished = None if file.unencoded else file.finished
                freed = self._freed_by_encoding(chunks)
                try:
                    encoded = await file.encoder.encode(chunks, last=bool(finished))
                finally:
                    self.budget.release(freed)
                for each in encoded:
                    reason = finished if finished and each is encoded[-1] else RotationReason.SIZE
                    self._start_upload(file.key, each, file.take_slices(each.records), reason)
            assert not (finished and file.slices), "the encoder lost records"
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 - receipts must settle
            if not file.finished:
                self._files.finish(file, RotationReason.SIZE)
            self.budget.release(self._freed_by_encoding(file.take_unencoded(math.inf)))
            slices = file.take_slices(sum(part.count for part, _ in file.slices))
            self._record(DeliveryResult("", 0, FileStatus.ABSENT, self._for_client(error)), slices)
        finally:
            self._encoding.discard(file)
            if file.finished:
                self._wake_at(self._files.upload_ended(file.key))

    def _freed_by_encoding(self, chunks: list[Chunk]) -> int:
        return sum(map(self._output.format.freed_by_encoding, chunks))

    def _start_upload(
        self, key: PartitionKey, body: FileBody, slices: list[BatchSlice], reason: RotationReason
    ) -> None:
        self._files.upload_started(key)
        self._tasks.start(self._upload(key, body, slices, reason))

    async def _upload(
        self, key: PartitionKey, body: FileBody, slices: list[BatchSlice], reason: RotationReason
    ) -> None:
        assert body.file
        intent = self._deliverer.journal.new_intent()
        add_shares(intent, slices)
        upload = Upload(body.file, MemoryBody([]), intent, body.records)
        started = self._loop.time()
        try:
            if self._stopped:
                raise ShuttingDownError(NOT_LANDED)
            if self._output.encryptor:
                plain, body = body, await self._output.encryptor.encrypt(body)
                plain.parts.clear()
                body = await self._order.offload(partial(with_sha256, body))
            upload.body = MemoryBody(body.parts, body.sha256)
            result = await self._order.deliver(upload, slices[0].batch.receipt)
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 - receipts must settle
            result = upload.result(self._for_client(error))
        if not result.error:
            self.landing_secs += (self._loop.time() - started - self.landing_secs) / 4
            self._deliverer.health.metrics.files_landed[reason].inc()
        body.parts.clear()
        self._record(result, slices)
        self._wake_at(self._files.upload_ended(key))

    async def _delete(self, file: TrackedFile) -> None:
        status = FileStatus.COMMITTED if self._stopped else FileStatus.UNKNOWN
        try:
            if not self._stopped:
                status = await self._deliverer.delete(file.result)
        finally:
            self._acks.record_deletion(file, status)

    def _record(self, result: DeliveryResult, slices: list[BatchSlice]) -> None:
        self.budget.release(sum(part.cost for part in slices))
        self._acks.record(result, slices)

    def _for_client(self, error: BaseException) -> SftpostError:
        return for_client(error, self._deliverer.health.destination)
