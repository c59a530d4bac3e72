"""Directory entries, and the interface through which sources use an SFTP or FTP server."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate
from typing import Protocol

from ..errors import ServerRefusalError
from .refusals import RemoteNotFoundError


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


class TruncatedListingError(ServerRefusalError):
    """The server listed only a part of a folder, which is in `entries`."""

    def __init__(self, message: str, entries: list[DirEntry]) -> None:
        super().__init__(message)
        self.entries = entries


class FileSystem(Protocol):
    """A remote file system. It connects when needed, and raises only `RemoteError`."""

    async def connect(self) -> None: ...

    async def entries(self, folder: str) -> list[DirEntry]:
        """Lists `folder`. An entry of type OTHER, or with no size, needs a `stat`.

        Raises `TruncatedListingError` if the server says that it has left entries out.
        """

    async def links(self, folder: str, names: Sequence[str]) -> dict[str, str]:
        """Maps those of `names` that are links to their targets, absolute or from `folder`."""

    async def stat(self, path: str) -> DirEntry:
        """Follows links, so the type is never OTHER."""

    async def real_path(self, path: str) -> str:
        """The absolute path, with links resolved as far as the server does that."""

    async def identity(self, folder: str) -> str:
        """A string that is equal for all paths that lead to the same folder."""

    def read(self, path: str, start: int, end: int) -> AsyncGenerator[bytes, None]:
        """The bytes from `start` up to `end`; fewer if the file ends sooner."""

    async def remove(self, path: str) -> None: ...

    async def rename(self, old: str, new: str) -> None:
        """May replace an existing file, or refuse to."""

    async def make_folder(self, path: str) -> None: ...

    async def aclose(self) -> None: ...


async def exists(filesystem: FileSystem, path: str) -> bool:
    """Whether `stat` finds `path`. Any other refusal is raised."""
    try:
        await filesystem.stat(path)
    except RemoteNotFoundError:
        return False
    return True


async def make_folders(
    make_folder: Callable[[str], Awaitable[None]], folder: str
) -> dict[str, ServerRefusalError]:
    """`mkdir -p`: calls `make_folder` on each parent of `folder`, and then on `folder`.

    Returns the refusals since the last folder that was made, by path. They are not raised, because
    most servers give the same refusal for a folder that exists and for one that is forbidden.
    """
    refusals: dict[str, ServerRefusalError] = {}
    for path in filter(None, accumulate(folder.rstrip("/").split("/"), "{}/{}".format)):
        try:
            await make_folder(path)
            refusals.clear()
        except ServerRefusalError as error:
            refusals[path] = error
    return refusals
