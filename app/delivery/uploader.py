"""What the writer pool needs from whatever puts files in place."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from ..formats.base import FileBody
from ..receipts import Series


class FileStatus(Enum):
    ABSENT = auto()
    UNKNOWN = auto()
    """The server may have put it in place without our hearing of it."""
    LANDED = auto()
    DELETING = auto()
    COMMITTED = auto()
    """Landed, and for good."""


@dataclass(eq=False)
class Upload:
    """A finished file on its way."""

    path: str
    content: FileBody
    named: bool = False
    """Whether a caller chose the name, so that it may be taken."""
    record_type: str = ""
    control_path: str | None = None
    """Of the control file that will follow it."""
    series: Series | None = None
    """Of the batch that the file holds records of, where files do not merge batches."""
    resends: int = 0
    """How often it was uploaded again though the partner may have had it already."""
    fate: FileStatus = FileStatus.ABSENT
    """Kept true by the lander at every moment, as a landing can be cancelled."""


class Uploader(Protocol):
    """Knows nothing of batches."""

    @property
    def name_growth(self) -> int:
        """How many bytes it appends to a file's name to name other files."""

    def raise_if_hopeless(self, prefix: str) -> None:
        """Raises if a file under `prefix` is known to fail right now."""

    async def land(self, parcel: Upload) -> None:
        """Returns once the file is in place. Retries, and raises when it gives up."""

    async def delete(self, path: str) -> bool | None:
        """Tries to take a landed file back, and says whether it did; None if it cannot tell."""

    async def run(self) -> None:
        """Background work, until it is cancelled."""
