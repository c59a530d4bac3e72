"""A JSON file: an array of any length, one object a line, or one object or envelope."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from ..decoding.registry import BY_NAME
from ..decoding.text_input import first_block, sniff_json, with_line_feeds
from .batch import LONGEST_RECORD, InputLayout
from .lines import Document, JsonLines

_ARRAY_OF_OBJECTS = re.compile(rb"\s*+\[\s*+\{")


class JsonArrayInput(JsonLines):
    """Sent as an element a line, so that each line's number is a record's."""

    unit = "record"


def json_layout(text: Iterator[bytes], *, named_lines: bool) -> InputLayout:
    """A file whose name says NDJSON is taken as lines, unless it is an array of objects."""
    top = first_block(text)
    chunks, shape = chain([top], text), sniff_json(top, lenient=True)
    if shape == "array" and (not named_lines or _ARRAY_OF_OBJECTS.match(top)):
        return JsonArrayInput(_elements_as_lines(chunks))
    if shape == "lines" or named_lines:
        return JsonLines(with_line_feeds(chunks, is_json=True))
    return Document(chunks, BY_NAME["json"])


def _elements_as_lines(array: Iterable[bytes]) -> Iterator[bytes]:
    from ..decoding.json.array import elements  # slow to load
    from ..decoding.json.parser import as_lines

    # `elements` tries a cut only when its text has grown by half, so it may hold three records.
    for values in elements(array, 3 * LONGEST_RECORD):
        yield as_lines(values)
