"""How to reach and sign in to an SSH server."""

import base64
import binascii
import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo, field_validator

from .credentials import Credential
from .types import Port, Settings, Text

_PUBLIC_KEY = re.compile(r"(?:^|\s)((?:ssh|ecdsa|rsa)-[\w-]+)\s+([A-Za-z0-9+/]+=*)(?:\s|$)")
_FINGERPRINT = re.compile(r"(?:^|\s)(SHA256:[A-Za-z0-9+/]{43})=?(?:\s|$)")


def check_host(host: str) -> str:
    if not host or re.search(r"[\s/@]|^[^:]*:[^:]*$", host):
        raise ValueError("must be a name or address alone, with no sftp://, user or port")
    return host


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
        kind = blob[4 : 4 + int.from_bytes(blob[:4])].decode("ascii", "replace")
        return f"{kind} {key[2]}"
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
    host: Annotated[Text, AfterValidator(check_host)]
    """The server's name or address."""
    port: Port = 22
    """The server's SSH port."""
    username: Text
    """The user to sign in as."""
    password: Credential | None = None
    """The user's password, which also answers a keyboard-interactive prompt."""
    private_key: Credential | None = Field(None, validate_default=True)
    """The user's RSA, ed25519 or ECDSA key, in OpenSSH or PEM format."""
    passphrase: Credential | None = None
    """Unlocks an encrypted privateKey."""
    host_key: HostKeys
    """The server's public key or SHA256 fingerprint, or a list of them. No other is trusted."""
    legacy_algorithms: bool = False
    """Also offers SHA-1 ssh-rsa, CBC ciphers and old key exchanges, for old servers."""

    @field_validator("private_key")
    @classmethod
    def _one_way_in(cls, key: object, info: ValidationInfo) -> object:
        if "password" in info.data and (info.data["password"] is None) == (key is None):
            raise ValueError("set exactly one of password and privateKey")
        return key


class SshSettings(SshAccount):
    jump_host: SshAccount | None = None
    """A bastion to connect through."""
