"""A file to upload, whose bytes are in memory, on disk or in a stream, and the result."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import IO, Any, Protocol, TypeVar

from ..errors import ClientError, RemoteError, RetryableError, SftpostError
from ..templates import FileInfo, NameOrigin
from ..units import MIB

T = TypeVar("T")


class UploadBody(Protocol):
    """Bytes that can be read from their start again for each attempt."""

    size: int
    """For a stream, how many bytes have arrived so far."""
    sha256: str | None
    """In hex, if it is known without reading the bytes."""

    def read(self) -> AsyncIterator[bytes]:
        """Never raises `RemoteError`, which an uploader would take for a failure of its server."""


class MemoryBody:
    """A file that is held as a list of byte strings."""

    sha256: str | None = None

    def __init__(self, chunks: Sequence[bytes]) -> None:
        self._chunks = chunks
        self.size = sum(map(len, chunks))

    async def read(self) -> AsyncIterator[bytes]:
        for chunk in self._chunks:
            yield chunk


class DiskBody:
    """An open local file, up to the size that it has now. Whoever opened it closes it."""

    sha256: str | None = None

    def __init__(self, file: IO[bytes]) -> None:
        file.flush()
        self._file = file  # not its descriptor, which another file gets once this one is closed
        self.size = os.fstat(file.fileno()).st_size

    async def read(self) -> AsyncIterator[bytes]:
        offset = 0
        while offset < self.size:
            chunk = await _on_disk(self._read_at, offset)
            if not chunk:
                raise RetryableError("the local file became shorter while it was being uploaded")
            offset += len(chunk)
            yield chunk

    def _read_at(self, offset: int) -> bytes:
        return os.pread(self._file.fileno(), min(MIB, self.size - offset), offset)


class StreamBody(DiskBody):
    """Bytes that are uploaded as they arrive, and copied to the empty file `spool`.

    A retry reads the copy and then continues with the stream, so the sender never has to resend.
    """

    def __init__(self, stream: AsyncIterable[bytes], spool: IO[bytes]) -> None:
        super().__init__(spool)
        self._stream = aiter(stream)
        self._error: SftpostError | None = None

    async def read(self) -> AsyncIterator[bytes]:
        async for chunk in super().read():
            yield chunk
        while (arrived := await self._receive()) is not None:
            yield arrived

    async def _receive(self) -> bytes | None:
        if self._error:
            raise self._error
        # Cleared only on success: a generator that has raised just ends, which looks complete.
        self._error = RetryableError("the stream that the file comes from broke off")
        try:
            chunk = await anext(self._stream, None)
        except ClientError:
            raise
        except Exception as error:
            raise self._error from error
        if chunk:
            await _on_disk(self._append, chunk)
            self.size += len(chunk)
        self._error = None
        return chunk

    def _append(self, chunk: bytes) -> None:
        self._file.write(chunk)
        self._file.flush()


async def _on_disk(call: Callable[..., T], *arguments: Any) -> T:
    try:
        return await asyncio.to_thread(call, *arguments)
    except (OSError, ValueError) as error:  # a closed file raises ValueError
        raise RetryableError(f"the local copy of the file failed: {error}") from None


class FileStatus(Enum):
    """What is known of a file under its final name."""

    ABSENT = auto()
    UNKNOWN = auto()
    """A request that would have put it there got no response."""
    LANDED = auto()
    """It is there, and deleting it would undo the delivery."""
    DELETING = auto()
    COMMITTED = auto()
    """It is there, and must not be deleted."""


@dataclass(eq=False, slots=True)
class DeliveryResult:
    """What became of one file. Even with an `error`, the file may be on the server."""

    path: str
    size: int
    status: FileStatus
    error: SftpostError | None = None


@dataclass(eq=False, slots=True)
class Upload:
    """A file to deliver. The uploader keeps `status` and `resends` up to date."""

    file: FileInfo
    body: UploadBody
    records: int = 0
    status: FileStatus = FileStatus.ABSENT
    """Updated before each request that may change it, as any `await` can be cancelled."""
    resends: int = 0
    """How often the file was uploaded again although the partner may have had it already."""

    @property
    def path(self) -> str:
        return self.file.path

    @property
    def name_is_random(self) -> bool:
        """If not, another file may have the name."""
        return self.file.origin is NameOrigin.RANDOM

    def result(self, error: SftpostError | None = None) -> DeliveryResult:
        if isinstance(error, RemoteError):
            error = error.copy()
            error.path = self.path
        elif error:
            error = error.with_traceback(None)  # its frames would keep the body in memory
        return DeliveryResult(self.path, self.body.size, self.status, error)
