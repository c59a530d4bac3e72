"""A destination, as HTTP and sources see it."""

import asyncio
import math
from collections.abc import Callable
from functools import partial

from .. import logs, paths
from ..config.destination import PoolSettings
from ..delivery.health import Health
from ..delivery.uploader import Uploader
from ..errors import BufferFullError, RetryableError, SftpostError, ShuttingDownError
from ..formats.pipeline import OutputPipeline
from ..metrics import RotationReason
from ..receipts import Outcome, Receipt, Series
from ..records.base import Batch
from ..records.growth import UNRESERVED_BYTES, NeedsMemoryError
from ..threads import WORKERS, Offload
from .coalescer import BatchCoalescer
from .conversion import Conversion
from .idempotency import IdempotencyCache
from .memory_budget import Lease
from .validation import BatchOptions, BatchValidator, ValidatedBatch
from .writer_pool import WriterPool

# Below these sizes, preparing takes less than a millisecond, and a thread would only add to it.
_INLINE_BYTES_IF_LIGHT = 2**20
_INLINE_BYTES = 2**13
_LARGE_BYTES = 2**23
"""Larger batches are prepared one at a time, as each takes memory outside the buffer."""
# Building a table takes up to this many times a batch's size, of which so much may be uncounted.
_TABLE_GROWTH = 4
_UNCOUNTED_BYTES = 96 * 2**20
_UNRESERVED_GROWTH = 2
"""A batch may grow by this many times its size, within `_UNCOUNTED_BYTES`, before it reserves."""


