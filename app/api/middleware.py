"""Gives every request an id, authenticates it, routes it, and turns any error into a problem."""

import itertools
import re
import secrets
from collections.abc import Awaitable
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import logs
from ..config.root import Config, Token
from ..destination.destination import Destination
from ..destination.request import DisconnectedError
from ..errors import RemoteError, RetryableError, SftpostError
from .auth import Authenticator, check_method, find
from .request import AsgiRequest, combine_repeated
from .responses import RawResponse, error_response, outcome_response, problem, status_of

_OWN_PATHS = re.compile(r"/v1/destinations/([^/]+)/(?:batches|(files(?:/.*)?))", re.DOTALL)
_VALID_REQUEST_ID = re.compile(rb"[!-~]{1,200}")
_PROCESS_TAG = secrets.token_hex(6).encode()
_request_numbers = itertools.count(1)


@dataclass(slots=True)
class _Context:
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
        logs.warning(
            "request failed",
            status=status_of(error),
            destination=self.destination,
            cause=error.cause,
            path=remote and remote.path,
            detail=remote and str(remote),
            record=getattr(error, "record", None),
            token=self.token and self.token.name,
            request_id=self.request_id.decode(),
        )


class RequestMiddleware:
    """The outermost ASGI application. It serves batches and files: FastAPI would cost 41%."""

    def __init__(self, config: Config, destinations: dict[str, Destination], app: ASGIApp) -> None:
        self._authenticator = Authenticator(config)
        self._max_body_bytes = config.max_body_bytes
        self._destinations = destinations
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        request_id = headers.get(b"x-request-id")
        if request_id is None or not _VALID_REQUEST_ID.fullmatch(request_id):
            request_id = b"%b-%d" % (_PROCESS_TAG, next(_request_numbers))
        context = _Context(request_id, send)
        try:
            if len(headers) < len(scope["headers"]):
                headers = combine_repeated(scope["headers"])
            if scope["path"].startswith("/v1"):
                context.token = self._authenticator.authenticate(headers)
                check_method(context.token, scope["method"])
            if match := _OWN_PATHS.fullmatch(scope["path"]):
                await self._deliver(match, scope, headers, receive, context)
            else:
                await self._app({**scope, "token": context.token}, receive, context.send)
        except DisconnectedError:
            return
        except SftpostError as error:
            context.log_failure(error)
            if not context.response_started:  # else the server cuts the connection
                await context.respond(error_response(error))
        except Exception as error:  # noqa: BLE001 - a bug is a 503 too, so that clients retry
            logs.bug("request failed", error, request_id=request_id.decode())
            if not context.response_started:
                failure = RetryableError("sftpost failed; its log has the details")
                await context.respond(error_response(failure))

    async def _deliver(
        self,
        route: re.Match[str],
        scope: Scope,
        headers: dict[bytes, bytes],
        receive: Receive,
        context: _Context,
    ) -> None:
        name, is_file = route[1], route[2] is not None
        if scope["method"] != (allowed := "PUT" if is_file else "POST"):
            detail = f"Method Not Allowed; use {allowed}"
            await context.respond(problem(405, detail, (b"allow", allowed.encode())))
            return
        destination = find("destination", self._destinations, name, context.token)
        context.destination = name
        request = AsgiRequest(
            context.token,
            context.request_id.decode(),
            self._max_body_bytes,
            headers,
            receive,
            scope.get("disconnect"),
        )
        if is_file:  # `scope["path"]` has U+FFFD in place of bytes that are not UTF-8
            request.file_path = b"/".join(unquote_to_bytes(scope["raw_path"]).split(b"/")[5:])
            request.trailers = scope.get("trailers", ())
            outcome = await destination.put(request)
        else:
            outcome = await destination.ingest(request)
        if outcome.error:
            context.log_failure(outcome.error)
        response = outcome_response(outcome)
        if destination.draining:
            response.headers.append((b"connection", b"close"))
        await context.respond(response)
