"""Whether a destination's batches may overtake each other on their way to the partner."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from ..delivery.deliverer import Deliverer
from ..delivery.turns import Turn, Turns
from ..delivery.upload import DeliveryResult, Upload
from ..errors import Cause, ClientError, RemoteError, ServerRefusalError
from ..receipts import Receipt, Series
from ..threads import Offload

T = TypeVar("T")


class AnyOrder:
    """Converts and uploads in parallel. SFTP destinations use it."""

    def __init__(self, deliverer: Deliverer, offload: Offload) -> None:
        self.offload = offload
        """Runs the conversion and encoding of batches."""
        self._deliverer = deliverer

    async def run_small(self, work: Callable[[], T]) -> T:
        """Like `offload`, for work that takes less time than passing it to a thread."""
        return work()

    def fail_fast(self) -> None:
        """Raises if a new batch would overtake one that has failed."""

    def on_idle(self) -> None:
        """Called when every batch that was accepted has its outcome."""

    def on_accept(self, receipt: Receipt) -> None:
        """Called for each batch before it is converted."""

    async def deliver(self, upload: Upload, receipt: Receipt) -> DeliveryResult:
        """`receipt` is that of the file's first batch."""
        return await self._deliverer.deliver(upload)


class StartInOrder(AnyOrder):
    """Starts each batch's one upload in the order of the batches, for `ifExists: replace`.

    Otherwise a small batch would pass a large one while both are encoded, and be replaced by it.
    """

    def __init__(self, deliverer: Deliverer, offload: Offload) -> None:
        super().__init__(deliverer, offload)
        self._turns = Turns()
        self._not_started: dict[Receipt, Turn] = {}

    def on_accept(self, receipt: Receipt) -> None:
        self._not_started[receipt] = self._turns.join([""])
        receipt.when_settled(lambda _: self._leave(receipt))

    async def deliver(self, upload: Upload, receipt: Receipt) -> DeliveryResult:
        await self._not_started[receipt].is_first.wait()
        self._leave(receipt)
        return await self._deliverer.deliver(upload)

    def _leave(self, receipt: Receipt) -> None:
        if turn := self._not_started.pop(receipt, None):
            self._turns.leave(turn)


class StrictOrder(AnyOrder):
    """Delivers one file at a time, in the order of the batches. HTTP destinations use it.

    After a delivery has run out of retries, all batches that are in progress or arrive fail with
    its error, so that none is delivered out of order. That ends when no batch is left.
    """

    def __init__(self, deliverer: Deliverer, offload: Offload) -> None:
        super().__init__(deliverer, self._offload_in_order)
        self._offload = offload
        self._result_lock = asyncio.Lock()
        self._delivery_lock = asyncio.Lock()
        self._error: RemoteError | None = None

    async def run_small(self, work: Callable[[], T]) -> T:
        async with self._result_lock:
            return work()

    def fail_fast(self) -> None:
        if self._error:
            raise self._error.copy()

    def on_idle(self) -> None:
        self._error = None

    async def deliver(self, upload: Upload, receipt: Receipt) -> DeliveryResult:
        series = receipt.series or Series()
        async with self._delivery_lock:
            series.error = series.error or self._error
            if series.error:
                return upload.result(series.error.copy())
            result = await self._deliverer.deliver(upload)
            if isinstance(result.error, ClientError | RemoteError):
                series.error = result.error.copy()
            elif result.error:  # such as a journal that is down
                series.error = ServerRefusalError(str(result.error), Cause.CONNECTION)
            if isinstance(result.error, RemoteError):
                self._error = result.error.copy()
            return result

    async def _offload_in_order(self, work: Callable[[], T]) -> T:
        """Runs in parallel but returns in call order, so a small batch cannot pass a large one."""
        result = asyncio.ensure_future(self._offload(work))
        try:
            async with self._result_lock:
                return await result
        finally:
            result.cancel()
