"""Sends one batch or file to the service, with retries. Safe to use from many threads.

It pools `http.client` connections itself because httpx is slow to import. With httpx, `send` took
75% more CPU time for a file of 10 records (0.20 s against 0.11 s), and 30% more for 190 MB.
"""

import select
import socket
import ssl
import threading
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection, IncompleteRead
from itertools import chain
from queue import Empty, SimpleQueue
from urllib.parse import SplitResult

from .. import __version__
from ..backoff import Backoff
from ..errors import Cause, SftpostError
from ..remote.http_responses import HttpResponse
from .display import warn

INTERRUPTED = "interrupted"
UNREACHABLE = "unreachable"
STEP_BYTES = 2**18
"""A body is sent in steps, and the timeout applies to each, so a slow link does not hit it."""

_RETRY_SECS = 300.0
_FIRST_CONNECTION_SECS = 5.0
"""Replaces `_RETRY_SECS` until one connection has succeeded, as the address may be wrong."""
_RETRY_NOTICE_SECS = 10.0
_MAX_RESPONSE_BYTES = 2**28
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}
"""Detects a dead link within 2 minutes of waiting for a response, and keeps a NAT's entry alive."""


@dataclass
class ServiceRequest:
    """One batch or file. Its fields are kept current during each attempt, for an interrupt."""

    headers: dict[str, str]
    body: Iterable[bytes]
    """Each attempt iterates over it again."""
    method: str = "POST"
    route: str = "/batches"
    """What follows the resource in the URL."""
    query: str = ""
    cause: str = ""
    """The `cause` in the last attempt's response, or `UNREACHABLE` if it could not connect."""
    may_have_landed: bool = False
    """Whether some attempt may have landed without a response that said so."""
    left_files: bool = False
    """Whether a failed attempt left a file on the server, or may have left one."""
    left_records: dict[str | None, int] = field(default_factory=dict)
    """By delivery: records that failed attempts left on the server, or may have left there."""

    @property
    def repeated(self) -> int:
        return sum(self.left_records.values())


