"""Posts one batch to the service until it has a verdict. Safe to use from many threads."""

import http.client
import random
import select
import ssl
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from urllib.parse import SplitResult, quote

from .. import __version__
from ..errors import SftpostError
from ..remote.http_responses import Reply

FIRST_PAUSE = 0.2
LONGEST_PAUSE = 10.0
FIRST_CONTACT_SECS = 5.0
"""How long to try, by default, an address that has never taken a connection: it may be wrong."""
USUAL_RETRY_SECS = 300.0

_MAX_REPLY_BYTES = 2**28
_STEP_BYTES = 2**18
_NETWORK = (OSError, http.client.HTTPException)


@dataclass
class Request:
    """One batch, and what is known of it at every moment, as the user can interrupt."""

    headers: dict[str, str]
    body: list[bytes]
    key: str = field(default_factory=lambda: str(uuid.uuid4()))
    in_doubt: bool = False
    """Whether some attempt may have landed without our hearing of it."""
    repeated: int = 0
    """Records that failed attempts left on the server, or may have left there."""


@dataclass
class ServiceClient:
    url: SplitResult
    destination: str
    headers: Mapping[str, str] = field(repr=False)
    timeout: float
    retry_for: float | None
    compression: str

    def __post_init__(self) -> None:
        base, query = self.url.path.rstrip("/"), self.url.query and f"?{self.url.query}"
        name = quote(self.destination, safe="", errors="surrogateescape")
        self._path = f"{base}/v1/destinations/{name}/batches{query}"
        self._tls = ssl.create_default_context() if self.url.scheme == "https" else None
        self._idle: SimpleQueue[http.client.HTTPConnection] = SimpleQueue()
        self._reached = False

    def post(self, request: Request, on_retry: Callable[[str], None]) -> Reply:
        """Gives the first answer that a retry would not change; raises when time is up."""
        self._prepare(request)
        first_failure, pause = None, FIRST_PAUSE
        while True:
            try:
                reply = self._attempt(request)
            except ssl.SSLCertVerificationError as error:
                fault = f"the certificate of {self.url.netloc} is not trusted"
                remedy = "for a private authority, set SSL_CERT_FILE"
                raise SftpostError(f"{fault}: {error.verify_message}; {remedy}") from None
            except _NETWORK as error:
                trouble, asked = self._describe(error), 0.0
            else:
                if not reply.is_retryable:
                    return reply
                trouble, asked = describe(reply), reply.retry_after
            first_failure = first_failure or time.monotonic()
            left = first_failure + self._patience - time.monotonic()
            if left <= asked:
                remedy = "raise --retry-for to try for longer" if self._reached else "check --url"
                raise SftpostError(f"{trouble}; {remedy}")
            on_retry(trouble)
            time.sleep(min(left, max(asked, pause * random.uniform(0.5, 1))))
            pause = min(2 * pause, LONGEST_PAUSE)

    def close(self) -> None:
        with suppress(Empty):
            while True:
                self._idle.get_nowait().close()

    @property
    def _patience(self) -> float:
        if self.retry_for is not None:
            return self.retry_for
        return USUAL_RETRY_SECS if self._reached else FIRST_CONTACT_SECS

    def _prepare(self, request: Request) -> None:
        if self.compression != "none":
            from ..compression.writing import compressor  # slow to load

            stream = compressor(self.compression)
            request.body = [*map(stream.compress, request.body), stream.finish()]
            request.headers["Content-Encoding"] = self.compression
        request.headers |= {
            **self.headers,
            "User-Agent": f"sftpost/{__version__}",
            "Idempotency-Key": request.key,
            "Content-Length": str(sum(map(len, request.body))),
        }

    def _attempt(self, request: Request) -> Reply:
        connection = self._connection()
        earlier, request.in_doubt = request.in_doubt, True
        try:
            reply = self._exchange(connection, request)
        except _NETWORK:
            connection.close()
            raise
        self._idle.put(connection)
        left = sum(file.records for file in reply.parsed.landed + reply.parsed.unconfirmed)
        request.repeated += left
        request.in_doubt = earlier or reply.may_have_landed
        return reply

    def _connection(self) -> http.client.HTTPConnection:
        try:
            connection = self._idle.get_nowait()
        except Empty:
            netloc, timeout = self.url.netloc, self.timeout
            connection = (
                http.client.HTTPSConnection(netloc, timeout=timeout, context=self._tls)
                if self._tls
                else http.client.HTTPConnection(netloc, timeout=timeout)
            )
        # A balancer closes an idle connection. Posting into that would put the batch in doubt.
        if connection.sock and select.select([connection.sock], [], [], 0)[0]:
            connection.close()
        if connection.sock is None:
            try:
                connection.connect()
            except OSError:
                connection.close()
                raise
        self._reached = True
        return connection

    def _exchange(self, connection: http.client.HTTPConnection, request: Request) -> Reply:
        headers = {
            name: value.encode("latin-1" if name == "Content-Type" else "utf-8")
            for name, value in request.headers.items()
        }
        # The time limit is for each step, so that a slow link that keeps moving is not given up.
        steps = (
            memoryview(part)[start : start + _STEP_BYTES]
            for part in request.body
            for start in range(0, len(part), _STEP_BYTES)
        )
        whole = False
        # A proxy may answer 413 and hang up while the body is still being sent.
        with suppress(ConnectionError, ssl.SSLEOFError):
            connection.request("POST", self._path, steps, headers)
            whole = True
        with connection.getresponse() as response:
            body = response.read(_MAX_REPLY_BYTES)
            if response.length and response.status < 300:
                raise http.client.IncompleteRead(b"")
        if not whole:
            connection.close()
        return Reply(response.status, response.getheader("Retry-After"), body)

    def _describe(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"{self.url.netloc} was silent for {self.timeout:g} s"
        reason = getattr(error, "strerror", None) or "it ended without a whole answer"
        return f"the connection to {self.url.netloc} failed: {reason}"


def describe(reply: Reply) -> str:
    detail = reply.parsed.detail
    return f"the service answered {reply}: {detail}" if detail else f"the service answered {reply}"
