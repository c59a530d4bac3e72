"""What a client and the metrics are told when a batch or file has failed."""

import asyncio

from .. import logs
from ..errors import BufferFullError, ClientError, RetryableError, SftpostError, ShuttingDownError
from ..receipts import Outcome

NOT_LANDED = "sftpost is shutting down, and the batch had not landed; retry"
NOT_STORED = "sftpost is shutting down, and has not queued the data; retry"


def for_client(error: BaseException, destination: str) -> SftpostError:
    """The error to put into receipts. An unexpected one is logged, and replaced."""
    if isinstance(error, asyncio.CancelledError):
        return ShuttingDownError(NOT_LANDED)
    if isinstance(error, SftpostError):
        return error.with_traceback(None)
    logs.bug("could not write a file", error, destination=destination)
    return RetryableError("sftpost could not write the file; its log has the details")


def outcome_label(outcome: Outcome, *, is_new: bool) -> str:
    if outcome.error is None:
        return ("queued" if outcome.queued else "landed") if is_new else "replayed"
    if isinstance(outcome.error, ClientError):
        return "refused"
    return "no_room" if isinstance(outcome.error, BufferFullError) else "failed"
