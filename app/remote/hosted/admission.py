"""Limits on clients that have not authenticated, counted by address."""

import ipaddress
import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from .account import Address

MAX_PENDING = 256
MAX_PENDING_PER_ADDRESS = 32
MAX_CONNECTIONS_PER_ADDRESS = 256
_FIRST_DELAY_SECS, _MAX_DELAY_SECS = 0.25, 8.0
_FORGET_SECS = 600
_MAX_REMEMBERED = 10_000


class Peer(Protocol):
    """A client's connection."""

    origin: str

    def drop(self) -> None: ...


def parse_address(host: str) -> Address:
    address = ipaddress.ip_address(host.partition("%")[0])
    return getattr(address, "ipv4_mapped", None) or address


def origin_of(address: Address) -> str:
    """What the limits count by. One IPv6 customer has a whole /64."""
    return str(ipaddress.ip_network((address, 64 if address.version == 6 else 32), strict=False))


class Admission:
    """No count is kept by user name, so nobody can lock a partner out by guessing its password."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.pending: dict[Peer, None] = {}
        self._admitted: set[Peer] = set()
        self._connections: Counter[str] = Counter()
        self._failures: dict[str, tuple[int, float]] = {}
        self._clock = clock

    def admit(self, peer: Peer) -> bool:
        """An old connection makes way for a new one, so that idle ones keep nobody out.

        That holds within an address too, as all partners share one behind a proxy.
        """
        counts, oldest = Counter(other.origin for other in self.pending), None
        if counts[peer.origin] >= MAX_PENDING_PER_ADDRESS:
            oldest = next(other for other in self.pending if other.origin == peer.origin)
        elif self._connections[peer.origin] >= MAX_CONNECTIONS_PER_ADDRESS:
            return False
        elif len(self.pending) >= MAX_PENDING:
            oldest = max(self.pending, key=lambda other: counts[other.origin])
        if oldest:
            self.release(oldest)
            oldest.drop()
        self.pending[peer] = None
        self._admitted.add(peer)
        self._connections[peer.origin] += 1
        return True

    def authenticated(self, peer: Peer) -> None:
        self.pending.pop(peer, None)

    def release(self, peer: Peer) -> None:
        if peer in self._admitted:
            self._admitted.remove(peer)
            self.pending.pop(peer, None)
            self._connections[peer.origin] -= 1
            if not self._connections[peer.origin]:
                del self._connections[peer.origin]

    def failures(self, origin: str) -> int:
        """How many sign-ins have failed from there, with no pause of ten minutes."""
        count, last = self._failures.get(origin, (0, 0.0))
        return count if self._clock() - last < _FORGET_SECS else 0

    def count_failure(self, origin: str) -> int:
        count = self.failures(origin) + 1
        self._failures.pop(origin, None)
        self._failures[origin] = count, self._clock()
        if len(self._failures) > _MAX_REMEMBERED:
            del self._failures[next(iter(self._failures))]
        return count

    def delay(self, origin: str) -> float:
        """The wait before a password is checked. It holds for a right password too, or a client
        could take the lack of a prompt response for a refusal."""
        count = self.failures(origin)
        return min(_MAX_DELAY_SECS, _FIRST_DELAY_SECS * 2.0 ** min(count - 1, 8)) if count else 0
