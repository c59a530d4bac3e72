"""The routes under `/v1/deliveries`, and their models."""

import re
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BeforeValidator, ConfigDict, Field, StrictBool

from .. import logs
from ..config.root import Token
from ..errors import (
    MalformedError,
    NotFoundError,
    NothingToDecideError,
    RetryableError,
    SftpostError,
)
from ..journal import outcomes
from ..journal.entries import StoredFile
from ..journal.lookup import LAST_ID, Found, Search, find_deliveries, first_id_at
from ..journal.queue.status import QueuedDelivery, queued_deliveries
from ..journal.schema import SLOT_BITS, DeliveryState, Presence
from ..journal.sql import Transaction
from ..runtime import Runtime
from .auth import check_admin, sees_all_deliveries
from .dependencies import Id, RuntimeDep, TokenDep, read_body
from .models import EPOCH, MICROSECOND, Model, as_time
from .openapi import problems

_ID = "[0-7][0-9a-fA-F]{15}"
_PROBLEMS = {
    400: "A filter or the body has the wrong form.",
    404: "The journal has no such delivery that the token may see.",
    409: "The delivery has no unconfirmed file.",
    503: "The database is down, or the delivery is being settled. Retry.",
}

router = APIRouter(prefix="/v1/deliveries")


class DeliveryFile(Model):
    """A file that holds records of the delivery, or may."""

    path: str
    """Relative to the destination's directory."""
    records: int
    """This delivery's share of the file."""
    bytes: int
    """The whole file's size."""
    sha256: str
    """Of the whole file, as it is stored."""
    state: Literal["landing", "landed", "incomplete", "unconfirmed"]
    """An `incomplete` file has landed, and its control file is not known to have."""
    control_file: str | None
    """The path of an `incomplete` file's control file, while that may still land or have landed."""
    decided: str | None
    """The value of `ifUnconfirmed`, `admin` or `receiver_queue`, if that stood in for evidence."""


class DeliveryStatus(Model):
    """A batch or whole file, and what became of it."""

    id: str
    destination: str
    token: str | None
    """The name of the token that sent it."""
    key: str | None
    """Its `Idempotency-Key`."""
    request_id: str | None
    """The `X-Request-Id` of its first attempt."""
    state: DeliveryState
    records: int | None
    """Null until the batch has been validated, and 0 for a whole file."""
    rejected: int
    """Records left out under maxErrorCount."""
    received_at: datetime
    landed_at: datetime | None
    due_at: datetime | None
    """While it is queued: the scheduled time of its file."""
    files: list[DeliveryFile]
    cause: str | None
    """Why it has not landed, as a fixed word for programs."""
    detail: str | None


class Deliveries(Model):
    """A list of deliveries."""

    deliveries: list[DeliveryStatus]


class Confirmation(Model):
    """What the partner says of a delivery's unconfirmed files."""

    model_config = ConfigDict(extra="forbid")

    arrived: StrictBool
    path: str | None = None
    """The one file that this is about. Default: all but control files, which must be named."""


def _parse_time(text: str) -> datetime:
    try:
        time = datetime.fromisoformat(text.upper())
    except ValueError:
        hint = ", with its + written as %2B" if re.search(r":\d\d(\.\d+)? \d\d", text) else ""
        raise ValueError(f"must be a time such as 2027-03-31 or 2027-03-31T14:30Z{hint}") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


_Time = Annotated[datetime, BeforeValidator(_parse_time)]
_Text = Annotated[str, Field(min_length=1)]


class Filters(Model):
    """The query of a list. A delivery must match all that are given."""

    model_config = ConfigDict(validate_by_name=False)

    destination: _Text | None = None
    key: _Text | None = None
    """An `Idempotency-Key`."""
    request_id: _Text | None = None
    """An `X-Request-Id`."""
    path: _Text | None = None
    """The whole path of one of its files."""
    state: DeliveryState | None = None
    since: _Time | None = None
    """Received at or after this time. Without an offset, it is in UTC."""
    until: _Time | None = None
    """Received before this time."""
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    before: Annotated[str, Field(pattern=f"^{_ID}$")] | None = None
    """A delivery's id."""


@router.get("", responses=problems(400, 401, 403, 503, texts=_PROBLEMS))
async def list_deliveries(
    filters: Annotated[Filters, Query()], request: Request, runtime: RuntimeDep, token: TokenDep
) -> Deliveries:
    """Newest first. A token sees its own deliveries, and an admin or a viewer sees all."""
    _check_names([name for name, _ in request.query_params.multi_items()])
    if filters.since and filters.until and filters.since >= filters.until:
        raise MalformedError("since must be before until, which is not included")
    end = _id_at(filters.until) if filters.until else LAST_ID
    search = Search(
        lowest=_id_at(filters.since) if filters.since else 0,
        highest=min(end, int(filters.before, 16) if filters.before else LAST_ID) - 1,
        destinations=[filters.destination] if filters.destination else None,
        **filters.model_dump(include={"key", "request_id", "path", "state", "limit"}),
    )
    await runtime.journal.commit()
    return Deliveries(deliveries=await _find(runtime, search, token))


