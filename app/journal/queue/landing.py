"""Removes the items of a file that has landed, and marks their deliveries as landed.

A file may hold millions of deliveries, so this takes many transactions. Any process can go on
with it, as the partition keeps the file and its last item until the end.
"""

from collections import Counter
from typing import Any

from sqlalchemy import bindparam, case, func, select, update
from sqlalchemy.sql import ClauseElement

from ...units import MIB
from ..entries import StoredFile
from ..outcomes import IN_RECEIVERS_QUEUE, stored_file
from ..schema import RECEIVER_QUEUE, DeliveryState, Presence, deliveries, files, shares
from ..sql import Sql, Transaction, as_json, number
from . import rows, runs
from .reading import PAGE_ITEMS, in_pages, items_between
from .rows import NO_DELIVERY, Item, Kind, PartitionRow, QueueRow
from .tables import blocks, items, names, partitions

_LANDED = Presence.LANDED.value, Presence.INCOMPLETE.value
_BYTES_AT_ONCE = 16 * MIB


def last_file(transaction: Transaction, partition: PartitionRow) -> StoredFile | None:
    return stored_file(transaction, partition.file) if partition.file else None


def has_landed(file: StoredFile | None) -> bool:
    return bool(file and file.state in _LANDED)


def landed_partitions(transaction: Transaction) -> list[int]:
    """Those whose file has landed, and still has items."""
    return [id_ for (id_,) in transaction.fetch(_with_landed_file)]


def remove_landed(transaction: Transaction, partition_id: int, key_life: int) -> bool:
    """Returns whether it found anything to do."""
    transaction.lock()
    partition = rows.load_partition(transaction, partition_id)
    queue = partition and rows.load_queue(transaction, partition.queue)
    file = partition and last_file(transaction, partition)
    if not (partition and queue and file and has_landed(file)):
        return False
    remove_some(transaction, queue, partition, file, key_life)
    rows.save(transaction, queue)
    return True


def remove_some(
    transaction: Transaction,
    queue: QueueRow,
    partition: PartitionRow,
    file: StoredFile,
    key_life: int,
) -> None:
    """The caller saves `queue`."""
    found = items_between(transaction, partition.id, partition.first, partition.file_last or 0)
    page = list(next(in_pages(found, _BYTES_AT_ONCE), ()))
    is_last = len(page) == len(found) < PAGE_ITEMS or page[-1].position == partition.file_last
    counts: Counter[int] = Counter()
    for item in page:
        end = (
            (partition.file_records or 0) if item.position == partition.file_last else item.records
        )
        counts[item.delivery] += end - item.landed
        item.landed = end
    if page and page[-1].landed < page[-1].records:
        rows.save(transaction, page.pop())
    counts.pop(NO_DELIVERY, None)
    add_shares(transaction, file.id, counts)
    remove_items(transaction, queue, page)
    rows.remove(transaction, blocks, [(item.delivery, item.block) for item in page])
    is_queued = file.decided == RECEIVER_QUEUE
    outcome = {"to": DeliveryState.LANDED.value, "why": None, "text": None}
    if is_queued:
        outcome = {
            "to": DeliveryState.QUEUED.value,
            "why": RECEIVER_QUEUE,
            "text": IN_RECEIVERS_QUEUE,
        }
    end_deliveries(transaction, queue, list(counts), key_life, **outcome)
    rows.clear_failure(queue)
    rows.clear_failure(partition)
    if is_last:
        _protect_name(transaction, queue, partition, file.path)
        partition.job = partition.file = partition.file_last = partition.file_records = None
        partition.seq = partition.day_seq = partition.day = None
    save_partition(transaction, partition)
    if not queue.deliveries:
        runs.forget_finished(transaction, queue.id)


def add_shares(transaction: Transaction, file: int, records: Counter[int]) -> None:
    """`records` is by delivery."""
    new = [(delivery, file, count, None) for delivery, count in records.items()]
    transaction.defer(_add_shares, rows=as_json(new))


def remove_items(transaction: Transaction, queue: QueueRow, removed: list[Item]) -> None:
    rows.remove(transaction, items, [(item.partition, item.position) for item in removed])
    queue.count(removed, -1)


def end_deliveries(
    transaction: Transaction, queue: QueueRow, ids: list[int], key_life: int, **outcome: str | None
) -> None:
    """Gives those that have no item left the state `to`, with the cause `why` and detail `text`."""
    now = transaction.now()
    ended = transaction.run(_end, ids=as_json(ids), now=now, key_end=now + key_life, **outcome)
    queue.deliveries -= ended


def save_partition(transaction: Transaction, partition: PartitionRow) -> None:
    """After items were removed. It deletes a partition that has none left."""
    [(first,)] = transaction.fetch(_first_position, partition=partition.id)
    if first is None:
        rows.remove(transaction, partitions, [(partition.id,)])
    else:
        partition.first = first
        rows.save(transaction, partition)


def _protect_name(
    transaction: Transaction, queue: QueueRow, partition: PartitionRow, path: str
) -> None:
    """Also against the overdue runs behind it, which would replace it before it can be read."""
    run = partition.run and runs.run_from(transaction, queue.id, partition.run)
    if run and partition.kind != Kind.FILE:
        until = max(run.period_end, transaction.now(), (queue.next_run or 0) - 1)
        transaction.defer(rows.upsert(names), rows=as_json([(queue.id, path, until)]))


def _with_landed_file(_: Sql) -> ClauseElement:
    state = select(files.c.state).where(files.c.id == partitions.c.file).scalar_subquery()
    is_landed = (state == _LANDED[0]) | (state == _LANDED[1])
    return select(partitions.c.id).where(partitions.c.file > 0, is_landed)


def _first_position(_: Sql) -> ClauseElement:
    return select(func.min(items.c.position)).where(items.c.partition == number("partition"))


def _add_shares(sql: Sql) -> Any:
    insert = sql.insert_rows(shares)
    total = {"records": shares.c.records + insert.excluded.records}
    return insert.on_conflict_do_update(index_elements=["delivery", "file"], set_=total)


def _end(sql: Sql) -> ClauseElement:
    item = select(items.c.position).where(items.c.delivery == deliveries.c.id).limit(1)
    is_done = item.correlate(deliveries).scalar_subquery().is_(None)
    keep_until = case((deliveries.c.key.is_(None), number("now")), else_=number("key_end"))
    statement = update(deliveries).where(sql.is_listed(deliveries.c.id), is_done)
    statement = statement.values(state=bindparam("to"), ended=number("now"), keep_until=keep_until)
    return statement.values(cause=bindparam("why"), detail=bindparam("text"))
