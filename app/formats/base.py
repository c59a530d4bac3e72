"""What the writer pool needs from a format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import pyarrow as pa

from ..records.base import Records
from ..records.rejects import Rejects

LARGE_RECORD_BYTES = 4 * 2**20
"""A record cannot be cut into blocks, so the copies that encoding makes of a larger one count."""


class Chunk(Protocol):
    """Records that a format has accepted: encoding them cannot fail."""

    @property
    def count(self) -> int: ...

    @property
    def size(self) -> int:
        """The bytes held, which count against `bufferBytes`."""


P = TypeVar("P", bound=Chunk)
P_contra = TypeVar("P_contra", bound=Chunk, contravariant=True)


@dataclass(frozen=True, slots=True)
class FileBody:
    """A whole file's bytes."""

    chunks: list[bytes]
    records: int
    unpacked_size: int = 0
    """The size before stream compression."""

    @property
    def size(self) -> int:
        return sum(map(len, self.chunks))


class Encoder(Protocol[P_contra]):
    """Pieces in, whole files out, with records in order. Used by one thread at a time."""

    @property
    def room(self) -> int:
        """How many more bytes of pieces are sure not to fill a file."""

    def write(self, pieces: Sequence[P_contra]) -> list[FileBody]:
        """Takes more records, and gives the files that they filled."""

    def finish(self) -> list[FileBody]:
        """Gives the rest."""


class Format(ABC, Generic[P]):
    extension: str
    """The ending of file names, with that of any stream compression."""
    tabular = False
    """Whether files have columns, so that record types are kept apart."""
    needs_originals = False
    compressor_bytes = 0
    """What an open file holds once its encoder has taken records."""

    @abstractmethod
    def prepare(self, records: Records, rejects: Rejects) -> Sequence[P]:
        """Checks and converts one prefix's records of one batch. Pure; raises every refusal."""

    def join(self, layout: object, piece: P) -> object | None:
        """An open file's layout once it holds `piece`, or None if the piece needs another file.

        The layout of an empty file is None, and takes any piece. Runs on the event loop.
        """
        return ()

    def encoding_memory(self, piece: P) -> int:
        """What encoding takes beyond the piece's size, if it has a record of many blocks."""
        return 0

    def freed_by_encoding(self, piece: P) -> int:
        """How much of the piece's size is free again once an encoder has taken it."""
        return 0

    @abstractmethod
    def encoder(self, *, keep_whole: bool = False) -> Encoder[P]:
        """With `keep_whole`, it cuts records into several files only if one is proven too large."""

    @abstractmethod
    def empty_file(self, columns: pa.StructType) -> FileBody:
        """A valid file with no records. A format with columns gives it those."""
