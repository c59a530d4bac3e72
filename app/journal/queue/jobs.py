"""Chooses a queue's next file, and records what becomes of each attempt to deliver it.

Invariants:
- One process at a time delivers from a queue, one file at a time: its `owner`.
- A file's items are fixed in the commit that opens its intent. That commit fails if one of them
  was cancelled since the file was chosen, and no cancel succeeds while the intent is open.
- A partition gets no new file until its last is known not to have landed, or has lost its items.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from sqlalchemy import bindparam, func, select
from sqlalchemy.sql import ClauseElement

from ... import logs
from ...errors import Cause, NameTakenError
from .. import counters, leases
from ..entries import FileEntry, StoredFile
from ..group import hold_file
from ..schema import SECOND, SLOT_BITS, Presence, files
from ..sql import Sql, Transaction, number, storable
from . import landing, rows, runs
from .admin import release_some
from .reading import items_between
from .rows import NO_DELIVERY, Kind, PartitionRow, QueueRow
from .runs import QueueSpec
from .tables import items, names, partitions

_SOONEST_RETRY = SECOND
_LATEST_RETRY = {QueueRow: 15 * SECOND, PartitionRow: 300 * SECOND}
ASK_THE_PARTNER = (
    "Ask the partner whether it arrived, and have an admin post the answer to "
    "/v1/deliveries/ID/confirmation, for any delivery in it"
)


@dataclass(frozen=True)
class QueueJob:
    """The items of `partition`, up to the position `last`, that are to become a file."""

    id: int
    """Also that of the file."""
    lease: int
    partition: PartitionRow
    last: int
    last_records: int | None
    """Where to end in the last item, if an earlier attempt ended there."""
    time: int
    """For the file's name and templates."""
    is_scheduled: bool
    is_resend: bool
    """Whether an earlier attempt may have landed."""


class Remedy(Enum):
    """What a failed file needs, besides another attempt."""

    NONE = auto()
    PERSON = auto()
    """It fails until someone acts, so an empty file is given up."""
    OTHER_NAME = auto()
    """It joins the next run, once there is one."""
    OTHER_NUMBER = auto()
    """Like `OTHER_NAME`, for a name that has a counter."""
    ONE_BY_ONE = auto()


class Setback(NamedTuple):
    """A failed attempt."""

    cause: str
    detail: str
    holds_all: bool = False
    """Whether the rest of the queue must wait too."""
    remedy: Remedy = Remedy.NONE
    seconds: float = 0
    """The least time until the next attempt."""


def next_job(
    transaction: Transaction,
    lease: int,
    spec: QueueSpec,
    id_: int,
    key_life: int,
    outage: Setback | None,
    *,
    may_start: bool,
) -> QueueJob | bool:
    """A job, or else whether to ask again. After False this process does not own the queue.

    `outage` says why it cannot reach the server, which another replica may.
    """
    queue = runs.open_queue(transaction, spec)
    result: QueueJob | bool = False
    if queue.owner in (None, lease) or not leases.is_held(transaction, queue.owner or 0):
        if queue.release_to == spec.place and release_some(transaction, queue):
            result = True
        elif partition := _next_partition(transaction, spec, queue):
            file = landing.last_file(transaction, partition)
            if result := _finish_last_file(transaction, queue, partition, file, key_life):
                pass
            elif outage:
                queue.cause, queue.detail = outage.cause, storable(outage.detail)
            elif may_start:
                result = _start_job(transaction, lease, spec, id_, partition, file)
        queue.owner = lease if result else None
    rows.save(transaction, queue)
    return result


def due_partition(
    transaction: Transaction, spec: QueueSpec, queue: QueueRow
) -> PartitionRow | None:
    """The one with the oldest item, of those that are not waiting for a retry."""
    if (queue.retry_at or 0) > (now := transaction.now()) and not _is_far(queue, now):
        return None
    where = {"queue": queue.id, "place": spec.place, "last": runs.last_due(transaction, spec)}
    found = transaction.fetch(_oldest_due, **where, now=now, far=now + _FAR)
    return PartitionRow(*found[0]) if found else None


