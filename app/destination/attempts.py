"""Gives each batch or whole file its delivery in the journal, and responds once that is written."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter

from ..errors import (
    Cause,
    ClaimLostError,
    ClientError,
    DeliveryCancelledError,
    GeneratedNameTakenError,
    InvalidRecordError,
    JournalDownError,
    MalformedError,
    NameTakenError,
    RetryableError,
    ServerRefusalError,
    is_unconfirmed,
)
from ..journal.claims import Claim, Verdict
from ..journal.entries import Delivery, StoredFile
from ..journal.intents import CLAIM_LOST
from ..journal.journal import Journal
from ..journal.outcomes import IN_RECEIVERS_QUEUE
from ..journal.schema import RECEIVER_QUEUE, DeliveryState, Presence
from ..journal.sql import storable
from ..metrics import DestinationMetrics
from ..receipts import FileShare, Outcome, Receipt, Series

MAY_QUOTE_A_RECORD = InvalidRecordError, MalformedError


class DeliveryAttempt(Receipt):
    """One process's work on a delivery, which all requests that repeat it there share.

    Settle it with what this attempt has done. `response` settles when the journal has that.
    """

    __slots__ = ("_journal", "_metrics", "accepted", "claim", "clients", "delivery", "response")

    def __init__(
        self,
        journal: Journal,
        metrics: DestinationMetrics,
        delivery: Delivery,
        claim: Claim | None = None,
        series: Series | None = None,
    ) -> None:
        Receipt.__init__(self, series)
        self._journal, self._metrics = journal, metrics
        self.delivery, self.claim = delivery, claim
        self.response = Receipt()
        self.clients = 1
        self.accepted = False

    @property
    def is_replay(self) -> bool:
        """Whether all has landed already."""
        return self.claim is not None and self.claim.verdict is Verdict.REPLAY

    @property
    def is_final(self) -> bool:
        """Whether there is nothing to write: it is a replay, or has its response."""
        return self.is_replay or self.response.outcome is not None

    @property
    def earlier_files(self) -> Sequence[StoredFile]:
        return self.claim.files if self.claim else ()

    def accept(self, records: int, rejected: int = 0) -> None:
        """Call it once the batch is valid. One that is refused before leaves no delivery."""
        delivery = self.delivery
        if delivery.records not in (None, records) and shares(self.earlier_files, Presence.LANDED):
            reason = "part of this batch has landed, and the settings now leave other records out"
            raise InvalidRecordError(f"{reason}; see /v1/deliveries/{delivery.id:016x}")
        self.accepted, delivery.records, delivery.rejected = True, records, rejected
        self._journal.save(delivery)

    def settle(self, outcome: Outcome) -> None:
        is_taken = isinstance(outcome.error, NameTakenError)  # a 409 would have the data dropped
        if is_taken and (earlier := shares(self.earlier_files, Presence.UNCONFIRMED)):
            reason = "the name is taken, perhaps by the file of an earlier request with this key"
            outcome = Outcome(ask_the_partner(reason, self.delivery), unconfirmed=earlier)
        Receipt.settle(self, outcome)
        journal, claim = self._journal, self.claim
        if claim and self.is_replay:
            # It may have had no room to find the rejected records again.
            error = outcome.error if isinstance(outcome.error, RetryableError) else None
            self.response.settle(
                Outcome(error) if error else earlier_outcome(claim, outcome.rejected)
            )
        elif self.accepted:
            self._record(outcome)
            journal.after_commit(partial(self._respond, outcome))
        elif claim:  # the client may send another body with this key as soon as it has the response
            journal.give_back(claim)
            journal.after_commit(lambda _: self.response.settle(outcome))
        else:
            self.response.settle(outcome)

    def _record(self, outcome: Outcome) -> None:
        delivery, journal, error = self.delivery, self._journal, outcome.error
        delivery.ended = delivery.keep_until = now = journal.now()
        if error is None:
            delivery.state = DeliveryState.LANDED
            delivery.keep_until = now + journal.key_life if self.claim else now
            if outcome.queued or any(f.decided == RECEIVER_QUEUE for f in self.earlier_files):
                delivery.state, delivery.cause = DeliveryState.QUEUED, RECEIVER_QUEUE
                delivery.detail = IN_RECEIVERS_QUEUE
        else:
            is_private = isinstance(error, MAY_QUOTE_A_RECORD)
            delivery.state, delivery.cause = DeliveryState.FAILED, error.cause
            delivery.detail = "the records were refused" if is_private else storable(str(error))
            if isinstance(error, GeneratedNameTakenError):
                delivery.stamp = None
        journal.save(delivery)

    def _respond(self, outcome: Outcome, not_written: JournalDownError | None) -> None:
        delivery, error, files = self.delivery, outcome.error, outcome.files
        if self.claim:
            files = sorted([*shares(self.claim.files, Presence.LANDED), *files], key=_by_path)
            if delivery.lease != self._journal.lease:
                error = ClaimLostError(CLAIM_LOST)
            elif not_written and not is_unconfirmed(error):
                error = not_written
        elif not_written or delivery.skipped:
            self._metrics.journal_missed.inc()
        unconfirmed, rejected, ended = outcome.unconfirmed, outcome.rejected, delivery.ended or 0
        accepted = delivery.records if self.claim and not error else None
        is_queued = delivery.state == DeliveryState.QUEUED
        self.response.settle(
            Outcome(
                error, files, unconfirmed, rejected, delivery.id, ended, False, accepted, is_queued
            )
        )


def earlier_outcome(claim: Claim, rejected: Sequence[ClientError]) -> Outcome:
    """For a request whose verdict is `REPLAY`."""
    delivery = claim.delivery
    if delivery.state == DeliveryState.CANCELLED:
        reason = "an admin has cancelled the delivery with this Idempotency-Key"
        return Outcome(
            DeliveryCancelledError(f"{reason}; to send it again, use a new key"), id=delivery.id
        )
    files, is_queued = shares(claim.files, Presence.LANDED), delivery.state == DeliveryState.QUEUED
    return Outcome(
        None,
        files,
        (),
        rejected,
        delivery.id,
        delivery.ended or 0,
        False,
        delivery.records,
        is_queued,
    )


def ask_the_partner(reason: str, delivery: Delivery) -> ServerRefusalError:
    advice = "Ask the partner whether it arrived, and have an admin post the answer to"
    message = f"{reason}. {advice} /v1/deliveries/{delivery.id:016x}/confirmation"
    return ServerRefusalError(message, Cause.UNCONFIRMED, permanent=True)


def shares(files: Sequence[StoredFile], *states: Presence) -> list[FileShare]:
    """Those that have one of `states`, by path. A file that was sent again is listed once."""
    found = {
        f.path: FileShare(f.path, f.records, f.size, f.sha256) for f in files if f.state in states
    }
    return sorted(found.values(), key=_by_path)


_by_path: Callable[[FileShare], str] = attrgetter("path")
