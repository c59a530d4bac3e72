"""The one map from errors to statuses, and the bodies of answers."""

import json
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.types import Send

from .. import errors
from ..receipts import Outcome

PROBLEM_JSON = "application/problem+json"

_KINDS: dict[type, tuple[int, str]] = {
    errors.MalformedError: (400, "malformed"),
    errors.UnauthorizedError: (401, "unauthorized"),
    errors.ForbiddenError: (403, "forbidden"),
    errors.NotFoundError: (404, "not_found"),
    errors.TooSlowError: (408, "too_slow"),
    errors.NameTakenError: (409, "name_taken"),
    errors.LengthRequiredError: (411, "length_required"),
    errors.TooLargeError: (413, "too_large"),
    errors.UnsupportedError: (415, "unsupported"),
    errors.ClientError: (422, "unfit"),
    errors.BufferFullError: (429, "no_room"),
    errors.ShuttingDownError: (503, "shutting_down"),
    # Whatever is not known to be the caller's fault is a 503: shippers drop data on the rest.
    Exception: (503, "try_later"),
}


@dataclass(slots=True)
class RawResponse:
    status: int
    body: dict[str, Any]
    headers: list[tuple[bytes, bytes]] = field(default_factory=list)

    def encode(self) -> tuple[list[tuple[bytes, bytes]], bytes]:
        content = _encode(self.body)
        kind = b"application/json" if self.status < 400 else PROBLEM_JSON.encode()
        headers = [(b"content-type", kind), (b"content-length", b"%d" % len(content))]
        return headers + self.headers, content

    async def send_to(self, send: Send) -> None:
        headers, content = self.encode()
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": content})


def status_of(error: Exception) -> int:
    return _kind_of(error)[0]


def cause_of(error: Exception) -> str:
    """A short, fixed word for programs and logs."""
    return error.cause if isinstance(error, errors.RemoteError) else _kind_of(error)[1]


def _kind_of(error: Exception) -> tuple[int, str]:
    return next(_KINDS[kind] for kind in type(error).__mro__ if kind in _KINDS)


def problem(status: int, detail: str, **members: object) -> RawResponse:
    body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status}
    return RawResponse(status, body | {"detail": detail} | members)


def answer_for_error(error: errors.SftpostError) -> RawResponse:
    answer = problem(status_of(error), str(error), cause=cause_of(error), **_place(error))
    if answer.status in (429, 503):
        seconds = getattr(error, "retry_after", errors.RetryableError.retry_after)
        answer.headers.append((b"retry-after", b"%d" % seconds))
    if answer.status == 401:
        answer.headers.append((b"www-authenticate", b"Bearer"))
    if answer.status == 408:
        answer.headers.append((b"connection", b"close"))
    return answer


def answer_for(outcome: Outcome) -> RawResponse:
    if outcome.error:
        answer = answer_for_error(outcome.error)
        lists = {"landed": outcome.files, "unconfirmed": outcome.unconfirmed}
        answer.body |= {name: files for name, files in lists.items() if files}
        return answer
    body: dict[str, Any] = {"records": outcome.records, "files": outcome.files}
    if outcome.rejected:
        body["rejected"] = [
            _place(error) | {"cause": cause_of(error), "detail": error.reason}
            for error in outcome.rejected
        ]
    return RawResponse(200, body)


def _place(error: Exception) -> dict[str, object]:
    if not isinstance(error, errors.ClientError):
        return {}
    place = {"record": error.record, "field": error.field, "hints": error.hints or None}
    return {name: value for name, value in place.items() if value is not None}


def _encode(body: dict[str, Any]) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:  # a message quotes a name that is not valid Unicode
        return json.dumps(msgspec.to_builtins(body)).encode()