def take_numbers(
    transaction: Transaction,
    _: int,
    spec: QueueSpec,
    job: QueueJob,
    first_seq: int | None,
    day: str | None,
) -> tuple[int, int] | None:
    """`{seq}` and `{daySeq}`, which the partition keeps until a file has landed with them."""
    if not (partition := _partition_of(transaction, job)):
        return None
    if first_seq is not None and (partition.seq is None or partition.seq < first_seq):
        partition.seq = counters.next_number(transaction, spec.destination, least=first_seq)
    if day and day != partition.day:
        partition.day = day
        partition.day_seq = counters.next_number(transaction, spec.destination, day)
    rows.save(transaction, partition)
    return partition.seq or 0, partition.day_seq or 0


def is_protected(transaction: Transaction, job: QueueJob, path: str) -> bool:
    """Whether a file is at `path`, or may be, that the job's run must not replace."""
    own = {"queue": job.partition.queue, "partition": job.partition.id}
    return bool(transaction.fetch(_protected, **own, path=path, time=job.time))


def open_file(
    transaction: Transaction, lease: int, job: QueueJob, entry: FileEntry, end: tuple[int, int]
) -> bool:
    """`end` is the position of the file's last item, and where in that it ends.

    False if the file must not land.
    """
    partition = _partition_of(transaction, job) if lease == job.lease else None
    if not partition or landing.has_landed(landing.last_file(transaction, partition)):
        return False
    partition.file, (partition.file_last, partition.file_records) = entry.id, end
    hold_file(transaction, entry, lease)
    runs.mark_not_empty(transaction, partition.queue, partition.run)
    rows.save(transaction, partition)
    return True


def record_failure(transaction: Transaction, _: int, job: QueueJob, setback: Setback) -> None:
    partition = _partition_of(transaction, job)
    if partition and (queue := rows.load_queue(transaction, partition.queue)):
        _fail(transaction, queue, partition, setback)
        rows.save(transaction, queue)


_FAR = 6 * 3600 * SECOND
"""A retry that is further away was planned before the clock was set back."""


def _is_far(queue: QueueRow, now: int) -> bool:
    return (queue.retry_at or 0) > now + _FAR


def _next_partition(
    transaction: Transaction, spec: QueueSpec, queue: QueueRow
) -> PartitionRow | None:
    runs.add_empty_files(transaction, spec)
    if not (partition := due_partition(transaction, spec, queue)):
        runs.forget_finished(transaction, queue.id)
    return partition


def _finish_last_file(
    transaction: Transaction,
    queue: QueueRow,
    partition: PartitionRow,
    file: StoredFile | None,
    key_life: int,
) -> bool:
    """False if the partition can have a new file."""
    if file and landing.has_landed(file):
        landing.remove_some(transaction, queue, partition, file, key_life)
    elif file and file.needs_admin:
        detail = f"{file.control_file or file.path} may have landed. {ASK_THE_PARTNER}"
        _fail(
            transaction, queue, partition, Setback(Cause.UNCONFIRMED, detail, remedy=Remedy.PERSON)
        )
    elif file and file.state == Presence.OPEN:
        detail = partition.detail or f"sftpost is finding out whether {file.path} has landed"
        in_order = partition.kind != Kind.GATHERED and not partition.cause
        _fail(
            transaction, queue, partition, Setback(partition.cause or "settling", detail, in_order)
        )
    else:
        return False
    return True


def _start_job(
    transaction: Transaction,
    lease: int,
    spec: QueueSpec,
    id_: int,
    partition: PartitionRow,
    file: StoredFile | None,
) -> QueueJob:
    start = max(partition.first, partition.run or 0)
    run = runs.run_from(transaction, spec.id, start) if spec.schedule else None
    last, time = (
        (run.last, run.time) if run else (_newest(transaction, partition), transaction.now())
    )
    if partition.kind != Kind.GATHERED or partition.first <= (partition.alone_until or 0):
        [(delivery, own_last)] = transaction.fetch(_first_delivery, partition=partition.id)
        last = min(last, own_last) if delivery != NO_DELIVERY else partition.first
        if partition.kind != Kind.GATHERED and not run:
            time = delivery >> SLOT_BITS
    last = min(last, partition.file_last or last)
    partition.job, partition.job_last, partition.run = id_, last, run.last if run else None
    rows.save(transaction, partition)
    last_records = partition.file_records if last == partition.file_last else None
    is_resend = bool(file and file.state == Presence.UNCONFIRMED)
    return QueueJob(id_, lease, partition, last, last_records, time, bool(run), is_resend)


def _newest(transaction: Transaction, partition: PartitionRow) -> int:
    return int(transaction.fetch(_last_position, partition=partition.id)[0][0])


