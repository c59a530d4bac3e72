"""Chooses where a batch is decoded and validated, and reserves the memory that this takes."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..formats.pipeline import OutputPipeline
from ..records.base import Batch
from ..records.limits import UNRESERVED_BYTES, NeedsMemoryError, run_within
from ..threads import WORKERS, ChildWork, Offload
from ..units import KIB, MIB
from .coalescer import BatchCoalescer
from .memory_budget import Lease, MemoryBudget
from .options import BatchOptions, DestinationOptions
from .validation import BatchValidator, ValidatedBatch

# Up to these sizes a batch takes under a millisecond, so it is converted on the event loop.
_INLINE_BYTES = 8 * KIB
_INLINE_BYTES_IF_CHEAP = MIB
_LARGE_BYTES = 8 * MIB
"""Larger batches are converted one at a time, as each takes memory outside the buffer."""
_TABLE_GROWTH = 4
"""Building a table takes up to this many times the batch's size."""
_UNCOUNTED_BYTES = 96 * MIB
"""How much of that working memory is not counted against `bufferBytes`."""
_UNRESERVED_GROWTH = 2
"""A batch may grow by this many times its size, within `_UNCOUNTED_BYTES`, before it reserves."""


@dataclass(slots=True)
class Conversion:
    """A batch that has not been validated yet. It is run again if it stops for lack of memory."""

    decode: Callable[[], Batch]
    body_size: int
    options: BatchOptions
    cheap_to_decode: bool = False
    """Whether `decode` is one pass over the body, and so cannot run out of memory."""
    uses_child: bool = False
    """Whether `decode` waits for a child process."""
    batch: Batch | None = None


@dataclass
class Converter:
    """Turns bodies into `ValidatedBatch`es: on the event loop, in a thread, or several at once."""

    _options: DestinationOptions
    _output: OutputPipeline
    _validator: BatchValidator
    _budget: MemoryBudget
    offload: Offload

    def __post_init__(self) -> None:
        self.thread_slots = asyncio.Semaphore(2 * WORKERS)
        """Batches queue here and not for the shared threads, so they delay no other destination."""
        self.coalescer = BatchCoalescer(self._options, self._output, self._validator, self.offload)
        self._large_batch_lock = asyncio.Lock()

    def reservation_for(self, size: int) -> int:
        """How much of the buffer a body of `size` bytes needs until it has been converted."""
        growth = _TABLE_GROWTH * size - _UNCOUNTED_BYTES if self._output.format.tabular else 0
        return max(size, min(size + growth, self._budget.limit))

    async def convert(self, conversion: Conversion, lease: Lease) -> ValidatedBatch:
        await lease.resize(self.reservation_for(conversion.body_size))
        # A cheap batch of 1 MiB grows by 12 MiB at most, so its memory needs no checks.
        is_cheap = conversion.cheap_to_decode and self._output.is_cheap_to_prepare
        try:
            if is_cheap and conversion.body_size <= _INLINE_BYTES_IF_CHEAP:
                return self._validator.validate(self._decoded(conversion), conversion.options)
            return await self._convert_within_lease(conversion, lease)
        finally:
            conversion.batch = None  # from now on the buffer counts only the converted records

    def _decoded(self, conversion: Conversion) -> Batch:
        if conversion.batch is None:
            self._budget.raise_if_closed()  # a long queue must not delay the shutdown
            conversion.batch = conversion.decode()
        return conversion.batch

    async def _convert_within_lease(self, conversion: Conversion, lease: Lease) -> ValidatedBatch:
        """If the batch grows past its lease, reserves more of the buffer and starts again."""
        size = conversion.body_size
        unreserved = UNRESERVED_BYTES + min(_UNRESERVED_GROWTH * size, _UNCOUNTED_BYTES)
        allowed: float = unreserved + lease.size - size
        first = True
        while True:
            try:
                if first and size <= _INLINE_BYTES and not conversion.uses_child:
                    return self._run(conversion, allowed)
                if first and conversion.cheap_to_decode and self.coalescer.takes(size):
                    decode = partial(self._decoded, conversion)
                    return await self.coalescer.convert(decode, size, conversion.options)
                async with self._large_batch_lock if size > _LARGE_BYTES else self.thread_slots:
                    self._budget.raise_if_closed()
                    work = ChildWork if conversion.uses_child and not conversion.batch else partial
                    return await self.offload(work(self._run, conversion, allowed))
            except NeedsMemoryError as error:
                wanted = size + 2 * error.size  # doubling keeps the restarts few
            first = False
            held = size if conversion.batch is None else conversion.batch.size
            most = max(lease.size, min(wanted, self._budget.max_for_estimates))
            await lease.resize(most, max(0, held - lease.size), up_to=True)
            # If the lease is still smaller than `wanted`, it holds all free space, so waiting again
            # cannot help. The batch then runs with only the limits on columns and cells.
            allowed = unreserved + lease.size - size if lease.size >= wanted else math.inf

    def _run(self, conversion: Conversion, allowed: float) -> ValidatedBatch:
        """Raises `NeedsMemoryError` if it would take more than `allowed` bytes beyond the body."""
        if conversion.cheap_to_decode:
            batch, grown = self._decoded(conversion), 0
        else:
            batch = run_within(allowed, self._options, partial(self._decoded, conversion))
            grown = max(0, batch.size - conversion.body_size)
        try:
            validate = partial(self._validator.validate, batch, conversion.options)
            return run_within(allowed - grown, self._options, validate)
        except NeedsMemoryError as error:
            error.size += grown
            raise
