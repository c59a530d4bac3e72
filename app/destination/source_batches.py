"""What a destination does with a source's batches: check them in advance, and claim their keys."""

import hashlib
import math
from array import array
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from ..delivery.deliverer import Deliverer
from ..errors import ClaimLostError, RemoteError
from ..journal.entries import Delivery
from ..receipts import BatchKey, Outcome, Series
from ..records.base import Batch
from ..records.limits import never_fits, run_within
from ..threads import Offload
from .attempts import DeliveryAttempt
from .idempotency import Repeats
from .options import BatchOptions, DestinationOptions
from .validation import BatchValidator, ValidatedBatch


@dataclass
class BatchCheck:
    """Finds what a destination would refuse, and takes none of its buffer."""

    _options: DestinationOptions
    _validator: BatchValidator
    _deliverer: Deliverer
    _offload: Offload

    async def __call__(self, batch: Batch) -> None:
        validate = partial(self._validator.validate, batch, BatchOptions(hold=0))
        validated = await self._offload(partial(run_within, math.inf, self._options, validate))
        if max(validated.cost, batch.size) > self._options.buffer_bytes:
            raise never_fits(self._options.buffer_bytes)
        for prefix in validated.chunks:
            with suppress(RemoteError):  # that is no fault of the records
                self._deliverer.fail_fast(prefix)


@dataclass
class SourceClaims:
    """Claims the keys of sources' batches.

    The journal knows the records that have landed by their positions in the batch. So a delivery's
    `prefix` starts with a digest of which record is at each position, which settings can change.
    """

    _repeats: Repeats
    _deliverer: Deliverer

    async def start(
        self, key: BatchKey, series: Series | None, batch: Batch, validated: ValidatedBatch
    ) -> tuple[DeliveryAttempt, ValidatedBatch]:
        """If part of the batch has landed, the rest gets the same prefix, even in a later hour."""
        layout = _layout(batch, validated)
        only_prefix = next(iter(validated.chunks)) if len(validated.chunks) == 1 else ""
        wanted = partial(self._delivery, key.text, layout + only_prefix)
        if key.is_new and self._deliverer.journal.journal.lease:
            attempt = self._repeats.with_new_key(wanted())
        else:
            attempt = await self._claim(wanted())
        if not attempt.is_final and not (attempt.delivery.prefix or "").startswith(layout):
            # Other records are left out now. Send all again, as skipping some could lose them.
            attempt.settle(Outcome(ClaimLostError("the settings have changed")))
            attempt = await self._claim(wanted(layout))
        attempt.series = series
        earlier = (attempt.delivery.prefix or "").removeprefix(layout)
        if earlier != only_prefix and len(validated.chunks) == 1 and not attempt.is_final:
            validated = replace(validated, chunks={earlier: validated.chunks[only_prefix]})
        return attempt, validated

    async def _claim(self, wanted: Delivery) -> DeliveryAttempt:
        attempt, is_new = await self._repeats.with_key(wanted)
        assert is_new or attempt.response.outcome, "a source sent a batch that was still landing"
        return attempt

    def _delivery(self, key: str, prefix: str, variant: str = "") -> Delivery:
        delivery = self._deliverer.journal.new_source_delivery(key, variant)
        delivery.prefix = prefix
        return delivery


def _layout(batch: Batch, validated: ValidatedBatch) -> str:
    digest = hashlib.blake2b(digest_size=8)
    left_out = [error.record or 0 for error in validated.rejected]
    for numbers in (*(batch.groups[prefix].numbers for prefix in sorted(batch.groups)), left_out):
        has_no_gap = numbers and numbers[-1] - numbers[0] == len(numbers) - 1
        ends = [numbers[0], numbers[-1]] if has_no_gap else numbers
        digest.update(b"%d:%b" % (len(numbers), array("q", iter(ends)).tobytes()))
    return digest.hexdigest()
