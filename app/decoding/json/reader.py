"""JSON files: an array of any length, one object a line, or one object or envelope."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import msgspec

from ...records.lines import BLOCK_BYTES
from .. import lines
from ..base import MAX_WHOLE_BYTES, ReadContext, RecordBlock, counted_part
from ..binary import whole
from ..text_input import first_block, has_cr_lines, read_text
from . import array
from . import body as json_body
from .parser import JSON_FAULTS, JsonParser


def read(chunks: Iterable[bytes], reading: ReadContext) -> Iterator[RecordBlock]:
    rest = read_text(chunks, reading.settings.encoding, "source")
    top = first_block(rest)
    text = chain([top], rest)
    if top.lstrip().startswith(b"["):
        yield from _array(text, reading)
    elif _is_one_a_line(top[: BLOCK_BYTES // 2]):  # the same choice, however the chunks were cut
        yield from _lines(text, reading)
    elif not reading.start.count:
        body = whole(text, "JSON that is not an array or one object a line may be at most {}")
        yield counted_part(json_body.decode([body], reading.options()), 0, 1)


def _is_one_a_line(top: bytes) -> bool:
    line_end = b"\r" if has_cr_lines(top, is_json=True) else b"\n"
    first, _, others = top.lstrip().partition(line_end)
    try:
        return bool(others.strip() and msgspec.json.decode(first, type=msgspec.Raw))
    except JSON_FAULTS:
        return False


def _lines(text: Iterable[bytes], reading: ReadContext) -> Iterator[RecordBlock]:
    # With an encoding named, the lines' reader starts at the first byte, as these chunks do.
    settings = reading.settings.model_copy(update={"format": "ndjson", "encoding": "utf-8"})
    return lines.read(text, replace(reading, settings=settings))


def _array(text: Iterable[bytes], reading: ReadContext) -> Iterator[RecordBlock]:
    count = 0
    for values in array.elements(text, MAX_WHOLE_BYTES):
        wanted = values[max(0, reading.start.count - count) :]
        count += len(values)
        if wanted:
            reader = JsonParser(reading.options(), reading.prefix())
            reader.add_values(wanted)
            yield counted_part(reader.groups(), count - len(wanted), count)
