"""The formats that have one record a line: `ndjson`, `json`, `text` and `bytes`."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from ..compression.endings import EXTENSIONS
from ..compression.writing import max_input_size
from ..config.output import OutputSettings
from ..errors import InvalidRecordError
from ..records.base import (
    BLOCK_BYTES,
    RAW_FIELD,
    SOURCE_BYTES_FIELD,
    Lines,
    Records,
    Rejects,
    convert_values,
    record_too_large,
)
from ..records.limits import expect_memory
from .base import (
    LARGE_RECORD_BYTES,
    FileBody,
    Format,
    SizedStream,
    compressor_bytes,
    stream_factory,
)

_SHORT_LINE_BYTES = 32
"""Shorter lines drop their record numbers, which take 4 bytes each and are no longer needed."""


@dataclass(frozen=True)
class Frame:
    """The text around a file's lines."""

    opening: bytes = b""
    closing: bytes = b""
    separator: bytes = b""  # ends every line, and is removed from the last line of a file


class LineFormat(Format[Lines]):
    """Base of the line formats. Rejects a line that could not fit in an empty file."""

    base_extension: str
    frame = Frame()

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        self.extension = self.base_extension + EXTENSIONS[settings.compression]
        self._new_stream = stream_factory(settings, limit)
        self.compressor_bytes = compressor_bytes(settings)
        frame_bytes = len(self.frame.opening) + len(self.frame.closing)
        self._max_line_bytes = max_input_size(settings.compression, limit) - frame_bytes

    @abstractmethod
    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        """The records as they will appear in the file."""

    def prepare(self, records: Records, rejects: Rejects) -> list[Lines]:
        chunks, size = [], 0
        for block in self.lines(records, rejects):
            fits = block.size <= self._max_line_bytes
            kept = block if fits else block.convert(self._check_length, rejects)
            if kept.size < _SHORT_LINE_BYTES * kept.count:
                kept = Lines(kept.data, range(kept.count))
            chunks.append(kept)
            if (size := size + kept.size) > BLOCK_BYTES:
                expect_memory(kept=size)
        return chunks

    def encoding_memory(self, chunk: Lines) -> int:
        return chunk.size if chunk.size > LARGE_RECORD_BYTES else 0

    def encoder(self, *, keep_whole: bool = False) -> "LineEncoder":
        return LineEncoder(self._new_stream, self.frame, self._max_line_bytes)

    def empty_file(self, columns: pa.StructType) -> FileBody:
        stream = self._new_stream()
        stream.write(self.frame.opening.rstrip() + self.frame.closing.lstrip())
        return stream.finish(0)

    def _check_length(self, line: bytes) -> bytes:
        if len(line) >= self._max_line_bytes:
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
        self.free_bytes = capacity

    def write(self, chunks: Sequence[Lines]) -> list[FileBody]:
        return [file for data, count in _concatenated(chunks) for file in self._write(data, count)]

    def finish(self) -> list[FileBody]:
        stream, count = self._stream, self._count
        self._stream, self._count, self.free_bytes = None, 0, self._capacity
        if stream is None:
            return []
        if self._frame.closing:
            stream.write(self._frame.closing)
        return [stream.finish(count)]

    def _write(self, data: bytes, count: int) -> Iterator[FileBody]:
        start = 0
        while start < len(data):
            end = data.rfind(b"\n", start, start + max(0, self.free_bytes)) + 1
            if end:
                is_all = end - start == len(data)
                self._add(data[start:end], count if is_all else data.count(b"\n", start, end))
                start = end
                continue
            assert self._stream, "prepare() lets no line through that an empty file cannot take"
            if self._stream.flush():
                self._update_free_bytes(self._stream)
            else:
                yield from self.finish()

    def _add(self, data: bytes, count: int) -> None:
        frame = self._frame
        start = frame.separator if self._stream else frame.opening
        self._stream = self._stream or self._new_stream()
        self._stream.write(start + data.removesuffix(frame.separator))
        self._count += count
        self._update_free_bytes(self._stream)

    def _update_free_bytes(self, stream: SizedStream) -> None:
        self.free_bytes = stream.free_bytes - len(self._frame.closing)


def _concatenated(chunks: Sequence[Lines]) -> Iterator[tuple[bytes, int]]:
    """Joins small chunks to about 1 MiB, as each compressor call must reacquire the GIL."""
    pending: list[bytes] = []
    size = count = 0
    for chunk in chunks:
        if pending and chunk.size > LARGE_RECORD_BYTES:
            yield b"".join(pending), count
            pending, size, count = [], 0, 0
        pending.append(chunk.data)
        size += chunk.size
        count += chunk.count
        if size >= BLOCK_BYTES:
            yield b"".join(pending), count
            pending, size, count = [], 0, 0
    yield b"".join(pending), count


class Ndjson(LineFormat):
    """JSON records as they were sent, one a line."""

    base_extension = ".ndjson"

    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        return records.json_lines(rejects)


class JsonArray(LineFormat):
    """One JSON array for each file, with a record on each line."""

    base_extension = ".json"
    frame = Frame(opening=b"[\n", closing=b"\n]\n", separator=b",\n")

    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        for block in records.json_lines(rejects):
            yield Lines(block.data.replace(b"\n", b",\n"), block.numbers)


class Text(LineFormat):
    """One field of each record, with line breaks escaped or refused."""

    base_extension = ".txt"
    default_field = RAW_FIELD

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        super().__init__(settings, limit)
        self._field = settings.field or self.default_field
        self._refuse_breaks = settings.newlines == "refuse"
        self._escape_backslash = settings.format == "bytes" and not self._refuse_breaks
        self.needs_originals = self._field == SOURCE_BYTES_FIELD

    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        if self.needs_originals:
            blocks = records.originals(rejects)
        else:
            blocks = records.field_values(self._field, rejects)
        for values, numbers in blocks:
            block = Lines.of(values, numbers)
            if b"\r" in block.data or block.data.count(b"\n") > block.count:
                yield convert_values(values, numbers, self._escape_line_breaks, rejects)
            else:
                yield Lines(self._escape_backslashes(block.data), numbers)

    def _escape_backslashes(self, data: bytes) -> bytes:
        return data.replace(b"\\", b"\\\\") if self._escape_backslash else data

    def _escape_line_breaks(self, value: bytes) -> bytes:
        if self._refuse_breaks and (b"\n" in value or b"\r" in value):
            reason = "holds a line break, and newlines is refuse"
            raise InvalidRecordError(reason, field=self._field)
        return self._escape_backslashes(value).replace(b"\n", b"\\n").replace(b"\r", b"\\r")


class Bytes(Text):
    """Like `Text`, but by default each record's original bytes, with backslashes escaped too."""

    base_extension = ".bin"
    default_field = SOURCE_BYTES_FIELD
