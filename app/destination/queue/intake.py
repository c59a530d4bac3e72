"""Stores accepted batches and files. Those that arrive together share one synced commit."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

from msgspec.structs import replace

from ...errors import (
    ClaimLostError,
    ClientError,
    InvalidRecordError,
    QueueFullError,
    RetryableError,
    SftpostError,
)
from ...journal.claims import Claim, Verdict
from ...journal.destination import DestinationJournal
from ...journal.entries import Delivery
from ...journal.queue import storing
from ...journal.queue.monitor import QueueMonitor
from ...journal.queue.runs import QueueSpec
from ...journal.queue.status import queued_deliveries
from ...journal.queue.storing import NewDelivery, Piece, Refusal
from ...journal.schema import DeliveryState
from ...receipts import Outcome
from ...tasks import TaskSet
from ...units import MIB, show_size
from ..attempts import earlier_outcome
from ..idempotency import OTHER_BODY

UPLOAD_BYTES = 4 * MIB
"""A delivery's blocks are written ahead of it in steps of this size, once compressed."""
_GROUP_BYTES = 16 * MIB
_GROUP_SIZE = 2000
_Result = tuple[Refusal | Claim | None, int | None]


class QueueIntake:
    """The way into one destination's queue. Its methods raise a `SftpostError` for the client."""

    def __init__(
        self,
        spec: QueueSpec,
        own: DestinationJournal,
        monitor: QueueMonitor,
        on_stored: Callable[[], object],
    ) -> None:
        self._spec, self._own, self._journal = spec, own, own.journal
        self._monitor, self._on_stored = monitor, on_stored
        self._waiting: deque[tuple[NewDelivery, int, asyncio.Future[_Result]]] = deque()
        self._is_writing = False
        self._upload_lock = asyncio.Lock()
        self._tasks = TaskSet()

    async def check_room(self, size: int) -> None:
        """Refuses a file before it is read. `store` decides for certain."""
        if not self._journal.up:
            raise self._journal.down_error()
        if size > await self._monitor.room(self._spec):
            raise self._refusal(Refusal.FULL, size)

    async def earlier(self, wanted: Delivery) -> Outcome | None:
        """The outcome of a request with the same key and fingerprint, if there was one."""
        if not (wanted.key and self._journal.up):
            return None
        claim = await self._journal.database.read(partial(storing.earlier, wanted=wanted))
        return claim and await self._repeated(claim, ())

    async def add(self, new: NewDelivery, pieces: Sequence[Piece]) -> None:
        """Uploads the blocks once they are many. The caller must end with `discard`."""
        waiting = _unsent_bytes(new)
        for piece in pieces:
            if waiting >= UPLOAD_BYTES:
                await self._upload(new)
                waiting = 0
            new.pieces.append(piece)
            waiting += len(piece.data)

    def discard(self, new: NewDelivery) -> None:
        """Has any blocks deleted that were uploaded, unless their delivery was stored."""
        self._monitor.end_upload(new.delivery.id)

    async def store(self, new: NewDelivery, rejected: Sequence[ClientError] = ()) -> Outcome:
        delivery = new.delivery
        if delivery.key:
            await self._own.check_room_for_key(delivery)
        future: asyncio.Future[_Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((new, _unsent_bytes(new), future))
        if not self._is_writing:
            self._is_writing = True
            self._tasks.start(self._write_all())
        refused, next_run = await future
        if isinstance(refused, Refusal):
            raise self._refusal(refused, new.size)
        if refused:
            return await self._repeated(refused, rejected)
        is_queued = delivery.state == DeliveryState.QUEUED
        outcome = None, (), (), rejected, delivery.id, delivery.ended or 0
        return Outcome(*outcome, accepted=delivery.records, queued=is_queued, due_at=next_run)

    async def _repeated(self, claim: Claim, rejected: Sequence[ClientError]) -> Outcome:
        if not (outcome := _outcome_of(claim, rejected)).queued:
            return outcome
        read = partial(queued_deliveries, ids=[claim.delivery.id], specs=self._monitor.specs)
        found = (await self._journal.database.read(read)).get(claim.delivery.id)
        return replace(outcome, due_at=found.due_at if found else None)

    async def _upload(self, new: NewDelivery) -> None:
        """One at a time, so that large files do not make one transaction long together."""
        self._monitor.start_upload(new.delivery.id)
        async with self._upload_lock:
            refusal = await self._journal.transact(
                partial(storing.upload, spec=self._spec, new=new)
            )
        if refusal:
            raise self._refusal(refusal, new.size)
        for piece in new.pieces[new.uploaded :]:
            piece.data = b""
        new.uploaded = len(new.pieces)

    async def _write_all(self) -> None:
        while self._waiting:
            await self._write(self._take_group())
        self._is_writing = False

    def _take_group(self) -> dict[NewDelivery, asyncio.Future[_Result]]:
        sizes = accumulate(size for _, size, _ in self._waiting)
        count = sum(
            size <= _GROUP_BYTES for size, _ in zip(sizes, range(_GROUP_SIZE), strict=False)
        )
        taken = [self._waiting.popleft() for _ in range(max(1, count))]
        return {new: future for new, _, future in taken}

    async def _write(self, group: dict[NewDelivery, asyncio.Future[_Result]]) -> None:
        key_life = self._journal.key_life
        step = partial(storing.store, spec=self._spec, new=list(group), key_life=key_life)
        try:
            refused, next_run = await self._journal.transact(step)
        except SftpostError as error:
            for future in group.values():
                if not future.done():
                    future.set_exception(type(error)(str(error)))
            return
        for new, future in group.items():
            if not future.done():
                future.set_result((refused.get(new.delivery.id), next_run))
        self._on_stored()

    def _refusal(self, refusal: Refusal, size: int) -> RetryableError:
        if refusal is Refusal.LOST:
            return ClaimLostError("sftpost lost its database while it stored the data; retry")
        limit = f"queue.maxBytes, {show_size(self._spec.max_bytes)}"
        if size > self._spec.max_bytes:
            return QueueFullError(f"it is larger than {limit}; send less at once, or raise that")
        return QueueFullError(f"the destination's queue has no room within {limit}; retry later")


def _unsent_bytes(new: NewDelivery) -> int:
    return sum(len(piece.data) for piece in new.pieces[new.uploaded :])


def _outcome_of(claim: Claim, rejected: Sequence[ClientError]) -> Outcome:
    """Verdicts other than the first two are about a request from before there was a queue."""
    if claim.verdict is Verdict.OTHER_BODY:
        return Outcome(InvalidRecordError(OTHER_BODY))
    if claim.verdict is Verdict.REPLAY:
        return replace(earlier_outcome(claim, rejected), replayed=True)
    delivery = f"/v1/deliveries/{claim.delivery.id:016x}"
    if claim.verdict is Verdict.WRITE:
        reason = "part of this batch landed before the destination had a queue"
        return Outcome(InvalidRecordError(f"{reason}; see {delivery}"))
    reason = "an earlier request with this key has no outcome yet"
    return Outcome(RetryableError(f"{reason}; retry, or see {delivery}"), id=claim.delivery.id)
