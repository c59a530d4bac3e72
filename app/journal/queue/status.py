"""What the status, the metrics and the look-up of a delivery say of the queues."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.sql import ClauseElement

from ..entries import StoredFile
from ..schema import SECOND, SLOT_BITS, Presence
from ..sql import Sql, Transaction, as_json, number
from . import jobs, landing, rows, runs
from .rows import NO_DELIVERY, PartitionRow, QueueRow
from .runs import QueueSpec
from .tables import items, partitions, queues, uploads

STRANDED = "stranded"
_NOT_CONFIGURED = "its destination has left the configuration, or has no queue now; put it back"
_MOVED = (
    "it was queued for another host, user or directory; "
    "`sftpost queue {0} --release`, or POST /v1/destinations/{0}/release, "
    "sends it to the present one"
)
_ALL_WAIT = "the destination's whole queue is waiting; GET /v1/queues gives an admin the reason"
"""In place of the queue's own `detail`, which may name another token's file."""

Specs = Mapping[str, QueueSpec]
"""The queues of this process's configuration, by destination."""


@dataclass(slots=True)
class QueueState:
    """One queue at one moment. Times are in microseconds since 1970."""

    row: QueueRow
    oldest: int | None = None
    """When its oldest delivery was received."""
    due_since: int | None = None
    stuck: int = 0
    stranded: bool = False
    has_work: bool = False
    cause: str | None = None
    detail: str | None = None

    def oldest_secs(self, now: int) -> float:
        return max(0, now - (self.oldest or now)) / SECOND

    def overdue_secs(self, now: int) -> float:
        return max(0, now - (self.due_since or now)) / SECOND


class QueuedDelivery(NamedTuple):
    """Where a delivery stands in its queue."""

    due_at: int | None
    cause: str | None
    detail: str | None
    files: list[StoredFile]
    """Those that hold some of it, and have an intent."""


def queue_states(transaction: Transaction, specs: Specs) -> dict[str, QueueState]:
    """Of those that are configured or hold data, by destination."""
    every = (QueueRow(*row) for row in transaction.fetch(_all))
    return {
        queue.destination: _state(transaction, queue, specs.get(queue.destination))
        for queue in every
        if queue.deliveries or queue.destination in specs
    }


def queued_deliveries(
    transaction: Transaction, ids: Collection[int], specs: Specs
) -> dict[int, QueuedDelivery]:
    """Of those that have items."""
    found: dict[int, QueuedDelivery] = {}
    for delivery, id_, position, records in transaction.fetch(_shares_of, ids=as_json(ids)):
        partition = rows.load_partition(transaction, id_)
        if not (queue := partition and rows.load_queue(transaction, partition.queue)):
            continue  # it has landed meanwhile
        assert partition
        part = _part(transaction, queue, partition, position, specs.get(queue.destination))
        file = position <= (partition.file_last or 0) and landing.last_file(transaction, partition)
        files = (
            [file._replace(records=int(records))] if file and file.state != Presence.ABSENT else []
        )
        earlier = found.get(delivery)
        shown = earlier if earlier and earlier.cause else part
        found[delivery] = shown._replace(files=[*(earlier.files if earlier else ()), *files])
    return found


def stored_bytes(transaction: Transaction) -> int:
    """About how much of the database the queues' content takes."""
    return int(transaction.fetch(_stored)[0][0])


def _state(transaction: Transaction, queue: QueueRow, spec: QueueSpec | None) -> QueueState:
    state = QueueState(queue, cause=queue.cause, detail=queue.detail)
    for place, first, stuck in transaction.fetch(_places, queue=queue.id):
        ids = transaction.fetch(_oldest_delivery, queue=queue.id, place=place)
        if received := ids and ids[0][0] >> SLOT_BITS:
            state.oldest = min(state.oldest or received, received)
        if not spec or place != spec.place:
            state.stranded = True
            continue
        run = runs.run_from(transaction, queue.id, first) if spec.schedule else None
        state.due_since = run.time if run else None if spec.schedule else received or None
        state.stuck = stuck
        if stuck and not state.cause:
            for cause, detail in transaction.fetch(_first_failure, queue=queue.id, place=place):
                state.cause, state.detail = cause, detail
    if state.stranded and not (spec and state.cause):
        state.cause, state.detail = STRANDED, _why_stranded(queue, spec)
    if spec:
        is_due = jobs.due_partition(transaction, spec, queue) or runs.empty_runs(
            transaction, spec.id
        )
        state.has_work = bool(is_due) or queue.release_to == spec.place
    return state


def _part(
    transaction: Transaction,
    queue: QueueRow,
    partition: PartitionRow,
    position: int,
    spec: QueueSpec | None,
) -> QueuedDelivery:
    if not spec or spec.place != partition.place:
        return QueuedDelivery(None, STRANDED, _why_stranded(queue, spec), [])
    start = max(position, partition.run or 0)
    run = runs.run_from(transaction, queue.id, start) if spec.schedule else None
    if spec.schedule and not run:
        return QueuedDelivery(queue.next_run, None, None, [])
    failure = (queue.cause, _ALL_WAIT) if queue.cause else (partition.cause, partition.detail)
    return QueuedDelivery(run.time if run else None, *failure, [])


def _why_stranded(queue: QueueRow, spec: QueueSpec | None) -> str:
    return _MOVED.format(queue.destination) if spec else _NOT_CONFIGURED


def _all(_: Sql) -> ClauseElement:
    return select(queues).order_by(queues.c.destination)


def _stored(_: Sql) -> ClauseElement:
    totals = (select(func.sum(column)) for column in (queues.c.stored, uploads.c.stored))
    queued, uploaded = (func.coalesce(total.scalar_subquery(), 0) for total in totals)
    return select(queued + uploaded)


def _places(_: Sql) -> ClauseElement:
    totals = func.min(partitions.c.first), func.count(partitions.c.cause)
    query = select(partitions.c.place, *totals).where(partitions.c.queue == number("queue"))
    return query.group_by(partitions.c.place)


_IN_PLACE = (partitions.c.queue == number("queue")) & (partitions.c.place == number("place"))


def _oldest_delivery(_: Sql) -> ClauseElement:
    is_real = (items.c.partition == partitions.c.id) & (items.c.delivery + 0 != NO_DELIVERY)
    first = select(items.c.delivery).where(is_real).order_by(items.c.position).limit(1)
    query = select(first.scalar_subquery()).where(_IN_PLACE, first.scalar_subquery().is_not(None))
    return query.order_by(partitions.c.first).limit(1)


def _first_failure(_: Sql) -> ClauseElement:
    query = select(partitions.c.cause, partitions.c.detail)
    return (
        query.where(_IN_PLACE, partitions.c.cause.is_not(None))
        .order_by(partitions.c.first)
        .limit(1)
    )


def _shares_of(sql: Sql) -> ClauseElement:
    totals = func.min(items.c.position), func.sum(items.c.records - items.c.landed)
    query = select(items.c.delivery, items.c.partition, *totals)
    return query.where(sql.is_listed(items.c.delivery)).group_by(
        items.c.delivery, items.c.partition
    )
