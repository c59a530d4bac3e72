"""Files with a record a line, or between delimiters: `ndjson`, `text` and escaped lines."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, chain

from ..errors import MalformedError, TooLargeError
from ..records.base import RAW_FIELD, Records
from ..records.lines import BLOCK_BYTES, Lines
from ..records.raw import TextRecords
from .base import Position, ReadContext, RecordBlock, RecordLocation
from .binary import byte_records, text_records
from .csv.dialect import DELIMITERS
from .csv.header import MAX_NAME_BYTES
from .csv.reader import MAX_ROW_BYTES
from .json.parser import JsonParser
from .text_check import check_text
from .text_input import TextWindow, cr_to_lf, first_block, has_cr_lines, without_boms

_LONE_CR = re.compile(rb"\r[^\n]")
_ARRAY = re.compile(rb"\s*\[\s*[]{]")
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

    @cached_property
    def texts(self) -> list[bytes]:
        """The values without BOMs, and without the CR of a CRLF."""
        cr = b"\r" if self.mark == b"\n" else b""
        return [value.removeprefix(BOM_UTF8).removesuffix(cr) for value in self.values]

    @cached_property
    def header(self) -> bytes | None:
        """The file's header line, which the position keeps as its only name."""
        return self.start.names[0].encode() if self.start.names else None

    def locate(self, number: int) -> RecordLocation:
        index = self._records[number - 1]
        text = self.values[index].removesuffix(b"\r")
        return RecordLocation(None, self.start.line + index, self._offsets[index], text)

    @cached_property
    def _records(self) -> list[int]:
        if self.skips_blanks:
            return [n for n, text in enumerate(self.texts) if text.strip()]
        return [n for n, text in enumerate(self.texts) if text != self.header]

    @cached_property
    def _offsets(self) -> list[int]:
        sizes = (len(value) + len(self.mark) for value in self.values)
        return list(accumulate(sizes, initial=self.start.offset))


def read(chunks: Iterable[bytes], reading: ReadContext) -> Iterator[RecordBlock]:
    settings = reading.settings
    text = _open(iter(chunks), reading)
    text.skip(reading.start.offset - text.offset)
    # A position keeps a lone CR as its delimiter, as only the top of the file can show it.
    start = reading.start
    finds_line_end = not (settings.delimiter or settings.escaped)
    if finds_line_end and not start.offset:
        start = replace(start, delimiter=_lone_cr(text, reading))
    cr_lines = finds_line_end and start.delimiter == "\r"
    delimiter = "\r" if cr_lines else settings.delimiter or "\n"
    split_at = _SPELLED.get(delimiter, delimiter).encode()
    mark = b"\n" if cr_lines else split_at
    skipped = settings.skip_lines + bool(settings.header)
    has_header = settings.header and settings.format == "text" and not settings.escaped
    line = start.line
    while data := _whole_records(text, split_at, line, escaped=settings.escaped):
        if cr_lines:
            data = cr_to_lf(data if data.endswith(b"\r") else data + b"\r")
        if line <= skipped:
            *passed, rest = data.split(mark, skipped - line + 1)
            data = data[: len(data) - len(rest)] if passed else data
        start = replace(start, offset=text.offset, line=line)
        block = _Block(data, mark, start, settings.format == "ndjson")
        groups = _records(block, reading) if line > skipped else {}
        if has_header and line <= skipped < line + block.count:
            header = block.texts[-1]
            if header.strip() and len(header) <= MAX_NAME_BYTES:
                start = replace(start, names=[header.decode(errors="replace")])
        text.skip(len(data))
        line += block.count
        yield RecordBlock(groups, replace(start, offset=text.offset, line=line), block.locate)


def _open(chunks: Iterator[bytes], reading: ReadContext) -> TextWindow:
    offset, growing = reading.first_byte, reading.growing
    if not reading.settings.escaped:
        return TextWindow.open(chunks, reading.settings.encoding, "source", offset, growing=growing)
    # An escaped line may hold any bytes, even a gzip file, but never a carriage return.
    top = first_block(chunks)
    if not offset and _LONE_CR.search(top):
        check_text(top, None, "source")
    return TextWindow(chain([top], chunks), offset, growing=growing)


def _lone_cr(text: TextWindow, reading: ReadContext) -> str:
    """A CR if that alone ends the lines. Refuses files that would be split in the wrong places."""
    top, _ = text.peek(BLOCK_BYTES)
    is_json = reading.settings.format == "ndjson"
    if is_json and _ARRAY.match(top):
        raise MalformedError("the file is a JSON array; set `format: json` on the source")
    if not has_cr_lines(top.removesuffix(b"\n"), is_json=is_json):
        return ""
    has_line_feed = top.endswith(b"\n") and text.starts_with(top)  # `peek` may have added it
    if not is_json and (reading.growing or has_line_feed):  # one line of a log looks the same
        raise MalformedError(
            "the text is one line that holds carriage returns; if they end its lines, "
            'set `delimiter: "\\r"` on the source, and if not, `delimiter: "\\n"`'
        )
    return "\r"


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


def _records(block: _Block, reading: ReadContext) -> dict[str, Records]:
    settings, data = reading.settings, block.data
    if block.header and block.header in data:
        block = replace(block, data=(data := _without_header(block, block.header)))
    if block.mark != b"\n":
        return text_records(block.values, reading)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n")
    if settings.format == "ndjson":
        reader = JsonParser(reading.options(), reading.prefix())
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
    lines = Lines(without_boms(data), range(1, block.count + 1))
    return {reading.prefix(): TextRecords([lines], settings.field or RAW_FIELD)} if data else {}


def _without_header(block: _Block, header: bytes) -> bytes:
    """Where files were joined. One word may be a record too, so only a BOM settles that."""
    for line, value in enumerate(block.values, block.start.line):
        if value.removesuffix(b"\r") == header and header.decode().isalnum():
            raise MalformedError(
                f"line {line} repeats the header; remove it, "
                "or if it is a record, count the header in skipLines and turn header off"
            )
    return b"".join(text + block.mark for text in block.texts if text != header)


def _unescaped(data: bytes) -> list[bytes]:
    return [_unescape(line) if b"\\" in line else line for line in data.split(b"\n")[:-1]]


def _unescape(line: bytes) -> bytes:
    runs = line.split(b"\\\\")
    return b"\\".join([run.replace(b"\\n", b"\n").replace(b"\\r", b"\r") for run in runs])
