"""Works out the state of a delivery that no process owns, from the states of its files."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import msgspec
from sqlalchemy import bindparam, case, exists, select, update
from sqlalchemy.sql import ClauseElement

from .entries import Delivery, Intent, StoredFile, landed_ranges
from .schema import FINAL_STATES, RECEIVER_QUEUE, DeliveryState, Presence, deliveries, files, shares
from .sql import Sql, Transaction, as_json, number

INTERRUPTED = "interrupted"
"""The `cause` of a delivery whose process ended, or lost its lease."""
IN_RECEIVERS_QUEUE = "the receiver, another sftpost, has queued it; see that one's journal"
_FILE_COLUMNS = ("intent", "id", "path", "bytes", "sha256", "state", "decided")
_SETTLED_COLUMNS = ("id", "state", "ended", "keep_until", "cause", "detail")


def stored_files(transaction: Transaction, ids: Collection[int]) -> dict[int, list[StoredFile]]:
    """The files of these deliveries, by delivery. Those that are absent are included."""
    found: dict[int, list[StoredFile]] = defaultdict(list)
    for delivery, *columns in transaction.fetch(_files_of, ids=as_json(ids)):
        found[delivery].append(_stored_file(*columns))
    return found


def stored_file(transaction: Transaction, id_: int) -> StoredFile | None:
    """As no delivery's share."""
    rows = transaction.fetch(_file, file=id_)
    return _stored_file(*rows[0], 0, None) if rows else None


def deliveries_in(transaction: Transaction, file_ids: Collection[int]) -> list[int]:
    return [delivery for (delivery,) in transaction.fetch(_deliveries_in, ids=as_json(file_ids))]


def reconcile(transaction: Transaction, ids: Collection[int], key_life: int) -> None:
    """Updates those of the deliveries that have no owner and have not landed."""
    if not ids:
        return
    transaction.lock()
    rows, now, by_delivery = [], transaction.now(), stored_files(transaction, ids)
    for columns in transaction.fetch(_unowned, ids=as_json(ids)):
        delivery = Delivery(*columns)
        state = _state_of(delivery, own := by_delivery[delivery.id])
        has_landed = state is DeliveryState.LANDED
        failure = (None, None) if has_landed else (delivery.cause, delivery.detail)
        if has_landed and any(file.decided == RECEIVER_QUEUE for file in own):
            state, failure = DeliveryState.QUEUED, (RECEIVER_QUEUE, IN_RECEIVERS_QUEUE)
        ended = now if has_landed else delivery.ended or now
        keep_until: int | None = ended
        if delivery.key:
            is_unfinished = any(file.state == Presence.OPEN or file.needs_admin for file in own)
            keep_until = None if is_unfinished and not has_landed else now + key_life
        rows.append((delivery.id, state, ended, keep_until, *failure))
    transaction.run(_update, rows=as_json(rows))


def decide(
    transaction: Transaction,
    delivery: int,
    key_life: int,
    *,
    arrived: bool,
    path: str | None = None,
    from_queue: Sequence[StoredFile] = (),
) -> bool:
    """Records an admin's word on a delivery's unconfirmed files, or on that at `path`.

    False if it has none. The other deliveries in those files are settled too. A control file must
    be named, as a yes that was meant for its data file would leave the partner without it.
    `from_queue` are the files of a delivery that is queued, which have no shares yet.
    """
    transaction.lock()
    if not (from_queue or transaction.fetch(_unowned, ids=as_json([delivery]))):
        return False
    own = from_queue or stored_files(transaction, [delivery])[delivery]
    ids = [file.id for file in own if file.is_asked_about(path)]
    undecided = transaction.fetch(_undecided, ids=as_json(ids))
    for id_, text, is_replaced in undecided:
        state, rest = _after_answer(None if is_replaced else text, arrived=arrived)
        transaction.run(_decide, file=id_, decision=state.value, rest=rest)
    reconcile(transaction, deliveries_in(transaction, ids) if undecided else [], key_life)
    return bool(undecided)


