"""The one way into a destination: reserve memory, recognise a repeat, decode, validate, submit."""

import asyncio
import secrets
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import xxhash

from .. import logs
from ..decoding.body import decode_body
from ..decoding.registry import decoder_for
from ..delivery.deliverer import Deliverer
from ..errors import BufferFullError, ClientError, RetryableError, SftpostError, ShuttingDownError
from ..formats.pipeline import OutputPipeline
from ..journal.entries import landed_ranges
from ..receipts import Outcome
from ..records.base import Batch, Rejects
from ..records.json.records import JsonRecords
from ..tasks import TaskSet
from .attempts import DeliveryAttempt
from .conversion import Conversion, Converter
from .failures import outcome_label
from .idempotency import Repeats, as_replay
from .memory_budget import Lease
from .naming import FileNamer
from .options import BatchOptions, DestinationOptions
from .ordering import AnyOrder
from .request import (
    BatchHeaders,
    BatchRequest,
    DisconnectedError,
    DisconnectWatcher,
    RequestBody,
    decompress_body,
    read_body,
)
from .validation import BatchValidator, ValidatedBatch
from .writer_pool import WriterPool

MAX_HELD_REQUESTS = 10_000

_FINGERPRINT_SEED = secrets.randbits(64)
"""For batches without a key. With one, all processes must get the same hash."""


@dataclass
class Ingest:
    """Takes batches from HTTP requests (`handle`) and from sources (`accept`) to the pool."""

    _options: DestinationOptions
    _output: OutputPipeline
    _namer: FileNamer
    _pool: WriterPool
    _deliverer: Deliverer
    _order: AnyOrder

    def __post_init__(self) -> None:
        options, output, budget = self._options, self._output, self._pool.budget
        self.held_requests = 0
        self.validator = BatchValidator(options, output, self._namer, self._deliverer)
        self.converter = Converter(options, output, self.validator, budget, self._order.offload)
        self._metrics = self._deliverer.health.metrics
        self._now = asyncio.get_running_loop().time
        self.repeats = Repeats(
            self._deliverer, lambda: self._pool.draining, by_content=not options.replaces
        )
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
        is_new = True
        self.held_requests += 1
        lease = self._pool.budget.lease()
        try:
            self._admit()
            headers = request.headers()
            decoder, _ = decoder_for(headers.content_type)
            options = self._batch_options(request, headers)
            body = await read_body(request, headers.length, lease, self.converter)
            with closing(DisconnectWatcher(request, self._watchers)) as client:
                limit = request.max_body_bytes
                for codec in headers.codecs if body.size else ():
                    body = await decompress_body(body, codec, limit, lease, self.converter)
                if lease.waited:
                    # A client that timed out during the wait has probably sent a retry, and both
                    # would land. It got no 200, so it still has the batch, and this one is dropped.
                    await client.catch_up()
                    if client.disconnected:
                        raise DisconnectedError
                wanted = self.repeats.new_delivery(request, headers.idempotency_key)
                fingerprint = _fingerprint(request, headers, body)
                if wanted.key is None:
                    attempt, is_new = self.repeats.without_key(wanted, fingerprint)
                else:
                    wanted.fingerprint, wanted.prefix = fingerprint, self._prefix(headers)
                    attempt, is_new = await self.repeats.with_key(wanted, client)
                client.on_disconnect = partial(self.repeats.on_disconnect, attempt, fingerprint)
                if client.disconnected:
                    client.on_disconnect()
                if is_new:
                    cheap, child = decoder.cheap_to_decode, decoder.uses_child
                    decode = partial(
                        self._decode, headers, attempt.delivery.prefix, cheap, body, limit
                    )
                    await self.accept(
                        Conversion(decode, body.size, options, cheap, child), lease, attempt
                    )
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

    async def accept(self, conversion: Conversion, lease: Lease, attempt: DeliveryAttempt) -> None:
        """Validates a whole batch and gives it to the pool. Any failure settles `attempt`."""
        self._unsettled_batches += 1
        attempt.response.when_settled(partial(self._on_settled, attempt))
        self._order.on_accept(attempt)
        try:
            if attempt.is_replay:
                attempt.settle(Outcome(rejected=await self._rejected(conversion, lease, attempt)))
                return
            self._order.fail_fast()
            batch = await self.converter.convert(conversion, lease)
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

    def _admit(self) -> None:
        if self._pool.draining:
            raise ShuttingDownError("sftpost is shutting down; retry")
        if self.held_requests > MAX_HELD_REQUESTS:
            raise BufferFullError(f"{MAX_HELD_REQUESTS} requests are waiting already; retry")

    def _batch_options(self, request: BatchRequest, headers: BatchHeaders) -> BatchOptions:
        """Also refuses a bad name or prefix, before the body is read."""
        hold = self._options.hold_secs
        if headers.wait is not None:  # leave time to land within the wait that the client prefers
            hold = min(hold, 0.75 * headers.wait - 2 * self._pool.landing_secs)
        tenant_prefix = request.token.prefix if request.token else ""
        options = BatchOptions(hold, tenant_prefix, headers.file_name)
        if headers.file_name is not None:
            self.validator.check_file_name(headers.file_name)
        if headers.prefix is not None:
            self.validator.check_prefix(headers.prefix, options, "X-Destination-Prefix")
        return options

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

    def _prefix(self, headers: BatchHeaders) -> str:
        """That of the records that carry none."""
        return self._namer.prefix(headers.record_type) if headers.prefix is None else headers.prefix

    def _decode(
        self, headers: BatchHeaders, prefix: str | None, cheap: bool, body: RequestBody, limit: int
    ) -> Batch:
        prefix = self._prefix(headers) if prefix is None else prefix
        rejects = Rejects(self._options.output.max_error_count)
        groups = decode_body(
            # A table can grow, and is read again if it must first reserve more memory.
            body.consume() if cheap else iter(body.chunks),
            headers.content_type,
            prefix,
            rejects,
            keep_originals=self._output.format.needs_originals,
            columns=self._options.output.columns,
            max_bytes=limit,
        )
        body.chunks.clear()
        return Batch(groups or {prefix: JsonRecords([])}, rejects, headers.record_type)

    def _submit(
        self, batch: ValidatedBatch, lease: Lease, options: BatchOptions, attempt: DeliveryAttempt
    ) -> None:
        if not batch.chunks:
            attempt.settle(Outcome(rejected=batch.rejected))
            return
        for prefix in batch.chunks:
            self._deliverer.fail_fast(prefix)
        self._pool.add(batch, lease, options, attempt)

    def _on_settled(self, attempt: DeliveryAttempt, outcome: Outcome) -> None:
        self._unsettled_batches -= 1
        if not self._unsettled_batches:
            self._order.on_idle()
        # The client will probably send these again.
        if (outcome.error or attempt.abandoned) and not attempt.claim:
            files = [*outcome.files, *outcome.unconfirmed]
            self._metrics.possible_duplicates.inc(sum(file.records for file in files))
        if outcome.rejected and not (outcome.error or attempt.is_replay):
            self._metrics.records_rejected.inc(len(outcome.rejected))


def _fingerprint(request: BatchRequest, headers: BatchHeaders, body: RequestBody) -> str:
    """A hash of the token, the body, and the headers that describe the batch."""
    place = headers.prefix, headers.record_type, headers.file_name
    description = ascii((request.token and request.token.name, headers.content_type, place))
    seed = 0 if headers.idempotency_key else _FINGERPRINT_SEED
    fingerprint = xxhash.xxh3_128(description.encode(), seed)
    for chunk in body.chunks:
        fingerprint.update(chunk)
    return fingerprint.hexdigest()
