"""The one way into a destination: reserve memory, recognise a repeat, decode, validate, submit."""

import asyncio
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from .. import logs
from ..delivery.deliverer import Deliverer
from ..errors import BufferFullError, ClientError, RetryableError, SftpostError, ShuttingDownError
from ..formats.pipeline import OutputPipeline
from ..journal.entries import landed_ranges
from ..receipts import BatchKey, Outcome, Receipt, Series
from ..records.base import Batch
from ..tasks import TaskSet
from .attempts import DeliveryAttempt
from .batch_reader import BatchReader, admit, batch_fingerprint
from .conversion import Conversion
from .failures import for_client, outcome_label
from .idempotency import Repeats, as_replay
from .memory_budget import Lease
from .naming import FileNamer
from .options import BatchOptions, DestinationOptions
from .ordering import AnyOrder
from .request import (
    BatchRequest,
    DisconnectWatcher,
    read_body,
)
from .source_batches import SourceClaims
from .validation import ValidatedBatch
from .writer_pool import WriterPool


@dataclass
class Ingest:
    """Takes batches from HTTP requests (`handle`) and sources (`from_source`) to the pool."""

    _options: DestinationOptions
    _output: OutputPipeline
    _namer: FileNamer
    _pool: WriterPool
    _deliverer: Deliverer
    _order: AnyOrder

    def __post_init__(self) -> None:
        options, pool = self._options, self._pool
        self.held_requests = 0
        self._reader = BatchReader(
            options, self._output, self._namer, self._deliverer, pool.budget, self._order.offload
        )
        self.validator, self.converter = self._reader.validator, self._reader.converter
        self._metrics = self._deliverer.health.metrics
        self._now = asyncio.get_running_loop().time
        self.repeats = Repeats(
            self._deliverer, lambda: self._pool.draining, by_content=not options.replaces
        )
        self._claims = SourceClaims(self.repeats, self._deliverer)
        self._watchers = TaskSet()
        self._unsettled_batches = 0

    @property
    def is_idle(self) -> bool:
        return not (self._unsettled_batches or self.held_requests)

    async def stop(self) -> None:
        await self._watchers.cancel_and_wait()
        await self.converter.coalescer.wait()

    async def handle(self, request: BatchRequest) -> Outcome:
        """Returns once the batch has landed or failed. A disconnect does not cancel the batch."""
        is_new, reader = True, self._reader
        self.held_requests += 1
        lease = self._pool.budget.lease()
        try:
            admit(self.held_requests, is_draining=self._pool.draining)
            headers = request.headers()
            options = reader.batch_options(request, headers, self._pool.landing_secs)
            body = await read_body(request, headers.length, lease, self.converter)
            with closing(DisconnectWatcher(request, self._watchers)) as client:
                body = await reader.unpack(request, headers, body, lease, client)
                wanted = self.repeats.new_delivery(request, headers.idempotency_key)
                fingerprint = batch_fingerprint(request, headers, body)
                if wanted.key is None:
                    attempt, is_new = self.repeats.without_key(wanted, fingerprint)
                else:
                    wanted.fingerprint, wanted.prefix = fingerprint, reader.prefix(headers)
                    attempt, is_new = await self.repeats.with_key(wanted, client)
                client.on_disconnect = partial(self.repeats.on_disconnect, attempt, fingerprint)
                if client.disconnected:
                    client.on_disconnect()
                if is_new:
                    prefix = attempt.delivery.prefix
                    conversion = reader.conversion(request, headers, body, options, prefix)
                    await self.accept(conversion, lease, attempt)
                    is_new = not attempt.is_replay
                body.chunks.clear()
                lease.release()
                started, earlier = self._now(), attempt.outcome
                outcome = await client.wait_for(attempt.response)
                if not (earlier and earlier.error):  # a batch that was refused was not held
                    self._metrics.hold_seconds.observe(self._now() - started)
                outcome = outcome if is_new else as_replay(outcome, attempt)
        except SftpostError as error:
            outcome = Outcome(error.with_traceback(None))
        finally:
            lease.release()
            self.held_requests -= 1
        self._metrics.batches[outcome_label(outcome, is_new=is_new)].inc()
        return outcome

    async def from_source(
        self, batch: Batch, series: Series | None, key: BatchKey | None
    ) -> Receipt:
        """If the batch fails before it is in the pool, the receipt has settled on return."""
        options, lease = BatchOptions(hold=self._options.interval_secs), self._pool.budget.lease()
        conversion = Conversion(lambda: batch, batch.size, options)
        self._unsettled_batches += 1  # so that it overtakes no batch that fails meanwhile
        try:
            self._order.fail_fast()
            validated = await self.converter.convert(conversion, lease)
            if key:
                attempt, validated = await self._claims.start(key, series, batch, validated)
            else:
                attempt = self.repeats.for_source(series)
            if attempt.is_replay:
                attempt.settle(Outcome(rejected=validated.rejected))
            elif not attempt.is_final:
                await self.accept(conversion, lease, attempt, validated)
        except Exception as error:  # noqa: BLE001 - every failure is in the receipt
            refused = Receipt(series)
            refused.settle(Outcome(for_client(error, self._deliverer.health.destination)))
            return refused
        finally:
            lease.release()
            self._count_settled()
        if attempt.outcome and attempt.outcome.error:  # else the next batch could overtake it
            settled = asyncio.Event()
            attempt.response.when_settled(lambda _: settled.set())
            await settled.wait()
        return attempt.response

    async def accept(
        self,
        conversion: Conversion,
        lease: Lease,
        attempt: DeliveryAttempt,
        validated: ValidatedBatch | None = None,
    ) -> None:
        """Validates a whole batch and gives it to the pool. Any failure settles `attempt`."""
        self._unsettled_batches += 1
        attempt.response.when_settled(partial(self._on_settled, attempt))
        self._order.on_accept(attempt)
        try:
            if attempt.is_replay:
                attempt.settle(Outcome(rejected=await self._rejected(conversion, lease, attempt)))
                return
            self._order.fail_fast()
            batch = validated or await self.converter.convert(conversion, lease)
            counts = batch.count, len(batch.rejected)
            if attempt.claim:
                batch = await self._not_landed(batch, conversion.options, attempt)
            if not lease.try_resize(wanted := batch.cost + self._pool.overhead(batch)):
                uncounted = max(0, batch.cost + batch.rejects_size - lease.size)
                await lease.resize(max(lease.size, batch.cost), uncounted)
                await lease.resize(wanted, up_to=True)
            self._pool.budget.raise_if_closed()
            if attempt.abandoned and lease.waited:  # the client's retries are probably waiting too
                raise BufferFullError("the caller hung up while the batch was waiting for room")
            attempt.accept(*counts)
            self._submit(batch, lease, conversion.options, attempt)
        except SftpostError as error:
            attempt.settle(Outcome(error.with_traceback(None)))
        except Exception as error:  # noqa: BLE001 - the client must get a response
            destination = self._deliverer.health.destination
            logs.bug("could not prepare a batch", error, destination=destination)
            attempt.settle(Outcome(RetryableError("sftpost failed; its log has the details")))
        except asyncio.CancelledError:
            attempt.settle(Outcome(ShuttingDownError("the batch was cancelled; retry")))
            raise
        finally:
            lease.release()

    async def _rejected(
        self, conversion: Conversion, lease: Lease, attempt: DeliveryAttempt
    ) -> list[ClientError]:
        """For a replay. The journal does not keep the reasons, as they may quote a record."""
        if not attempt.delivery.rejected:
            return []
        return (await self.converter.convert(conversion, lease)).rejected

    async def _not_landed(
        self, batch: ValidatedBatch, options: BatchOptions, attempt: DeliveryAttempt
    ) -> ValidatedBatch:
        landed = landed_ranges(attempt.earlier_files)
        work = partial(batch.without, landed, self._output.for_name(options.file_name).format)
        return await self._order.offload(work) if landed else work()

    def _submit(
        self, batch: ValidatedBatch, lease: Lease, options: BatchOptions, attempt: DeliveryAttempt
    ) -> None:
        if not batch.chunks:
            attempt.settle(Outcome(rejected=batch.rejected))
            return
        for prefix in batch.chunks:
            self._deliverer.fail_fast(prefix)
        self._pool.add(batch, lease, options, attempt)

    def _count_settled(self) -> None:
        self._unsettled_batches -= 1
        if not self._unsettled_batches:
            self._order.on_idle()

    def _on_settled(self, attempt: DeliveryAttempt, outcome: Outcome) -> None:
        self._count_settled()
        # The client will probably send these again.
        if (outcome.error or attempt.abandoned) and not attempt.claim:
            files = [*outcome.files, *outcome.unconfirmed]
            self._metrics.possible_duplicates.inc(sum(file.records for file in files))
        if outcome.rejected and not (outcome.error or attempt.is_replay):
            self._metrics.records_rejected.inc(len(outcome.rejected))
