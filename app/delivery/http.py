"""Delivers each file as the body of a POST request. It reads the whole file into memory first."""

import asyncio
from collections.abc import Iterable
from functools import partial

from .. import __version__, logs
from ..backoff import Backoff
from ..compression.writing import compressor
from ..config.checks import check_header_value
from ..config.http_destination import HttpDestination
from ..errors import (
    Cause,
    ClientError,
    InvalidRecordError,
    MalformedError,
    RemoteError,
    ServerRefusalError,
    SftpostError,
    TooLargeError,
)
from ..journal.intents import FileIntent
from ..journal.schema import RECEIVER_QUEUE
from ..remote.http import HttpEndpoint, UnreachableError
from ..remote.http_responses import HttpResponse
from ..templates import FileInfo
from ..threads import Offload
from .deliverer import Retrier
from .health import Health
from .settling import apply_if_unconfirmed
from .upload import FileStatus, Upload

_MAX_DETAIL_LENGTH = 500
_CLIENT_ERRORS = {400: MalformedError, 413: TooLargeError, 422: InvalidRecordError}
_HINTS = {
    401: (Cause.SIGN_IN, "Check the token"),
    403: (Cause.PERMISSION, "Check what the token may do"),
    404: (Cause.NO_DIRECTORY, "Check the url"),
    415: (Cause.SERVER, "Check that it takes NDJSON, and this compression"),
}


async def check_http(settings: HttpDestination) -> str:
    """For `sftpost check`: says what worked, or raises a `RemoteError` with a hint."""
    endpoint = HttpEndpoint(settings)
    await endpoint.connect()
    return f"connected to {endpoint.name}; posted nothing, so path and token are not proven"


class HttpUploader:
    """Posts a file with an `Idempotency-Key`, and its prefix as `X-Destination-Prefix`."""

    name_growth = 0

    def __init__(self, settings: HttpDestination, health: Health, offload: Offload) -> None:
        self._settings = settings
        self._health = health
        self._offload = offload
        self._now = asyncio.get_running_loop().time
        self._endpoint = HttpEndpoint(settings)
        self._uploads = 0
        self._retry_after_ends = 0.0
        """When the receiver's last Retry-After ends. No file is posted before then."""

    def check_file(self, file: FileInfo) -> None:
        pass

    def fail_fast(self, prefix: str) -> None:
        if prefix != prefix.strip(" "):
            reason = "the prefix starts or ends with a space, which a header cannot carry"
            raise InvalidRecordError(reason, field="__destination.prefix")

    async def upload(self, upload: Upload, retrier: Retrier) -> None:
        self._uploads += 1
        try:
            chunks = [chunk async for chunk in upload.body.read()]
            content = await self._offload(partial(self._compress, chunks))
            key = upload.intent.content_key or upload.file.name
            await retrier.run(upload, partial(self._attempt, upload, key, content))
        except RemoteError:
            self._health.up = False
            raise
        finally:
            self._uploads -= 1

    def blames_folder(self, upload: Upload, error: RemoteError) -> bool:
        return False

    async def delete(self, path: str) -> FileStatus:
        """A request cannot be undone."""
        return FileStatus.COMMITTED

    async def can_examine(self, *, connect: bool) -> bool:
        return True

    async def settle(self, intent: FileIntent) -> None:
        """Nothing shows whether a request arrived. A repeat is posted with the same key."""
        apply_if_unconfirmed(intent, "resend")

    async def maintain(self) -> None:
        """While down and idle, tries to connect, so that `up` recovers without an upload."""
        backoff = Backoff(first=1.5, cap=30.0, factor=1.5)
        try:
            while True:
                last = self._health.last_error
                may_be_offline = last is None or last.cause in (Cause.CONNECTION, Cause.HOST_KEY)
                if may_be_offline and not self._health.up and not self._uploads:
                    await self._try_to_connect()
                if self._health.up:
                    backoff.reset()
                await asyncio.sleep(backoff.next_delay())
        finally:
            await self._endpoint.close()

    async def _try_to_connect(self) -> None:
        error_before = self._health.last_error
        try:
            await self._endpoint.connect()
        except RemoteError as error:
            self._health.record_failure(error)
        else:
            if self._health.last_error is error_before:  # else a POST has failed meanwhile
                self._health.mark_up()

    def _compress(self, chunks: list[bytes]) -> bytes:
        stream = compressor(self._settings.compression)
        return b"".join([*map(stream.compress, chunks), stream.finish()])

    async def _attempt(self, upload: Upload, key: str, content: bytes, seconds_left: float) -> None:
        await self._wait_for_retry_after(min(seconds_left, self._settings.retry_for_secs))
        configured = _configured_headers(self._settings)
        await upload.record_intent(upload.path)
        headers = _headers(self._settings, upload, key) | configured
        response = await self._post(upload, headers, content)
        if response.is_success:
            if response.is_queued:
                upload.intent.entry.decided = RECEIVER_QUEUE
            upload.mark_landed(may_delete=False)
            if left_out := len(response.parsed.rejected):
                name = self._settings.id
                logs.warning("the receiver left records out", destination=name, records=left_out)
            return
        error = _error_for(response, self._endpoint.name, configured.values())
        if isinstance(error, ClientError):
            self._health.mark_up()
        else:
            self._retry_after_ends = self._now() + response.retry_after
        raise error

    async def _wait_for_retry_after(self, at_most: float) -> None:
        seconds = self._retry_after_ends - self._now()
        if seconds > max(0, at_most):
            asked = f"{self._endpoint.name} asked for no request for another {seconds:.0f} s"
            raise ServerRefusalError(f"{asked} (Retry-After)", Cause.SERVER, permanent=True)
        await asyncio.sleep(seconds)

    async def _post(self, upload: Upload, headers: dict[str, str], content: bytes) -> HttpResponse:
        status_before, upload.status = upload.status, FileStatus.UNKNOWN
        try:
            response = await self._endpoint.post(headers, content)
        except (UnreachableError, ServerRefusalError):
            upload.status = status_before
            raise
        except RemoteError as error:
            if error.cause is Cause.STALL:
                self._health.on_stall("write")
            raise
        if not response.may_have_landed:
            upload.status = status_before
        return response


