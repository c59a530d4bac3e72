"""Adds deliveries to a queue. One commit holds a delivery's key, its items and their content.

The blocks of a large delivery are uploaded first, in commits of their own, so that no transaction
is long. They count only once the delivery is stored.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    Column,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    bindparam,
    cast,
    delete,
    func,
    select,
)
from sqlalchemy.sql import ClauseElement

from .. import claims
from ..claims import Claim, Verdict
from ..entries import Delivery, landed_ranges
from ..schema import DeliveryState, deliveries, leases
from ..sql import Sql, Transaction, as_json, number
from . import rows
from .rows import Item, PartitionName, PartitionRow, QueueRow
from .runs import QueueSpec, open_queue
from .tables import blocks, items, partitions, uploads

_ROW_BYTES, _PAGE_BYTES = 160, 4096
_DELETED_AT_ONCE = 8
_SLICES = Table(
    "slices",
    MetaData(),
    Column("delivery", BigInteger),
    Column("number", BigInteger),
    Column("start", Integer),
    Column("length", Integer),
)
"""Not in the database: the columns of a parameter."""


@dataclass(slots=True)
class Piece:
    """The content of an item that is not stored yet."""

    partition: PartitionName
    records: int
    size: int
    """Before compression."""
    data: bytes
    """Empty once it has been uploaded."""
    stored: int = field(init=False)

    def __post_init__(self) -> None:
        size = len(self.data)  # SQLite may leave much of a row's first page unused
        self.stored = _ROW_BYTES + size + min(size, _PAGE_BYTES) // 2


@dataclass(eq=False, slots=True)
class NewDelivery:
    """A batch or file that has passed its checks."""

    delivery: Delivery
    pieces: list[Piece] = field(default_factory=list)
    uploaded: int = 0
    """How many of the first pieces have their blocks in the database."""

    @property
    def size(self) -> int:
        return sum(piece.size for piece in self.pieces)


class Refusal(Enum):
    """Why a delivery was not stored."""

    FULL = auto()
    LOST = auto()
    """Its uploaded blocks may have been deleted, as this process was silent for too long."""


class Stored(NamedTuple):
    """The result of `store` for each delivery, by its id, and the queue's next scheduled time."""

    refused: dict[int, Refusal | Claim]
    """A `Claim` has the delivery that already had the key."""
    next_run: int | None


def store(
    transaction: Transaction, lease: int, spec: QueueSpec, new: Sequence[NewDelivery], key_life: int
) -> Stored:
    queue = open_queue(transaction, spec)
    refused: dict[int, Refusal | Claim] = {}
    accepted: list[NewDelivery] = []
    taken = claims.taken_keys(transaction, [each.delivery for each in new if each.delivery.key])
    in_group: dict[int | None, Delivery] = {}
    room = spec.max_bytes - queue.bytes
    for each in new:
        delivery = each.delivery
        if first := in_group.get(delivery.key_scope):
            is_same = first.fingerprint == delivery.fingerprint
            refused[delivery.id] = Claim(Verdict.REPLAY if is_same else Verdict.OTHER_BODY, first)
        elif delivery.key_scope in taken and (claim := earlier(transaction, delivery, free=True)):
            refused[delivery.id] = claim
        elif each.uploaded and not _owns_upload(transaction, lease, delivery.id):
            refused[delivery.id] = Refusal.LOST
        elif each.pieces and (size := each.size) > room:
            refused[delivery.id] = Refusal.FULL
        else:
            room -= size if each.pieces else 0
            accepted.append(each)
            if delivery.key:
                in_group[delivery.key_scope] = delivery
    _insert(transaction, spec, queue, accepted, key_life)
    rows.save(transaction, queue)
    return Stored(refused, queue.next_run)


def earlier(transaction: Transaction, wanted: Delivery, *, free: bool = False) -> Claim | None:
    """The delivery that has the key, unless that is unused, or failed before there was a queue."""
    claim = claims.examine(transaction, wanted)
    has_failed = claim.verdict is Verdict.WRITE and not landed_ranges(claim.files)
    if claim.verdict is not Verdict.UNUSED and not has_failed:
        return claim
    if free:
        claims.free_key(transaction, claim.delivery.id)
    return None


def upload(
    transaction: Transaction, lease: int, spec: QueueSpec, new: NewDelivery
) -> Refusal | None:
    """Writes the blocks that `new` has gained. The uploads in progress count against `maxBytes`."""
    transaction.lock()
    id_, queue = new.delivery.id, rows.load_queue(transaction, spec.id)
    if new.uploaded and not _owns_upload(transaction, lease, id_):
        return Refusal.LOST
    [(others,)] = transaction.fetch(_other_uploads, queue=spec.id, delivery=id_)
    if (queue.bytes if queue else 0) + int(others or 0) + new.size > spec.max_bytes:
        return Refusal.FULL
    row = id_, spec.id, new.size, sum(piece.stored for piece in new.pieces), lease
    transaction.defer(rows.upsert(uploads), rows=as_json([row]))
    _insert_blocks(transaction, [new])
    return None


