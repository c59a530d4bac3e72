"""Splits records that all have the same keys, in the same order, with no object inside them.

Most exports and logs are like that. Their text can be cut at each key by Arrow's kernels, which
make no Python object and leave the GIL free.
"""

import re

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ..arrow.kernels import bytes_of, split_text, transpose

_MIN_RECORDS = 400
"""With fewer records, the fixed cost of the calls for each column outweighs the gain."""
_SAMPLE_BYTES = 4096
_KEY_END = b'":'
_PLAIN_KEY = re.compile(r'[^"\\,:\]}\s][^"\\]*')
"""A key that needs no escapes, and cannot be mistaken for the text between two strings."""

_read_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


def split_flat_objects(lines: bytes, count: int) -> tuple[list[str], pa.Array] | None:
    """Returns the keys and each value's JSON in column-major order, or None if the shape differs.

    `lines` holds `count` valid objects. It is cut at every `":`, and each segment must be a value
    followed by a comma and the next key. The first key of a nested object has no comma before it,
    so nested objects fail that test.
    """
    if count < _MIN_RECORDS or not (names := _likely_keys(lines)):
        return None
    opening = b'{"' + names[0].encode()
    segments = split_text(lines + opening, _KEY_END)[1:]
    if len(segments) != count * len(names) or not lines.startswith(opening + _KEY_END):
        return None
    comma = b', "' if lines.startswith(_KEY_END + b" ", len(opening)) else b',"'
    endings = [*(comma + name.encode() for name in names[1:]), b"}\n" + opening]
    segments = transpose(segments.view(pa.binary()), count, len(names))
    columns = []
    for index, ending in enumerate(endings):
        column = segments.slice(index * count, count)
        if pc.ends_with(column, ending).false_count:
            return None
        columns.append(pc.binary_slice(column, 0, -len(ending)))
    texts = pa.concat_arrays(columns).view(pa.string())
    data = bytes_of(texts)
    if b"\t" in data or b"\r" in data or b" :" in data:
        return None  # white space before its colon may have hidden a key
    return names, pc.ascii_trim_whitespace(texts) if b" " in data else texts


def _likely_keys(lines: bytes) -> list[str] | None:
    """The first record's keys, if the next few records have as many."""
    first = lines[: lines.find(b"\n") + 1]
    sample = lines[: lines.rfind(b"\n", 0, _SAMPLE_BYTES) + 1] or first
    names = list(_read_object(first))
    same_count = sample.count(_KEY_END) == sample.count(b"\n") * len(names)
    return names if same_count and all(map(_PLAIN_KEY.fullmatch, names)) else None
