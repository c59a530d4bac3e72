"""How to connect and authenticate to an SSH server."""

import base64
import binascii
import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo, field_validator

from .checks import check_host
from .credentials import Credential
from .proxy import Proxy
from .types import Port, Settings, Text

_PUBLIC_KEY = re.compile(r"(?:^|\s)((?:ssh|ecdsa|rsa)-[\w-]+)\s+([A-Za-z0-9+/]+=*)(?:\s|$)")
_FINGERPRINT = re.compile(r"(?:^|\s)(SHA256:[A-Za-z0-9+/]{43})=?(?:\s|$)")


def _host_key(line: str) -> str:
    """Picks the key or fingerprint out of a line, without any host name or comment."""
    if line.startswith("@"):
        raise ValueError("cannot be a @revoked or @cert-authority line; give the server's own key")
    if fingerprint := _FINGERPRINT.search(line):
        return fingerprint[1]
    if key := _PUBLIC_KEY.search(line):
        try:
            blob = base64.b64decode(key[2])
        except binascii.Error:
            raise ValueError("the key is cut off; copy the whole line") from None
        algorithm = blob[4 : 4 + int.from_bytes(blob[:4])].decode("ascii", "replace")
        return f"{algorithm} {key[2]}"
    raise ValueError(
        "must be the server's public key ('ssh-ed25519 AAAA...') or its fingerprint "
        "('SHA256:...'); `sftpost keyscan HOST` prints both"
    )


def _host_keys(given: Any) -> tuple[str, ...]:
    text = "\n".join(map(str, given)) if isinstance(given, list) else str(given)
    lines = [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]
    return tuple(map(_host_key, lines or [""]))


HostKeys = Annotated[
    tuple[str, ...], PlainValidator(_host_keys, json_schema_input_type=str | list[str])
]


class SshAccount(Settings):
    """An account on an SSH server."""

    host: Annotated[Text, AfterValidator(lambda host: check_host(host, "sftp"))]
    """The server's name or address."""
    port: Port = 22
    """The server's SSH port."""
    username: Text
    """The user to authenticate as."""
    password: Credential | None = None
    """The user's password. It also answers a single keyboard-interactive prompt, in any language.
    Set `password`, `privateKey`, or both for a server that demands both."""
    private_key: Credential | None = Field(None, validate_default=True)
    """The user's ed25519, ECDSA or RSA key, in OpenSSH, PEM or PKCS#8 format."""
    passphrase: Credential | None = None
    """Unlocks an encrypted `privateKey`."""
    certificate: Credential | None = None
    """An OpenSSH user certificate for `privateKey`: the file that ends in `-cert.pub`."""
    host_key: HostKeys
    """The server's public key or `SHA256:` fingerprint; no other server is trusted. `sftpost
    keyscan HOST` prints both. You can paste whole lines from `ssh-keyscan`, `known_hosts`, a `.pub`
    file or `ssh-keygen -l`. Before the server changes its key, list both keys."""
    legacy_algorithms: bool = False
    """For old servers: also offers SHA-1 signatures, key exchanges and MACs, MD5 MACs, DSA and CBC
    ciphers. RSA keys work without it if the server has SHA-2."""

    @field_validator("private_key")
    def _password_or_key(cls, key: object, info: ValidationInfo) -> object:
        if "password" in info.data and info.data["password"] is None and key is None:
            raise ValueError("set password, privateKey or both")
        return key

    @field_validator("certificate")
    def _has_its_key(cls, certificate: object, info: ValidationInfo) -> object:
        if certificate and not info.data.get("private_key", "has its own error"):
            raise ValueError("needs privateKey, the key that it certifies")
        return certificate


class SshSettings(SshAccount):
    """An SSH account, and the way to its server."""

    jump_host: SshAccount | None = None
    """A bastion to connect through, with its own values for the other SSH settings. `sftpost
    keyscan` cannot go through one, so ask the partner for the inner server's fingerprint."""
    proxy: Proxy | None = None
    """A SOCKS5 or HTTP proxy to connect through: to `jumpHost` if there is one, else to `host`."""
