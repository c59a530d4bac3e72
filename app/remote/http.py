"""Posts to one URL.

It uses httpx's transport without its client, so there are no redirects, cookies, proxies or netrc.
No message holds the URL's path, a header or the library's own text, which can quote either.
"""

import asyncio
import os
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from pathlib import Path

import httpx

from ..errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from .http_responses import Reply

_STEP_BYTES = 2**18
_MAX_REPLY_BYTES = 2**20


class UnreachableError(ConnectionLostError):
    """Nothing was sent."""


class HttpEndpoint:
    def __init__(self, url: str, ca_file: Path | None, patience: float) -> None:
        self._url = httpx.URL(url)
        self._patience = patience
        self._tls = None
        if self._url.scheme == "https":
            self._tls = ssl.create_default_context(cafile=ca_file)
        self._transport = httpx.AsyncHTTPTransport(verify=self._tls or False, trust_env=False)
        self.name = self._url.netloc.decode()

    async def connect(self) -> None:
        """Proves that the host takes a connection, and sends it no request."""
        port = self._url.port or (443 if self._tls else 80)
        try:
            async with asyncio.timeout(self._patience):
                _, writer = await asyncio.open_connection(self._url.host, port, ssl=self._tls)
        except OSError as error:
            raise self._unreachable(error) from None
        writer.transport.abort()

    async def post(self, headers: Mapping[str, str], body: bytes) -> Reply:
        request = httpx.Request(
            "POST",
            self._url,
            headers=httpx.Headers({**headers, "content-length": str(len(body))}, "utf-8"),
            content=_in_steps(body),
            extensions={"timeout": httpx.Timeout(self._patience).as_dict()},
        )
        try:
            response = await self._transport.handle_async_request(request)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise self._unreachable(error) from None
        except httpx.TimeoutException:
            message = f"{self.name} was silent for {self._patience:g} s (stallAfterSecs)"
            raise ConnectionLostError(message, Cause.STALL) from None
        except (httpx.TransportError, OSError):
            message = f"the connection to {self.name} ended without an HTTP answer"
            raise ConnectionLostError(message, Cause.CONNECTION) from None
        content = await self._read(response)
        return Reply(response.status_code, response.headers.get("retry-after"), content)

    async def close(self) -> None:
        await self._transport.aclose()

    async def _read(self, response: httpx.Response) -> bytes:
        """The status stands even if the body after it is cut off, slow or endless."""
        content = bytearray()
        chunks = response.aiter_raw()
        try:
            with suppress(httpx.TransportError, OSError):
                async with asyncio.timeout(self._patience):
                    while len(content) < _MAX_REPLY_BYTES and (chunk := await anext(chunks, b"")):
                        content += chunk
        finally:
            await response.aclose()
        return bytes(content)

    def _unreachable(self, error: BaseException) -> RemoteError:
        reason = "no answer"
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, ssl.SSLCertVerificationError):
                message = f"the certificate of {self.name} is not trusted: {cause.verify_message}"
                remedy = "For a private authority, set caFile"
                return ServerRefusalError(f"{message}. {remedy}", Cause.HOST_KEY, permanent=True)
            if isinstance(cause, ssl.SSLError):
                reason = "TLS failed; check that the port serves https"
                break
            if isinstance(cause, OSError) and cause.errno:
                reason = os.strerror(cause.errno) if cause.errno > 0 else str(cause.strerror)
            cause = cause.__cause__ or cause.__context__
        return UnreachableError(f"cannot connect to {self.name}: {reason}", Cause.CONNECTION)


async def _in_steps(body: bytes) -> AsyncIterator[bytes]:
    """Each step has its own time limit, so that a slow link that keeps moving never stalls."""
    for start in range(0, len(body), _STEP_BYTES):
        yield body[start : start + _STEP_BYTES]
