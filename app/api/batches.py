"""`POST /v1/destinations/{id}/batches`, as a plain ASGI request that a destination can ingest."""

from collections.abc import Awaitable, Mapping
from dataclasses import dataclass

from starlette.types import Receive

from ..config.root import Token
from ..destination.destination import Destination
from ..destination.request import BatchHeaders, DisconnectedError
from ..receipts import Outcome
from .headers import batch_headers


def post_batch(
    destination: Destination,
    token: Token | None,
    max_body_bytes: int,
    headers: Mapping[bytes, bytes],
    receive: Receive,
) -> Awaitable[Outcome]:
    return destination.ingest(AsgiBatchRequest(token, max_body_bytes, headers, receive))


@dataclass(slots=True)
class AsgiBatchRequest:
    """Implements `destination.request.BatchRequest`."""

    token: Token | None
    max_body_bytes: int
    _headers: Mapping[bytes, bytes]
    _receive: Receive

    def headers(self) -> BatchHeaders:
        return batch_headers(self._headers)

    async def receive(self) -> tuple[bytes, bool]:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise DisconnectedError
        return message.get("body", b""), message.get("more_body", False)

    async def wait_for_disconnect(self) -> None:
        await self._receive()  # after the body, ASGI's only message is the disconnect
