"""Which of a server's keys to ask for, and whether the one that it presents is pinned."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import asyncssh

_ECDSA_TYPES = ("ecdsa-sha2-nistp256", "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp521")
KEY_TYPES = ("ssh-ed25519", *_ECDSA_TYPES, "ssh-rsa", "ssh-ed448", "ssh-dss")
"""The types of host key, in order of preference."""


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
    def of(cls, key: asyncssh.SSHKey) -> "HostKey":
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
