"""Builds the response for a batch's outcome or for an error."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any

import msgspec

from .. import errors
from ..receipts import Outcome

PROBLEM_JSON = "application/problem+json"

_STATUSES: dict[type, int] = {
    errors.MalformedError: 400,
    errors.UnauthorizedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.TooSlowError: 408,
    errors.NameTakenError: 409,
    errors.SupersededError: 409,
    errors.NothingToDecideError: 409,
    errors.NotQueuedError: 409,
    errors.NoQueueError: 409,
    errors.DeliveryCancelledError: 409,
    errors.LengthRequiredError: 411,
    errors.TooLargeError: 413,
    errors.UnsupportedError: 415,
    errors.ClientError: 422,
    errors.BufferFullError: 429,
    # Any other error is a 503, because log shippers retry that and drop a batch on most others.
    Exception: 503,
}


@dataclass(slots=True)
class RawResponse:
    """A JSON response that is sent without FastAPI."""

    status: int
    body: dict[str, Any]
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)

    def encode(self) -> tuple[list[tuple[bytes, bytes]], bytes]:
        try:
            content = msgspec.json.encode(self.body)
        except UnicodeEncodeError:  # a message quotes a name that is not valid Unicode
            content = json.dumps(msgspec.to_builtins(self.body)).encode()
        media_type = b"application/json" if self.status < 400 else PROBLEM_JSON.encode()
        headers = [(b"content-type", media_type), (b"content-length", b"%d" % len(content))]
        return headers + self.headers, content


def status_of(error: errors.SftpostError) -> int:
    return next(_STATUSES[cls] for cls in type(error).__mro__ if cls in _STATUSES)


def problem(status: int, detail: str, *headers: tuple[bytes, bytes]) -> RawResponse:
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status}
    return RawResponse(status, body | {"detail": detail}, list(headers))


def error_response(error: errors.SftpostError) -> RawResponse:
    status = status_of(error)
    response = problem(status, str(error))
    response.body |= {"cause": error.cause, **_error_members(error)}
    if status in (429, 503):
        seconds = getattr(error, "retry_after", errors.RetryableError.retry_after)
        response.headers.append((b"retry-after", b"%d" % seconds))
    if status == 401:
        response.headers.append((b"www-authenticate", b"Bearer"))
    if status == 408:
        response.headers.append((b"connection", b"close"))
    return response


def outcome_response(outcome: Outcome) -> RawResponse:
    if outcome.error:
        response = error_response(outcome.error)
        lists = {"landed": outcome.files, "unconfirmed": outcome.unconfirmed}
        response.body |= {name: files for name, files in lists.items() if files}
    else:
        response = _queued(outcome) if outcome.queued else _landed(outcome)
        if outcome.rejected:
            response.body["rejected"] = [
                _error_members(error) | {"cause": error.cause, "detail": error.reason}
                for error in outcome.rejected
            ]
    if outcome.id:
        response.body["id"] = f"{outcome.id:016x}"
    if outcome.replayed:
        response.headers.append((b"idempotent-replayed", b"true"))
    return response


def _landed(outcome: Outcome) -> RawResponse:
    landed_at = datetime.fromtimestamp(outcome.landed_at / 1e6, UTC)
    return RawResponse(
        200, {"records": outcome.records, "files": outcome.files, "landedAt": landed_at}
    )


def _queued(outcome: Outcome) -> RawResponse:
    body: dict[str, Any] = {"state": "queued", "records": outcome.records}
    if outcome.due_at:
        body["dueAt"] = datetime.fromtimestamp(outcome.due_at / 1e6, UTC)
    return RawResponse(202, body, [(b"location", b"/v1/deliveries/%016x" % (outcome.id or 0))])


def _error_members(error: Exception) -> dict[str, object]:
    if not isinstance(error, errors.ClientError):
        return {}
    members = {"record": error.record, "field": error.field, "hints": error.hints or None}
    return {name: value for name, value in members.items() if value is not None}
