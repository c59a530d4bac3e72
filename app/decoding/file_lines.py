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
from .csv_dialect import DELIMITERS
from .csv_reader import MAX_ROW_BYTES, Position
from .file_bytes import byte_records, text_records
from .json_reader import JsonReader
from .parts import Part, Reading, Spot
from .text_window import TextWindow

_PACKED = (b"\x1f\x8b", b"PK\x03\x04", b"(\xb5/\xfd", b'\x04"M\x18', b"\xff\x06\x00\x00sNaPpY")
_ARRAY = re.compile(rb"(\xef\xbb\xbf)?\s*\[\s*[]{]")
_SPELLED = {**DELIMITERS, "\\t": "\t", "\\n": "\n", "\\r\\n": "\n", "\r\n": "\n"}


@dataclass
class _Block:
    data: bytes
    """Each record, followed by `mark`. The last of a file may lack one that is no line feed."""
    mark: bytes
    start: Position
    skips_blanks: bool

    @cached_property
    def values(self) -> list[bytes]:
        values = self.data.split(self.mark)
        return values if values[-1] else values[:-1]

    @cached_property
    def count(self) -> int:
        # Three times as fast as bytes.count on lines of usual length.
        return (len(self.data) - len(self.data.replace(self.mark, b""))) // len(self.mark)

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
    delimiter = settings.delimiter or "\n"
    mark = _SPELLED.get(delimiter, delimiter).encode()
    text = TextWindow(chunks, settings.encoding, reading.first_byte, growing=reading.growing)
    skipped = settings.skip_lines + bool(settings.header)
    line = reading.start.line
    try:
        text.skip(reading.start.offset - text.offset)
        if not text.offset and not settings.escaped:
            top, _ = text.peek(BLOCK_BYTES)
            text.skip(checked_bom(top))
            if not settings.delimiter:
                _require_lines(top.rstrip(), settings.format)
        while data := _whole_records(text, mark, line, escaped=settings.escaped):
            if line <= skipped:
                *passed, rest = data.split(mark, skipped - line + 1)
                data = data[: len(data) - len(rest)] if passed else data
            start = replace(reading.start, offset=text.offset, line=line)
            block = _Block(data, mark, start, settings.format == "ndjson")
            groups = _records(block, reading) if line > skipped else {}
            text.skip(len(data))
            line += block.count
            yield Part(groups, replace(start, offset=text.offset, line=line), block.locate)
    except UnicodeError:
        raise MalformedError(f"the text is not valid {settings.encoding}; check encoding") from None


def checked_bom(top: bytes) -> int:
    """The length of the byte order mark. Refuses what is plainly not text in UTF-8."""
    if top.startswith(_PACKED):
        raise MalformedError("the data is compressed or a workbook; set compression on the source")
    if top.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, "\xff\xfe".encode())):
        raise MalformedError("the text is UTF-16; set `encoding: utf-16` on the source")
    if top.startswith("\xef\xbb\xbf".encode()):
        raise MalformedError("the text has UTF-8's own mark; drop `encoding` from the source")
    for zeros, others, order in ((top[1:8:2], top[:8:2], "le"), (top[:8:2], top[1:8:2], "be")):
        if zeros == bytes(4) and all(others):
            remedy = f"set `encoding: utf-16-{order}` on the source"
            raise MalformedError(f"the text looks like UTF-16; {remedy}")
    return len(codecs.BOM_UTF8) if top.startswith(codecs.BOM_UTF8) else 0


def _require_lines(top: bytes, kind: str) -> None:
    """Refuses files that would be split in the wrong places."""
    if kind == "ndjson" and _ARRAY.match(top):
        raise MalformedError("the file is a JSON array; set `format: json` on the source")
    if b"\n" not in top and (b"\r" if kind == "text" else b"}\r{") in top:
        remedy = 'set `delimiter: "\\r"` on the source' if kind == "text" else "save it with LF"
        raise MalformedError(f"the lines end in a carriage return alone; {remedy}")


def _whole_records(text: TextWindow, mark: bytes, line: int, *, escaped: bool) -> bytes:
    """About a block of whole records; nothing at the end."""
    size = BLOCK_BYTES
    while True:
        data, final = text.peek(size)
        rest = data[data.rfind(mark) + 1 :] if len(mark) == 1 else data.split(mark)[-1]
        whole = data[: len(data) - len(rest)]
        if final:
            last = rest.removesuffix(b"\n").removesuffix(b"\r")
            return whole + last + (mark if last and mark == b"\n" else b"")
        if whole or len(data) < size - 1:
            return whole
        if size > MAX_ROW_BYTES:
            why = ", and escapedLines cannot read back so large a record" if escaped else ""
            raise TooLargeError(f"line {line} is longer than {MAX_ROW_BYTES >> 20} MiB{why}")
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
    lines = Lines(data, range(1, block.count + 1))
    return {reading.prefix(): TextRecords([lines], settings.field or RAW_FIELD)}


def _unescaped(data: bytes) -> list[bytes]:
    return [_unescape(line) if b"\\" in line else line for line in data.split(b"\n")[:-1]]


def _unescape(line: bytes) -> bytes:
    runs = line.split(b"\\\\")
    return b"\\".join([run.replace(b"\\n", b"\n").replace(b"\\r", b"\r") for run in runs])