@dataclass
class ServiceClient:
    """Sends requests to one resource of a running service."""

    url: SplitResult
    resource: str
    """What follows `/v1/` in the URL, such as `destinations/partner`."""
    headers: Mapping[str, str] = field(repr=False)
    timeout: float | None
    retry_for: float | None
    compression: str

    def __post_init__(self) -> None:
        self._path = f"{self.url.path.rstrip('/')}/v1/{self.resource}"
        self._tls = ssl.create_default_context() if self.url.scheme == "https" else None
        self._idle: SimpleQueue[HTTPConnection] = SimpleQueue()
        self._sockets: dict[HTTPConnection, socket.socket] = {}
        self._aborted = threading.Event()
        self._reached = False
        self._next_notice = 0.0

    def send(self, request: ServiceRequest) -> HttpResponse:
        """Returns the first response that a retry would not change. Raises when time is up."""
        self._prepare(request)
        first_failure, backoff = None, Backoff(first=0.2, cap=10)
        while True:
            try:
                response = self._attempt(request)
            except ssl.SSLCertVerificationError as error:
                reason = f"the certificate of {self.url.netloc} is not trusted"
                hint = "for a private authority, set SSL_CERT_FILE"
                raise SftpostError(f"{reason}: {error.verify_message}; {hint}") from None
            except (OSError, HTTPException) as error:
                self._raise_if_aborted()
                reason, retry_after = self._describe(error), 0.0
            else:
                if not response.is_retryable:
                    return response
                reason, retry_after = describe(response), response.retry_after
            first_failure = first_failure or time.monotonic()
            usual_secs = _RETRY_SECS if self._reached else _FIRST_CONNECTION_SECS
            retry_secs = usual_secs if self.retry_for is None else self.retry_for
            time_left = first_failure + retry_secs - time.monotonic()
            if time_left <= retry_after:
                hint = "raise --retry-for to try for longer" if self._reached else "check --url"
                raise SftpostError(f"{reason}; {hint}")
            if time.monotonic() >= self._next_notice:
                self._next_notice = time.monotonic() + _RETRY_NOTICE_SECS
                warn(f"retrying, as {reason}")
            self._raise_if_aborted(wait=min(time_left, max(retry_after, backoff.next_delay())))

    def abort(self) -> None:
        """Makes every call of `send` raise soon, unless it is blocked in connecting."""
        self._aborted.set()
        for sock in list(self._sockets.values()):
            with suppress(OSError):  # SSLSocket.shutdown would turn TLS off under the other thread
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def close(self) -> None:
        with suppress(Empty):
            while True:
                self._idle.get_nowait().close()

    def _raise_if_aborted(self, wait: float = 0) -> None:
        if self._aborted.wait(wait):
            raise SftpostError(INTERRUPTED)

    def _prepare(self, request: ServiceRequest) -> None:
        if self.compression != "none" and request.method != "GET":
            from ..compression.writing import compressor  # slow to load

            stream = compressor(self.compression)
            request.body = [*map(stream.compress, request.body), stream.finish()]
            request.headers["Content-Encoding"] = self.compression
        request.headers |= {
            **self.headers,
            "User-Agent": f"sftpost/{__version__}",
            "Idempotency-Key": str(uuid.uuid4()),
        }
        if "Content-Length" not in request.headers:
            request.headers["Content-Length"] = str(sum(map(len, request.body)))

    def _attempt(self, request: ServiceRequest) -> HttpResponse:
        connection = self._connection()
        try:
            if connection.sock is None:
                request.cause = UNREACHABLE
                _connect(connection)
            self._reached, request.cause = True, ""
            self._sockets[connection] = connection.sock
            self._raise_if_aborted()
            earlier = request.may_have_landed
            response = self._exchange(connection, request)
        except BaseException:
            connection.close()
            raise
        finally:
            self._idle.put(connection)
        files_left = response.parsed.landed + response.parsed.unconfirmed
        request.left_files |= bool(files_left) or response.parsed.cause == Cause.UNCONFIRMED
        # Each attempt at one delivery lists all its files, and its 200 has repeated none of them.
        delivery, left = response.parsed.id, request.left_records
        if response.is_success or files_left:
            earlier_records = 0 if delivery else left.get(None, 0)
            left[delivery] = earlier_records + sum(file.records for file in files_left)
        request.may_have_landed = earlier or (request.may_have_landed and response.may_have_landed)
        request.cause = response.parsed.cause
        return response

    def _connection(self) -> HTTPConnection:
        """An idle connection or a new one. Either may have to connect."""
        try:
            connection = self._idle.get_nowait()
        except Empty:
            if self._tls:
                return HTTPSConnection(self.url.netloc, timeout=self.timeout, context=self._tls)
            return HTTPConnection(self.url.netloc, timeout=self.timeout)
        # Reconnect if the other side has closed the idle connection, as load balancers do.
        # After a failed request on it, we could not tell whether the batch had landed.
        if connection.sock and select.select([connection.sock], [], [], 0)[0]:
            connection.close()
        return connection

    def _exchange(self, connection: HTTPConnection, request: ServiceRequest) -> HttpResponse:
        headers = {
            name: value.encode("latin-1" if name == "Content-Type" else "utf-8")
            for name, value in request.headers.items()
        }
        steps, sent_all = _steps(request), False
        first = next(steps, b"")  # before the headers, which are the whole request of an empty file
        query = "&".join(filter(None, [self.url.query, request.query]))
        target = self._path + request.route + (query and f"?{query}")
        # The response object is made now, so that its buffer can hold an early response.
        with HTTPResponse(connection.sock) as raw:
            connection.response_class = lambda *_, **__: raw  # type: ignore[assignment]
            # A proxy may respond with 413 and disconnect while the body is still being sent.
            with suppress(ConnectionError, ssl.SSLEOFError):
                connection.request(request.method, target, headers=headers)
                for step in filter(None, chain([first], steps)):
                    if step is not first and self._has_response(connection.sock, raw):
                        break
                    connection.send(step)
                else:
                    sent_all = True
            body = connection.getresponse().read(_MAX_RESPONSE_BYTES)
            if raw.length and raw.status < 300:
                raise IncompleteRead(b"")
        if not sent_all:
            connection.close()
        return HttpResponse(raw.status, raw.getheader("Retry-After"), body)

    def _has_response(self, sock: socket.socket, response: HTTPResponse) -> bool:
        """Does not wait. `select` would mistake a TLS session ticket for a response."""
        sock.setblocking(False)
        try:
            return response.fp.peek(1)[9:10] not in (b"", b"1")  # "HTTP/1.1 1xx" is not final
        except ssl.SSLWantReadError:
            return False
        finally:
            sock.settimeout(self.timeout)

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError) and not error.errno:
            return f"{self.url.netloc} was silent for {self.timeout:g} s"
        reason = getattr(error, "strerror", None) or "it ended without a whole answer"
        return f"the connection to {self.url.netloc} failed: {reason}"


def _steps(request: ServiceRequest) -> Iterator[memoryview]:
    """The body. The request cannot land before its last step is taken."""
    left = int(request.headers["Content-Length"])
    for part in request.body:
        for start in range(0, len(part), STEP_BYTES):
            left -= len(step := memoryview(part)[start : start + STEP_BYTES])
            request.may_have_landed |= not left
            yield step
    request.may_have_landed = True


def _connect(connection: HTTPConnection) -> None:
    connection.connect()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in filter(partial(hasattr, socket), _KEEPALIVE):
        connection.sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])


def describe(response: HttpResponse) -> str:
    return ": ".join(filter(None, [f"the service answered {response}", response.parsed.detail]))
