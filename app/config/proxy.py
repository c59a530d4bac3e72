"""The settings of a SOCKS5 or HTTP proxy."""

import re
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, model_validator

from .credentials import Credential, CredentialError
from .types import Settings, Text

_URL = re.compile(r"(socks5h?|http)://([\w.-]+|\[[0-9a-fA-F:.]+\]):\d{1,5}/?", re.ASCII)
_SENDABLE = re.compile(r"[ -~]{1,255}")


def _check_url(url: str) -> str:
    """Raises ValueError, without repeating `url`, unless it is a proxy's address."""
    if "@" in url:
        raise ValueError("must hold no user name or password; they are given separately")
    if not (_URL.fullmatch(url) and 0 < int(url.rstrip("/").rpartition(":")[2]) < 2**16):
        raise ValueError("must be socks5://HOST:PORT or http://HOST:PORT")
    urlsplit(url)  # checks an IPv6 address
    return url


class Proxy(Settings):
    """A proxy that carries every connection to a server, and resolves the server's name."""

    url: Annotated[str, AfterValidator(_check_url)]
    """`socks5://HOST:PORT` (or `socks5h://`, which means the same), or `http://HOST:PORT` for a
    proxy that allows `CONNECT`. It holds no user name or password."""
    username: Text | None = None
    """The user to authenticate to the proxy as. It needs `password`."""
    password: Credential | None = None
    """That user's password. Both protocols send it to the proxy unencrypted."""

    @property
    def is_socks(self) -> bool:
        return self.url.startswith("socks")

    def read_password(self) -> str | None:
        password = self.password.read() if self.password else None
        if self.is_socks and not _SENDABLE.fullmatch(password or "-"):
            raise CredentialError("must be up to 255 ASCII characters for a SOCKS5 proxy")
        return password

    @model_validator(mode="after")
    def _can_be_sent(self) -> Self:
        if (self.username is None) != (self.password is None):
            raise ValueError("set both username and password, or neither")
        if self.username and (":" in self.username or not _SENDABLE.fullmatch(self.username)):
            raise ValueError("username must be up to 255 ASCII characters, with no colon")
        try:
            self.read_password()
        except CredentialError as error:
            raise ValueError(f"password {error}") from None
        return self
