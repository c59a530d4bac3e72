"""Every error that sftpost raises on purpose, in classes that say who can correct it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class SftpostError(Exception):
    """A failure whose message is fit to show to a user."""

    cause = "try_later"
    """A short fixed word for programs, logs and the journal."""


class ConfigError(SftpostError):
    """The configuration or the command line is wrong."""

    def __init__(self, *messages: str) -> None:
        super().__init__("\n".join(messages))
        self.messages: Sequence[str] = messages


@dataclass(frozen=True)
class Hint:
    """A Content-Type parameter that may correct an error, as data for a client to word."""

    parameter: str
    value: str | None
    """Null if the client must choose one."""
    text: str
    """The words of `detail` that advise it."""


class HintedText(str):
    """Text that carries the hints that it words. `+` keeps them; an f-string would drop them."""

    hints: tuple[Hint, ...] = ()

    @classmethod
    def of(cls, text: str, *hints: Hint) -> "HintedText":
        hinted = cls(text)
        hinted.hints = hints
        return hinted

    def __add__(self, other: str) -> "HintedText":
        return self.of(f"{self}{other}", *self.hints, *getattr(other, "hints", ()))

    def __radd__(self, other: str) -> "HintedText":
        return self.of(f"{other}{self}", *self.hints)


class ClientError(SftpostError):
    """The request or file is wrong, so sending it again would fail again."""

    cause = "unfit"

    def __init__(self, reason: str, *, record: int | None = None, field: str | None = None) -> None:
        super().__init__(reason)
        self.reason = str(reason)
        self.hints = reason.hints if isinstance(reason, HintedText) else ()
        self.record = record
        self.field = field

    def __str__(self) -> str:
        place = [] if self.record is None else [f"record {self.record}"]
        if self.field is not None:
            place.append(f"field {self.field!r}")
        return f"{', '.join(place)}: {self.reason}" if place else self.reason

    def copy(self) -> "ClientError":
        """The same error without a traceback or a context, which would keep a body alive."""
        error = type(self)(self.reason, record=self.record, field=self.field)
        error.hints = self.hints
        return error


class MalformedError(ClientError):
    """The input is not what it claims to be."""

    cause = "malformed"


class InvalidRecordError(ClientError):
    """A well-formed record, prefix or name that the destination cannot take."""


class TooLargeError(ClientError):
    """The input is past a stated limit."""

    cause = "too_large"


class LengthRequiredError(ClientError):
    """The request does not say where its body ends."""

    cause = "length_required"


class TooSlowError(ClientError):
    """The body stopped arriving, or only trickles."""

    cause = "too_slow"


class UnsupportedError(ClientError):
    """A media type, charset or content encoding that sftpost does not read."""

    cause = "unsupported"


class NameTakenError(ClientError):
    """A file with the name that the client chose exists."""

    cause = "name_taken"


class SupersededError(ClientError):
    """A file that was sent later has replaced the name, while this one was still arriving."""

    cause = "superseded"


class UnauthorizedError(ClientError):
    """The request has no known token."""

    cause = "unauthorized"


class ForbiddenError(ClientError):
    """The token or origin may not do this."""

    cause = "forbidden"


class NotFoundError(ClientError):
    """No such destination, source or delivery."""

    cause = "not_found"


class NothingToDecideError(ClientError):
    """The delivery has no unconfirmed file."""

    cause = "nothing_to_decide"


class NotQueuedError(ClientError):
    """The delivery is not in a queue, or its file is getting its name."""

    cause = "not_queued"


class NoQueueError(ClientError):
    """The destination has no `queue` setting."""

    cause = "no_queue"


class DeliveryCancelledError(ClientError):
    """An admin has cancelled the delivery that has this key."""

    cause = "cancelled"


class RetryableError(SftpostError):
    """The request is not at fault, so the same batch may succeed later."""

    retry_after = 5


class BufferFullError(RetryableError):
    """The destination's buffer, or the spool, is full."""

    cause = "no_room"
    retry_after = 1


class GeneratedNameTakenError(RetryableError):
    """A file with the name that `fileName` gave exists."""

    cause = "name_taken"


class ShuttingDownError(RetryableError):
    """The process is stopping."""

    cause = "shutting_down"
    retry_after = 1


class NotYetError(RetryableError):
    """A file's rename must wait. Its upload tries again, for up to `patience_secs`."""

    patience_secs = 60.0


class JournalDownError(NotYetError):
    """The database gave an error or no answer."""

    cause = "journal_down"
    patience_secs = 10.0


class JournalUnusableError(JournalDownError):
    """The database stays unusable until a person acts, so a start does not wait for it."""


class JournalFullError(BufferFullError):
    """Live keys and unfinished deliveries fill `journal.maxBytes`."""

    cause = "journal_full"
    retry_after = 30


class QueueFullError(BufferFullError):
    """The destination's queue holds `queue.maxBytes`."""

    cause = "queue_full"
    retry_after = 30


class ClaimLostError(RetryableError):
    """Another process has taken a delivery over, as this one was silent for too long."""

    cause = "claim_lost"
    retry_after = 1


class Cause(StrEnum):
    """Why a call to a server failed; the `cause` label of the failure metric."""

    HOST_KEY = "host_key"
    SIGN_IN = "sign_in"
    PERMISSION = "permission"
    NO_DIRECTORY = "no_directory"
    CONNECTION = "connection"
    STALL = "stall"
    SERVER = "server"
    UNCONFIRMED = "unconfirmed"
    """With `ifUnconfirmed: fail`, a file may have landed. Nothing may send its records again."""


class RemoteError(RetryableError):
    """A call to a server failed. Raise one of the two subclasses, which say what is known."""

    cause: Cause = Cause.SERVER
    permanent = False
    """Whether a retry would fail too, until someone changes the server or the settings."""
    path: str | None = None
    """The file that could not land."""

    def __init__(self, text: str, cause: Cause | None = None, *, permanent: bool = False) -> None:
        super().__init__(text)
        self.cause = cause or self.cause
        self.permanent |= permanent
        self.retry_after = 30 if self.permanent else RetryableError.retry_after

    def copy(self) -> "RemoteError":
        """The same error without a traceback, which would keep a file's bytes in memory."""
        return remote_error(str(self), self.cause, permanent=self.permanent)

    def with_hint(self, hint: str, *, permanent: bool = False) -> "RemoteError":
        """The same error, followed by a sentence that tells the operator what to do."""
        return remote_error(f"{self}. {hint}", self.cause, permanent=permanent or self.permanent)


class ServerRefusalError(RemoteError):
    """The call is known to have failed: the server refused it, or we refused the server."""


class ConnectionLostError(RemoteError):
    """No response came (`Cause.CONNECTION` or `Cause.STALL`), so the call may have taken effect."""

    cause = Cause.CONNECTION


def remote_error(message: str, cause: Cause, *, permanent: bool = False) -> RemoteError:
    """An error of the subclass that `cause` belongs to."""
    cls = ConnectionLostError if cause in (Cause.CONNECTION, Cause.STALL) else ServerRefusalError
    return cls(message, cause, permanent=permanent)


@dataclass(frozen=True)
class Failure:
    """The last error of a destination or source, as its status shows it."""

    time: float
    cause: str
    message: str


def is_unconfirmed(error: BaseException | None) -> bool:
    """Whether a person must ask the partner before the batch that got `error` is sent again."""
    return isinstance(error, RemoteError) and error.cause is Cause.UNCONFIRMED
