"""A record on each line, or between delimiters: NDJSON, text and `escapedLines`."""

import math
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Protocol

import msgspec
import pyarrow as pa

from ..errors import MalformedError
from ..records.arrow.records import ArrowRecords
from ..records.base import BLOCK_BYTES, RAW_FIELD, Lines, Records
from ..records.raw import TextRecords
from . import text_input
from .base import MAX_LINE_BYTES, Blocks, Position, ReadContext, RecordBlock, RecordLocation
from .binary import byte_records
from .csv.dialect import DELIMITERS
from .csv.header import MAX_NAME_BYTES
from .json.parser import JsonParser
from .text_check import check_text
from .text_input import CR, JSON_ERRORS, TextWindow, first_block, has_cr_lines, peek_text
from .trailer import Trailer

_LONE_CR = re.compile(rb"\r[^\n]")
_ARRAY = re.compile(rb"\s*\[\s*[]{]")
_SEPARATORS = {**DELIMITERS, "\\t": "\t", "\\n": "\n", "\\r\\n": "\n", "\r\n": "\n"}
"""What each spelling of the `delimiter` setting stands for."""


class LineParser(Protocol):
    """Another format that has a record on each line."""

    max_lines: int
    """The most lines in a block."""

    def parse(self, texts: list[bytes]) -> dict[str, Records]:
        """Takes a block's lines without their ends, and numbers the records by line, from 1."""

    def is_like_records(self, line: bytes, before: list[bytes]) -> bool:
        """Whether a line that `skipLastLines` left out looks like the lines before it."""


@dataclass
class _LineBlock:
    """Whole records that have not been parsed yet."""

    data: bytes
    """Each record, followed by `separator`. A file's last may lack one that is not a line feed."""
    separator: bytes
    start: Position
    is_json: bool

    @cached_property
    def values(self) -> list[bytes]:
        values = self.data.split(self.separator)
        return values if values[-1] else values[:-1]

    @cached_property
    def texts(self) -> list[bytes]:
        """The values without BOMs, and without the CR of a CRLF."""
        cr = b"\r" if self.separator == b"\n" else b""
        return [value.removeprefix(BOM_UTF8).removesuffix(cr) for value in self.values]

    @property
    def header(self) -> bytes | None:
        return self.start.names[0].encode() if self.start.names else None

    def locate(self, number: int) -> RecordLocation:
        index = self._record_indexes[number - 1]
        text = self.values[index].removesuffix(b"\r")
        return RecordLocation(None, self.start.line + index, self._offsets[index], text)

    @cached_property
    def _record_indexes(self) -> list[int]:
        header, texts = self.header, enumerate(self.texts)
        return [n for n, text in texts if (text.strip() if self.is_json else text != header)]

    @cached_property
    def _offsets(self) -> list[int]:
        sizes = (len(value) + len(self.separator) for value in self.values)
        return list(accumulate(sizes, initial=self.start.offset))


def read(chunks: Iterable[bytes], context: ReadContext, is_json: bool = True) -> Blocks:
    if not context.is_body:
        return _file_blocks(_open_file(iter(chunks), context), context, is_json)
    top, rest = peek_text(chunks, context.charset, "body")
    return read_utf8(top, rest, context, is_json)


read_plain = partial(read, is_json=False)


def read_with(parser: LineParser, chunks: Iterable[bytes], context: ReadContext) -> Blocks:
    return _file_blocks(_open_file(iter(chunks), context), context, False, parser)


def read_utf8(top: bytes, rest: Iterable[bytes], context: ReadContext, is_json: bool) -> Blocks:
    """Reads what `peek_text` gave. A body needs no positions, and a small one no cutting."""
    if not context.is_body:
        yield from _file_blocks(TextWindow(chain([top], rest)), context, is_json)
    elif len(top) < BLOCK_BYTES and not has_cr_lines(top, is_json=is_json):
        data = top + b"\n" if top and not top.endswith(b"\n") else top
        yield RecordBlock(_parse_lines(data, 0, context, is_json)[0])
    else:
        text = TextWindow(text_input.with_line_feeds(chain([top], rest), is_json=is_json))
        count = 0
        while data := _whole_records(text, b"\n", 0, context):
            text.skip(len(data))
            groups, count = _parse_lines(data, count, context, is_json)
            yield RecordBlock(groups)


