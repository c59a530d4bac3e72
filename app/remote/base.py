"""Directory entries, refusals and the call observer, which SFTP and FTP share."""

from dataclasses import dataclass, field
from enum import Enum, auto

from ..errors import Cause, ServerRefusalError


class EntryType(Enum):
    """What a `DirEntry` is."""

    FILE = auto()
    FOLDER = auto()
    SPECIAL = auto()
    """A device, a pipe or a socket."""
    OTHER = auto()
    """A symbolic link, or an entry whose type the server does not give."""


@dataclass(frozen=True, slots=True)
class DirEntry:
    """One name in a listing, or the result of a `stat`."""

    name: str
    type: EntryType
    size: int | None
    modified: float | None
    is_link: bool = field(default=False, compare=False)
    """False does not rule out a link: some servers list a link as its target."""
    unique: str | None = field(default=None, compare=False)
    """The server's id of the file, which FTP's MLSD may give."""


class RemoteNotFoundError(ServerRefusalError):
    """There is no such file or folder."""

    cause, permanent = Cause.NO_DIRECTORY, True


class RemotePermissionError(ServerRefusalError):
    """The account may not do that."""

    cause, permanent = Cause.PERMISSION, True


class RemoteExistsError(ServerRefusalError):
    """The file or folder exists already."""


class RemoteUnsupportedError(ServerRefusalError):
    """The server does not support the operation."""

    permanent = True


class TruncatedListingError(ServerRefusalError):
    """The server listed only a part of a folder, which is in `entries`."""

    def __init__(self, message: str, entries: list[DirEntry]) -> None:
        super().__init__(message)
        self.entries = entries


class CallObserver:
    """Learns how calls to a server went. This base class records nothing."""

    def on_response(self, operation: str, seconds: float) -> None: ...

    def on_stall(self, operation: str) -> None: ...
