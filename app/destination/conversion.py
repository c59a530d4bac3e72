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
class _Conversion:
    """One batch. If it runs out of memory it is run again, but not decoded again."""

    decode: Callable[[], Batch]
    body_size: int
    cheap_to_decode: bool
    uses_child: bool
    options: BatchOptions
    batch: Batch | None = None

    def decoded(self) -> Batch:
        if self.batch is None:
            self.batch = self.decode()
        return self.batch


class Converter:
    """Turns bodies into `ValidatedBatch`es: on the event loop, in a thread, or several at once."""

    def __init__(
        self,
        options: DestinationOptions,
        output: OutputPipeline,
        validator: BatchValidator,
        budget: MemoryBudget,
        offload: Offload,
    ) -> None:
        self.offload = offload
        self.thread_slots = asyncio.Semaphore(2 * WORKERS)
        """Batches queue here and not for the shared threads, so they delay no other destination."""
        self.coalescer = BatchCoalescer(options, output, validator, offload)
        self._large_batch_lock = asyncio.Lock()
        self._options = options
        self._output = output
        self._validator = validator
        self._budget = budget

    def reservation_for(self, size: int) -> int:
        """How much of the buffer a body of `size` bytes needs until it has been converted."""
        growth = _TABLE_GROWTH * size - _UNCOUNTED_BYTES if self._output.format.tabular else 0
        return max(size, min(size + growth, self._budget.limit))

    async def convert(
        self,
        decode: Callable[[], Batch],
        size: int,
        lease: Lease,
        options: BatchOptions,
        cheap_to_decode: bool,
        uses_child: bool,
    ) -> ValidatedBatch:
        """`cheap_to_decode` says that `decode` is one pass over `size` bytes, and does not grow."""
        await lease.resize(self.reservation_for(size))
        if cheap_to_decode and self._output.is_cheap_to_prepare and size <= _INLINE_BYTES_IF_CHEAP:
            return self._validator.validate(decode(), options)  # it grows by 12 MiB at most
        conversion = _Conversion(decode, size, cheap_to_decode, uses_child, options)
        try:
            return await self._convert_within_lease(conversion, lease)
        finally:
            conversion.batch = None  # from now on the buffer counts only the converted records

    async def _convert_within_lease(self, conversion: _Conversion, lease: Lease) -> ValidatedBatch:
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
                    return await self.coalescer.convert(
                        conversion.decoded, size, conversion.options
                    )
                async with self._large_batch_lock if size > _LARGE_BYTES else self.thread_slots:
                    self._budget.raise_if_closed()
                    bind = ChildWork if conversion.uses_child and not conversion.batch else partial
                    return await self.offload(bind(self._run, conversion, allowed))
            except NeedsMemoryError as error:
                wanted = size + 2 * error.size  # doubling keeps the restarts few
            first = False
            held = size if conversion.batch is None else conversion.batch.size
            most = max(lease.size, min(wanted, self._budget.max_for_estimates))
            await lease.resize(most, max(0, held - lease.size), up_to=True)
            # A batch that got less than it wanted has all the space that there is, which only one
            # can have at a time. It runs unchecked: the limits on columns and cells bound it.
            allowed = unreserved + lease.size - size if lease.size >= wanted else math.inf

    def _run(self, conversion: _Conversion, allowed: float) -> ValidatedBatch:
        """Raises `NeedsMemoryError` if it would take more than `allowed` bytes beyond the body."""
        if conversion.cheap_to_decode:
            batch, grown = conversion.decoded(), 0
        else:
            batch = run_within(allowed, self._options, conversion.decoded)
            grown = max(0, batch.size - conversion.body_size)
        try:
            validate = partial(self._validator.validate, batch, conversion.options)
            return run_within(allowed - grown, self._options, validate)
        except NeedsMemoryError as error:
            error.size += grown
            raise
