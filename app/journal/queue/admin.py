"""What an admin can do to queued data: cancel a delivery, or release it to a new address."""

from collections import Counter

from sqlalchemy import select
from sqlalchemy.sql import ClauseElement

from ..entries import StoredFile
from ..schema import DeliveryState, Presence
from ..sql import Sql, Transaction, number
from . import landing, rows
from .reading import items_between, items_of
from .rows import LAST_POSITION, PartitionRow, QueueRow
from .runs import QueueSpec, forget_finished, open_queue
from .tables import items, partitions, uploads


def cancel(transaction: Transaction, delivery: int, key_life: int) -> StoredFile | bool:
    """Whether it was queued, or else the file that holds it and may have landed."""
    transaction.lock()
    own = items_of(transaction, delivery)
    first = {item.partition: item.position for item in reversed(own)}
    affected = list(filter(None, (rows.load_partition(transaction, id_) for id_ in first)))
    in_doubt: list[tuple[StoredFile, PartitionRow]] = []
    for partition in affected:
        is_in_file = first[partition.id] <= (partition.file_last or 0)
        if is_in_file and (file := landing.last_file(transaction, partition)):
            if _is_final_or_open(file):
                return file
            in_doubt += [(file, partition)] if file.state == Presence.UNCONFIRMED else []
    if not (queue := affected and rows.load_queue(transaction, affected[0].queue)):
        return False
    for file, partition in in_doubt:
        records = sum(item.records - item.landed for item in own if item.partition == partition.id)
        landing.add_shares(transaction, file.id, Counter({delivery: records}))
    landing.remove_items(transaction, queue, own)
    rows.add(
        transaction, uploads, [(delivery, queue.id, 0, sum(each.stored for each in own), None)]
    )
    state = DeliveryState.CANCELLED.value
    landing.end_deliveries(transaction, queue, [delivery], key_life, to=state, why=None, text=None)
    for partition in affected:
        _save_without(transaction, partition, first[partition.id])
    if not queue.deliveries:
        rows.clear_failure(queue)
        forget_finished(transaction, queue.id)
    rows.save(transaction, queue)
    return True


def release(transaction: Transaction, spec: QueueSpec) -> None:
    """The process that next delivers from the queue moves the items, before any other work."""
    queue = open_queue(transaction, spec)
    queue.release_to = spec.place
    rows.save(transaction, queue)


def release_some(transaction: Transaction, queue: QueueRow) -> bool:
    """Returns whether it moved any. Items whose file may have landed stay until that is known."""
    place = queue.release_to or 0
    elsewhere = transaction.fetch(_elsewhere, queue=queue.id, place=place)
    for row in elsewhere:
        old = PartitionRow(*row)
        if (file := landing.last_file(transaction, old)) and _is_final_or_open(file):
            continue
        new = PartitionRow.of(queue.id, place, old.key, old.first)
        new.seq, new.day_seq, new.day = old.seq, old.day_seq, old.day
        new = rows.load_partition(transaction, new.id) or new
        if (file := landing.last_file(transaction, new)) and _is_final_or_open(file):
            continue  # older items would count as part of that file
        moved = items_between(transaction, old.id, old.first, LAST_POSITION)
        rows.remove(transaction, items, [(old.id, item.position) for item in moved])
        for item in moved:
            item.partition = new.id
        rows.add(transaction, items, moved)
        new.run = new.job = new.file = new.file_last = new.file_records = old.job = None
        landing.save_partition(transaction, old)
        landing.save_partition(transaction, new)
        return True
    if not elsewhere:
        queue.release_to = None
    return False


def _is_final_or_open(file: StoredFile) -> bool:
    return landing.has_landed(file) or file.state == Presence.OPEN or file.needs_admin


def _save_without(transaction: Transaction, partition: PartitionRow, position: int) -> None:
    """Its item at `position` is cancelled. That may have been what held its next file up."""
    if position <= (partition.job_last or 0):
        partition.job = partition.retry_at = None
        if not items_between(transaction, partition.id, 0, partition.job_last or 0):
            rows.clear_failure(partition)
    if not items_between(transaction, partition.id, 0, partition.file_last or 0):
        partition.file = partition.file_last = partition.file_records = None
    landing.save_partition(transaction, partition)


def _elsewhere(_: Sql) -> ClauseElement:
    is_elsewhere = (partitions.c.place < number("place")) | (partitions.c.place > number("place"))
    return select(partitions).where(partitions.c.queue == number("queue"), is_elsewhere).limit(100)
