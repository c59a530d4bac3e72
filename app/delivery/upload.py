"""A file to upload, its bytes, and the result."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..errors import RemoteError, SftpostError
from ..journal.intents import FileIntent
from ..journal.schema import RECEIVER_QUEUE
from ..templates import FileInfo, NameOrigin
from ..units import MIB

_SMALL_BYTES = 8 * MIB


def sha256_of(chunks: Sequence[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


class UploadBody(ABC):
    """Bytes that can be read from their start again for each attempt."""

    size: int
    """While `is_arriving`, how many bytes there are so far."""
    sha256 = ""
    """In hex, once all bytes have arrived."""
    is_arriving = False
    farthest_read = 0
    """How far any attempt has got, if the file may take longer than `retryForSecs` to upload."""

    @abstractmethod
    def read(self) -> AsyncIterator[bytes]:
        """Never raises `RemoteError`, which an uploader would take for a failure of its server."""

    def raise_if_failed(self) -> None:  # noqa: B027
        """Raises if the rest of the bytes will never arrive."""

    async def wait_for_more(self) -> None:  # noqa: B027
        """While `is_arriving`: returns when bytes or the end have arrived, or raises."""


class MemoryBody(UploadBody):
    """A file that is held as a list of byte strings."""

    def __init__(self, chunks: Sequence[bytes], sha256: str = "") -> None:
        """For a large file, compute `sha256` in a thread first."""
        self.sha256 = sha256 or sha256_of(chunks)
        self._chunks = chunks
        self.size = sum(map(len, chunks))

    async def read(self) -> AsyncIterator[bytes]:
        for chunk in self._chunks:
            yield chunk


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
    sha256: str = ""
    intent: FileIntent | None = None

    @property
    def is_queued(self) -> bool:
        """Whether the receiver is another sftpost, which has only queued it."""
        return bool(self.intent and self.intent.entry.decided == RECEIVER_QUEUE)


@dataclass(eq=False, slots=True)
class Upload:
    """A file to deliver. The uploader keeps `status` and `resends` up to date."""

    file: FileInfo
    body: UploadBody
    intent: FileIntent
    records: int = 0
    status: FileStatus = FileStatus.ABSENT
    """Updated before each request that may change it, as any `await` can be cancelled."""
    resends: int = 0
    """How often the file was uploaded again although the partner may have had it already."""
    may_replace: bool = True
    """If not, `ifExists: replace` does not apply to it."""

    @property
    def path(self) -> str:
        return self.file.path

    @property
    def name_is_random(self) -> bool:
        """If not, another file may have the name."""
        return self.file.origin is NameOrigin.RANDOM

    async def record_intent(self, temporary: str | None) -> None:
        """Call it before each request that may land the file. See `FileIntent.record`."""
        self._describe()
        await self.intent.record(temporary)

    def record_intent_early(self, temporary: str) -> None:
        """For a small file, the commit would add much to the time of the upload."""
        if self.body.size <= _SMALL_BYTES and self.body.sha256 and not self.body.is_arriving:
            self._describe()
            self.intent.record_early(temporary)

    def _describe(self) -> None:
        if not self.intent.is_control:
            entry = self.intent.entry
            entry.intent.file, entry.intent.records = self.file, self.records
            entry.size, entry.sha256 = self.body.size, self.body.sha256

    def mark_landed(self, *, may_delete: bool) -> None:
        """A file with keyed records is never deleted, as a repeat writes only the rest."""
        may_delete &= not self.intent.is_keyed
        self.status = FileStatus.LANDED if may_delete else FileStatus.COMMITTED
        self.intent.mark_landed()

    def result(self, error: SftpostError | None = None) -> DeliveryResult:
        if isinstance(error, RemoteError):
            error = error.copy()
            error.path = self.path
        elif error:
            error = error.with_traceback(None)  # its frames would keep the body in memory
        body = self.body
        return DeliveryResult(self.path, body.size, self.status, error, body.sha256, self.intent)
