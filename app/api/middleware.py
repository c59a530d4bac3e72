"""What every request passes through: its id, access control, and an answer whatever happens."""

import itertools
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import logs
from ..config.root import Config, Token
from ..destination.destination import Destination
from ..destination.request import DisconnectedError
from ..errors import ForbiddenError, NotFoundError, RemoteError, RetryableError, SftpostError
from .auth import Authenticator
from .batches import ARRIVED, AsgiBatchRequest
from .headers import combine_repeated
from .responses import answer_for, answer_for_error, cause_of, status_of

_BATCHES = re.compile(r"/v1/destinations/([^/]+)/batches")
_USABLE_ID = re.compile(rb"[!-~]{1,200}")
_PROCESS_TAG = secrets.token_hex(6).encode()
_serials = itertools.count(1)


@dataclass(slots=True)
class _Exchange:
    request_id: bytes
    raw_send: Send
    token: Token | None = None
    destination: str | None = None
    answered: bool = False

    async def send(self, message: Message) -> None:
        if not self.answered:
            self.answered = True
            message["headers"] = [*message["headers"], (b"x-request-id", self.request_id)]
        await self.raw_send(message)

    def log(self, error: SftpostError) -> None:
        # A refusal's own words may quote a record, so they go to the caller alone.
        remote = error if isinstance(error, RemoteError) else None
        logs.warning(
            "request failed",
            status=status_of(error),
            destination=self.destination,
            cause=cause_of(error),
            path=remote and remote.path,
            detail=remote and str(remote),
            record=getattr(error, "record", None),
            token=self.token and self.token.name,
            request_id=self.request_id.decode(),
        )


def find_destination(
    destinations: Mapping[str, Destination], name: str, token: Token | None
) -> Destination:
    if name not in destinations:
        known = [other for other in destinations if not token or token.may_use_destination(other)]
        raise NotFoundError(f"there is no destination {name!r}; there are: {', '.join(known)}")
    if token and not token.may_use_destination(name):
        raise ForbiddenError(f"the token {token.name} may not use the destination {name}")
    return destinations[name]


class RequestMiddleware:
    """Serves batches itself, and hands all else to `others`."""

    def __init__(
        self, config: Config, destinations: Mapping[str, Destination], others: ASGIApp
    ) -> None:
        self._access = Authenticator(config)
        self._max_body_bytes = config.max_body_bytes
        self._destinations = destinations
        self._others = others

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id")
        if request_id is None or not _USABLE_ID.fullmatch(request_id):
            request_id = b"%b-%d" % (_PROCESS_TAG, next(_serials))
        exchange = _Exchange(request_id, send)
        try:
            if len(headers) < len(scope["headers"]):
                headers = combine_repeated(scope["headers"])
            await self._route(scope, headers, receive, exchange)
        except DisconnectedError:
            return
        except SftpostError as error:
            exchange.log(error)
            await answer_for_error(error).send_to(exchange.send)
        except Exception as error:  # noqa: BLE001 - nothing is ever a 500
            logs.bug("request failed", error, request_id=request_id.decode())
            if not exchange.answered:
                failure = RetryableError("sftpost failed; its log has the details")
                await answer_for_error(failure).send_to(exchange.send)

    async def _route(
        self, scope: Scope, headers: dict[bytes, bytes], receive: Receive, exchange: _Exchange
    ) -> None:
        if scope["path"].startswith("/v1"):
            exchange.token = self._access.caller(headers)
        batches = _BATCHES.fullmatch(scope["path"]) if scope["method"] == "POST" else None
        if not batches:
            await self._others({**scope, "token": exchange.token}, receive, exchange.send)
            return
        destination = find_destination(self._destinations, batches[1], exchange.token)
        exchange.destination = batches[1]
        arrived = scope.get(ARRIVED, False)
        request = AsgiBatchRequest(exchange.token, self._max_body_bytes, arrived, headers, receive)
        outcome = await destination.ingest(request)
        if outcome.error:
            exchange.log(outcome.error)
        answer = answer_for(outcome)
        if destination.draining:
            answer.headers.append((b"connection", b"close"))
        await answer.send_to(exchange.send)