def _open_file(chunks: Iterator[bytes], context: ReadContext) -> TextWindow:
    offset, origin, growing = context.first_byte, context.origin, context.growing
    if not context.settings.escaped:
        return text_input.open_window(chunks, context.charset, origin, offset, growing=growing)
    # An escaped line may hold any bytes, even a gzip file, but never a carriage return.
    top = first_block(chunks)
    if not offset and _LONE_CR.search(top):
        check_text(top, None, origin)
    return TextWindow(chain([top], chunks), offset, growing=growing)


def _file_blocks(
    text: TextWindow, context: ReadContext, is_json: bool, parser: LineParser | None = None
) -> Blocks:
    settings, start = context.settings, context.start
    text.skip(start.offset - text.offset)
    # Only the top of a file shows whether CR alone ends its lines, so the position stores that.
    detects_line_end = not (settings.delimiter or settings.escaped)
    if detects_line_end and not start.offset:
        start = replace(start, delimiter="\r" if _ends_lines_in_cr(text, context, is_json) else "")
    cr_lines = detects_line_end and start.delimiter == "\r"
    delimiter = "\r" if cr_lines else settings.delimiter or "\n"
    split_at = _SEPARATORS.get(delimiter, delimiter).encode()
    separator = b"\n" if cr_lines else split_at
    trailer = Trailer(settings.skip_last_lines, None if separator == b"\n" else split_at)
    if trailer.lines:
        text.filter(trailer.strip)
    line, skipped = start.line, settings.skip_lines + bool(settings.header)
    while data := _whole_records(text, split_at, line, context):
        if cr_lines:
            data = text_input.cr_to_lf(data if data.endswith(b"\r") else data + b"\r")
        if max_lines := max(0, skipped - line + 1) or (parser and parser.max_lines):
            *passed, rest = data.split(separator, max_lines)
            data = data[: len(data) - len(rest)] if passed else data
        start = replace(start, offset=text.offset, line=line)
        block = _LineBlock(data, separator, start, is_json)
        groups = {}
        if line > skipped:
            groups = parser.parse(block.texts) if parser else _parse_file_block(block, context)
        line += _count(data, separator)
        if settings.header and not settings.escaped and start.line <= skipped < line:
            header = block.texts[-1]
            if header.strip() and len(header) <= MAX_NAME_BYTES:
                start = replace(start, names=[header.decode(errors="replace")])
        text.skip(len(data))
        yield RecordBlock(groups, replace(start, offset=text.offset, line=line), block.locate)
    is_like = parser.is_like_records if parser else _has_same_keys if is_json else None
    if is_like and trailer.starts_with_record(line - 1 - skipped, is_like):
        context.skipped_record.set()


def _has_same_keys(line: bytes, before: list[bytes]) -> bool:
    def keys(text: bytes) -> set[str]:
        try:
            return set(msgspec.json.decode(text, type=dict[str, msgspec.Raw]))
        except JSON_ERRORS:
            return set()

    return bool(own := keys(line)) and own in map(keys, before)


def _ends_lines_in_cr(text: TextWindow, context: ReadContext, is_json: bool) -> bool:
    """Whether CR alone ends the lines. Refuses a file that would be split in the wrong places."""
    top, _ = text.peek(BLOCK_BYTES)
    if is_json and _ARRAY.match(top):
        raise MalformedError("the file is a JSON array; set `format: json` on the source")
    if not has_cr_lines(top.removesuffix(b"\n"), is_json=is_json):
        return False
    has_line_feed = top.endswith(b"\n") and text.starts_with(top)  # `peek` may have added it
    if not is_json and (context.growing or has_line_feed):  # one line of a log looks the same
        raise MalformedError(
            "the text is one line that holds carriage returns; if they end its lines, "
            'set `delimiter: "\\r"` on the source, and if not, `delimiter: "\\n"`'
        )
    return True