def _stored_file(text: str | None, *columns: Any) -> StoredFile:
    file = StoredFile(*columns)
    if text and (intent := msgspec.json.decode(text, type=Intent)).has_landed:
        return file._replace(control_file=intent.control_path)
    return file


def _after_answer(text: str | None, *, arrived: bool) -> tuple[Presence, str | None]:
    """The file's state and intent. It is open again if only its control file is missing."""
    intent = msgspec.json.decode(text, type=Intent) if text else None
    # Once the data file is known to have landed, the answer is about the control file.
    if intent and intent.keyed and intent.control_path and intent.has_landed != arrived:
        intent.has_landed, intent.may_assume, intent.control_temporary = True, True, None
        return Presence.OPEN, msgspec.json.encode(intent).decode()
    missing = Presence.INCOMPLETE if intent and intent.has_landed else Presence.ABSENT
    return Presence.LANDED if arrived else missing, None


def _state_of(delivery: Delivery, own: Sequence[StoredFile]) -> DeliveryState:
    landed = [file for file in own if file.state == Presence.LANDED]
    if delivery.key:  # a resent file holds records that another may hold too
        count = sum(end - start for start, end in landed_ranges(landed))
    else:
        count = sum(file.records for file in landed)
    if landed and delivery.records is not None and count >= delivery.records:
        return DeliveryState.LANDED
    if any(file.state in (Presence.OPEN, Presence.UNCONFIRMED) for file in own):
        return DeliveryState.UNCONFIRMED
    # Records without a key land while the database is down too, and then have no intent.
    has_intents = own and sum(file.records for file in own) >= (delivery.records or 0)
    if delivery.cause == INTERRUPTED and not (delivery.key or has_intents):
        return DeliveryState.UNCONFIRMED
    return DeliveryState.FAILED


def _files_of(sql: Sql) -> ClauseElement:
    query = select(shares.c.delivery, *files.c[_FILE_COLUMNS], shares.c.records, shares.c.ranges)
    query = query.join_from(shares, files, shares.c.file == files.c.id)
    return query.where(sql.is_listed(shares.c.delivery)).order_by(shares.c.delivery, shares.c.file)


def _file(_: Sql) -> ClauseElement:
    return select(*files.c[_FILE_COLUMNS]).where(files.c.id == number("file"))


def _deliveries_in(sql: Sql) -> ClauseElement:
    return select(shares.c.delivery).distinct().where(sql.is_listed(shares.c.file))


def _unowned(sql: Sql) -> ClauseElement:
    is_open = [deliveries.c.state != state.value for state in FINAL_STATES]
    query = select(deliveries).where(sql.is_listed(deliveries.c.id), deliveries.c.owner.is_(None))
    return query.where(*is_open)


def _update(sql: Sql) -> ClauseElement:
    new = sql.rows(deliveries, _SETTLED_COLUMNS).subquery()
    values = {name: new.c[name] for name in _SETTLED_COLUMNS[1:]}
    return update(deliveries).where(deliveries.c.id == new.c.id).values(values)


def _undecided(sql: Sql) -> ClauseElement:
    state, other = files.c.state, files.alias()
    is_unknown = (state == Presence.OPEN.value) | (state == Presence.UNCONFIRMED.value)
    has_name = (other.c.path == files.c.path) & (other.c.place == files.c.place)
    is_newer = (other.c.turn > files.c.turn) & (other.c.state != Presence.ABSENT.value)
    is_replaced = case((files.c.turn.is_not(None), exists().where(has_name, is_newer)))
    query = select(files.c.id, files.c.intent, is_replaced)
    return query.where(sql.is_listed(files.c.id), is_unknown, files.c.owner.is_(None))


def _decide(_: Sql) -> ClauseElement:
    statement = update(files).where(files.c.id == number("file"))
    return statement.values(state=bindparam("decision"), decided="admin", intent=bindparam("rest"))
