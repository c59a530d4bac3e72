"""Receipts, through which a request or a source learns the outcome of its batch."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import msgspec

from .errors import ClientError, RemoteError, SftpostError
from .records.base import Batch


class FileShare(msgspec.Struct, frozen=True, gc=False):
    """A file that holds records of a batch, or a whole file."""

    path: str
    records: int
    bytes: int
    sha256: str


class Outcome(msgspec.Struct, frozen=True):
    """What became of a batch."""

    error: SftpostError | None = None
    """None if every record, but for those rejected, has landed or is `queued`."""
    files: Sequence[FileShare] = ()
    """The files that landed and stay, even if the batch failed."""
    unconfirmed: Sequence[FileShare] = ()
    """Files of a failed batch that may or may not be on the server."""
    rejected: Sequence[ClientError] = ()
    id: int | None = None
    """Of its delivery in the journal. A batch that was refused has none."""
    landed_at: int = 0
    """In microseconds since 1970."""
    replayed: bool = False
    """Whether it is the outcome of an earlier request with the same key."""
    accepted: int | None = None
    """How many records the batch has, if a resent file may be listed beside its first copy."""
    queued: bool = False
    """Whether it is stored in a queue, ours or the receiver's, and has not landed."""
    due_at: int | None = None
    """If it has just been queued: the next scheduled time, in microseconds since 1970."""

    @property
    def records(self) -> int:
        return self.accepted or sum(file.records for file in self.files)


@dataclass(eq=False, slots=True)
class Series:
    """Batches that must arrive without a gap, such as those of one source file."""

    error: ClientError | RemoteError | None = None
    """Set by an `http` destination when a request fails. It sends none of the series after that."""
    not_queued: SftpostError | None = None
    """Set by a queue that could not store a batch. It stores none of the series after that."""


@dataclass(frozen=True, slots=True)
class BatchKey:
    """Lets a destination recognise a source's batch when it is sent again."""

    text: str
    """The id of the reading, and the batch's range in the file."""
    is_new: bool
    """Whether it is certain that no batch has had this key, which saves looking it up."""


class Receipt:
    """The future outcome of a batch. It settles once, and its holder cannot cancel the delivery."""

    __slots__ = ("_listeners", "abandoned", "outcome", "series")

    def __init__(self, series: Series | None = None) -> None:
        self.outcome: Outcome | None = None
        self.abandoned = False
        """Whether every client that waited for it has disconnected."""
        self.series = series
        self._listeners: list[Callable[[Outcome], object]] = []

    def settle(self, outcome: Outcome) -> None:
        assert self.outcome is None
        self.outcome = outcome
        listeners, self._listeners = self._listeners, []
        for listener in listeners:
            listener(outcome)

    def when_settled(self, listener: Callable[[Outcome], object]) -> None:
        if self.outcome:
            listener(self.outcome)
        else:
            self._listeners.append(listener)


class Sink(Protocol):
    """A destination, as a source sees it."""

    @property
    def needs_originals(self) -> bool:
        """Whether to decode with `Options.keep_originals`."""

    @property
    def max_error_count(self) -> int: ...

    def default_prefix(self, record_type: str) -> str:
        """The prefix, right now, of records that carry none."""

    @property
    def is_queued(self) -> bool:
        """Whether it stores each batch whole, so that none can land in part."""

    async def validate(self, batch: Batch) -> None:
        """Raises, or adds to `batch.rejects`, what `submit` would. Delivers nothing."""

    async def submit(
        self, batch: Batch, series: Series | None = None, key: BatchKey | None = None
    ) -> Receipt:
        """Waits for buffer space, not for the outcome. Every failure is in the receipt.

        Records that have landed under `key` before are not written again.
        """

    def release_key(self, key: str) -> None:
        """Says that no batch will be sent with this `BatchKey.text` again."""

    def flush(self) -> None:
        """Lands what has been submitted without waiting for `fileIntervalSecs`."""


Blocks = AsyncGenerator[list[bytes], None]


class FileContent(Protocol):
    """The bytes of one version of a file. Its methods never raise a `RemoteError`."""

    size: int
    data: bytes | None
    """All of the bytes, if the file is small enough to be in memory."""

    def read(self) -> Blocks:
        """From the start, on each call. It ends without an error only if all bytes were right."""

    def raise_if_failed(self) -> None:
        """Raises if `read` would, because the file has changed or its source has stopped."""


@dataclass(frozen=True, slots=True)
class RelayedFile:
    """One reading of a source's file."""

    path: str
    """As in a PUT's URL."""
    prefix: str
    """The source's `prefix`."""
    key: str
    """The same each time that this reading is handed over, and never used for other bytes."""
    is_new: bool
    """Whether it is certain that no delivery has the key, which saves looking it up."""
    content: FileContent


@runtime_checkable
class FileSink(Protocol):
    """A destination with `format: file`, as a source sees it."""

    def relay(self, file: RelayedFile) -> Receipt:
        """Starts the delivery. Every failure is in the receipt."""

    def order_key(self, path: str) -> object:
        """Equal for two paths whose files may get the same name. It is hashable."""

    def release_key(self, key: str) -> None:
        """Says that no file will be relayed with this key again."""
