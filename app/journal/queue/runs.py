"""Starts a queue's runs: each scheduled time once, by whichever replica first sees it pass.

Starting a run only marks where its items end. So runs keep their times while the partner is down.
"""

from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import delete, func, select, update
from sqlalchemy.sql import ClauseElement

from ...config.schedule import Schedule
from ..schema import SECOND
from ..sql import Sql, Transaction, number, stable_hash
from . import rows
from .rows import LAST_POSITION, NO_DELIVERY, Item, PartitionName, PartitionRow, QueueRow, RunRow
from .tables import items, names, partitions, runs

_SET_BACK = 3 * 3600 * SECOND
"""A last run that is further than this in the future was started by a clock that was wrong."""


@dataclass(frozen=True)
class QueueSpec:
    """What this process's configuration says of one queue."""

    destination: str
    place: int
    max_bytes: int
    schedule: Schedule | None
    empty_file: PartitionName | None
    """With `whenEmpty: send`, where that file goes."""
    read_clock: Callable[[Transaction], None]

    @property
    def id(self) -> int:
        return stable_hash(self.destination)

    def next_run(self, last_run: int | None, now: int) -> int | None:
        if not self.schedule:
            return None
        after = last_run if last_run and now < last_run < now + _SET_BACK else now
        return self.schedule.next_after(after // SECOND) * SECOND


def open_queue(transaction: Transaction, spec: QueueSpec) -> QueueRow:
    """The queue, after starting any run whose time has come. The caller saves it."""
    transaction.lock()
    queue = rows.load_queue(transaction, spec.id) or QueueRow(spec.id, spec.destination)
    if spec.schedule and (queue.next_run or 0) <= transaction.now():
        _advance(transaction, spec, queue)
    return queue


def keep_time(transaction: Transaction, spec: QueueSpec, *, is_starting: bool) -> None:
    """A process that starts may have new settings: its schedule applies, and failures are retried.

    Any other only brings the next run forward. So replicas that disagree skip no run.
    """
    queue = open_queue(transaction, spec)
    _advance(transaction, spec, queue, replace_next=is_starting)
    if is_starting:
        _retry_now(transaction, queue)
    rows.save(transaction, queue)


def flush(transaction: Transaction, spec: QueueSpec) -> None:
    """It makes no empty file, as it is also the way to retry."""
    queue = open_queue(transaction, spec)
    if queue.next_run and spec.schedule:
        _start_run(transaction, queue, transaction.now(), queue.next_run, even_if_empty=False)
    _retry_now(transaction, queue)
    rows.save(transaction, queue)


def run_from(transaction: Transaction, queue: int, position: int) -> RunRow | None:
    """The run that has this position, if it has started."""
    found = transaction.fetch(_run_from, queue=queue, position=position)
    return RunRow(*found[0]) if found else None


def last_due(transaction: Transaction, spec: QueueSpec) -> int:
    """The position up to which items are to be delivered now."""
    return _last_started(transaction, spec.id) if spec.schedule else LAST_POSITION


def empty_runs(transaction: Transaction, queue: int) -> list[RunRow]:
    """Those that need the file of `whenEmpty: send`."""
    return [RunRow(*row) for row in transaction.fetch(_empty_runs, queue=queue)]


def add_empty_files(transaction: Transaction, spec: QueueSpec) -> None:
    """Each goes at its run's own position, which no item has."""
    for run in empty_runs(transaction, spec.id):
        if spec.empty_file:
            new = PartitionRow.of(spec.id, spec.place, spec.empty_file, run.last)
            partition = rows.load_partition(transaction, new.id) or new
            if partition.file_last and partition.file_last > run.last:
                continue  # it would count as part of that file
            if run.last < partition.first:
                partition.first, partition.run, partition.job = run.last, None, None
            rows.save(transaction, partition)
            rows.save(transaction, Item(partition.id, run.last, NO_DELIVERY))
        mark_not_empty(transaction, run.queue, run.last)


def mark_not_empty(transaction: Transaction, queue: int, last: int | None) -> None:
    transaction.defer(_mark_not_empty, of=queue, run=last)


def forget_finished(transaction: Transaction, queue: int) -> None:
    transaction.defer(_delete_runs, queue=queue)
    transaction.defer(_delete_names, queue=queue, now=transaction.now())


def _advance(
    transaction: Transaction, spec: QueueSpec, queue: QueueRow, *, replace_next: bool = False
) -> None:
    """Times that were missed together become one run, which has the latest of them."""
    spec.read_clock(transaction)  # ours may have drifted from the database's
    now, due = transaction.now(), queue.next_run
    if spec.schedule and due and due <= now:
        time = queue.last_run = max(due, spec.schedule.latest(now // SECOND) * SECOND)
        period_end = (spec.next_run(None, now) or now) - 1
        _start_run(transaction, queue, time, period_end, even_if_empty=bool(spec.empty_file))
        _retry_now(transaction, queue)
        replace_next = True
    own = spec.next_run(queue.last_run, now)
    if replace_next or not due or (own and own < due):
        queue.next_run = own


def _start_run(
    transaction: Transaction, queue: QueueRow, time: int, period_end: int, *, even_if_empty: bool
) -> None:
    if queue.deliveries or even_if_empty:
        queue.position += 1
        empty_after = _last_started(transaction, queue.id) if even_if_empty else None
        rows.save(transaction, RunRow(queue.id, queue.position, time, period_end, empty_after))


def _last_started(transaction: Transaction, queue: int) -> int:
    return transaction.fetch(_last_position, queue=queue)[0][0] or 0


def _retry_now(transaction: Transaction, queue: QueueRow) -> None:
    queue.retry_at = None
    transaction.defer(_clear_retries, of=queue.id)


def _run_from(_: Sql) -> ClauseElement:
    query = select(runs).where(runs.c.queue == number("queue"), runs.c.last >= number("position"))
    return query.order_by(runs.c.last).limit(1)


def _last_position(_: Sql) -> ClauseElement:
    return select(func.max(runs.c.last)).where(runs.c.queue == number("queue"))


def _empty_runs(_: Sql) -> ClauseElement:
    in_run = items.c.position.between(runs.c.empty_after + 1, runs.c.last)
    item = select(items.c.position).where(items.c.partition == partitions.c.id, in_run)
    has_item = item.correlate(partitions, runs).limit(1).scalar_subquery().is_not(None)
    partition = select(partitions.c.id).where(partitions.c.queue == runs.c.queue, has_item)
    is_empty = partition.correlate(runs).limit(1).scalar_subquery().is_(None)
    query = select(runs).where(runs.c.queue == number("queue"), runs.c.empty_after.is_not(None))
    return query.where(is_empty).order_by(runs.c.last).limit(100)


def _mark_not_empty(_: Sql) -> ClauseElement:
    is_it = (runs.c.queue == number("of")) & (runs.c.last == number("run"))
    return update(runs).where(is_it).values(empty_after=None)


def _clear_retries(_: Sql) -> ClauseElement:
    is_waiting = (partitions.c.queue == number("of")) & partitions.c.retry_at.is_not(None)
    return update(partitions).where(is_waiting).values(retry_at=None)


def _delete_runs(_: Sql) -> ClauseElement:
    oldest = select(func.min(partitions.c.first)).where(partitions.c.queue == number("queue"))
    is_over = runs.c.last < func.coalesce(oldest.scalar_subquery(), LAST_POSITION)
    return delete(runs).where(
        runs.c.queue == number("queue"), runs.c.empty_after.is_(None), is_over
    )


def _delete_names(_: Sql) -> ClauseElement:
    oldest = select(func.min(runs.c.time)).where(runs.c.queue == number("queue"))
    is_over = names.c.period_end < func.coalesce(oldest.scalar_subquery(), number("now"))
    return delete(names).where(names.c.queue == number("queue"), is_over)