class Destination:
    def __init__(
        self, settings: PoolSettings, lander: Uploader, health: Health, offload: Offload
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._output = OutputPipeline(settings)
        self._lander = lander
        self._pool = WriterPool(settings, self._output, lander, health, offload)
        self._unsettled = 0
        self._background: asyncio.Task[None] | None = None
        self._stopped = False
        self.settings = settings
        self.offload = offload
        self.turn = asyncio.Semaphore(2 * WORKERS)
        """Batches queue here, not for the shared threads, to hold up no other destination."""
        self._large_turn = asyncio.Lock()
        self.health = health
        self.metrics = health.metrics
        self.budget = self._pool.budget
        self.attempts = IdempotencyCache(self._loop.time)
        self.preparer = BatchValidator(
            self._output, lander.name_growth, file_per_batch=settings.file_per_batch
        )
        self._backlog = BatchCoalescer(self.preparer, self._output, offload, settings)
        self.needs_originals = self._output.format.needs_originals
        self.max_error_count = settings.max_error_count
        self.draining = False
        self.held_requests = 0
        self.metrics.held_requests.set_function(lambda: self.held_requests)
        self.metrics.open_files.set_function(lambda: self.open_files)
        self.metrics.buffer_bytes.set_function(lambda: self.budget.used)
        self.metrics.buffer_limit.set(settings.buffer_bytes)

    @property
    def open_files(self) -> int:
        return len(self._pool.files)

    def start(self) -> None:
        self._background = self._loop.create_task(self._lander.run())

    def default_prefix(self) -> str:
        return paths.fill_in_time(self.settings.prefix)

    def hold_for(self, wait: float | None) -> float:
        """The hold that leaves time to land within the `wait` that a caller prefers."""
        if wait is None:
            return self.settings.hold
        return min(self.settings.hold, 0.75 * wait - 2 * self._pool.landing_secs)

    def room_for(self, size: int) -> int:
        """How much of the buffer a batch of `size` bytes takes until it has been prepared."""
        growth = _TABLE_GROWTH * size - _UNCOUNTED_BYTES if self._output.format.tabular else 0
        return max(size, min(size + growth, self.budget.limit))

    def validate(self, batch: Batch) -> None:
        self.preparer.prepare(batch, BatchOptions(hold=0))

    async def submit(self, batch: Batch, series: Series | None = None) -> Receipt:
        receipt = Receipt(series)
        wishes = BatchOptions(hold=self.settings.file_interval_secs)
        await self.accept(lambda: batch, batch.size, self.budget.lease(), wishes, receipt)
        return receipt

    async def accept(
        self,
        decode: Callable[[], Batch],
        size: int,
        lease: Lease,
        wishes: BatchOptions,
        receipt: Receipt,
        *,
        light: bool = False,
    ) -> None:
        """Checks a batch whole, then hands it to the pool. Any failure settles the receipt.

        `light` says that `decode` costs little more than a pass over the `size` bytes. Any other
        `decode` is called again if it stopped for lack of memory.
        """
        self._unsettled += 1
        receipt.when_settled(partial(self._settled, receipt))

        def decoded() -> Batch:
            self._raise_if_stopped()  # a long queue must not outlast the time to answer
            return decode()

        try:
            self.health.raise_if_given_up()
            await lease.resize(self.room_for(size))
            if light and self._output.is_light and size <= _INLINE_BYTES_IF_LIGHT:
                batch = self.preparer.prepare(decoded(), wishes)  # it grows by 12 MiB at most
            else:
                work = Conversion(decoded, size, light, wishes, self.preparer, self.settings)
                batch = await self._prepare(work, lease)
            if not lease.try_resize(wanted := batch.cost + self._pool.overhead(batch)):
                outside = max(0, batch.cost + batch.rejects_size - lease.size)
                await lease.resize(max(lease.size, batch.cost), outside)
                await lease.resize(wanted, up_to=True)
            self._add(batch, lease, wishes, receipt)
        except SftpostError as error:
            receipt.settle(Outcome(error.with_traceback(None)))
        except Exception as error:  # noqa: BLE001 - callers await an answer
            logs.bug("could not prepare a batch", error, destination=self.settings.id)
            receipt.settle(Outcome(RetryableError("sftpost failed; its log has the details")))
        except asyncio.CancelledError:
            receipt.settle(Outcome(ShuttingDownError("the batch was cancelled; retry")))
            raise
        finally:
            lease.release()

    async def _prepare(self, work: Conversion, lease: Lease) -> ValidatedBatch:
        """If the batch grows past its lease, reserves more of the buffer and starts again."""
        size = work.size
        unreserved = UNRESERVED_BYTES + min(_UNRESERVED_GROWTH * size, _UNCOUNTED_BYTES)
        allowed: float = unreserved + lease.size - size
        first = True
        try:
            while True:
                try:
                    if first and size <= _INLINE_BYTES:
                        return work.run(allowed)
                    if first and work.light and self._backlog.takes(size):
                        return await self._backlog.prepare(work.decoded, size, work.wishes)
                    async with self._large_turn if size > _LARGE_BYTES else self.turn:
                        self._raise_if_stopped()
                        return await self.offload(partial(work.run, allowed))
                except NeedsMemoryError as error:
                    wanted = size + 2 * error.size  # doubling keeps the restarts few
                first = False
                most = max(lease.size, min(wanted, self.budget.most_for_estimates))
                await lease.resize(most, max(0, work.held - lease.size), up_to=True)
                # Only one batch at a time can have all the room that it could get. What that one
                # takes beyond its lease is bounded by the limits on columns, cells and names.
                allowed = unreserved + lease.size - size if lease.size >= wanted else math.inf
        finally:
            work.forget()

    def flush(self) -> None:
        self._pool.files.finish_all(RotationReason.FLUSH)

    async def drain(self) -> None:
        """Lands everything now, and returns when no batch is left. More may still be added."""
        self.draining = True
        self._pool.files.finish_all(RotationReason.SHUTDOWN)
        while self._unsettled or self.held_requests:  # noqa: ASYNC110 - only at shutdown
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        self._stopped = True
        await self._pool.stop()
        if self._background:
            self._background.cancel()
            await asyncio.wait([self._background])

    def _raise_if_stopped(self) -> None:
        if self._stopped:
            raise ShuttingDownError("sftpost is shutting down; retry")

    def _add(
        self, batch: ValidatedBatch, lease: Lease, wishes: BatchOptions, receipt: Receipt
    ) -> None:
        self._raise_if_stopped()
        if receipt.abandoned and lease.waited:  # its retries are likely to be waiting for room too
            raise BufferFullError("the caller hung up while the batch was waiting for room")
        if not batch.pieces:
            receipt.settle(Outcome(rejected=batch.rejected))
            return
        for prefix in batch.pieces:
            self._lander.raise_if_hopeless(prefix)
        overhead = lease.size - batch.cost
        self.budget.hand_over(lease)
        self._pool.add(batch, overhead, wishes, receipt)
        if self.draining:
            self._pool.files.finish_all(RotationReason.SHUTDOWN)

    def _settled(self, receipt: Receipt, outcome: Outcome) -> None:
        self._unsettled -= 1
        if not self._unsettled:
            self.health.given_up = None
        if outcome.error or receipt.abandoned:
            doubtful = [*outcome.files, *outcome.unconfirmed]
            self.metrics.possible_duplicates.inc(sum(file.records for file in doubtful))
        if outcome.rejected and not outcome.error:
            self.metrics.records_rejected.inc(len(outcome.rejected))
