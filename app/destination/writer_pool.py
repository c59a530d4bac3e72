"""The writer pool: owns the tasks that encode open files and land them."""

import asyncio
import math
from collections.abc import Coroutine
from dataclasses import replace
from functools import partial
from typing import Any

from .. import logs, paths
from ..config.destination import PoolSettings
from ..delivery.health import Health
from ..delivery.uploader import FileStatus, Upload, Uploader
from ..errors import RemoteError, RetryableError, SftpostError, ShuttingDownError, TooLargeError
from ..formats.base import LARGE_RECORD_BYTES, Chunk, FileBody
from ..formats.pipeline import OutputPipeline
from ..metrics import RotationReason
from ..receipts import Outcome, Receipt
from ..records.lines import BLOCK_BYTES
from ..threads import Offload
from .acks import AckTracker, BatchSlice, FileResult, PendingBatch
from .memory_budget import MemoryBudget
from .rotation import OpenFile, OpenFiles, PartitionKey, deadline
from .validation import BATCH_OVERHEAD, FILE_OVERHEAD, PIECE_OVERHEAD, BatchOptions, ValidatedBatch

_STEP_BYTES = 8 * BLOCK_BYTES
"""A backlog encoded in one go would be held twice, and keep a thread from other destinations."""


class WriterPool:
    def __init__(
        self,
        settings: PoolSettings,
        output: OutputPipeline,
        lander: Uploader,
        health: Health,
        offload: Offload,
    ) -> None:
        self.files = OpenFiles(output.format, self._turns, self._encode_soon)
        self.budget = MemoryBudget(
            settings.buffer_bytes,
            settings.stall_after_secs,
            partial(self.files.finish_all, RotationReason.BUFFER),
        )
        self.landing_secs = 0.0
        """How long landing has taken lately."""
        self._settings = settings
        self._output = output
        self._lander = lander
        self._health = health
        self._offload = offload
        self._loop = asyncio.get_running_loop()
        self._ledger = AckTracker(lambda entry: self._spawn(self._delete(entry)))
        self._keeps_types_apart = output.format.tabular or settings.keeps_record_type
        self._tasks: dict[asyncio.Task[None], None] = {}
        self._encoding: set[OpenFile] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._stopped = False

    def overhead(self, batch: ValidatedBatch) -> int:
        """What to reserve beyond the batch's cost: for its receipt, files and large records."""
        wanted = FILE_OVERHEAD * len(batch.pieces) + BATCH_OVERHEAD + batch.rejects_size
        if batch.cost > LARGE_RECORD_BYTES:
            every = (piece for pieces in batch.pieces.values() for piece in pieces)
            wanted += sum(map(self._output.format.encoding_memory, every))
        return max(0, min(wanted, self.budget.most_for_estimates - batch.cost))

    def add(
        self, batch: ValidatedBatch, overhead: int, wishes: BatchOptions, receipt: Receipt
    ) -> None:
        """Takes a batch whose cost and `overhead` the budget already holds."""
        doubted = [prefix for prefix in batch.pieces if self._health.doubts(prefix)]
        if doubted or self._health.needs_a_person:
            wishes = replace(wishes, hold=0)  # bad news should not wait for company
        if 0 < len(doubted) < len(batch.pieces):
            scouts, rest = batch.split(doubted)
            verdict = Receipt()
            first = min(overhead, self.overhead(scouts))
            verdict.when_settled(partial(self._add_after, rest, overhead - first, wishes, receipt))
            self._add(scouts, first, wishes, PendingBatch(verdict, scouts.count))
        else:
            self._add(batch, overhead, wishes, PendingBatch(receipt, batch.count, batch.rejected))

    async def stop(self) -> None:
        """Fails whatever has not landed."""
        self._stopped = True
        self.budget.close(_shutting_down())
        self.files.finish_all(RotationReason.SHUTDOWN)
        while self._tasks:
            await asyncio.sleep(0)  # a task cancelled before it starts would not clean up
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._timer:
            self._timer.cancel()

    def _add_after(
        self,
        rest: ValidatedBatch,
        overhead: int,
        wishes: BatchOptions,
        receipt: Receipt,
        first: Outcome,
    ) -> None:
        """Records for a folder in doubt go first, so that retries pile up no copies of the rest."""
        if first.error:
            self.budget.give_back(rest.cost + overhead)
            receipt.settle(first)
        else:
            account = PendingBatch(receipt, rest.count, rest.rejected)
            account.files = [
                (FileResult(f.path, f.bytes, FileStatus.COMMITTED), f.records) for f in first.files
            ]
            self._add(rest, overhead, wishes, account)

    def _add(
        self, batch: ValidatedBatch, overhead: int, wishes: BatchOptions, account: PendingBatch
    ) -> None:
        due = deadline(self._loop.time(), wishes.hold, self._settings.file_interval_secs)
        record_type = batch.record_type if self._keeps_types_apart else ""
        keys = [PartitionKey(prefix, record_type) for prefix in batch.pieces]
        if batch.empty_file:
            (key,) = keys
            parcel = Upload(f"{key.prefix}{wishes.file_name}", batch.empty_file, True, record_type)
            share = BatchSlice(account, 0, batch.cost + overhead)
            self._start_landing(parcel, [share], key, RotationReason.BATCH)
            return
        kind, for_receipt = self._output.format, BATCH_OVERHEAD + batch.rejects_size
        # Files that are open come first, so that opening others does not push them out.
        keys.sort(key=lambda key: key not in self.files)
        for key in keys:
            own = None
            if not self._settings.merges_batches:
                encoder = self._output.for_name(wishes.file_name).format.encoder()
                own = OpenFile(key, encoder, wishes.file_name)
            for piece in batch.pieces[key.prefix]:
                file = own or self.files.file_for(key, piece)
                cost = piece.size - kind.freed_by_encoding(piece) + PIECE_OVERHEAD
                extra, for_receipt = for_receipt + (0 if file.shares else FILE_OVERHEAD), 0
                extra += kind.encoding_memory(piece) if cost > LARGE_RECORD_BYTES else 0
                extra = min(extra, overhead)
                overhead -= extra
                file.add(account, piece, cost + extra, due)
            if own:
                self.files.finish(own, RotationReason.BATCH)
                continue
            self._wake_at(self.files.due(file))
            if self._worth_encoding(file):
                self._encode_soon(file)
        self.budget.give_back(overhead)  # reserved for files that were open already
        if self._stopped:
            self.files.finish_all(RotationReason.SHUTDOWN)
        elif self.budget.is_short:
            self.files.finish_all(RotationReason.BUFFER)

    def _turns(self) -> int:
        """A file that pauses before a retry takes no upload slot, and must hold up no other."""
        return 2 * self._settings.parallel_files + self._health.retrying

    def _wake_at(self, time: float) -> None:
        if time < self._timer_due:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self._loop.call_at(time, self._finish_due), time

    def _finish_due(self) -> None:
        now = max(self._loop.time(), self._timer_due)
        self._timer_due = math.inf
        self._wake_at(self.files.finish_due(now))

    def _worth_encoding(self, file: OpenFile) -> bool:
        """An open file gets no compressor that is larger than the records that it has gathered."""
        enough = max(BLOCK_BYTES, self._output.format.compressor_bytes)
        return file.unencoded_size > max(0, min(enough, file.encoder.room))

    def _encode_soon(self, file: OpenFile) -> None:
        if file not in self._encoding:
            self._encoding.add(file)
            self._spawn(self._encode(file))

    async def _encode(self, file: OpenFile) -> None:
        """The only task that touches this file's encoder."""
        step = math.inf if self._settings.file_per_batch else _STEP_BYTES
        try:
            finished = None
            while not finished and (file.finished or self._worth_encoding(file)):
                pieces = file.take_unencoded(step)
                finished = None if file.unencoded else file.finished
                work = partial(self._make_parcels, file, pieces, last=bool(finished))
                freed = self._freed_by_encoding(pieces)
                try:
                    parcels = await self._offload(work)
                finally:
                    self.budget.give_back(freed)
                for parcel in parcels:
                    reason = finished if finished and parcel is parcels[-1] else RotationReason.SIZE
                    self._start_landing(parcel, file.cut(parcel.content.records), file.key, reason)
            assert not (finished and file.shares), "the encoder lost records"
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 - callers await an answer
            if not file.finished:
                self.files.finish(file, RotationReason.SIZE)
            self.budget.give_back(self._freed_by_encoding(file.take_unencoded(math.inf)))
            shares = file.cut(sum(share.count for share, _ in file.shares))
            self._record(FileResult("", 0, FileStatus.ABSENT), shares, self._explain(error))
        finally:
            self._encoding.discard(file)
            if file.finished:
                self._wake_at(self.files.ended_landing(file.key))

    def _freed_by_encoding(self, pieces: list[Chunk]) -> int:
        return sum(map(self._output.format.freed_by_encoding, pieces))

    def _make_parcels(self, file: OpenFile, pieces: list[Chunk], *, last: bool) -> list[Upload]:
        contents: list[FileBody] = file.encoder.write(pieces)
        pieces.clear()
        if last:
            contents += file.encoder.finish()
        if len(contents) > 1 and self._settings.file_per_batch:
            raise TooLargeError("with filePerBatch, the batch must fit in one maxObjectBytes")
        parcels = []
        for content in contents:
            path = file.key.prefix + (file.name or paths.random_id() + self._output.extension)
            wrapped = self._output.for_name(file.name).wrap(content, path.rpartition("/")[2])
            parcels.append(Upload(path, wrapped, file.name is not None, file.key.record_type))
        return parcels

    def _start_landing(
        self, parcel: Upload, shares: list[BatchSlice], key: PartitionKey, reason: RotationReason
    ) -> None:
        parcel.series = shares[0].account.receipt.series
        self.files.started_landing(key)
        self._spawn(self._land(parcel, shares, key, reason))

    async def _land(
        self, parcel: Upload, shares: list[BatchSlice], key: PartitionKey, reason: RotationReason
    ) -> None:
        size, started, failure = parcel.content.size, self._loop.time(), None
        try:
            if self._stopped:
                raise _shutting_down()
            if self._output.encryptor:
                plain = parcel.content
                parcel.content = await self._output.encryptor.encrypt(plain)
                plain.chunks.clear()
                size = parcel.content.size
            await self._lander.land(parcel)
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 - callers await an answer
            failure = self._explain(error)
            if isinstance(failure, RemoteError):
                failure.path = parcel.path
        else:
            self.landing_secs += (self._loop.time() - started - self.landing_secs) / 4
            self._health.landed()
            metrics = self._health.metrics
            metrics.files_landed[reason].inc()
            metrics.records_landed.inc(parcel.content.records)
            metrics.bytes_landed.inc(size)
            metrics.file_bytes.observe(size)
        parcel.content.chunks.clear()
        self._record(FileResult(parcel.path, size, parcel.fate), shares, failure)
        self._wake_at(self.files.ended_landing(key))

    async def _delete(self, entry: FileResult) -> None:
        gone = None
        try:
            gone = not self._stopped and await self._lander.delete(entry.path)
        finally:
            self._ledger.deleted(entry, gone=gone)

    def _record(
        self, entry: FileResult, shares: list[BatchSlice], failure: SftpostError | None
    ) -> None:
        self.budget.give_back(sum(share.cost for share in shares))
        self._ledger.record(entry, shares, failure)

    def _explain(self, error: BaseException) -> SftpostError:
        if isinstance(error, asyncio.CancelledError):
            return _shutting_down()
        if isinstance(error, RemoteError):
            return error.copy()
        if isinstance(error, SftpostError):
            return error.with_traceback(None)
        logs.bug("could not write a file", error, destination=self._settings.id)
        return RetryableError("sftpost could not write the file; its log has the details")

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)


def _shutting_down() -> ShuttingDownError:
    return ShuttingDownError("sftpost is shutting down, and the batch had not landed; retry")
