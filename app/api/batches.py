"""`POST /v1/destinations/{id}/batches`, as a plain ASGI request that a destination can ingest."""

from collections.abc import Mapping
from dataclasses import dataclass

from starlette.types import Receive

from ..config.root import Token
from ..destination.request import BatchHeaders, DisconnectedError
from .headers import batch_headers

ARRIVED = "sftpost.arrived"
"""Set in a request's scope once its whole body is in memory, so that reading it needs no timer."""


@dataclass(slots=True)
class AsgiBatchRequest:
    """Implements `destination.request.BatchRequest`."""

    token: Token | None
    max_body_bytes: int
    body_has_arrived: bool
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
