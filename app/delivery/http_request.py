"""The headers of a body's request, and what its answer means for the batch. No I/O."""

from collections.abc import Iterable

from .. import __version__, paths
from ..config.http_destination import HttpDestination
from ..config.urls import check_header_value
from ..errors import (
    Cause,
    InvalidRecordError,
    MalformedError,
    ServerRefusalError,
    SftpostError,
    TooLargeError,
    remote_error,
)
from ..remote.http_responses import Reply
from .uploader import Upload

_MAX_DETAIL = 500
_REFUSALS = {400: MalformedError, 413: TooLargeError, 422: InvalidRecordError}
_REMEDIES = {
    401: (Cause.SIGN_IN, "Check the token"),
    403: (Cause.PERMISSION, "Check what the token may do"),
    404: (Cause.NO_DIRECTORY, "Check the url"),
    415: (Cause.SERVER, "Check that it takes NDJSON, and this compression"),
}


def own_headers(settings: HttpDestination) -> dict[str, str]:
    """The operator's headers, any of which may be secret. Credentials are read anew."""
    try:
        headers = {
            name.lower(): value if isinstance(value, str) else value.credential.read().strip()
            for name, value in settings.headers.items()
        }
        if settings.token:
            headers["authorization"] = f"Bearer {settings.token.read().strip()}"
        return {name: check_header_value(value) for name, value in headers.items()}
    except ValueError as error:
        message = f"the credential of the token or a header cannot be used: {error}"
        raise ServerRefusalError(message, Cause.SIGN_IN, permanent=True) from None


def usual_headers(settings: HttpDestination, parcel: Upload) -> dict[str, str]:
    """The pool names a body with its prefix and a random id, which serves as its key."""
    headers = {
        "user-agent": f"sftpost/{__version__}",
        "accept-encoding": "identity",
        "content-type": "application/x-ndjson",
        "content-encoding": "" if settings.compression == "none" else settings.compression,
        # The next body waits for this one's answer, so another sftpost must not hold it.
        "prefer": "wait=0",
        "idempotency-key": parcel.path[-paths.ID_LENGTH :],
        "x-destination-prefix": parcel.path[: -paths.ID_LENGTH],
        "x-record-type": parcel.record_type,
    }
    return {name: value for name, value in headers.items() if value}


def failure_of(reply: Reply, host: str, secrets: Iterable[str]) -> SftpostError:
    message = f"{host} answered {reply}{_detail(reply, secrets)}"
    if refusal := _REFUSALS.get(reply.status):
        return refusal(f"{message}. Lower maxBatchBytes" if reply.status == 413 else message)
    if reply.parsed.cause == Cause.UNCONFIRMED:  # another sftpost, with ifUnconfirmed: fail
        return ServerRefusalError(message, Cause.UNCONFIRMED, permanent=True)
    # With a key, 409 says that an earlier attempt is still being worked on.
    if reply.is_retryable or reply.status == 409:
        return ServerRefusalError(message, Cause.SERVER)
    usual = "Redirects are not followed; set url to the final address"
    cause, remedy = _REMEDIES.get(
        reply.status, (Cause.SERVER, usual if reply.status < 400 else "Check the url and headers")
    )
    return remote_error(f"{message}. {remedy}", cause, permanent=True)


def _detail(reply: Reply, secrets: Iterable[str]) -> str:
    """Only another sftpost is quoted: other servers' answers may repeat a record or a header."""
    verdict = reply.parsed
    if not (verdict.cause and verdict.detail and b'"about:blank"' in reply.body):
        return ""
    if any(word in verdict.detail for secret in secrets for word in secret.split()[-1:]):
        return ""
    counted = ", counting records within one request" if verdict.record else ""
    return f"{counted}: {verdict.detail[:_MAX_DETAIL]}"
