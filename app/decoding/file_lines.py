"""Files with a record a line, or between delimiters: `ndjson`, `text` and escaped lines."""

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from ..errors import MalformedError, TooLargeError
from ..records.base import RAW_FIELD, Records
from ..records.lines import BLOCK_BYTES, Lines
from ..records.raw_records import TextRecords
from .csv_reader import MAX_ROW_BYTES, Position
from .file_bytes import byte_records, text_records
from .json_reader import JsonReader
from .parts import Part, Reading, Spot
from .text_window import TextWindow

_ESCAPE = re.compile(rb"\\[\\nr]")
_UNESCAPED = {b"\\\\": b"\\", b"\\n": b"\n", b"\\r": b"\r"}


@dataclass
class _Block:
    data: bytes
    """Each record, followed by `mark`."""
    mark: bytes
    start: Position
    skips_blanks: bool

    @cached_property
    def values(self) -> list[bytes]:
        return self.data.split(self.mark)[:-1]

    def locate(self, number: int) -> Spot:
        index = self._records[number - 1]
        text = self.values[index].removesuffix(b"\r")
        return Spot(None, self.start.line + index, self._offsets[index], text)

    @cached_property
    def _records(self) -> list[int]:
        return [n for n, value in enumerate(self.values) if value.strip() or not self.skips_blanks]

    @cached_property
    def _offsets(self) -> list[int]:
        sizes = (len(value) + len(self.mark) for value in self.values)
        return list(accumulate(sizes, initial=self.start.offset))


def read(chunks: Iterable[bytes], reading: Reading) -> Iterator[Part]:
    settings = reading.settings
    mark = (settings.delimiter or "\n").replace("\r\n", "\n").encode()
    text = TextWindow(chunks, settings.encoding, reading.first_byte, growing=reading.growing)
    skipped = settings.skip_lines + bool(settings.header)
    line = reading.start.line
    try:
        text.skip(reading.start.offset - text.offset)
        if not text.offset and not settings.escaped:
            _pass_mark_of_order(text)
        while data := _whole_records(text, mark, line):
            if line <= skipped:
                rest = data.split(mark, skipped - line + 1)[-1]
                data = data[: len(data) - len(rest)]
            start = replace(reading.start, offset=text.offset, line=line)
            block = _Block(data, mark, start, settings.format == "ndjson")
            groups = _records(block, reading) if line > skipped else {}
            text.skip(len(data))
            line += data.count(mark)
            yield Part(groups, replace(start, offset=text.offset, line=line), block.locate)
    except UnicodeError:
        raise MalformedError(f"the text is not valid {settings.encoding}; check encoding") from None


def _pass_mark_of_order(text: TextWindow) -> None:
    top, _ = text.peek(4)
    if top.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise MalformedError("the text is UTF-16; set `encoding: utf-16` on the source")
    text.skip(len(codecs.BOM_UTF8) if top.startswith(codecs.BOM_UTF8) else 0)


def _whole_records(text: TextWindow, mark: bytes, line: int) -> bytes:
    """About a block of records that each end in `mark`; nothing at the end."""
    size = BLOCK_BYTES
    while True:
        data, final = text.peek(size)
        rest = data[data.rfind(mark) + 1 :] if len(mark) == 1 else data.split(mark)[-1]
        whole = data[: len(data) - len(rest)]
        if final:
            last = rest.removesuffix(b"\n").removesuffix(b"\r")
            return whole + last + mark if last else whole
        if whole or len(data) < size - 1:
            return whole
        if size > MAX_ROW_BYTES:
            raise TooLargeError(f"line {line} is longer than {MAX_ROW_BYTES >> 20} MiB")
        size = min(4 * size, MAX_ROW_BYTES + 3)


def _records(block: _Block, reading: Reading) -> dict[str, Records]:
    settings, data = reading.settings, block.data
    if block.mark != b"\n":
        return text_records(block.values, reading)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    if settings.format == "ndjson":
        reader = JsonReader(reading.options(), reading.prefix())
        if settings.escaped:
            # Outside its strings, where they cannot stand, JSON's line breaks are white space.
            sent = _unescaped(data)
            reader.add_lines(Lines.of([v.replace(b"\n", b" ") for v in sent], ()).data, sent)
        else:
            reader.add_lines(data)
        return reader.groups()
    if settings.escaped:
        values = _unescaped(data)
        return (text_records if settings.format == "text" else byte_records)(values, reading)
    lines = Lines(data, range(1, data.count(b"\n") + 1))
    return {reading.prefix(): TextRecords([lines], settings.field or RAW_FIELD)}


def _unescaped(data: bytes) -> list[bytes]:
    lines = data.split(b"\n")[:-1]
    return [_ESCAPE.sub(lambda escape: _UNESCAPED[escape[0]], line) for line in lines]
