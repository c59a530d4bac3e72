"""The client side of an SSH handshake: algorithms and the host key check."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import asyncssh
from asyncssh import SSHKey

from .asyncssh_internals import CoalescingTunnel
from .sign_in import SignIn

Tunnel = asyncssh.SSHClientConnection | CoalescingTunnel
"""What carries an SSH connection: a jump host's connection, or TCP."""

_ECDSA_TYPES = ("ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521")
KEY_TYPES = ("ssh-ed25519", *_ECDSA_TYPES, "ssh-rsa", "ssh-ed448", "ssh-dss")
"""The types of host key, in order of preference."""
_KEEPALIVE_SECS = 30
_FASTEST_FIRST = (
    "aes128-gcm@openssh.com,aes256-gcm@openssh.com,chacha20-poly1305@openssh.com,"
    "aes128-ctr,aes192-ctr,aes256-ctr"
)
# SHA-1, MD5, DSA and CBC are offered only with `legacyAlgorithms`.
_MODERN = {"kex_algs": "-*-sha1", "encryption_algs": _FASTEST_FIRST, "mac_algs": "-hmac-sha1*"}
_LEGACY = {
    "kex_algs": "+diffie-hellman-group-exchange-sha1,diffie-hellman-group1-sha1",
    "encryption_algs": f"{_FASTEST_FIRST},aes128-cbc,aes192-cbc,aes256-cbc,3des-cbc",
    "mac_algs": "+hmac-sha1-96,hmac-md5",
    "signature_algs": "+ssh-rsa,ssh-dss",
}
# Use nothing from ~/.ssh, an SSH agent or Kerberos. Only `Handshake` accepts a host key.
_NO_AMBIENT_STATE: dict[str, Any] = {
    "known_hosts": ([], [], []),
    "config": None,
    "agent_path": None,
    "gss_host": None,
    "x509_trusted_certs": None,
    "client_host_keysign": False,
}


def host_key_algorithms(key_types: Iterable[str], *, legacy: bool) -> list[str]:
    """The signature algorithms by which a server can prove a key of those types."""
    special = {
        "ssh-rsa": ["rsa-sha2-512", "rsa-sha2-256", *(["ssh-rsa"] if legacy else [])],
        "ssh-dss": ["ssh-dss"] if legacy else [],
    }
    return [name for key_type in key_types for name in special.get(key_type, [key_type])]


@dataclass(frozen=True)
class HostKey:
    """A server's public key."""

    type: str
    line: str
    """As OpenSSH writes it, without a host name or comment."""
    fingerprint: str

    @classmethod
    def of(cls, key: SSHKey) -> "HostKey":
        line = " ".join(key.export_public_key().decode().split()[:2])
        return cls(key.get_algorithm(), line, key.get_fingerprint())


class PinnedHostKeys:
    """The public keys and fingerprints in a `hostKey` setting.

    A server presents one key per connection, and a fingerprint does not tell the key's type. So
    after a key that is not pinned, connect again and ask for one of `types_left`.
    """

    def __init__(self, pinned: Sequence[str]) -> None:
        """Raises ValueError if a public key is damaged."""
        keys = [HostKey.of(asyncssh.import_public_key(pin)) for pin in pinned if " " in pin]
        bare = {pin for pin in pinned if " " not in pin}
        types = {key.type for key in keys}
        if not types <= set(KEY_TYPES):
            raise ValueError("not a type of host key")
        self._fingerprints = bare | {key.fingerprint for key in keys}
        self._types = [key_type for key_type in KEY_TYPES if bare or key_type in types]

    def accepts(self, key: HostKey) -> bool:
        if key.fingerprint not in self._fingerprints:
            return False
        self._types.sort(key=lambda key_type: key_type != key.type)  # ask for it first next time
        return True

    def types_left(self, refused: Sequence[HostKey], *, legacy: bool) -> list[str]:
        seen = {key.type for key in refused}
        return [t for t in self._types if t not in seen and host_key_algorithms([t], legacy=legacy)]


@lru_cache(maxsize=1024)
def pins_for(pinned: tuple[str, ...]) -> PinnedHostKeys:
    """Cached, so that a reconnect starts with the key type that was accepted last."""
    return PinnedHostKeys(pinned)


@dataclass(eq=False, repr=False)
class Handshake(SignIn):
    """Makes one connection, and records what the server did, so that a failure can be explained."""

    host: str
    port: int
    tunnel: Tunnel = field(default_factory=CoalescingTunnel)
    pins: PinnedHostKeys | None = None

    refused_key: HostKey | None = None
    _connection: asyncssh.SSHClientConnection | None = None
    _saw_key: bool = False

    def closed_before_host_key(self, error: Exception) -> bool:
        """Whether the server sent its SSH version, and then closed before presenting a key.

        Dropbear and others do that, with no message, when there is no algorithm in common.
        """
        greeted = self._connection and self._connection.get_extra_info("server_version")
        closed = isinstance(error, asyncssh.ConnectionLost | ConnectionError)
        return bool(greeted) and closed and not self._saw_key

    async def connect(self, user: str, key_types: Sequence[str]) -> asyncssh.SSHClientConnection:
        # asyncssh fails without these if the UID has no passwd entry, as in a container.
        os.environ.setdefault("USER", "sftpost")
        os.environ.setdefault("HOME", "/nonexistent")
        options = {**(_LEGACY if self.legacy else _MODERN), **_NO_AMBIENT_STATE}
        return await asyncssh.connect(
            self.host,
            self.port,
            tunnel=self.tunnel,  # type: ignore[arg-type] # needs no close()
            username=user,
            client_factory=lambda: self,
            client_keys=None,  # `SignIn` offers the key
            keepalive_interval=_KEEPALIVE_SECS,
            server_host_key_algs=host_key_algorithms(key_types, legacy=self.legacy),
            compression_algs=["none", "zlib@openssh.com", "zlib"],
            **options,
        )

    async def fetch_host_key(self, key_types: Sequence[str]) -> HostKey | None:
        """Without `pins`: the first of `key_types` that the server has, or None if none matches."""
        try:
            await self.connect("keyscan", key_types)
        except (asyncssh.Error, OSError) as error:
            no_match = isinstance(error, asyncssh.KeyExchangeFailed)
            if not (self.refused_key or no_match or self.closed_before_host_key(error)):
                raise
        return self.refused_key

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        super().connection_made(conn)
        self._connection = conn

    def validate_host_public_key(self, host: str, addr: str, port: int, key: SSHKey) -> bool:
        host_key, self._saw_key = HostKey.of(key), True
        self.refused_key = None if self.pins and self.pins.accepts(host_key) else host_key
        return self.refused_key is None