def _partition_of(transaction: Transaction, job: QueueJob) -> PartitionRow | None:
    """None if a cancel, or another process, has ended the job."""
    transaction.lock()
    partition = rows.load_partition(transaction, job.partition.id)
    return partition if partition and partition.job == job.id else None


def _fail(
    transaction: Transaction, queue: QueueRow, partition: PartitionRow, setback: Setback
) -> None:
    """The pause is a quarter of the time since the first failure."""
    now, failed = transaction.now(), queue if setback.holds_all else partition
    if not setback.holds_all:
        rows.clear_failure(queue)
    if (failed.cause, failed.detail) != (setback.cause, storable(setback.detail)):
        fields = {"destination": queue.destination, "cause": setback.cause}
        logs.warning("a queued file cannot land", **fields, detail=setback.detail)
    failed.cause, failed.detail = setback.cause, storable(setback.detail)
    failed.failing_since = min(failed.failing_since or now, now)
    pause = min((now - failed.failing_since) // 4, _LATEST_RETRY[type(failed)])
    failed.retry_at = now + max(pause, _SOONEST_RETRY, int(setback.seconds * SECOND))
    if setback.remedy is not Remedy.NONE:
        _apply(transaction, queue, partition, setback)
    landing.save_partition(transaction, partition)


def _apply(
    transaction: Transaction, queue: QueueRow, partition: PartitionRow, setback: Setback
) -> None:
    last = partition.file_last or partition.job_last or 0
    held = items_between(transaction, partition.id, partition.first, last)
    senders = {item.delivery for item in held}
    if senders == {NO_DELIVERY}:
        fields = {"destination": queue.destination, "cause": setback.cause}
        logs.warning("an empty file is given up", **fields)
        landing.remove_items(transaction, queue, held)
    elif setback.remedy is Remedy.ONE_BY_ONE and len(senders) > 1:
        partition.alone_until = last
    elif setback.cause != NameTakenError.cause:
        return
    elif not partition.run:  # no schedule, so the next attempt gets a new name if it can
        partition.file_last = partition.file_records = None
        _give_up_numbers(partition, setback)
        return
    elif later := runs.run_from(transaction, queue.id, partition.run + 1):
        runs.mark_not_empty(transaction, queue.id, partition.run)
        partition.run = later.last
        _give_up_numbers(partition, setback)
    else:
        return
    partition.file = partition.file_last = partition.file_records = partition.retry_at = None
    if senders == {NO_DELIVERY}:
        rows.clear_failure(partition)


def _give_up_numbers(partition: PartitionRow, setback: Setback) -> None:
    if setback.remedy is Remedy.OTHER_NUMBER:
        partition.seq = partition.day_seq = partition.day = None


def _oldest_due(_: Sql) -> ClauseElement:
    is_own = (partitions.c.queue == number("queue")) & (partitions.c.place == number("place"))
    is_waiting = func.coalesce(partitions.c.retry_at, 0).between(number("now") + 1, number("far"))
    query = select(partitions).where(is_own, partitions.c.first <= number("last"), ~is_waiting)
    return query.order_by(partitions.c.first).limit(1)


def _last_position(_: Sql) -> ClauseElement:
    return select(func.max(items.c.position)).where(items.c.partition == number("partition"))


def _first_delivery(_: Sql) -> ClauseElement:
    """With the position of its last item in the partition."""
    first, own = items.alias(), items.alias()
    is_own = (own.c.delivery == first.c.delivery) & (own.c.partition + 0 == first.c.partition)
    last = select(func.max(own.c.position + 0)).where(is_own).scalar_subquery()
    query = select(first.c.delivery, last).where(first.c.partition == number("partition"))
    return query.order_by(first.c.position).limit(1)


def _protected(_: Sql) -> ClauseElement:
    """A file's name moves from its partition to `names` only when its last item is removed."""
    is_it = (names.c.queue == number("queue")) & (names.c.path == bindparam("path"))
    landed = select(names.c.path).where(is_it, names.c.period_end >= number("time"))
    is_other = (partitions.c.queue == number("queue")) & (partitions.c.id != number("partition"))
    may_be_there = (files.c.path == bindparam("path")) & (files.c.state != Presence.ABSENT.value)
    unfinished = select(files.c.path).join_from(partitions, files, files.c.id == partitions.c.file)
    return landed.union_all(unfinished.where(is_other, partitions.c.file > 0, may_be_there))
