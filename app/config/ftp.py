"""How to connect and log in to an FTP or FTPS server."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator

from .checks import check_host
from .credentials import Credential
from .proxy import Proxy
from .types import Port, Settings, Text


class FtpAccount(Settings):
    """An account on an FTP server."""

    host: Annotated[Text, AfterValidator(lambda host: check_host(host, "ftp"))]
    """The server's name or address."""
    port: Port | None = None
    """The server's port: by default 21, or 990 with `tls: implicit`."""
    username: Text
    """The user to authenticate as."""
    password: Credential | None = None
    """The user's password. `username: anonymous` needs none."""
    proxy: Proxy | None = None
    """A SOCKS5 or HTTP proxy for the control connection and every data connection."""


class FtpsAccount(FtpAccount):
    """An account on an FTP server with TLS."""

    tls: Literal["explicit", "implicit"] = "explicit"
    """`explicit` connects in plain text and then sends `AUTH TLS`. `implicit` starts with TLS."""
    ca_file: Path | None = None
    """A PEM file of the certificates to trust, in place of the system's."""
    verify: bool = True
    """`false` accepts any certificate, so anyone on the network could pose as the server."""
