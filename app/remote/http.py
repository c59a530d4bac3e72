"""The HTTP client behind an HTTP destination.

It uses httpx's transport without its client, so it ignores redirects, cookies and HTTP_PROXY.
Errors leave out the URL's path, the headers and httpx's own text, which may hold secrets.
"""

import asyncio
import os
import socket
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from typing import Any

import httpx
from anyio.abc import SocketStream
from httpcore._backends.anyio import AnyIOStream

from ..config.http_destination import HttpDestination
from ..errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError
from .http_responses import HttpResponse
from .proxy import connect_through
from .reconnect import AuthBackoff, hash_secrets

_CHUNK_BYTES = 2**18
_MAX_REPLY_BYTES = 2**20


class UnreachableError(ConnectionLostError):
    """No connection could be made, so nothing was sent."""


class HttpEndpoint:
    """Posts to one URL. `stallAfterSecs` limits each connect, read and write."""

    def __init__(self, settings: HttpDestination) -> None:
        self._url = httpx.URL(settings.url)
        self._timeout, self._proxy = settings.stall_after_secs, settings.proxy
        self._proxy_auth = AuthBackoff(lambda: hash_secrets(proxy=settings.proxy))
        is_https = self._url.scheme == "https"
        self._tls = ssl.create_default_context(cafile=settings.ca_file) if is_https else None
        self._transport = httpx.AsyncHTTPTransport(verify=self._tls or False, trust_env=False)
        if self._proxy:  # with httpx's own option, a proxy's response could pass for the receiver's
            self._transport._pool._network_backend.connect_tcp = self._open_stream  # type: ignore[method-assign,assignment]
        self.name = self._url.netloc.decode()

    async def connect(self) -> None:
        """Checks that the host accepts a connection. Sends no request."""
        port = self._url.port or (443 if self._tls else 80)
        peer: dict[str, Any] = {"host": self._url.host, "port": port}
        if self._proxy:
            sock = await self._open_socket(self._url.host, port)
            peer = {"sock": sock, "server_hostname": self._tls and self._url.host}
        try:
            async with asyncio.timeout(self._timeout):
                _, writer = await asyncio.open_connection(**peer, ssl=self._tls)
        except OSError as error:
            raise self._unreachable(error) from None
        writer.transport.abort()

    async def post(self, headers: Mapping[str, str], body: bytes) -> HttpResponse:
        request = httpx.Request(
            "POST",
            self._url,
            headers=httpx.Headers({**headers, "content-length": str(len(body))}, "utf-8"),
            content=_chunks(body),
            extensions={"timeout": httpx.Timeout(self._timeout).as_dict()},
        )
        try:
            response = await self._transport.handle_async_request(request)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise self._unreachable(error) from None
        except httpx.TimeoutException:
            message = f"{self.name} was silent for {self._timeout:g} s (stallAfterSecs)"
            raise ConnectionLostError(message, Cause.STALL) from None
        except (httpx.TransportError, OSError):
            message = f"the connection to {self.name} ended without an HTTP answer"
            raise ConnectionLostError(message) from None
        content = await self._read_body(response)
        return HttpResponse(response.status_code, response.headers.get("retry-after"), content)

    async def close(self) -> None:
        await self._transport.aclose()

    async def _open_stream(self, host: str, port: int, **_: Any) -> AnyIOStream:
        return AnyIOStream(await SocketStream.from_socket(await self._open_socket(host, port)))

    async def _open_socket(self, host: str, port: int) -> socket.socket:
        assert self._proxy
        self._proxy_auth.raise_if_refused()
        try:
            with self._proxy_auth.attempt():
                return await connect_through(self._proxy, host, port, self._timeout)
        except ConnectionLostError as error:
            raise UnreachableError(str(error), permanent=error.permanent) from None

    async def _read_body(self, response: httpx.Response) -> bytes:
        """Reads about 1 MiB at most, and ignores errors: the status has decided the outcome."""
        content = bytearray()
        chunks = response.aiter_raw()
        async with aclosing(response):
            with suppress(httpx.TransportError, OSError):
                async with asyncio.timeout(self._timeout):
                    while len(content) < _MAX_REPLY_BYTES and (chunk := await anext(chunks, b"")):
                        content += chunk
        return bytes(content)

    def _unreachable(self, error: BaseException) -> RemoteError:
        reason = "no answer"
        cause: BaseException | None = error
        while cause:
            if isinstance(cause, ssl.SSLCertVerificationError):
                message = f"the certificate of {self.name} is not trusted: {cause.verify_message}"
                hint = "For a private authority, set caFile"
                return ServerRefusalError(f"{message}. {hint}", Cause.HOST_KEY, permanent=True)
            if isinstance(cause, ssl.SSLError):
                reason = "TLS failed; check that the port serves https"
                break
            if isinstance(cause, OSError) and cause.errno:
                reason = os.strerror(cause.errno) if cause.errno > 0 else str(cause.strerror)
            cause = cause.__cause__ or cause.__context__
        return UnreachableError(f"cannot connect to {self.name}: {reason}")


async def _chunks(body: bytes) -> AsyncIterator[bytes]:
    """httpx times each chunk separately, so a slow upload that makes progress is no stall."""
    for start in range(0, len(body), _CHUNK_BYTES):
        yield body[start : start + _CHUNK_BYTES]
