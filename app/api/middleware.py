"""Gives every request an id, authenticates it, routes it, and turns any error into a problem."""

import itertools
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import logs
from ..config.root import Config, Token
from ..destination.destination import Destination
from ..destination.request import DisconnectedError
from ..errors import RemoteError, RetryableError, SftpostError
from ..receipts import Outcome
from .auth import Authenticator, find
from .batches import post_batch
from .headers import combine_repeated
from .openapi import batches_operation
from .responses import RawResponse, error_response, outcome_response, problem, status_and_cause

Headers = Mapping[bytes, bytes]

_VALID_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
_PROCESS_TAG = secrets.token_hex(6).encode()
_request_numbers = itertools.count(1)


@dataclass(frozen=True, slots=True)
class RawRoute:
    """A route to the destination `{id}` that bypasses FastAPI, which costs small batches 41%."""

    method: str
    path: str
    handle: Callable[[Destination, Token | None, int, Headers, Receive], Awaitable[Outcome]]
    openapi_operation: Callable[[], dict[str, Any]]


RAW_ROUTES = (RawRoute("POST", "/v1/destinations/{id}/batches", post_batch, batches_operation),)
_PATTERNS = [(re.compile(route.path.format(id="([^/]+)")), route) for route in RAW_ROUTES]


def _match_raw_route(path: str) -> tuple[RawRoute | None, str]:
    """The route, if one matches, and the destination's id."""
    for pattern, route in _PATTERNS:
        if match := pattern.fullmatch(path):
            return route, match[1]
    return None, ""


@dataclass(slots=True)
class _RequestContext:
    """Sends one request's response with its `X-Request-Id`, and logs its failure."""

    request_id: bytes
    asgi_send: Send
    token: Token | None = None
    destination: str | None = None
    response_started: bool = False

    def send(self, message: Message) -> Awaitable[None]:
        if not self.response_started:
            self.response_started = True
            message["headers"] = [*message["headers"], (b"x-request-id", self.request_id)]
        return self.asgi_send(message)

    async def respond(self, response: RawResponse) -> None:
        headers, content = response.encode()
        start = {"type": "http.response.start", "status": response.status, "headers": headers}
        await self.send(start)
        await self.asgi_send({"type": "http.response.body", "body": content})

    def log_failure(self, error: SftpostError) -> None:
        # Only a remote error's text is logged, because any other may quote a record.
        remote = error if isinstance(error, RemoteError) else None
        status, cause = status_and_cause(error)
        logs.warning(
            "request failed",
            status=status,
            destination=self.destination,
            cause=cause,
            path=remote and remote.path,
            detail=remote and str(remote),
            record=getattr(error, "record", None),
            token=self.token and self.token.name,
            request_id=self.request_id.decode(),
        )


class RequestMiddleware:
    """The outermost ASGI application. It serves `RAW_ROUTES`, and passes the rest to `app`."""

    def __init__(
        self, config: Config, destinations: Mapping[str, Destination], app: ASGIApp
    ) -> None:
        self._authenticator = Authenticator(config)
        self._max_body_bytes = config.max_body_bytes
        self._destinations = destinations
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id")
        if request_id is None or not _VALID_REQUEST_ID.fullmatch(request_id):
            request_id = b"%b-%d" % (_PROCESS_TAG, next(_request_numbers))
        context = _RequestContext(request_id, send)
        try:
            if len(headers) < len(scope["headers"]):
                headers = combine_repeated(scope["headers"])
            await self._route(scope, headers, receive, context)
        except DisconnectedError:
            return
        except SftpostError as error:
            context.log_failure(error)
            await context.respond(error_response(error))
        except Exception as error:  # noqa: BLE001 - a bug is a 503 too, so that clients retry
            logs.bug("request failed", error, request_id=request_id.decode())
            if not context.response_started:
                failure = RetryableError("sftpost failed; its log has the details")
                await context.respond(error_response(failure))

    async def _route(
        self, scope: Scope, headers: Headers, receive: Receive, context: _RequestContext
    ) -> None:
        if scope["path"].startswith("/v1"):
            context.token = self._authenticator.authenticate(headers)
        route, name = _match_raw_route(scope["path"])
        if route is None:
            await self._app({**scope, "token": context.token}, receive, context.send)
            return
        if scope["method"] != route.method:
            response = problem(405, "Method Not Allowed")
            response.headers.append((b"allow", route.method.encode()))
            await context.respond(response)
            return
        destination = find("destination", self._destinations, name, context.token)
        context.destination = name
        limit = self._max_body_bytes
        outcome = await route.handle(destination, context.token, limit, headers, receive)
        if outcome.error:
            context.log_failure(outcome.error)
        response = outcome_response(outcome)
        if destination.draining:
            response.headers.append((b"connection", b"close"))
        await context.respond(response)
