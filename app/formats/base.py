"""What all file formats share: their interface to the writer pool, and stream compression."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import pyarrow as pa

from ..compression.writing import Compressor, compressor_factory, max_input_size
from ..config.output import OutputSettings
from ..records.base import Records, Rejects
from ..templates import FileInfo

LARGE_RECORD_BYTES = 4 * 2**20
"""Encoding copies a record whole. Above this size, the copies count against `bufferBytes`."""


class Chunk(Protocol):
    """Records that a format has validated and converted. Encoding them cannot fail."""

    @property
    def count(self) -> int: ...

    @property
    def size(self) -> int:
        """The bytes held, which count against `bufferBytes`."""


class NameNeededError(Exception):
    """From a `NewFile` that has to wait. The encoder goes on when it is called again."""


NewFile = Callable[[], FileInfo]
"""Names the next file. An encoder calls it once for each, before it encodes any of that file."""
C = TypeVar("C", bound=Chunk)
C_contra = TypeVar("C_contra", bound=Chunk, contravariant=True)
T_contra = TypeVar("T_contra", contravariant=True)


@dataclass(frozen=True, slots=True)
class FileBody:
    """A whole file's bytes."""

    parts: list[bytes]
    records: int
    uncompressed_size: int = 0  # before stream compression
    file: FileInfo | None = None  # set by the encoder
    sha256: str = ""  # set once the bytes are final

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))


class Encoder(Protocol[C_contra]):
    """Turns chunks into finished files, keeping their order. Not thread-safe."""

    @property
    def free_bytes(self) -> int:
        """How many more bytes of chunks can be written without filling a file."""

    def write(self, chunks: Sequence[C_contra]) -> list[FileBody]:
        """Adds chunks, and returns the files that became full. It keeps them if it raises."""

    def finish(self) -> list[FileBody]:
        """Returns the remaining records as files."""


class FileWriter(Protocol[T_contra]):
    """Writes one file as its records arrive, without stream compression. Not thread-safe."""

    def write(self, records: T_contra, /) -> list[bytes]:
        """Returns the bytes that are ready."""

    def finish(self) -> list[bytes]:
        """Returns the rest."""


class Format(ABC, Generic[C]):
    """A file format, configured for one destination."""

    extension: str  # includes the ending of any stream compression
    tabular = False  # whether files have columns; if so, each record type gets its own files
    needs_originals = False  # whether decoders must keep each record's bytes as they arrived
    compressor_bytes = 0  # the memory that an open file's compressor takes

    @abstractmethod
    def prepare(self, records: Records, rejects: Rejects) -> Sequence[C]:
        """Validates and converts the records of one prefix. Raises every `ClientError` here."""

    @abstractmethod
    def part_of(self, chunk: C, start: int, end: int) -> Sequence[C]:
        """The records of `chunk` from `start`, counted from 0, and before `end`."""

    def check_file(self, file: FileInfo) -> None:
        """Raises if the file's content could not hold its name or record type."""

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
    def encoder(self, new_file: NewFile, *, keep_whole: bool = False) -> Encoder[C]:
        """With `keep_whole`, records are split into files only if one file proves too large."""

    @abstractmethod
    def empty_file(self, columns: pa.StructType, file: FileInfo) -> FileBody:
        """A valid file with no records. A table format writes `columns` into it."""


class SizedStream:
    """A compressed file within `limit`. Input counts in full until `flush` shows its true size."""

    def __init__(self, compression: str, compressor: Compressor, limit: int) -> None:
        self._compression = compression
        self._compressor = compressor
        self._limit = limit
        self._parts: list[bytes] = []
        self._flushed_size = self._unflushed_input = self._total_input = 0

    @property
    def free_bytes(self) -> int:
        """How many more bytes are sure to fit."""
        free = self._limit - self._flushed_size
        return max_input_size(self._compression, free) - self._unflushed_input

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), LARGE_RECORD_BYTES):
            self._parts.append(self._compressor.compress(data[start : start + LARGE_RECORD_BYTES]))
        self._unflushed_input += len(data)
        self._total_input += len(data)

    def flush(self) -> bool:
        """Flushes the compressor to learn the true size. Returns whether more now fits."""
        if not self._unflushed_input:
            return False
        before = self.free_bytes
        self._parts.append(self._compressor.flush())
        self._flushed_size, self._unflushed_input = sum(map(len, self._parts)), 0
        return self.free_bytes > before

    def finish(self, records: int) -> FileBody:
        self._parts.append(self._compressor.finish())
        return FileBody([part for part in self._parts if part], records, self._total_input)


def stream_factory(settings: OutputSettings, limit: int) -> Callable[[], SizedStream]:
    new_compressor = compressor_factory(settings.compression, settings.compression_level)
    return lambda: SizedStream(settings.compression, new_compressor(), limit)
