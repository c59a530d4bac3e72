"""Every error that sftpost raises on purpose, split by whose fault it is."""

from collections.abc import Sequence
from enum import StrEnum


class SftpostError(Exception):
    """A failure whose message is fit to show to a user."""


class ConfigError(SftpostError):
    """The operator's fault: the configuration or the command line is wrong."""

    def __init__(self, *faults: str) -> None:
        super().__init__("\n".join(faults))
        self.faults: Sequence[str] = faults


class RefusedError(SftpostError):
    """The caller's fault: sending the same again would fail again."""

    def __init__(self, reason: str, *, record: int | None = None, field: str | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.record = record
        self.field = field

    def __str__(self) -> str:
        place = [] if self.record is None else [f"record {self.record}"]
        if self.field is not None:
            place.append(f"field {self.field!r}")
        return f"{', '.join(place)}: {self.reason}" if place else self.reason

    def copy(self) -> "RefusedError":
        """The same refusal without a traceback or a context, which would keep a body alive."""
        return type(self)(self.reason, record=self.record, field=self.field)


class MalformedError(RefusedError):
    """The input is not what it claims to be."""


class UnfitError(RefusedError):
    """A well-formed record, prefix or name that the destination cannot take."""


class TooLargeError(RefusedError):
    """The input is past a stated limit."""


class LengthRequiredError(RefusedError):
    """The request does not say where its body ends."""


class TooSlowError(RefusedError):
    """The body stopped arriving, or only trickles."""


class UnsupportedError(RefusedError):
    """A media type, charset or content encoding that sftpost does not read."""


class NameTakenError(RefusedError):
    """A file with the caller's chosen name exists."""


class UnauthorizedError(RefusedError):
    """No known token was shown."""


class ForbiddenError(RefusedError):
    """The token or origin may not do this."""


class NotFoundError(RefusedError):
    """No such destination or source."""


class TryLaterError(SftpostError):
    """Not the caller's fault: the same batch may succeed later."""

    retry_after = 5


class NoRoomError(TryLaterError):
    """The destination's buffer is full."""

    retry_after = 1


class ShuttingDownError(TryLaterError):
    """The process is stopping."""

    retry_after = 1


class Cause(StrEnum):
    """Why talking to a server failed; the `cause` label of the failure metric."""

    HOST_KEY = "host_key"
    SIGN_IN = "sign_in"
    PERMISSION = "permission"
    NO_DIRECTORY = "no_directory"
    CONNECTION = "connection"
    STALL = "stall"
    SERVER = "server"
    UNCONFIRMED = "unconfirmed"
    """With `ifUnconfirmed: fail`, a file may have landed. Nothing may send its records again."""


class RemoteError(TryLaterError):
    """The server, or the way to it, failed. A permanent failure waits for a person."""

    def __init__(self, message: str, cause: Cause, *, permanent: bool = False) -> None:
        super().__init__(message)
        self.cause = cause
        self.permanent = permanent
        self.path: str | None = None
        """The file that could not land."""
        if permanent:
            self.retry_after = 30

    @property
    def unanswered(self) -> bool:
        """Whether the server may have acted without our hearing of it."""
        return self.cause in (Cause.CONNECTION, Cause.STALL)

    def copy(self) -> "RemoteError":
        """The same failure without a traceback, which would keep a file's bytes alive."""
        return RemoteError(str(self), self.cause, permanent=self.permanent)

    def advising(self, remedy: str, *, permanent: bool = False) -> "RemoteError":
        return RemoteError(f"{self}. {remedy}", self.cause, permanent=permanent or self.permanent)


def is_unconfirmed(error: BaseException | None) -> bool:
    """Whether a person must ask the partner before the batch that got `error` is sent again."""
    return isinstance(error, RemoteError) and error.cause is Cause.UNCONFIRMED
