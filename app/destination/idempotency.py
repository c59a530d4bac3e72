"""Recognises a repeated request, so that it shares the first one's outcome or writes the rest."""

import asyncio
import math
from collections.abc import Callable

from msgspec.structs import replace

from ..backoff import Backoff
from ..delivery.deliverer import Deliverer
from ..errors import (
    InvalidRecordError,
    RetryableError,
    ShuttingDownError,
)
from ..journal.claims import Claim, Verdict
from ..journal.entries import Delivery
from ..journal.schema import Presence
from ..receipts import Outcome, Series
from .attempts import DeliveryAttempt, ask_the_partner, shares
from .request import DisconnectedError, DisconnectWatcher, HttpRequest

OTHER_BODY = "this Idempotency-Key was used for another body, type, prefix, name or path"
_MIN_SETTLE_SECS = 2.0


class Repeats:
    """Finds a batch by its Idempotency-Key or, if its client has disconnected, by its content."""

    def __init__(
        self, deliverer: Deliverer, is_draining: Callable[[], bool], *, by_content: bool
    ) -> None:
        """`by_content` does not suit `ifExists: replace`: of files A, B and A, B would stay."""
        self._deliverer, self._is_draining, self._by_content = deliverer, is_draining, by_content
        self._own, self._journal = deliverer.journal, deliverer.journal.journal
        self._metrics = deliverer.health.metrics
        self._by_key: dict[int | None, DeliveryAttempt] = {}
        """This process's attempts that hold a claim."""
        self._abandoned: dict[str, list[DeliveryAttempt]] = {}
        """By fingerprint: batches without a key that have no client and no outcome yet."""

    def new_delivery(self, request: HttpRequest, key: bytes | None) -> Delivery:
        return self._own.new_delivery(
            request.token.name if request.token else None, request.id, key
        )

    def for_source(self, series: Series | None) -> DeliveryAttempt:
        delivery = self._own.new_delivery(None, None)
        return DeliveryAttempt(self._journal, self._metrics, delivery, series=series)

    def with_new_key(self, wanted: Delivery) -> DeliveryAttempt:
        """For a key that no delivery can have yet. Its claim is committed with its first intent."""
        if not self._journal.up:
            raise self._journal.down_error()
        wanted.unclaimed, wanted.lease, wanted.turn = True, self._journal.lease, wanted.id
        claim = Claim(Verdict.WRITE, wanted, is_new=True)
        return DeliveryAttempt(self._journal, self._metrics, wanted, claim)

    def without_key(self, wanted: Delivery, fingerprint: str) -> tuple[DeliveryAttempt, bool]:
        """Returns the attempt whose outcome is this request's, and whether the attempt is new."""
        if equal := self._abandoned.get(fingerprint):
            self._remove_abandoned(earlier := equal[0], fingerprint)
            return _joined(earlier)
        return DeliveryAttempt(self._journal, self._metrics, wanted), True

    async def with_key(
        self, wanted: Delivery, client: DisconnectWatcher | None = None
    ) -> tuple[DeliveryAttempt, bool]:
        """Like `without_key`. It waits while another process has the key, or is settling a file."""
        now, deadline = asyncio.get_running_loop().time, math.inf
        backoff = Backoff(first=0.02, cap=0.5)
        while not (earlier := self._by_key.get(wanted.key_scope)):
            claim = await self._claim(wanted)
            if claim.verdict is Verdict.SETTLE:
                self._own.to_settle.set()
                patience = max(_MIN_SETTLE_SECS, self._deliverer.retry_for_secs)
                deadline = min(deadline, now() + patience)
            if claim.verdict in (Verdict.WRITE, Verdict.REPLAY):
                claim.delivery.turn = wanted.id
                return self._start(claim), True
            if claim.verdict is Verdict.OTHER_BODY:
                raise InvalidRecordError(OTHER_BODY)
            if claim.verdict is Verdict.ASK_ADMIN or (
                claim.verdict is Verdict.SETTLE and now() >= deadline
            ):
                return self._unconfirmed(claim), False
            if claim.verdict is not Verdict.UNUSED and wanted.key_scope not in self._by_key:
                await asyncio.sleep(backoff.next_delay())
            if client and client.disconnected:
                raise DisconnectedError
            if self._is_draining():
                raise ShuttingDownError("sftpost is shutting down; retry")
        if earlier.delivery.fingerprint != wanted.fingerprint:
            raise InvalidRecordError(OTHER_BODY)
        return _joined(earlier)

    def on_disconnect(self, attempt: DeliveryAttempt, fingerprint: str) -> None:
        """Lets an equal request without a key take the client's place, until the batch has landed.

        After that, an equal batch may be a new event, such as a door that opens again.
        """
        attempt.clients -= 1
        attempt.abandoned = not attempt.clients
        if attempt.claim is None and self._by_content:
            self._abandoned.setdefault(fingerprint, []).append(attempt)
            attempt.response.when_settled(lambda _: self._remove_abandoned(attempt, fingerprint))

    async def _claim(self, wanted: Delivery) -> Claim:
        await self._own.check_room_for_key(wanted)
        return await self._journal.claim(wanted)

    def _start(self, claim: Claim) -> DeliveryAttempt:
        attempt = DeliveryAttempt(self._journal, self._metrics, claim.delivery, claim)
        if not attempt.is_replay:
            scope = claim.delivery.key_scope
            self._by_key[scope] = attempt
            attempt.response.when_settled(lambda _: self._forget(scope, attempt))
        return attempt

    def _forget(self, scope: int | None, attempt: DeliveryAttempt) -> None:
        if self._by_key.get(scope) is attempt:  # else its lease has ended, and another has the key
            del self._by_key[scope]

    def _unconfirmed(self, claim: Claim) -> DeliveryAttempt:
        """An attempt that has its 503 already."""
        delivery, reason = claim.delivery, "a file of an earlier request with this key"
        incomplete = [file for file in claim.files if file.control_file]
        others = [file for file in claim.files if not file.control_file]
        landed = shares(others, Presence.LANDED) + shares(incomplete, *Presence)
        if unconfirmed := shares(others, Presence.OPEN, Presence.UNCONFIRMED):
            reason += " may have landed"
        else:
            reason += f" has landed, but perhaps not its control file {incomplete[0].control_file}"
        error: RetryableError
        if claim.verdict is Verdict.ASK_ADMIN:
            error = ask_the_partner(f"{reason}, and ifUnconfirmed is fail", delivery)
        else:
            last = self._deliverer.health.shared_error
            cause = f" The last error was: {last.message}" if last else ""
            error = RetryableError(f"{reason}, and sftpost is still finding out; retry.{cause}")
        attempt = DeliveryAttempt(self._journal, self._metrics, delivery, claim)
        attempt.response.settle(Outcome(error, landed, unconfirmed, id=delivery.id))
        return attempt

    def _remove_abandoned(self, attempt: DeliveryAttempt, fingerprint: str) -> None:
        if attempt in (equal := self._abandoned.get(fingerprint, [])):
            equal.remove(attempt)
            if not equal:
                del self._abandoned[fingerprint]


def _joined(attempt: DeliveryAttempt) -> tuple[DeliveryAttempt, bool]:
    attempt.clients += 1
    attempt.abandoned = False
    return attempt, False


def as_replay(outcome: Outcome, attempt: DeliveryAttempt) -> Outcome:
    """The outcome for a request that wrote nothing itself."""
    return replace(outcome, replayed=True) if attempt.claim else outcome
