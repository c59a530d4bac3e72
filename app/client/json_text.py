"""A JSON file: an array of any length, one object a line, or one object or envelope."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from ..decoding.text_input import first_block, has_cr_lines, with_line_feeds
from .batch import LONGEST_RECORD, InputLayout
from .lines import Document, JsonLines

_ARRAY_OF_OBJECTS = re.compile(rb"\s*+\[\s*+\{")
# A line that closes an object, and then one that does not go on with an outer value.
_OBJECT_A_LINE = re.compile(rb"\s*+[^\n]*\}[ \t\r]*+\n\s*+[^,\]}]")


class JsonArrayInput(JsonLines):
    """Sent as an element a line, so that each line's number is a record's."""

    unit = "record"


def json_layout(text: Iterator[bytes], *, named_lines: bool) -> InputLayout:
    """Even a file that is named as NDJSON may be an array of objects."""
    top = first_block(text)
    chunks = chain([top], text)
    if _ARRAY_OF_OBJECTS.match(top) if named_lines else top.lstrip().startswith(b"["):
        return JsonArrayInput(_as_lines(chunks))
    if named_lines or _OBJECT_A_LINE.match(top) or has_cr_lines(top, is_json=True):
        return JsonLines(with_line_feeds(chunks, is_json=True))
    return Document(chunks, "application/json")


def _as_lines(array: Iterable[bytes]) -> Iterator[bytes]:
    from ..decoding.json.array import elements  # slow to load
    from ..decoding.json.parser import one_a_line

    # The parser looks for a cut only each time that its text has grown by half.
    for values in elements(array, 3 * LONGEST_RECORD):
        yield one_a_line(values)