def unused_uploads(transaction: Transaction, lease: int, active: Collection[int]) -> list[int]:
    """The deliveries whose blocks can be deleted. `active` are this process's own uploads."""
    found = transaction.fetch(_uploads_of_nobody_else, lease=lease)
    return [delivery for (delivery,) in found if delivery not in active]


def delete_blocks(transaction: Transaction, delivery: int) -> bool:
    """Deletes some of an unused upload. Returns whether more is left."""
    transaction.lock()
    if not transaction.run(_disown, of=delivery):  # it has been stored since it was found
        return False
    if transaction.run(_delete_blocks, delivery=delivery) == _DELETED_AT_ONCE:
        return True
    rows.remove(transaction, uploads, [(delivery,)])
    return False


def _insert(
    transaction: Transaction,
    spec: QueueSpec,
    queue: QueueRow,
    accepted: list[NewDelivery],
    key_life: int,
) -> None:
    new_items: list[Item] = []
    by_name: dict[PartitionName, PartitionRow] = {}
    for each in accepted:
        delivery = each.delivery
        delivery.state = DeliveryState.QUEUED if each.pieces else DeliveryState.LANDED
        if not each.pieces:  # it has no records and makes no file
            delivery.ended = transaction.now()
            delivery.keep_until = delivery.ended + (key_life if delivery.key else 0)
        queue.deliveries += bool(each.pieces)
        for block, piece in enumerate(each.pieces):
            queue.position += 1
            if not (partition := by_name.get(piece.partition)):
                partition = PartitionRow.of(queue.id, spec.place, piece.partition, queue.position)
                by_name[piece.partition] = partition
            sizes = piece.records, piece.size, piece.stored
            new_items.append(Item(partition.id, queue.position, delivery.id, block, *sizes))
    queue.count(new_items, +1)
    if accepted:
        transaction.defer(_insert_deliveries, rows=as_json([each.delivery for each in accepted]))
    rows.add(transaction, partitions, list(by_name.values()))
    rows.add(transaction, items, new_items)
    rows.remove(transaction, uploads, [(each.delivery.id,) for each in accepted if each.uploaded])
    _insert_blocks(transaction, accepted)


def _insert_blocks(transaction: Transaction, new: Sequence[NewDelivery]) -> None:
    """All blocks travel as one parameter, as a statement for each would wait for the GIL."""
    slices, data, start = [], [], 1
    for each in new:
        for block, piece in enumerate(each.pieces[each.uploaded :], each.uploaded):
            slices.append((each.delivery.id, block, start, len(piece.data)))
            data.append(piece.data)
            start += len(piece.data)
    if slices:
        transaction.defer(_insert_slices, rows=as_json(slices), content=b"".join(data))


def _owns_upload(transaction: Transaction, lease: int, delivery: int) -> bool:
    return transaction.fetch(_upload_owner, delivery=delivery) == [(lease,)]


def _insert_deliveries(sql: Sql) -> Any:
    return sql.insert_rows(deliveries)


def _insert_slices(sql: Sql) -> Any:
    each, content = sql.rows(_SLICES).subquery(), bindparam("content", type_=LargeBinary)
    data = func.substr(cast(content, LargeBinary) if sql.is_postgresql else content, *each.c[2:])
    return sql.insert(blocks).from_select(blocks.c.keys(), select(*each.c[:2], data))


def _upload_owner(_: Sql) -> ClauseElement:
    return select(uploads.c.owner).where(uploads.c.delivery == number("delivery"))


def _other_uploads(_: Sql) -> ClauseElement:
    is_other = (uploads.c.queue == number("queue")) & (uploads.c.delivery != number("delivery"))
    return select(func.sum(uploads.c.bytes)).where(
        is_other, uploads.c.owner.in_(select(leases.c.id))
    )


def _uploads_of_nobody_else(_: Sql) -> ClauseElement:
    others = select(leases.c.id).where(leases.c.id != number("lease"))
    return select(uploads.c.delivery).where(func.coalesce(uploads.c.owner, 0).not_in(others))


def _disown(_: Sql) -> ClauseElement:
    return uploads.update().where(uploads.c.delivery == number("of")).values(owner=None)


def _delete_blocks(_: Sql) -> ClauseElement:
    is_own = blocks.c.delivery == number("delivery")
    some = select(blocks.c.number).where(is_own).limit(_DELETED_AT_ONCE).correlate(None)
    return delete(blocks).where(is_own, blocks.c.number.in_(some))
