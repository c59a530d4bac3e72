"""The routes that cancel or download a queued delivery."""

from functools import partial

from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from .. import logs
from ..destination.queue.download import download
from ..errors import NotQueuedError
from ..journal.entries import StoredFile
from ..journal.queue import admin
from ..journal.schema import DeliveryState
from .auth import check_admin
from .deliveries import DeliveryStatus, get_delivery
from .dependencies import Id, RuntimeDep, TokenDep
from .openapi import problems

_TEXTS = {
    404: "The journal has no such delivery that the token may see.",
    409: "The delivery is not queued, or its file is landing.",
    503: "The database is down. Retry.",
}
_PROBLEMS = problems(401, 403, 404, 409, 503, texts=_TEXTS)
_NOT_A_PAGE = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}

router = APIRouter(prefix="/v1/deliveries")


@router.delete("/{id}", responses=_PROBLEMS)
async def cancel_delivery(name: Id, runtime: RuntimeDep, token: TokenDep) -> DeliveryStatus:
    """Removes a queued delivery for good. Where there are tokens, it needs an admin's."""
    check_admin(token, "cancel deliveries")
    await get_delivery(name, runtime, token)
    cancel = partial(admin.cancel, delivery=int(name, 16), key_life=runtime.journal.key_life)
    result = await runtime.queues.change(cancel)
    if isinstance(result, StoredFile):
        raise NotQueuedError(
            f"it cannot be cancelled, as {result.path} holds it and may have landed"
        )
    delivery = await get_delivery(name, runtime, token)
    if delivery.state != DeliveryState.CANCELLED:
        reason = delivery.detail if delivery.state == DeliveryState.QUEUED else None
        reason = reason or f"its state is {delivery.state}"
        raise NotQueuedError(f"the delivery {delivery.id} is not in the queue: {reason}")
    if result:
        logs.info("delivery cancelled", id=delivery.id, token=token and token.name)
    return delivery


@router.get(
    "/{id}/content",
    response_class=StreamingResponse,
    responses={200: {"content": {"*/*": {}}}} | _PROBLEMS,
)
async def download_delivery(name: Id, runtime: RuntimeDep, token: TokenDep) -> StreamingResponse:
    """A queued file, or a queued batch's records. Where there are tokens, it needs an admin's."""
    check_admin(token, "download deliveries")
    await get_delivery(name, runtime, token)
    media_type, content = await download(runtime.journal.database, int(name, 16))
    return StreamingResponse(content, headers=_NOT_A_PAGE | {"Content-Type": media_type})
