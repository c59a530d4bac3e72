"""JSON files: an array of any length, one object a line, or one object or envelope."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import msgspec

from ..records.lines import BLOCK_BYTES
from . import file_lines, json_array, json_body
from .blocks import as_utf8, first_block
from .file_bytes import whole
from .json_reader import JSON_FAULTS, JsonReader
from .parts import MAX_WHOLE_BYTES, Part, Reading, counted_part


def read(chunks: Iterable[bytes], reading: Reading) -> Iterator[Part]:
    rest = iter(as_utf8(chunks, reading.settings.encoding))
    top = first_block(rest)
    top = top[file_lines.checked_bom(top) :]
    text = chain([top], rest)
    if top.lstrip().startswith(b"["):
        yield from _array(text, reading)
    elif _is_one_a_line(top[: BLOCK_BYTES // 2]):  # the same choice, however the chunks were cut
        yield from _lines(text, reading)
    elif not reading.start.count:
        body = whole(text, "JSON that is not an array or one object a line may be at most {}")
        yield counted_part(json_body.decode([body], reading.options()), 0, 1)


def _is_one_a_line(top: bytes) -> bool:
    first, _, others = top.lstrip().partition(b"\n")
    try:
        return bool(others.strip() and msgspec.json.decode(first, type=msgspec.Raw))
    except JSON_FAULTS:
        return False


def _lines(text: Iterable[bytes], reading: Reading) -> Iterator[Part]:
    # With an encoding named, the lines' reader starts at the first byte, as these chunks do.
    settings = reading.settings.model_copy(update={"format": "ndjson", "encoding": "utf-8"})
    return file_lines.read(text, replace(reading, settings=settings))


def _array(text: Iterable[bytes], reading: Reading) -> Iterator[Part]:
    count = 0
    for values in json_array.elements(text, MAX_WHOLE_BYTES):
        wanted = values[max(0, reading.start.count - count) :]
        count += len(values)
        if wanted:
            reader = JsonReader(reading.options(), reading.prefix())
            reader.add_values(wanted)
            yield counted_part(reader.groups(), count - len(wanted), count)
