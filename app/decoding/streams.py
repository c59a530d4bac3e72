"""Chunks of bytes as the files that libraries want."""

import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

_STEP_BYTES = 2**24


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size


class _StepwiseReader(io.BufferedReader):
    """Reads in steps, as `BufferedReader` would allocate all of a damaged length at once."""

    def read(self, size: int | None = -1) -> bytes:
        if size is None or size <= _STEP_BYTES:
            return super().read(size)
        parts = []
        while size and (part := super().read(min(size, _STEP_BYTES))):
            parts.append(part)
            size -= len(part)
        return b"".join(parts)


def as_file(chunks: Iterable[bytes]) -> io.BufferedReader:
    """A file that cannot seek."""
    return _StepwiseReader(_Chunks(chunks), 2**16)


@contextmanager
def spooled(chunks: Iterable[bytes], folder: Path | None) -> Iterator[IO[bytes]]:
    """A file that can seek. It has no name, so not even a crash leaves it behind."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(chunks)
        file.seek(0)
        yield file


def without_first(size: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The chunks without their first `size` bytes."""
    for chunk in chunks:
        if size < len(chunk):
            yield chunk[size:]
        size = max(0, size - len(chunk))
