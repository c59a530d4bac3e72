"""Which of a server's keys to ask for, and whether the one it shows is pinned."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import asyncssh

from .algorithms import KEY_TYPES, host_key_algorithms


@dataclass(frozen=True)
class HostKey:
    type: str
    line: str
    """As OpenSSH writes it, without a host name or comment."""
    fingerprint: str

    @classmethod
    def of(cls, key: asyncssh.SSHKey) -> "HostKey":
        line = " ".join(key.export_public_key().decode().split()[:2])
        return cls(key.get_algorithm(), line, key.get_fingerprint())


class PinnedHostKeys:
    """A server shows one key for each connection, and a fingerprint does not tell its type.

    So when the key shown is not pinned, the server is asked again for a key of another type.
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
        self._types.sort(key=lambda key_type: key_type != key.type)  # asked for first next time
        return True

    def types_left(self, refused: Sequence[HostKey], *, legacy: bool) -> list[str]:
        seen = {key.type for key in refused}
        return [t for t in self._types if t not in seen and host_key_algorithms([t], legacy=legacy)]


@lru_cache(maxsize=1024)
def pins_for(pinned: tuple[str, ...]) -> PinnedHostKeys:
    return PinnedHostKeys(pinned)