def _headers(settings: HttpDestination, upload: Upload, key: str) -> dict[str, str]:
    headers = {
        "user-agent": f"sftpost/{__version__}",
        "accept-encoding": "identity",
        "content-type": "application/x-ndjson",
        "content-encoding": "" if settings.compression == "none" else settings.compression,
        # The next request waits for this response, so a receiving sftpost must not delay it.
        "prefer": "wait=0",
        "idempotency-key": key,
        "x-destination-prefix": upload.file.prefix,
        "x-record-type": upload.file.record_type,
    }
    return {name: value for name, value in headers.items() if value}


def _configured_headers(settings: HttpDestination) -> dict[str, str]:
    """The `headers` and `token` settings. Credentials are read each time, as they can rotate."""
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


def _error_for(response: HttpResponse, host: str, secrets: Iterable[str]) -> SftpostError:
    message = f"{host} answered {response}{_quotable_detail(response, secrets)}"
    if cls := _CLIENT_ERRORS.get(response.status):
        return cls(f"{message}. Lower maxBatchBytes" if response.status == 413 else message)
    if response.parsed.cause == Cause.UNCONFIRMED:  # another sftpost, with ifUnconfirmed: fail
        return ServerRefusalError(message, Cause.UNCONFIRMED, permanent=True)
    # For a request with a key, 409 means that an earlier attempt is still in progress.
    if response.is_retryable or response.status == 409:
        return ServerRefusalError(message, Cause.SERVER)
    redirect = "Redirects are not followed; set url to the final address"
    default = redirect if response.status < 400 else "Check the url and headers"
    cause, hint = _HINTS.get(response.status, (Cause.SERVER, default))
    return ServerRefusalError(f"{message}. {hint}", cause, permanent=True)


def _quotable_detail(response: HttpResponse, secrets: Iterable[str]) -> str:
    """Quotes only another sftpost, as other servers' responses may repeat a record or a header."""
    problem = response.parsed
    if not (problem.cause and problem.detail and b'"about:blank"' in response.body):
        return ""
    if any(word in problem.detail for secret in secrets for word in secret.split()[-1:]):
        return ""
    counted = ", counting records within one request" if problem.record else ""
    return f"{counted}: {problem.detail[:_MAX_DETAIL_LENGTH]}"
