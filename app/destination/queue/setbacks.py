"""What a failure to land a queued file means for its queue."""

from ...delivery.upload import DeliveryResult
from ...errors import (
    Cause,
    ClientError,
    GeneratedNameTakenError,
    NameTakenError,
    RemoteError,
    SftpostError,
)
from ...journal.queue.jobs import ASK_THE_PARTNER, Remedy, Setback
from ..attempts import MAY_QUOTE_A_RECORD

_OF_ONE_FILE = (Cause.PERMISSION, Cause.SERVER, Cause.UNCONFIRMED)


def not_built(error: SftpostError) -> Setback:
    remedy = Remedy.PERSON if isinstance(error, ClientError) else Remedy.NONE
    return Setback(error.cause, str(error), remedy=remedy)


def not_landed(
    result: DeliveryResult, first_delivery: int, *, has_counter: bool, keeps_order: bool
) -> Setback:
    """With `keeps_order`, no other file passes one whose failure may be brief."""
    error = result.error
    assert error
    assert result.intent
    if isinstance(error, NameTakenError | GeneratedNameTakenError):
        if result.intent.entry.decided:
            reason = f"{result.path} exists, and may be the file of an earlier attempt"
            return Setback(Cause.UNCONFIRMED, f"{reason}. {ASK_THE_PARTNER}", remedy=Remedy.PERSON)
        advice = "It lands once that file is gone, or once the settings give it another name"
        detail = f"{result.path} cannot land, as its name or its control file's is taken. {advice}"
        remedy = Remedy.OTHER_NUMBER if has_counter else Remedy.OTHER_NAME
        return Setback(error.cause, detail, remedy=remedy)
    if isinstance(error, ClientError):
        reason = (
            "the receiver refuses its records"
            if isinstance(error, MAY_QUOTE_A_RECORD)
            else str(error)
        )
        detail = f"the delivery {first_delivery:016x} cannot be sent: {reason}"
        return Setback(error.cause, detail, remedy=Remedy.ONE_BY_ONE)
    if isinstance(error, RemoteError):
        holds_all = error.cause not in _OF_ONE_FILE or (keeps_order and not error.permanent)
        return Setback(error.cause, str(error), holds_all)
    return Setback(error.cause, str(error))
