"""What all transports have in common."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

from ..errors import Cause, ServerRefusalError


class EntryType(Enum):
    FILE = auto()
    FOLDER = auto()
    SPECIAL = auto()
    """A device, a pipe or a socket."""
    OTHER = auto()
    """A link, or something of which the server does not say."""


@dataclass(frozen=True, slots=True)
class DirEntry:
    name: str
    type: EntryType
    size: int | None
    modified: float | None
    is_link: bool = field(default=False, compare=False)
    """Whether the listing says so. Some servers show a link as what it leads to."""
    unique: str | None = field(default=None, compare=False)
    """The server's id of the file, which FTP's MLSD may give."""


class RemoteNotFoundError(ServerRefusalError):
    """The server answered that there is no such file or folder."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Cause.NO_DIRECTORY, permanent=True)


class RemotePermissionError(ServerRefusalError):
    """The server answered that the account may not do that."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Cause.PERMISSION, permanent=True)


class RemoteExistsError(ServerRefusalError):
    """The server answered that there is such a file or folder already."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Cause.SERVER)


class RemoteUnsupportedError(ServerRefusalError):
    """The server answered that it has no such operation."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Cause.SERVER, permanent=True)


class TruncatedListingError(ServerRefusalError):
    """The server listed only a part of a folder, which is in `entries`."""

    def __init__(self, message: str, entries: list[DirEntry]) -> None:
        super().__init__(message, Cause.SERVER)
        self.entries = entries


class CallObserver(Protocol):
    """Is told how calls to a server go."""

    def on_response(self, operation: str, seconds: float) -> None: ...

    def on_stall(self, operation: str) -> None: ...


class NullObserver:
    def on_response(self, operation: str, seconds: float) -> None:
        pass

    def on_stall(self, operation: str) -> None:
        pass
