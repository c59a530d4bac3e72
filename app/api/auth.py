"""Authenticates a request, and decides which destinations and sources its token may use."""

import hmac
import ipaddress
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Literal, TypeVar
from urllib.parse import urlsplit

from .. import logs
from ..config.credentials import CredentialError
from ..config.root import Config, Token
from ..errors import ConfigError, ForbiddenError, NotFoundError, RetryableError, UnauthorizedError

T = TypeVar("T")
Resource = Literal["destination", "source"]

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


def permitted(resource: Resource, by_id: Mapping[str, T], token: Token | None) -> dict[str, T]:
    """Those of the destinations or sources that `token` may use."""
    return {name: by_id[name] for name in by_id if not token or token.may_use(resource, name)}


def find(resource: Resource, by_id: Mapping[str, T], name: str, token: Token | None) -> T:
    """The destination or source `name`, or else the error for a 404 or a 403."""
    if name not in by_id:
        known = ", ".join(permitted(resource, by_id, token)) or "none"
        raise NotFoundError(f"there is no {resource} {name!r}; there are: {known}")
    if token and not token.may_use(resource, name):
        raise ForbiddenError(f"the token {token.name} may not use the {resource} {name}")
    return by_id[name]


def check_method(token: Token | None, method: str) -> None:
    if token and token.viewer and method not in ("GET", "HEAD"):
        raise ForbiddenError(f"the token {token.name} is a viewer, so it may only read")


def check_admin(token: Token | None, action: str) -> None:
    if token and not token.admin:
        raise ForbiddenError(f"the token {token.name} may not {action}; it is no admin")


def sees_all_deliveries(token: Token | None) -> bool:
    return not token or token.admin or token.viewer


class Authenticator:
    """Checks the bearer token or, if the service has no tokens, the `Origin` header.

    Tokens are read again after 1 s, or after 0.05 s for an unknown one, so they can be rotated.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._secrets: list[tuple[bytes, Token]] = []
        self._read_at = -_REREAD_SECS

    def authenticate(self, headers: Mapping[bytes, bytes]) -> Token | None:
        """The request's token, or None if the service has no tokens."""
        if not self._config.tokens:
            if b"origin" in headers:
                self._check_origin(headers[b"origin"], headers.get(b"host", b""))
            return None
        scheme, _, presented = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise UnauthorizedError("send a token, as Authorization: Bearer TOKEN")
        for max_age in (_REREAD_SECS, _REREAD_SECS_FOR_UNKNOWN):
            for secret, token in self._read_tokens(max_age):
                if hmac.compare_digest(secret, presented.strip()):
                    return token
        if len(self._secrets) < len(self._config.tokens):
            raise RetryableError("a token's credential cannot be read at the moment; retry")
        raise UnauthorizedError("the token is not known")

    def _read_tokens(self, max_age: float) -> list[tuple[bytes, Token]]:
        if time.monotonic() - self._read_at >= max_age:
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
            # Matching Host is not enough: with DNS rebinding, a foreign page's name matches too.
            local = self._config.auth or is_loopback(page.hostname or "")
            if local and page.netloc.lower() == host.decode().lower():
                return
        raise ForbiddenError("a web page from another Origin may not call this service")
