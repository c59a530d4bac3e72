"""The formats that have one record a line: `ndjson`, `json`, `text` and `bytes`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from ..compression.endings import EXTENSIONS
from ..compression.writing import compressor_bytes, max_input_size
from ..config.output import OutputSettings
from ..errors import InvalidRecordError
from ..records.base import BLOCK_BYTES, RAW_FIELD, SOURCE_BYTES_FIELD, Lines, Records, Rejects
from ..records.limits import expect_memory, record_too_large
from ..templates import FileInfo
from .base import LARGE_RECORD_BYTES, FileBody, Format, NewFile, SizedStream, stream_factory

_SHORT_LINE_BYTES = 32
"""A block of shorter lines is kept without its record numbers, which take 4 bytes each."""


class LineFormat(Format[Lines]):
    """The `ndjson` format, and the base of the others. Rejects a line that no file could hold."""

    base_extension = ".ndjson"
    opening = closing = b""  # the text around a file's lines
    separator = b""  # ends every line, and is removed from the last line of a file

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        self.extension = self.base_extension + EXTENSIONS[settings.compression]
        self.new_stream = stream_factory(settings, limit)
        self.compressor_bytes = compressor_bytes(settings.compression, settings.compression_level)
        frame_bytes = len(self.opening) + len(self.closing)
        self.capacity = max_input_size(settings.compression, limit) - frame_bytes

    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        """The records as they will appear in the file."""
        return records.json_lines(rejects)

    def prepare(self, records: Records, rejects: Rejects) -> list[Lines]:
        chunks, size = [], 0
        for block in self.lines(records, rejects):
            fits = block.size <= self.capacity
            kept = block if fits else block.convert(self._check_length, rejects)
            if kept.size < _SHORT_LINE_BYTES * kept.count:
                kept = Lines(kept.data, range(kept.count))
            chunks.append(kept)
            if (size := size + kept.size) > BLOCK_BYTES:
                expect_memory(kept=size)
        return chunks

    def encoding_memory(self, chunk: Lines) -> int:
        return chunk.size if chunk.size > LARGE_RECORD_BYTES else 0

    def encoder(self, new_file: NewFile, *, keep_whole: bool = False) -> "LineEncoder":
        return LineEncoder(self, new_file)

    def empty_file(self, columns: pa.StructType, file: FileInfo) -> FileBody:
        stream = self.new_stream()
        stream.write(self.opening.rstrip() + self.closing.lstrip())
        return replace(stream.finish(0), file=file)

    def _check_length(self, line: bytes) -> bytes:
        if len(line) >= self.capacity:
            raise record_too_large(len(line))
        return line


class LineEncoder:
    """Holds only compressed bytes, and fills each file until the next line might not fit."""

    def __init__(self, format_: LineFormat, new_file: NewFile) -> None:
        self._new_file = new_file
        self._file: FileInfo | None = None
        self._format = format_
        self._stream: SizedStream | None = None
        self._count = 0
        self.free_bytes = format_.capacity

    def write(self, chunks: Sequence[Lines]) -> list[FileBody]:
        return [file for data, count in _concatenated(chunks) for file in self._write(data, count)]

    def finish(self) -> list[FileBody]:
        stream, count = self._stream, self._count
        self._stream, self._count, self.free_bytes = None, 0, self._format.capacity
        if stream is None:
            return []
        stream.write(self._format.closing)
        return [replace(stream.finish(count), file=self._file)]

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
        start = self._format.separator if self._stream else self._format.opening
        if self._stream is None:
            self._stream, self._file = self._format.new_stream(), self._new_file()
        self._stream.write(start + data.removesuffix(self._format.separator))
        self._count += count
        self._update_free_bytes(self._stream)

    def _update_free_bytes(self, stream: SizedStream) -> None:
        self.free_bytes = stream.free_bytes - len(self._format.closing)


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


class JsonArray(LineFormat):
    """One JSON array for each file, with a record on each line."""

    base_extension = ".json"
    opening, closing, separator = b"[\n", b"\n]\n", b",\n"

    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        for block in records.json_lines(rejects):
            yield Lines(block.data.replace(b"\n", b",\n"), block.numbers)


class Text(LineFormat):
    """The `text` and `bytes` formats: one field of each record, with line breaks escaped.

    `bytes` differs in writing each record's original bytes by default, and escaping backslashes.
    """

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        is_bytes = settings.format == "bytes"
        self.base_extension = ".bin" if is_bytes else ".txt"
        super().__init__(settings, limit)
        self._field = settings.field or (SOURCE_BYTES_FIELD if is_bytes else RAW_FIELD)
        self._refuse_breaks = settings.newlines == "refuse"
        self._escape_backslash = is_bytes and not self._refuse_breaks
        self.needs_originals = settings.writes_originals

    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        if self.needs_originals:
            blocks = records.originals(rejects)
        else:
            blocks = records.field_values(self._field, rejects)
        for values, numbers in blocks:
            block = Lines.of(values, numbers)
            if b"\r" in block.data or block.data.count(b"\n") > block.count:
                yield Lines.converted((values, numbers), self._escape_line_breaks, rejects)
            else:
                yield Lines(self._escape_backslashes(block.data), numbers)

    def _escape_backslashes(self, data: bytes) -> bytes:
        return data.replace(b"\\", b"\\\\") if self._escape_backslash else data

    def _escape_line_breaks(self, value: bytes) -> bytes:
        if self._refuse_breaks and (b"\n" in value or b"\r" in value):
            reason = "holds a line break, and newlines is refuse"
            raise InvalidRecordError(reason, field=self._field)
        return self._escape_backslashes(value).replace(b"\n", b"\\n").replace(b"\r", b"\\r")
