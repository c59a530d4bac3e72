"""The formats that have one record a line: `ndjson`, `json`, `text` and `bytes`."""

import itertools
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from ..compression.endings import EXTENSIONS
from ..compression.writing import compressor_bytes, max_input_size
from ..config.output import OutputSettings
from ..errors import InvalidRecordError
from ..records.arrow.kernels import is_utf8
from ..records.base import BLOCK_BYTES, RAW_FIELD, SOURCE_BYTES_FIELD, Lines, Records, Rejects
from ..records.limits import expect_memory, record_too_large
from ..templates import FileInfo
from .base import (
    LARGE_RECORD_BYTES,
    FileBody,
    Format,
    NameNeededError,
    NewFile,
    SizedStream,
    stream_factory,
)
from .charset import Charset
from .frame import Frame

_SHORT_LINE_BYTES = 32
"""A block of shorter lines is kept without its record numbers, which take 4 bytes each."""
_ANY_COUNT = 2**48


class LineFormat(Format[Lines]):
    """The `ndjson` format, and the base of the others. Rejects a line that no file could hold."""

    base_extension = ".ndjson"
    opening = closing = b""  # the text around a file's lines
    separator = b""  # ends every line, and is removed from the last line of a file
    growth = 1  # the most bytes that `encode` makes of one

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        self.extension = self.base_extension + EXTENSIONS[settings.compression]
        self.new_stream = stream_factory(settings, limit)
        self.compressor_bytes = compressor_bytes(settings.compression, settings.compression_level)
        frame_bytes = len(self.opening) + len(self.closing)
        self.capacity = max_input_size(settings.compression, limit) - frame_bytes
        self.closing_bytes = len(self.closing)  # an upper bound

    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        """The records as they will appear in the file."""
        return records.json_lines(rejects)

    def encode(self, lines: bytes) -> bytes:
        return lines

    def start_of(self, file: FileInfo) -> bytes:
        return self.opening

    def end_of(self, file: FileInfo, records: int) -> bytes:
        return self.closing

    def max_records(self, file: FileInfo) -> int:
        return _ANY_COUNT

    def prepare(self, records: Records, rejects: Rejects) -> list[Lines]:
        chunks, size = [], 0
        for block in self.lines(records, rejects):
            fits = block.size * self.growth <= self.capacity
            kept = block if fits else block.convert(self._check_length, rejects)
            if kept.size < _SHORT_LINE_BYTES * kept.count:
                kept = Lines(kept.data, range(kept.count))
            chunks.append(kept)
            if (size := size + kept.size) > BLOCK_BYTES:
                expect_memory(kept=size)
        return chunks

    def part_of(self, chunk: Lines, start: int, end: int) -> list[Lines]:
        return [chunk.part(start, end)]

    def encoding_memory(self, chunk: Lines) -> int:
        copies = 1 if self.growth == 1 else 4 + self.growth  # a `str` takes up to 4 bytes each
        return copies * chunk.size if chunk.size > LARGE_RECORD_BYTES else 0

    def encoder(self, new_file: NewFile, *, keep_whole: bool = False) -> "LineEncoder":
        return LineEncoder(self, new_file, keep_whole)

    def writer(self, file: FileInfo) -> "_LineWriter":
        return _LineWriter(self, file)

    def empty_file(self, columns: pa.StructType, file: FileInfo) -> FileBody:
        stream = self.new_stream()
        stream.write(self.empty_text(file))
        return replace(stream.finish(0), file=file)

    def empty_text(self, file: FileInfo) -> bytes:
        return self.opening.rstrip() + self.closing.lstrip()

    def _check_length(self, line: bytes) -> bytes:
        if (len(line) + 1) * self.growth > self.capacity:
            size, end = len(self.encode(line)), len(self.encode(b"\n"))
            if size + end > self.capacity:
                raise record_too_large(size)
        return line


