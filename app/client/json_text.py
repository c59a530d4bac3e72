"""A JSON file: an array of any length, one object a line, or one object or envelope."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from ..errors import RefusedError
from .batch import LONGEST_RECORD, MIB, Layout, too_long
from .lines import Document, JsonLines

# A line that closes an object, and then one that does not go on with an outer value.
_OBJECT_A_LINE = re.compile(rb"\s*+[^\n]*\}[ \t\r]*+\n\s*+[^,\]}]")


class JsonArray(JsonLines):
    """Sent as an element a line, so that each line's number is a record's."""

    unit = "record"


def json_layout(text: Iterator[bytes]) -> Layout:
    top = b""
    while len(top) < MIB and (chunk := next(text, None)) is not None:
        top += chunk
    chunks = chain([top], text)
    if top.lstrip().startswith(b"["):
        return JsonArray(_as_lines(chunks))
    return JsonLines(chunks) if _OBJECT_A_LINE.match(top) else Document(chunks, "application/json")


def _as_lines(array: Iterable[bytes]) -> Iterator[bytes]:
    from ..decoding.json_array import elements  # slow to load

    held = count = 0

    def bounded() -> Iterator[bytes]:
        nonlocal held
        for chunk in array:
            # The parser looks for a cut only each time that its text has grown by half.
            if (held := held + len(chunk)) > 3 * LONGEST_RECORD:
                raise too_long(f"record {count + 1}", LONGEST_RECORD)
            yield chunk

    try:
        for values in elements(bounded()):
            held, count = 0, count + len(values)
            # Valid JSON holds no NUL, and its line breaks are only white space.
            yield b"\0".join([*values, b""]).translate(bytes.maketrans(b"\0\r\n", b"\n  "))
    except RefusedError as error:
        # The parser counts bytes from its last cut, which means nothing to the user.
        raise type(error)(re.sub(r" \(byte \d+\)", "", str(error))) from None
