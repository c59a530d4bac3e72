"""The interface through which destinations use a server, a local folder or a bucket."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ..errors import ServerRefusalError
from .filesystem import DirEntry
from .refusals import RemoteNotFoundError, RemoteUnsupportedError

VERBS = {
    "connect": "opening",
    "mkdir": "making the folder",
    "rename": "renaming",
    "chmod": "setting the fileMode of",
    "remove": "removing",
    "stat": "examining",
    "list": "listing",
    "read": "reading",
}


def describe(operation: str, path: str) -> str:
    """How an error's message starts. `operation` is as in the metrics."""
    return f"{VERBS.get(operation, 'writing')} {path or '.'}"


async def in_blocks(chunks: AsyncIterable[bytes], size: int) -> AsyncIterator[bytes]:
    """The same bytes in blocks of `size`. The last may be shorter."""
    parts: list[memoryview] = []
    space = size
    async for whole in chunks:
        chunk, start = memoryview(whole), 0
        while len(chunk) - start >= space:
            yield b"".join([*parts, chunk[start : start + space]])
            parts, start, space = [], start + space, size
        parts.append(chunk[start:])
        space -= len(chunk) - start
    if space < size:
        yield b"".join(parts)


@dataclass(frozen=True)
class UploadHandle:
    """A remote file that is open for writing. Only its session uses `file`."""

    path: str
    file: Any


class UploadSession(ABC):
    """One sign-in to a server, which several uploads use at once.

    A call raises `ServerRefusalError` if it had no effect, and `ConnectionLostError` if it may have
    had one. The session is closed after the latter.
    """

    @property
    @abstractmethod
    def closed(self) -> bool: ...

    @abstractmethod
    def close(self) -> None:
        """Drops the connection at once. Pending calls fail."""

    @abstractmethod
    async def wait_closed(self) -> None: ...

    @abstractmethod
    async def make_folder(self, path: str) -> None: ...

    @abstractmethod
    async def remove_folder(self, path: str) -> None: ...

    @abstractmethod
    async def create(self, path: str, *, exclusive: bool = False) -> UploadHandle:
        """Opens a file for `write_and_close`. With `exclusive`, it must not exist yet."""

    @abstractmethod
    async def write_and_close(
        self,
        handle: UploadHandle,
        chunks: AsyncIterable[bytes],
        window: int,
        mode: int | None = None,
    ) -> None:
        """Returns when the server has confirmed all of `chunks`, the permissions `mode`, the close.

        Up to `window` bytes are in flight. An error of `chunks` closes the file and not the
        session, and is raised unchanged. Cancelling this may close the session.
        """

    @asynccontextmanager
    async def room_for_stream(self) -> AsyncIterator[bool]:
        """Whether an upload may wait for its bytes in this block without delaying other calls."""
        yield True

    @abstractmethod
    async def rename(self, old: str, new: str) -> None:
        """The plain rename. If `new` exists, some servers refuse it and others replace the file."""

    async def posix_rename(self, old: str, new: str) -> None:
        """Replaces `new` in one step if it exists. May raise `RemoteUnsupportedError`."""
        raise RemoteUnsupportedError(f"renaming {new}: the server does not support that")

    async def sync_name(self, path: str) -> None:  # noqa: B027
        """Makes the name of a file survive a power cut, where that is possible."""

    @abstractmethod
    async def sha256(self, path: str, size: int) -> str:
        """Reads a file of `size` bytes back, and returns its digest in hex."""

    @abstractmethod
    async def remove(self, path: str) -> None: ...

    @abstractmethod
    async def stat(self, path: str) -> DirEntry: ...

    @abstractmethod
    def list(self, folder: str) -> AsyncIterator[DirEntry]:
        """The folder's entries, hidden ones included. Links are not followed."""

    async def filesystem_id(self, path: str) -> int:
        """The id of the file system that holds `path`. Few servers but OpenSSH support this."""
        raise RemoteUnsupportedError(f"examining {path}: the server does not support that")

    async def find(self, path: str) -> DirEntry | None:
        """Like `stat`, but gives None if there is no such file.

        If the server refuses `stat`, as some do for upload-only accounts, this looks in the
        folder's listing. Raises `ServerRefusalError` if that is refused too.
        """
        folder, name = posixpath.split(path)
        try:
            return await self.stat(path)
        except RemoteNotFoundError:
            return None
        except ServerRefusalError:
            found = []
            with suppress(RemoteNotFoundError):
                found = [entry async for entry in self.list(folder) if entry.name == name]
            return found[0] if found else None
