"""Builds the response for a batch's outcome or for an error."""

import json
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import msgspec

from .. import errors
from ..receipts import Outcome

PROBLEM_JSON = "application/problem+json"

_STATUSES: dict[type, tuple[int, str]] = {
    errors.MalformedError: (400, "malformed"),
    errors.UnauthorizedError: (401, "unauthorized"),
    errors.ForbiddenError: (403, "forbidden"),
    errors.NotFoundError: (404, "not_found"),
    errors.TooSlowError: (408, "too_slow"),
    errors.NameTakenError: (409, "name_taken"),
    errors.SupersededError: (409, "superseded"),
    errors.NothingToDecideError: (409, "nothing_to_decide"),
    errors.LengthRequiredError: (411, "length_required"),
    errors.TooLargeError: (413, "too_large"),
    errors.UnsupportedError: (415, "unsupported"),
    errors.ClientError: (422, "unfit"),
    errors.BufferFullError: (429, "no_room"),
    errors.GeneratedNameTakenError: (503, "name_taken"),
    errors.ShuttingDownError: (503, "shutting_down"),
    # Any other error is a 503, because log shippers retry that and drop a batch on most others.
    Exception: (503, "try_later"),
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


def status_and_cause(error: Exception) -> tuple[int, str]:
    """The HTTP status, and a short fixed word for programs and logs."""
    status, cause = next(_STATUSES[cls] for cls in type(error).__mro__ if cls in _STATUSES)
    return status, error.cause if isinstance(error, errors.RemoteError) else cause


def problem(status: int, detail: str, *headers: tuple[bytes, bytes]) -> RawResponse:
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status}
    return RawResponse(status, body | {"detail": detail}, list(headers))


def error_response(error: errors.SftpostError) -> RawResponse:
    status, cause = status_and_cause(error)
    response = problem(status, str(error))
    response.body |= {"cause": cause, **_error_members(error)}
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
        return response
    body: dict[str, Any] = {"records": outcome.records, "files": outcome.files}
    if outcome.rejected:
        body["rejected"] = [
            _error_members(error) | {"cause": status_and_cause(error)[1], "detail": error.reason}
            for error in outcome.rejected
        ]
    return RawResponse(200, body)


def _error_members(error: Exception) -> dict[str, object]:
    if not isinstance(error, errors.ClientError):
        return {}
    members = {"record": error.record, "field": error.field, "hints": error.hints or None}
    return {name: value for name, value in members.items() if value is not None}