def _whole_records(text: TextWindow, separator: bytes, line: int, context: ReadContext) -> bytes:
    """The next block of whole records, or one record that is longer. Empty at the end."""
    if separator == b"\n" and (lines := text.peek_lines(BLOCK_BYTES)):
        return lines
    too_long = f"line {line} is longer than {MAX_LINE_BYTES >> 20} MiB"
    if context.settings.escaped:
        too_long += ", and escapedLines cannot read back so large a record"
    limit = math.inf if context.is_body else MAX_LINE_BYTES
    for data, final in text.widening(BLOCK_BYTES, limit, too_long):
        if len(data) > BLOCK_BYTES + 1 and 0 < (end := data.find(separator) + 1) < len(data):
            return data[: end - 1 + len(separator)]
        is_one_byte = len(separator) == 1
        rest = data[data.rfind(separator) + 1 :] if is_one_byte else data.split(separator)[-1]
        whole = data[: len(data) - len(rest)]
        if final:
            last = rest.removesuffix(b"\n").removesuffix(b"\r")
            return whole + last + (separator if last and separator == b"\n" else b"")
        if whole:
            return whole
    return b""


def _parse_lines(
    data: bytes, before: int, context: ReadContext, is_json: bool
) -> tuple[dict[str, Records], int]:
    """The records of lines that each end in LF, numbered after `before`, and the last number."""
    if CR in data:
        data = data.replace(b"\r\n", b"\n")
    if is_json:
        parser = JsonParser(context, context.prefix(), before)
        parser.add_lines(data)
        return parser.groups, parser.count
    if b"\xef" in data:  # where files were joined, a line starts with the BOM of its file
        data = data.removeprefix(BOM_UTF8).replace(b"\n" + BOM_UTF8, b"\n")
    last = before + _count(data, b"\n")
    lines = Lines(data, range(before + 1, last + 1))
    field = context.settings.field or RAW_FIELD
    return ({context.prefix(): TextRecords([lines], field)} if data else {}), last


def _parse_file_block(block: _LineBlock, context: ReadContext) -> dict[str, Records]:
    """Adds what only a source's settings ask for: a header, a delimiter and escapes."""
    if block.header and block.header in block.data:
        block = replace(block, data=_without_header(block, block.header))
    if block.separator != b"\n":
        return _text_records(block.values, context)
    if not context.settings.escaped:
        return _parse_lines(block.data, 0, context, block.is_json)[0]
    lines = block.data.replace(b"\r\n", b"\n").split(b"\n")[:-1]
    values = [_unescape(line) if b"\\" in line else line for line in lines]
    if not block.is_json:
        is_text = context.settings.format == "text"
        return _text_records(values, context) if is_text else byte_records(values, context)
    # A line break in valid JSON lies outside any string, so a space can replace it.
    parser = JsonParser(context, context.prefix())
    parser.add_lines(Lines.of([value.replace(b"\n", b" ") for value in values], ()).data, values)
    return parser.groups


def _text_records(values: list[bytes], context: ReadContext) -> dict[str, Records]:
    """For text that may hold line breaks. It must be UTF-8, unless its originals are wanted."""
    texts, numbers = [], []
    for number, value in enumerate(values, 1):
        try:
            texts.append(value.decode(errors="replace" if context.keep_originals else "strict"))
            numbers.append(number)
        except UnicodeDecodeError:
            hint = "use format blob" if context.settings.escaped else "set encoding"
            context.rejects.add(MalformedError(f"is not valid UTF-8; {hint}", record=number))
    table = pa.table({context.settings.field or RAW_FIELD: pa.array(texts, pa.string())})
    sent = pa.chunked_array([values], pa.binary()) if context.keep_originals else None
    return {context.prefix(): ArrowRecords(table, numbers, sent=sent)}


def _without_header(block: _LineBlock, header: bytes) -> bytes:
    """Drops repeats of the header, which appear where files were joined.

    A header of one word could also be a record, so its repeat is refused unless it has a BOM.
    """
    for line, value in enumerate(block.values, block.start.line):
        if value.removesuffix(b"\r") == header and header.decode().isalnum():
            raise MalformedError(
                f"line {line} repeats the header; remove it, "
                "or if it is a record, count the header in skipLines and turn header off"
            )
    return b"".join(text + block.separator for text in block.texts if text != header)


def _count(data: bytes, separator: bytes) -> int:
    """Three times as fast as `bytes.count` on lines of usual length."""
    return (len(data) - len(data.replace(separator, b""))) // len(separator)


def _unescape(line: bytes) -> bytes:
    runs = line.split(b"\\\\")
    return b"\\".join([run.replace(b"\\n", b"\n").replace(b"\\r", b"\r") for run in runs])