@router.get("/{id}", responses=problems(401, 403, 404, 503, texts=_PROBLEMS))
async def get_delivery(name: Id, runtime: RuntimeDep, token: TokenDep) -> DeliveryStatus:
    """One delivery, by the `id` in its response."""
    if not re.fullmatch(_ID, name):
        hint = "an id has 16 hexadecimal digits. For an Idempotency-Key, use the filter key"
        raise NotFoundError(f"there is no delivery {name!r}; {hint}")
    await runtime.journal.commit()
    for delivery in await _find(runtime, Search(int(name, 16), int(name, 16)), token):
        return delivery
    whose = f" that the token {token.name} may see" if token else ""
    raise NotFoundError(f"the journal has no delivery {name}{whose}")


@router.post(
    "/{id}/confirmation",
    responses=problems(400, 401, 403, 404, 409, 503, texts=_PROBLEMS),
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": Confirmation.model_json_schema()}},
        }
    },
)
async def confirm_delivery(
    name: Id, request: Request, runtime: RuntimeDep, token: TokenDep
) -> DeliveryStatus:
    """Records whether its unconfirmed files arrived. Where there are tokens, it needs an admin's.

    It settles the other deliveries in those files too.
    """
    check_admin(token, "confirm deliveries")
    given = await read_body(request, Confirmation, '{"arrived": true} or {"arrived": false}')
    answer, journal = given.model_dump(), runtime.journal
    delivery = await get_delivery(name, runtime, token)

    def decide(transaction: Transaction) -> bool:
        transaction.lock()
        queued = queued_deliveries(transaction, [id_ := int(name, 16)], {})
        files = queued[id_].files if queued else ()
        return outcomes.decide(transaction, id_, journal.key_life, from_queue=files, **answer)

    if not await runtime.queues.change(decide):
        raise _undecided(delivery, answer["path"])
    logs.info("delivery confirmed", id=delivery.id, **answer, token=token and token.name)
    return await get_delivery(name, runtime, token)


def _undecided(delivery: DeliveryStatus, path: str | None) -> SftpostError:
    """Why an answer for `path` has changed nothing."""
    files = [file for file in delivery.files if path in (None, file.path, file.control_file)]
    if delivery.state in (DeliveryState.UNCONFIRMED, DeliveryState.QUEUED) and any(
        file.state == "unconfirmed" or (path and path == file.control_file) for file in files
    ):
        return RetryableError("sftpost is looking for its file on the server just now; retry")
    for file in files:
        if file.control_file:
            reason = f"{file.path} has landed, and only its control file is in doubt"
            return NothingToDecideError(f"{reason}; answer for the path {file.control_file}")
    reason = f"has no unconfirmed file to decide on; its state is {delivery.state}"
    return NothingToDecideError(f"the delivery {delivery.id} {reason}")


def _check_names(names: list[str]) -> None:
    """A filter that was ignored would list deliveries which the caller takes for matches."""
    known = [str(field.alias) for field in Filters.model_fields.values()]
    for index, name in enumerate(names):
        if name not in known:
            raise MalformedError(f"there is no filter {name!r}; there are: {', '.join(known)}")
        if name in names[:index]:
            raise MalformedError(f"the filter {name} is given twice")


async def _find(runtime: Runtime, search: Search, token: Token | None) -> list[DeliveryStatus]:
    if token and not sees_all_deliveries(token):
        search = replace(search, token=token.name)
    if token and (token.destinations is not None or token.sources is not None):
        names = search.destinations or token.destinations or ()
        search = replace(search, destinations=[n for n in names if token.may_use("destination", n)])

    def read(transaction: Transaction) -> list[DeliveryStatus]:
        found = find_deliveries(transaction, search)
        ids = [each.delivery.id for each in found if each.delivery.state == DeliveryState.QUEUED]
        queued = queued_deliveries(transaction, ids, runtime.queues.specs) if ids else {}
        return [_status(each, queued.get(each.delivery.id)) for each in found]

    return await runtime.journal.database.read(read)


def _id_at(time: datetime) -> int:
    return first_id_at((time - EPOCH) // MICROSECOND)


def _status(found: Found, queued: QueuedDelivery | None) -> DeliveryStatus:
    delivery = found.delivery
    ended = delivery.ended if delivery.state == DeliveryState.LANDED else None
    files = [_file(file, delivery.state) for file in found.files]
    if queued:
        in_progress = DeliveryState.UNCONFIRMED if queued.cause else DeliveryState.LANDING
        files += [_file(file, in_progress) for file in queued.files]
    return DeliveryStatus(
        id=f"{delivery.id:016x}",
        destination=found.destination,
        token=found.token,
        key=delivery.key,
        request_id=delivery.request_id,
        state=delivery.state,
        records=delivery.records,
        rejected=delivery.rejected or 0,
        received_at=as_time(delivery.id >> SLOT_BITS),
        landed_at=as_time(ended),
        due_at=as_time(queued and queued.due_at),
        files=files,
        cause=(queued or delivery).cause,
        detail=(queued or delivery).detail,
    )


def _file(file: StoredFile, delivery_state: str) -> DeliveryFile:
    state = "incomplete" if file.control_file else file.state
    if state == Presence.OPEN:
        state = "landing" if delivery_state == DeliveryState.LANDING else "unconfirmed"
    return DeliveryFile.model_validate(file._asdict() | {"bytes": file.size, "state": state})
