"""A destination that takes records, and gathers them into files."""

import asyncio

from ..delivery.deliverer import Deliverer
from ..formats.pipeline import OutputPipeline
from ..receipts import BatchKey, Outcome, Receipt, Series
from ..records.base import Batch
from .destination import Destination
from .ingest import Ingest
from .naming import FileNamer
from .options import DestinationOptions
from .ordering import AnyOrder
from .request import BatchRequest
from .source_batches import BatchCheck
from .writer_pool import WriterPool


class RecordDestination(Destination):
    """Joins `Ingest`, `WriterPool` and `Deliverer`. To sources it is a `receipts.Sink`."""

    def __init__(self, options: DestinationOptions, deliverer: Deliverer, order: AnyOrder) -> None:
        super().__init__(deliverer, options.buffer_bytes)
        output = OutputPipeline(options.output)
        self._file_name_repeats = options.file_name_repeats
        self._encryptor = output.encryptor
        namer = FileNamer(options.prefix, options.output, output.extension)
        self._pool = WriterPool(options, output, namer, deliverer, order)
        self._ingest = Ingest(options, output, namer, self._pool, deliverer, order)
        self.budget = self._pool.budget
        self.needs_originals = output.format.needs_originals
        self.max_error_count = options.output.max_error_count
        self.default_prefix = namer.prefix
        self.is_queued = False
        self.validate = BatchCheck(options, self._ingest.validator, deliverer, order.offload)
        self.release_key = deliverer.journal.release_source_key

    @property
    def draining(self) -> bool:
        return self._pool.draining

    @property
    def held_requests(self) -> int:
        return self._ingest.held_requests

    @property
    def open_files(self) -> int:
        return self._pool.open_files

    @property
    def buffer_bytes(self) -> int:
        return self.budget.used

    async def ingest(self, request: BatchRequest) -> Outcome:
        return await self._ingest.handle(request)

    async def submit(
        self, batch: Batch, series: Series | None = None, key: BatchKey | None = None
    ) -> Receipt:
        return await self._ingest.from_source(batch, series, key)

    def flush(self) -> None:
        self._pool.flush()

    async def drain(self) -> None:
        self._pool.drain()
        while not self._ingest.is_idle:  # noqa: ASYNC110 - only at shutdown
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        await self._pool.stop()
        await self._deliverer.stop()
        await self._ingest.stop()
        if self._encryptor:
            await self._encryptor.close()
