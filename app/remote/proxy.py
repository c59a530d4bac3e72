"""Opens a TCP connection through a SOCKS5 or HTTP proxy. A failure says which side to look at."""

import asyncio
import base64
import os
import re
import socket
from contextlib import ExitStack
from typing import Any
from urllib.parse import urlsplit

from python_socks import ProxyError, ProxyType
from python_socks.async_.asyncio import Proxy as SocksClient

from ..config.credentials import CredentialError
from ..config.proxy import Proxy
from ..errors import Cause, ConnectionLostError, RemoteError, ServerRefusalError

_STATUS_LINE = re.compile(rb"HTTP/1\.\d ((\d{3})[ -~]{0,80})")
_MAX_RESPONSE_BYTES = 2**14
_NOT_ALLOWED = (2, 403, 405)  # SOCKS5's reply code, and HTTP's statuses
_SCHEME_HINT = "that proxy.url has the right scheme and port"


async def connect_through(proxy: Proxy, host: str, port: int, seconds: float) -> socket.socket:
    """A non-blocking socket to the server, with none of its bytes read. Raises `RemoteError`."""
    sock = None
    with ExitStack() as on_failure:
        try:
            password = proxy.read_password()
            async with asyncio.timeout(seconds):
                sock = on_failure.enter_context(await _connect_to(proxy))
                request = _request_socks if proxy.is_socks else _request_http
                await request(sock, host, port, proxy.username, password)
        except CredentialError as error:
            message = f"proxy.password: {error}"
            raise ServerRefusalError(message, Cause.SIGN_IN, permanent=True) from None
        except (ProxyError, OSError, ValueError) as error:
            raise _explain(error, proxy, f"host {host} on port {port}", sock is not None) from None
        on_failure.pop_all()
    return sock


async def _connect_to(proxy: Proxy) -> socket.socket:
    url = urlsplit(proxy.url)
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_connection(asyncio.Protocol, url.hostname or "", url.port or 0)
    try:
        return transport.get_extra_info("socket").dup()  # type: ignore[no-any-return]
    finally:
        transport.abort()


async def _request_socks(
    sock: socket.socket, host: str, port: int, username: str | None, password: str | None
) -> None:
    class Connected(SocksClient):
        """Hands python-socks the open socket, so that a timeout is known to come after it."""

        async def connect(self, *_: Any, **__: Any) -> socket.socket:
            return sock

    kind = ProxyType.SOCKS5, "", 0
    client = SocksClient(*kind, username, password, rdns=True, forward=Connected(*kind))
    await client.connect(host, port, timeout=3600)


async def _request_http(
    sock: socket.socket, host: str, port: int, username: str | None, password: str | None
) -> None:
    """Reads byte by byte. python-socks drops a server's greeting that arrives with the 200."""
    loop = asyncio.get_running_loop()
    target = f"[{host}]:{port}" if ":" in host else f"{host.encode('idna').decode()}:{port}"
    request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n"
    if username:
        token = base64.b64encode(f"{username}:{password}".encode()).decode()
        request += f"Proxy-Authorization: Basic {token}\r\n"
    await loop.sock_sendall(sock, f"{request}\r\n".encode())
    response = b""
    while not (complete := response.endswith((b"\n\r\n", b"\n\n"))):
        if len(response) > _MAX_RESPONSE_BYTES or not (byte := await loop.sock_recv(sock, 1)):
            break
        response += byte
    status = _STATUS_LINE.match(response)
    if status and not status[2].startswith(b"2"):
        raise ProxyError(status[1].decode(), int(status[2]))
    if not (status and complete):
        raise ProxyError("no HTTP response")


def _explain(error: Exception, proxy: Proxy, server: str, reached_proxy: bool) -> RemoteError:
    name, code = f"the proxy {proxy.url}", getattr(error, "error_code", None)
    reason = "no answer in time" if isinstance(error, TimeoutError) else str(error)[:200]
    if isinstance(error, OSError) and error.errno:
        reason = os.strerror(error.errno) if error.errno > 0 else str(error.strerror)
    if not reached_proxy:
        hint = "Check proxy.url, and that this machine can reach it"
        return ConnectionLostError(f"{name} is unreachable: {reason}. {hint}")
    if code in (401, 407) or (code is None and "authentication" in reason):
        message = f"{name} wants credentials. Set proxy.username and proxy.password"
        if proxy.username:
            message = f"{name} refused user {proxy.username}. Check proxy.username and its password"
        return ServerRefusalError(message, Cause.SIGN_IN, permanent=True)
    if code in _NOT_ALLOWED:
        message = f"{name} does not allow a connection to {server}: {reason}"
        return ConnectionLostError(f"{message}. Ask its operator to allow it", permanent=True)
    hint = "Check that it can reach the server" + ("" if code else f", and {_SCHEME_HINT}")
    return ConnectionLostError(f"{name} could not reach {server}: {reason}. {hint}")
