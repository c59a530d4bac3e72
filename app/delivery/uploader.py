"""A file to upload, the result of uploading it, and the interface that each protocol implements."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from ..errors import RemoteError, SftpostError
from .body import UploadBody
from .retry import Retrier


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

    prefix: str
    name: str
    body: UploadBody
    records: int = 0
    record_type: str = ""
    name_is_random: bool = True
    """False if a client chose the name, so that another file may have it."""
    status: FileStatus = FileStatus.ABSENT
    """True at every moment, because an upload can be cancelled at any `await`."""
    resends: int = 0
    """How often the file was uploaded again although the partner may have had it already."""

    @property
    def path(self) -> str:
        return self.prefix + self.name

    def result(self, error: SftpostError | None = None) -> DeliveryResult:
        if isinstance(error, RemoteError):
            error = error.copy()
            error.path = self.path
        elif error:
            error = error.with_traceback(None)  # its frames would keep the body in memory
        return DeliveryResult(self.path, self.body.size, self.status, error)


class Uploader(Protocol):
    """Puts files in place over one protocol, such as SFTP or HTTP."""

    @property
    def name_growth(self) -> int:
        """How many bytes it appends to a file's name to name a control file."""

    def fail_fast(self, prefix: str) -> None:
        """Raises if a file under `prefix` is known to fail right now."""

    async def upload(self, upload: Upload, retrier: Retrier) -> None:
        """Makes its attempts through `retrier`. Returns once the file has landed, or raises."""

    def blames_folder(self, upload: Upload, error: RemoteError) -> bool:
        """Whether other files in the folder of `upload` are likely to fail with `error` too."""

    async def delete(self, path: str) -> FileStatus:
        """Tries to delete a file that has landed. Returns `ABSENT`, `COMMITTED` or `UNKNOWN`."""

    async def maintain(self) -> None:
        """Keeps the health up to date while no file is uploaded. Runs until it is cancelled."""
