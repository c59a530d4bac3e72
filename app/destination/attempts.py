"""Remembers attempts, so that a repeat joins the first rather than landing twice."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from ..errors import UnfitError
from ..receipts import Outcome, Receipt

KEY_SECS = 3600.0
ABANDONED_SECS = 600.0
CAPACITY = 50_000
"""How many landed attempts are remembered; each further file or reject counts as one more."""


@dataclass(eq=False, slots=True)
class Attempt:
    fingerprint: bytes
    """Of the token, the body, and the headers that shape the batch."""
    key: Hashable | None
    receipt: Receipt
    callers: int = 1
    expires: float = 0.0
    weight: int = 0


class Attempts:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._keyed: dict[Hashable, Attempt] = {}
        self._abandoned: dict[bytes, list[Attempt]] = {}
        self._landed: OrderedDict[Attempt, None] = OrderedDict()
        self._weight = 0

    def begin(self, fingerprint: bytes, key: Hashable | None) -> tuple[Attempt, bool]:
        """Gives the attempt that answers this request, and whether it is a new one."""
        earlier = self._claim(fingerprint) if key is None else self._by_key(key, fingerprint)
        if earlier:
            earlier.callers += 1
            earlier.receipt.abandoned = False
            return earlier, False
        attempt = Attempt(fingerprint, key, Receipt())
        if key is not None:
            self._keyed[key] = attempt
            self._keep_once_landed(attempt, KEY_SECS)
        return attempt, True

    def hung_up(self, attempt: Attempt) -> None:
        attempt.callers -= 1
        attempt.receipt.abandoned = not attempt.callers
        if attempt.key is None:
            self._abandoned.setdefault(attempt.fingerprint, []).append(attempt)
            self._keep_once_landed(attempt, ABANDONED_SECS)

    def _by_key(self, key: Hashable, fingerprint: bytes) -> Attempt | None:
        attempt = self._keyed.get(key)
        if attempt is None or self._has_expired(attempt):
            return None
        if attempt.fingerprint != fingerprint:
            raise UnfitError("this Idempotency-Key was used for another body, type or prefix")
        return attempt

    def _claim(self, fingerprint: bytes) -> Attempt | None:
        for attempt in list(self._abandoned.get(fingerprint, ())):
            if not self._has_expired(attempt):
                self._forget(attempt)
                return attempt
        return None

    def _keep_once_landed(self, attempt: Attempt, seconds: float) -> None:
        def settled(outcome: Outcome) -> None:
            claimed = attempt.key is None and attempt.callers
            if outcome.error or claimed:
                self._forget(attempt)
            elif attempt not in self._landed:
                attempt.expires = self._clock() + seconds
                attempt.weight = max(1, len(outcome.files) + len(outcome.rejected))
                self._landed[attempt] = None
                self._weight += attempt.weight
                self._evict()

        attempt.receipt.when_settled(settled)

    def _evict(self) -> None:
        while self._landed:
            oldest = next(iter(self._landed))
            if self._weight > CAPACITY:
                self._forget(oldest)
            elif not self._has_expired(oldest):
                return

    def _has_expired(self, attempt: Attempt) -> bool:
        expired = attempt in self._landed and attempt.expires <= self._clock()
        if expired:
            self._forget(attempt)
        return expired

    def _forget(self, attempt: Attempt) -> None:
        if attempt in self._landed:
            del self._landed[attempt]
            self._weight -= attempt.weight
        if attempt.key is not None:
            del self._keyed[attempt.key]
        elif attempt in (equal := self._abandoned.get(attempt.fingerprint, [])):
            equal.remove(attempt)
            if not equal:
                del self._abandoned[attempt.fingerprint]
