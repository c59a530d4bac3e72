"""Recognises a repeated request, so that it waits for the first one's batch and lands only once."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial

from ..errors import InvalidRecordError, is_unconfirmed
from ..receipts import Outcome, Receipt

KEY_SECS = 3600.0
CAPACITY = 50_000
"""How many outcomes are kept for their keys. Each further file or rejected record counts as one."""


@dataclass(eq=False, slots=True)
class IdempotencyEntry:
    """One batch, which all the requests that repeat it share."""

    fingerprint: bytes
    """A hash of the token, the body, and the headers that describe the batch."""
    key: Hashable | None
    receipt: Receipt
    clients: int = 1
    expires: float = 0.0
    weight: int = 0


class IdempotencyCache:
    """Finds a batch by its Idempotency-Key or, if its client has disconnected, by its content."""

    def __init__(self, clock: Callable[[], float], *, by_content: bool = True) -> None:
        """`by_content` does not suit `ifExists: replace`: of files A, B and A, B would stay."""
        self._clock, self._by_content = clock, by_content
        self._by_key: dict[Hashable, IdempotencyEntry] = {}
        self._abandoned: dict[bytes, list[IdempotencyEntry]] = {}
        """By fingerprint: batches without a key that have no client and no outcome yet."""
        self._settled: OrderedDict[IdempotencyEntry, None] = OrderedDict()
        self._weight = 0

    def __contains__(self, key: Hashable) -> bool:
        entry = self._by_key.get(key)
        return not (entry is None or self._forget_if_expired(entry))

    def has_outcome(self, key: Hashable) -> bool:
        return key in self and self._by_key[key] in self._settled

    def begin(self, fingerprint: bytes, key: Hashable | None) -> tuple[IdempotencyEntry, bool]:
        """Returns the entry whose outcome is this request's, and whether the entry is new."""
        earlier = self._take_abandoned(fingerprint) if key is None else self._find(key, fingerprint)
        if earlier:
            earlier.clients += 1
            earlier.receipt.abandoned = False
            return earlier, False
        entry = IdempotencyEntry(fingerprint, key, Receipt())
        if key is not None:
            self._by_key[key] = entry
            entry.receipt.when_settled(partial(self._keep_outcome, entry))
        return entry, True

    def on_disconnect(self, entry: IdempotencyEntry) -> None:
        """Lets an equal request without a key take the client's place, until the batch has landed.

        After that, an equal batch may be a new event, such as a door that opens again.
        """
        entry.clients -= 1
        entry.receipt.abandoned = not entry.clients
        if entry.key is None and self._by_content:
            self._abandoned.setdefault(entry.fingerprint, []).append(entry)
            entry.receipt.when_settled(lambda _: self._remove_abandoned(entry))

    def _find(self, key: Hashable, fingerprint: bytes) -> IdempotencyEntry | None:
        if key not in self:
            return None
        entry = self._by_key[key]
        if entry.fingerprint != fingerprint:
            reason = "this Idempotency-Key was used for another body, type or prefix"
            raise InvalidRecordError(reason)
        return entry

    def _take_abandoned(self, fingerprint: bytes) -> IdempotencyEntry | None:
        if fingerprint not in self._abandoned:
            return None
        entry = self._abandoned[fingerprint][0]
        self._remove_abandoned(entry)
        return entry

    def _remove_abandoned(self, entry: IdempotencyEntry) -> None:
        if entry in (equal := self._abandoned.get(entry.fingerprint, [])):
            equal.remove(entry)
            if not equal:
                del self._abandoned[entry.fingerprint]

    def _keep_outcome(self, entry: IdempotencyEntry, outcome: Outcome) -> None:
        """A failure frees the key for a retry, unless its cause is `unconfirmed`."""
        if outcome.error and not is_unconfirmed(outcome.error):
            del self._by_key[entry.key]
            return
        entry.expires = self._clock() + KEY_SECS
        entry.weight = max(1, len(outcome.files) + len(outcome.rejected))
        self._settled[entry] = None
        self._weight += entry.weight
        while self._settled:
            oldest = next(iter(self._settled))
            if self._weight > CAPACITY:
                self._forget(oldest)
            elif not self._forget_if_expired(oldest):
                return

    def _forget_if_expired(self, entry: IdempotencyEntry) -> bool:
        expired = entry in self._settled and entry.expires <= self._clock()
        if expired:
            self._forget(entry)
        return expired

    def _forget(self, entry: IdempotencyEntry) -> None:
        del self._settled[entry], self._by_key[entry.key]
        self._weight -= entry.weight
