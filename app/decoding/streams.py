"""Chunks of bytes as the files that libraries want."""

import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._held = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._held = self._held or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._held))
        buffer[:size], self._held = self._held[:size], self._held[size:]
        return size


def as_file(chunks: Iterable[bytes]) -> io.BufferedReader:
    """A file that cannot seek."""
    return io.BufferedReader(_Chunks(chunks), 2**16)


@contextmanager
def spooled(chunks: Iterable[bytes], folder: Path | None) -> Iterator[IO[bytes]]:
    """A file that can seek. It has no name, so not even a crash leaves it behind."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(chunks)
        file.seek(0)
        yield file


def without_first(size: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        if size < len(chunk):
            yield chunk[size:]
        size = max(0, size - len(chunk))