class LineEncoder:
    """Holds only compressed bytes, and fills each file until the next line might not fit."""

    def __init__(self, format_: LineFormat, new_file: NewFile, keep_whole: bool) -> None:
        self._new_file = new_file
        self._file: FileInfo | None = None
        self._format = format_
        self._keep_whole = keep_whole
        self._stream: SizedStream | None = None
        self._count = self._max_count = 0
        self._blocks: Iterator[tuple[bytes, int]] = iter(())
        """The lines that wait for the next file's name."""
        self._full: list[FileBody] = []
        self.free_bytes = format_.capacity

    def write(self, chunks: Sequence[Lines]) -> list[FileBody]:
        if chunks:
            self._blocks = itertools.chain(self._blocks, _concatenated(list(chunks)))
        for data, count in self._blocks:
            self._write(data, count)
        self._blocks = iter(())
        files, self._full = self._full, []
        return files

    def finish(self) -> list[FileBody]:
        stream, count = self._stream, self._count
        self._stream, self._count, self.free_bytes = None, 0, self._format.capacity
        if stream is None or self._file is None:
            return []
        stream.write(self._format.end_of(self._file, count))
        return [replace(stream.finish(count), file=self._file)]

    def _write(self, data: bytes, count: int) -> None:
        start = 0
        while start < len(data):
            if end := self._end_of_fitting(data, start):
                lines = count if end - start == len(data) else data.count(b"\n", start, end)
                try:
                    start += self._add(data[start:end], lines)
                except NameNeededError:
                    rest = data[start:], data.count(b"\n", start)
                    self._blocks = itertools.chain([rest], self._blocks)
                    raise
                if self._count == self._max_count:
                    self._full += self.finish()
                continue
            assert self._stream, "prepare() lets no line through that an empty file cannot take"
            if self._stream.flush():
                self._update_free_bytes(self._stream)
            else:
                self._full += self.finish()

    def _end_of_fitting(self, data: bytes, start: int) -> int:
        """The end of the lines from `start` that are sure to fit, or 0 if the first does not."""
        growth = self._format.growth
        end = data.rfind(b"\n", start, start + max(0, self.free_bytes) // growth) + 1
        if end or growth == 1:
            return end
        end = data.index(b"\n", start) + 1
        return end if len(self._format.encode(data[start:end])) <= self.free_bytes else 0

    def _add(self, data: bytes, count: int) -> int:
        """Writes as many lines as the trailer can count. Returns their bytes in `data`."""
        start = self._format.separator
        if self._stream is None:
            self._file, self._stream = self._new_file(), self._format.new_stream()
            start = self._format.start_of(self._file)
            # A batch that must stay whole fails in `end_of` instead, with the count's name.
            self._max_count = (
                _ANY_COUNT if self._keep_whole else self._format.max_records(self._file)
            )
        if count > (room := self._max_count - self._count):
            data, count = data[: -len(data.split(b"\n", room)[-1])], room
        self._stream.write(start + self._format.encode(data.removesuffix(self._format.separator)))
        self._count += count
        self._update_free_bytes(self._stream)
        return len(data)

    def _update_free_bytes(self, stream: SizedStream) -> None:
        self.free_bytes = stream.free_bytes - self._format.closing_bytes


class _LineWriter:
    def __init__(self, format_: LineFormat, file: FileInfo) -> None:
        self._format, self._file, self._count = format_, file, 0

    def write(self, lines: Lines) -> list[bytes]:
        format_ = self._format
        start = format_.separator if self._count else format_.start_of(self._file)
        self._count += lines.count
        return [start, format_.encode(lines.data.removesuffix(format_.separator))]

    def finish(self) -> list[bytes]:
        return [self._format.end_of(self._file, self._count)]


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


class LaidOutText(Text):
    """The `text` format, with its encoding, line end, preamble and trailer."""

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        super().__init__(settings, limit)
        self._charset = Charset(settings)
        self._frame = Frame(settings, self._charset, self.capacity)
        self._line_end = settings.file_line_end.encode()
        self.growth = self._charset.growth * len(self._line_end)
        self.closing_bytes = self._frame.max_bytes
        self.capacity -= self._frame.max_bytes

    def lines(self, records: Records, rejects: Rejects) -> Iterable[Lines]:
        for block in super().lines(records, rejects):
            is_valid = self._charset.is_utf8 or not self._problem(block.data)
            yield block if is_valid else block.convert(self._check_characters, rejects)

    def encode(self, lines: bytes) -> bytes:
        if self._line_end != b"\n":
            lines = lines.replace(b"\n", self._line_end)
        return self._charset.encode(lines)

    def check_file(self, file: FileInfo) -> None:
        self._frame.check_file(file)

    def start_of(self, file: FileInfo) -> bytes:
        return self._frame.opening(file)

    def end_of(self, file: FileInfo, records: int) -> bytes:
        return self._frame.closing(file, records, records)

    def empty_text(self, file: FileInfo) -> bytes:
        return self.start_of(file) + self.end_of(file, 0)

    def max_records(self, file: FileInfo) -> int:
        if self._frame.has_room(file, _ANY_COUNT):
            return _ANY_COUNT
        return (
            bisect(range(_ANY_COUNT), False, 2, key=lambda n: not self._frame.has_room(file, n)) - 1
        )

    def _problem(self, data: bytes) -> str | None:
        if not is_utf8(data):
            return "is not valid UTF-8, so it cannot be converted to the destination's encoding"
        return self._charset.problem(data)

    def _check_characters(self, line: bytes) -> bytes:
        if reason := self._problem(line):
            raise InvalidRecordError(reason, field=self._field)
        return line
