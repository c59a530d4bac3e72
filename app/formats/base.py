"""The interface between the writer pool and a file format."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import pyarrow as pa

from ..records.base import Records, Rejects

LARGE_RECORD_BYTES = 4 * 2**20
"""Encoding copies a record whole. Above this size, the copies count against `bufferBytes`."""


class Chunk(Protocol):
    """Records that a format has validated and converted. Encoding them cannot fail."""

    @property
    def count(self) -> int: ...

    @property
    def size(self) -> int:
        """The bytes held, which count against `bufferBytes`."""


C = TypeVar("C", bound=Chunk)
C_contra = TypeVar("C_contra", bound=Chunk, contravariant=True)


@dataclass(frozen=True, slots=True)
class FileBody:
    """A whole file's bytes."""

    parts: list[bytes]
    records: int
    uncompressed_size: int = 0  # before stream compression

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


class Encoder(Protocol[C_contra]):
    """Turns chunks into finished files, keeping their order. Not thread-safe."""

    @property
    def free_bytes(self) -> int:
        """How many more bytes of chunks can be written without filling a file."""

    def write(self, chunks: Sequence[C_contra]) -> list[FileBody]:
        """Adds chunks, and returns the files that became full."""

    def finish(self) -> list[FileBody]:
        """Returns the remaining records as files."""


class Format(ABC, Generic[C]):
    """A file format, configured for one destination."""

    extension: str  # includes the ending of any stream compression
    tabular = False  # whether files have columns; if so, each record type gets its own files
    needs_originals = False  # whether decoders must keep each record's bytes as they arrived
    compressor_bytes = 0  # the memory that an open file's compressor takes

    @abstractmethod
    def prepare(self, records: Records, rejects: Rejects) -> Sequence[C]:
        """Validates and converts the records of one prefix. Raises every `ClientError` here."""

    def merge_schema(self, schema: object, chunk: C) -> object | None:
        """An open file's schema after adding `chunk`, or None if the chunk needs another file.

        An empty file's schema is None, and accepts any chunk. Runs on the event loop.
        """
        return ()

    def encoding_memory(self, chunk: C) -> int:
        """The extra memory needed to encode a chunk with a record over `LARGE_RECORD_BYTES`."""
        return 0

    def freed_by_encoding(self, chunk: C) -> int:
        """How much of `chunk.size` is released once an encoder has taken the chunk."""
        return 0

    @abstractmethod
    def encoder(self, *, keep_whole: bool = False) -> Encoder[C]:
        """With `keep_whole`, records are split into files only if one file proves too large."""

    @abstractmethod
    def empty_file(self, columns: pa.StructType) -> FileBody:
        """A valid file with no records. A format with columns gives it those."""
