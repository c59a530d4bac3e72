"""Who may call: bearer tokens or, without them, anyone but a foreign web page."""

import hmac
import ipaddress
import time
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from .. import logs
from ..config.credentials import CredentialError
from ..config.root import Config, Token
from ..errors import ConfigError, ForbiddenError, RetryableError, UnauthorizedError

_REREAD_SECS = 1.0
_REREAD_SECS_FOR_UNKNOWN = 0.05


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def check_listening_host(config: Config, host: str) -> None:
    if not (config.tokens or config.auth or is_loopback(host)):
        raise ConfigError(
            f"--host {host} would let anyone on the network deliver files: "
            "add tokens to the configuration, or set `auth: none`"
        )


class Authenticator:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._secrets: list[tuple[bytes, Token]] = []
        self._read_at = -_REREAD_SECS

    def caller(self, headers: Mapping[bytes, bytes]) -> Token | None:
        """The caller's token, or None if the service has no tokens."""
        if not self._config.tokens:
            if b"origin" in headers:
                self._check_origin(headers[b"origin"], headers.get(b"host", b""))
            return None
        scheme, _, shown = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise UnauthorizedError("send a token, as Authorization: Bearer TOKEN")
        for age in (_REREAD_SECS, _REREAD_SECS_FOR_UNKNOWN):
            for secret, token in self._read_within(age):
                if hmac.compare_digest(secret, shown.strip()):
                    return token
        if len(self._secrets) < len(self._config.tokens):
            raise RetryableError("a token's credential cannot be read at the moment; retry")
        raise UnauthorizedError("the token is not known")

    def _read_within(self, age: float) -> list[tuple[bytes, Token]]:
        if time.monotonic() - self._read_at >= age:
            self._read_at, self._secrets = time.monotonic(), []
            for token in self._config.tokens:
                try:
                    self._secrets.append((token.token.read().strip().encode(), token))
                except CredentialError as error:
                    logs.warning("cannot read a token", token=token.name, detail=str(error))
        return self._secrets

    def _check_origin(self, origin: bytes, host: bytes) -> None:
        with suppress(ValueError):
            page = urlsplit(origin.decode())
            # A page whose own name was pointed at 127.0.0.1 matches Host, and is foreign still.
            local = self._config.auth or is_loopback(page.hostname or "")
            if local and page.netloc.lower() == host.decode().lower():
                return
        raise ForbiddenError("a web page from another Origin may not call this service")
