"""What the formats with a record a line share: the size check, and cutting files between lines."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ..compression.endings import EXTENSIONS
from ..compression.writing import max_input_size
from ..config.output import OutputSettings
from ..records.base import Records
from ..records.growth import expect_memory
from ..records.lines import BLOCK_BYTES, Lines
from ..records.rejects import Rejects, record_too_large
from .base import LARGE_RECORD_BYTES, FileBody, Format
from .sized_stream import SizedStream, compressor_bytes, streams

_SHORT_LINE_BYTES = 32
"""Shorter lines drop their record numbers, which take 4 bytes each and are no longer needed."""


@dataclass(frozen=True)
class Frame:
    """What goes around a file's lines."""

    opening: bytes = b""
    closing: bytes = b""
    unwanted_end: bytes = b""
    """How every line ends that the file's last line must not."""


class LineFormat(Format[Lines]):
    own_extension: str
    frame = Frame()

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        self.extension = self.own_extension + EXTENSIONS[settings.compression]
        self._new_stream = streams(settings, limit)
        self.compressor_bytes = compressor_bytes(settings)
        around = len(self.frame.opening) + len(self.frame.closing)
        self._longest = max_input_size(settings.compression, limit) - around

    @abstractmethod
    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        """The records as they will stand in the file."""

    def prepare(self, records: Records, rejects: Rejects) -> list[Lines]:
        pieces, size = [], 0
        for block in self.lines(records, rejects):
            fits = block.size <= self._longest
            kept = block if fits else block.convert(self._check_length, rejects)
            if kept.size < _SHORT_LINE_BYTES * kept.count:
                kept = Lines(kept.data, range(kept.count))
            pieces.append(kept)
            if (size := size + kept.size) > BLOCK_BYTES:
                expect_memory(kept=size)
        return pieces

    def encoding_memory(self, piece: Lines) -> int:
        return piece.size if piece.size > LARGE_RECORD_BYTES else 0

    def encoder(self, *, keep_whole: bool = False) -> "LineEncoder":
        return LineEncoder(self._new_stream, self.frame, self._longest)

    def empty_file(self, columns: pa.StructType) -> FileBody:
        stream = self._new_stream()
        stream.write(self.frame.opening.rstrip() + self.frame.closing.lstrip())
        return stream.finish(0)

    def _check_length(self, line: bytes) -> bytes:
        if len(line) >= self._longest:
            raise record_too_large(len(line))
        return line


class LineEncoder:
    """Holds only compressed bytes, and fills each file until the next line might not fit."""

    def __init__(self, new_stream: Callable[[], SizedStream], frame: Frame, capacity: int) -> None:
        self._new_stream = new_stream
        self._frame = frame
        self._stream: SizedStream | None = None
        self._count = 0
        self._capacity = capacity
        self.room = capacity

    def write(self, pieces: Sequence[Lines]) -> list[FileBody]:
        files: list[FileBody] = []
        for data, count in _joined(pieces):
            files += self._write(data, count)
        return files

    def finish(self) -> list[FileBody]:
        stream, count = self._stream, self._count
        self._stream, self._count, self.room = None, 0, self._capacity
        if stream is None:
            return []
        if self._frame.closing:
            stream.write(self._frame.closing)
        return [stream.finish(count)]

    def _write(self, data: bytes, count: int) -> Iterator[FileBody]:
        start = 0
        while start < len(data):
            end = data.rfind(b"\n", start, start + max(0, self.room)) + 1
            if end:
                whole = end - start == len(data)
                self._add(data[start:end], count if whole else data.count(b"\n", start, end))
                start = end
                continue
            assert self._stream, "prepare() lets no line through that an empty file cannot take"
            if self._stream.measure():
                self._note_room(self._stream)
            else:
                yield from self.finish()

    def _add(self, data: bytes, count: int) -> None:
        frame = self._frame
        lead = frame.unwanted_end if self._stream else frame.opening
        self._stream = self._stream or self._new_stream()
        self._stream.write(lead + data.removesuffix(frame.unwanted_end))
        self._count += count
        self._note_room(self._stream)

    def _note_room(self, stream: SizedStream) -> None:
        self.room = stream.room - len(self._frame.closing)


def _joined(pieces: Sequence[Lines]) -> Iterator[tuple[bytes, int]]:
    """Joins small pieces, as each call to a compressor has to win the GIL back."""
    held: list[bytes] = []
    size = count = 0
    for piece in pieces:
        if held and piece.size > LARGE_RECORD_BYTES:
            yield b"".join(held), count
            held, size, count = [], 0, 0
        held.append(piece.data)
        size += piece.size
        count += piece.count
        if size >= BLOCK_BYTES:
            yield b"".join(held), count
            held, size, count = [], 0, 0
    yield b"".join(held), count
