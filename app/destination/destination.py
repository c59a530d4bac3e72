"""A destination, as the API, the sources and the runtime see it."""

import asyncio
from dataclasses import dataclass

from ..delivery.deliverer import Deliverer
from ..errors import Failure
from ..formats.pipeline import OutputPipeline
from ..receipts import Outcome, Receipt, Series
from ..records.base import Batch
from .conversion import Conversion
from .ingest import Ingest
from .naming import FileNamer
from .options import BatchOptions, DestinationOptions
from .ordering import AnyOrder
from .request import BatchRequest
from .writer_pool import WriterPool


@dataclass(frozen=True, slots=True)
class StatusSnapshot:
    """What `GET /v1/destinations/{id}` reports. Times are seconds since 1970."""

    id: str
    up: bool
    last_error: Failure | None
    last_landing: float | None
    open_files: int
    held_requests: int
    buffer_bytes: int
    buffer_limit_bytes: int
    orphaned_temp_files: int
    sweep: str


class Destination:
    """Joins `Ingest`, `WriterPool` and `Deliverer`. To sources it is a `receipts.Sink`."""

    def __init__(self, options: DestinationOptions, deliverer: Deliverer, order: AnyOrder) -> None:
        output = OutputPipeline(options.output)
        self._options = options
        self._encryptor = output.encryptor
        self._deliverer = deliverer
        namer = FileNamer(options.prefix, options.output, output.extension)
        self._pool = WriterPool(options, output, namer, deliverer, order)
        self._ingest = Ingest(options, output, namer, self._pool, deliverer, order)
        self.budget = self._pool.budget
        self.needs_originals = output.format.needs_originals
        self.max_error_count = options.output.max_error_count
        self.default_prefix = namer.prefix
        metrics = deliverer.health.metrics
        metrics.held_requests.set_function(lambda: self._ingest.held_requests)
        metrics.open_files.set_function(lambda: self._pool.open_files)
        metrics.buffer_bytes.set_function(lambda: self.budget.used)
        metrics.buffer_limit.set(options.buffer_bytes)

    @property
    def draining(self) -> bool:
        return self._pool.draining

    def status(self) -> StatusSnapshot:
        health = self._deliverer.health
        return StatusSnapshot(
            id=health.destination,
            up=health.up,
            last_error=health.last_error,
            last_landing=health.last_landing,
            open_files=self._pool.open_files,
            held_requests=self._ingest.held_requests,
            buffer_bytes=self.budget.used,
            buffer_limit_bytes=self.budget.limit,
            orphaned_temp_files=health.orphans,
            sweep=health.sweep,
        )

    async def ingest(self, request: BatchRequest) -> Outcome:
        """Returns once the request's batch has landed or failed, or raises `DisconnectedError`."""
        return await self._ingest.handle(request)

    def validate(self, batch: Batch) -> None:
        self._ingest.validator.validate(batch, BatchOptions(hold=0))

    async def submit(self, batch: Batch, series: Series | None = None) -> Receipt:
        receipt, options = Receipt(series), BatchOptions(hold=self._options.interval_secs)
        conversion = Conversion(lambda: batch, batch.size, options)
        await self._ingest.accept(conversion, self.budget.lease(), receipt)
        return receipt

    def flush(self) -> None:
        self._pool.flush()

    def start(self) -> None:
        self._deliverer.start()

    async def drain(self) -> None:
        """Refuses new requests, lands every batch at once, and returns when none is left."""
        self._pool.drain()
        while not self._ingest.is_idle:  # noqa: ASYNC110 - only at shutdown
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        """Fails the batches that have not landed, and awaits all of the destination's tasks."""
        await self._pool.stop()
        await self._deliverer.stop()
        await self._ingest.stop()
        if self._encryptor:
            await self._encryptor.close()
