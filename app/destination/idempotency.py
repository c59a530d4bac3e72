"""Remembers attempts, so that a repeat joins the first rather than landing twice."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

from ..errors import InvalidRecordError, is_unconfirmed
from ..receipts import Outcome, Receipt

KEY_SECS = 3600.0
CAPACITY = 50_000
"""How many answers are kept for their keys; each further file or reject counts as one more."""


@dataclass(eq=False, slots=True)
class IdempotencyEntry:
    fingerprint: bytes
    """Of the token, the body, and the headers that shape the batch."""
    key: Hashable | None
    receipt: Receipt
    callers: int = 1
    expires: float = 0.0
    weight: int = 0


class IdempotencyCache:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._keyed: dict[Hashable, IdempotencyEntry] = {}
        self._abandoned: dict[bytes, list[IdempotencyEntry]] = {}
        """By fingerprint, attempts without a key that have no caller and no outcome yet."""
        self._answered: OrderedDict[IdempotencyEntry, None] = OrderedDict()
        self._weight = 0

    def begin(self, fingerprint: bytes, key: Hashable | None) -> tuple[IdempotencyEntry, bool]:
        """Gives the attempt that answers this request, and whether it is a new one."""
        earlier = self._claim(fingerprint) if key is None else self._by_key(key, fingerprint)
        if earlier:
            earlier.callers += 1
            earlier.receipt.abandoned = False
            return earlier, False
        attempt = IdempotencyEntry(fingerprint, key, Receipt())
        if key is not None:
            self._keyed[key] = attempt
            attempt.receipt.when_settled(partial(self._keep_answer, attempt))
        return attempt, True

    def hung_up(self, attempt: IdempotencyEntry) -> None:
        """Lets an equal batch without a key join the attempt, but only until that has landed.

        After that, an equal batch may be a new event, such as a door that opens again.
        """
        attempt.callers -= 1
        attempt.receipt.abandoned = not attempt.callers
        if attempt.key is None:
            self._abandoned.setdefault(attempt.fingerprint, []).append(attempt)
            attempt.receipt.when_settled(lambda _: self._end_abandonment(attempt))

    def _by_key(self, key: Hashable, fingerprint: bytes) -> IdempotencyEntry | None:
        attempt = self._keyed.get(key)
        if attempt is None or self._has_expired(attempt):
            return None
        if attempt.fingerprint != fingerprint:
            raise InvalidRecordError(
                "this Idempotency-Key was used for another body, type or prefix"
            )
        return attempt

    def _claim(self, fingerprint: bytes) -> IdempotencyEntry | None:
        if fingerprint not in self._abandoned:
            return None
        attempt = self._abandoned[fingerprint][0]
        self._end_abandonment(attempt)
        return attempt

    def _end_abandonment(self, attempt: IdempotencyEntry) -> None:
        if attempt in (equal := self._abandoned.get(attempt.fingerprint, [])):
            equal.remove(attempt)
            if not equal:
                del self._abandoned[attempt.fingerprint]

    def _keep_answer(self, attempt: IdempotencyEntry, outcome: Outcome) -> None:
        """A failure frees the key, unless a retry must not write the batch again."""
        if outcome.error and not is_unconfirmed(outcome.error):
            del self._keyed[attempt.key]
            return
        attempt.expires = self._clock() + KEY_SECS
        attempt.weight = max(1, len(outcome.files) + len(outcome.rejected))
        self._answered[attempt] = None
        self._weight += attempt.weight
        while self._answered:
            oldest = next(iter(self._answered))
            if self._weight > CAPACITY:
                self._forget(oldest)
            elif not self._has_expired(oldest):
                return

    def _has_expired(self, attempt: IdempotencyEntry) -> bool:
        expired = attempt in self._answered and attempt.expires <= self._clock()
        if expired:
            self._forget(attempt)
        return expired

    def _forget(self, attempt: IdempotencyEntry) -> None:
        del self._answered[attempt], self._keyed[attempt.key]
        self._weight -= attempt.weight
