"""Splits JSON objects into their fields' text, without parsing the values.

There are three ways, fastest first. `split_flat_objects` needs records with the same keys in the
same order and no nested object, as most exports and logs have; it makes no Python objects and
releases the GIL. `_by_known_names` needs every key to appear early. `_by_any_names` takes the rest.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, repeat
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw
from msgspec.structs import astuple

from ...errors import InvalidRecordError, TooLargeError
from ..arrow.kernels import bytes_of, join_texts, single_string, split_lines, split_text, transpose
from ..base import BLOCK_BYTES, Lines, Rejects
from ..limits import CELL_BYTES, check_columns, check_sparse, expect_memory

MAX_VALUES = 2_000_000
"""How many values one record may hold, as each of them may become a Python object."""
_SPLITTING_BYTES = 16  # temporary memory for each cell
_OBJECT_BYTES = 200  # temporary memory for each parsed value
_COPIES = 3  # of a large record, while it is parsed
_MISSING = Raw(b"n")  # an absent field; `_mark_nulls` treats all that starts with "n" as null
_MISSING_TEXT = pa.scalar("n", pa.string())

_STRING = r'"(?:[^"\\]|\\.)*"'
_STRING_PART = re.compile(
    rb"(?:[^\\]{1,4096}+[\x80-\xbf]*+|\\u[dD][89abAB]..\\u....|\\u....|\\.){1,256}+"
)
"""Up to 1 MiB of a JSON string, ending after a whole character, escape or surrogate pair."""

_MIN_FLAT_RECORDS = 400
"""With fewer records, the fixed cost of the calls for each column outweighs the gain."""
_SAMPLE_BYTES = 4096
_KEY_END = b'":'
_PLAIN_KEY = re.compile(r'[^"\\,:\]}\s][^"\\]*')
"""A key that needs no escapes, and cannot be mistaken for the text between two strings."""

_read_objects = msgspec.json.Decoder(dict[str, Raw]).decode_lines
_read_lists = msgspec.json.Decoder(list[Raw]).decode_lines
_read_strings = msgspec.json.Decoder(str).decode_lines
_write_lines = msgspec.json.Encoder().encode_lines


class RepeatedKeyError(InvalidRecordError):
    """An object repeats a key. A table can hold only one of its values."""


@dataclass
class CellLimit:
    """Counts the cells built from a batch of `size` bytes, and raises if there are too many."""

    size: int
    cells: int = 0

    def add(self, rows: int, columns: int) -> None:
        check_columns(columns)
        self.cells += rows * columns
        check_sparse(self.cells, self.size)
        expect_memory(working=CELL_BYTES * self.cells + _SPLITTING_BYTES * rows * columns)


@dataclass(frozen=True, slots=True)
class Cells:
    """The fields of a block of JSON objects."""

    names: list[str]
    count: int  # of objects
    texts: pa.Array
    """The JSON of every cell, in column-major order. Null and missing fields are null."""

    def columns(self, texts: pa.Array) -> dict[str, pa.Array]:
        """Cuts `texts`, or an array made from it, into columns."""
        return {name: texts.slice(i * self.count, self.count) for i, name in enumerate(self.names)}


def split_records(
    blocks: list[Lines], rejects: Rejects, limit: CellLimit
) -> Iterator[tuple[Cells, Lines]]:
    """Each block's cells, and the block without the records that were rejected."""
    names: set[str] = set()
    for block in blocks:
        too_many = block.size > 2 * MAX_VALUES and block.data.count(b",") > MAX_VALUES
        kept = block.convert(_check_values, rejects) if too_many else block
        try:
            cells = split_objects(kept.data, kept.count, limit)
        except (RepeatedKeyError, RecursionError):
            kept = kept.convert(_check_keys, rejects)
            cells = split_objects(kept.data, kept.count, limit)
        names.update(cells.names)
        check_columns(len(names))
        yield cells, kept


def split_objects(lines: bytes, count: int, limit: CellLimit) -> Cells:
    """Splits `count` valid JSON objects, one a line."""
    expect_parsing(lines)
    if flat := split_flat_objects(lines, count):
        limit.add(count, len(flat[0]))
        return Cells(flat[0], count, _mark_nulls(flat[1]))
    try:
        names, values = _by_known_names(lines, count, limit)
    except ValueError:
        names, values = _by_any_names(lines, count, limit)
    data = _write_lines(values)
    texts = transpose(split_lines(data), count, len(names))
    if _may_repeat_keys(lines, names, data, texts):
        for line in lines.splitlines():
            _check_keys(line)
    return Cells(names, count, _mark_nulls(texts))


def expect_parsing(lines: bytes) -> None:
    """Declares the memory for parsing a record over 2 MiB, which cannot be done in blocks."""
    if len(lines) > 2 * BLOCK_BYTES:
        values = min(lines.count(b","), MAX_VALUES)
        expect_memory(working=_COPIES * len(lines) + _OBJECT_BYTES * values)


def split_lists(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Splits JSON lists, or nulls, into list offsets and each item's JSON."""
    expect_parsing(lines := as_lines(texts, null="[]"))
    lists = _read_lists(lines)
    offsets = pa.array(list(accumulate(map(len, lists), initial=0)), pa.int32())
    return offsets, _mark_nulls(split_lines(_write_lines(chain.from_iterable(lists))))


def as_lines(texts: pa.Array, *, null: str) -> bytes:
    """Each value, or `null` in place of a null, followed by a line feed."""
    return bytes_of(join_texts(pc.coalesce(texts, pa.scalar(null, pa.string())), "\n"))


def unquoted(texts: pa.Array) -> pa.Array:
    """Decodes the values that are JSON strings, and leaves other JSON as it is."""
    if b"\\" not in bytes_of(texts):
        return pc.ascii_trim(texts, '"')
    if texts.nbytes > 4 * BLOCK_BYTES:
        # Bisect until a long value is alone, so that it is copied only once.
        if half := len(texts) // 2:
            return pa.concat_arrays([unquoted(texts[:half]), unquoted(texts[half:])])
        text = memoryview(texts[0].as_buffer()).cast("B")
        return single_string(unescaped(text)) if text[0] == ord('"') else texts
    escaped = pc.match_substring_regex(texts, r'^"[^\\]*\\')
    strings = _read_strings(bytes_of(join_texts(texts.filter(escaped), "\n")))
    return pc.replace_with_mask(pc.ascii_trim(texts, '"'), escaped, pa.array(strings, pa.string()))


def unescaped(string: memoryview) -> bytearray:
    """Decodes a JSON string to UTF-8 in parts, as a `str` takes up to 4 bytes a character."""
    plain = bytearray()
    for part in _STRING_PART.finditer(string[1:-1]):
        plain += _read_strings(b'"%b"' % part[0])[0].encode()
    return plain


def _mark_nulls(texts: pa.Array) -> pa.Array:
    valid = pc.invert(pc.starts_with(texts, "n"))
    return pa.Array.from_buffers(texts.type, len(texts), [valid.buffers()[1], *texts.buffers()[1:]])


def _by_known_names(lines: bytes, count: int, limit: CellLimit) -> tuple[list[str], Iterable[Raw]]:
    """Twice as fast as `_by_any_names`. Raises ValueError if a key is not in the first 4 KiB."""
    sample = lines[: lines.find(b"\n", _SAMPLE_BYTES) + 1]
    if not 0 < 4 * len(sample) < len(lines) or len(sample) > 32 * _SAMPLE_BYTES:
        raise ValueError("too few objects to be worth it")
    names = list(dict.fromkeys(chain.from_iterable(_read_objects(sample))))
    CellLimit(limit.size, limit.cells).add(count, len(names))  # a copy: decoding may yet fail
    objects = _decoder(tuple(names)).decode_lines(lines)
    limit.add(count, len(names))
    return names, chain.from_iterable(map(astuple, objects))


def _by_any_names(lines: bytes, count: int, limit: CellLimit) -> tuple[list[str], Iterable[Raw]]:
    objects = _read_objects(lines)
    check_columns(max(map(len, objects), default=0))
    names = list(dict.fromkeys(chain.from_iterable(objects)))
    limit.add(count, len(names))
    rows = (map(row.get, names, repeat(_MISSING)) for row in objects)
    return names, chain.from_iterable(rows)


@lru_cache(maxsize=16)
def _decoder(names: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(record_struct([(name, Raw, _MISSING) for name in names]))


def record_struct(fields: list[tuple[str, Any, Any]]) -> type:
    """A msgspec struct for objects with only these (key, type, default), as `field0` and so on."""
    keys = {f"field{index}": field[0] for index, field in enumerate(fields)}
    members = [(name, *field[1:]) for name, field in zip(keys, fields, strict=True)]
    return msgspec.defstruct(
        "Record", members, rename=keys, forbid_unknown_fields=True, kw_only=True, gc=False
    )


def _may_repeat_keys(lines: bytes, names: list[str], data: bytes, texts: pa.Array) -> bool:
    """Whether `lines` has text that the cells lack. msgspec drops all but a key's last value."""
    missing = pc.equal(texts, _MISSING_TEXT).true_count
    if names and not missing:
        overhead = len("".join(names).encode()) + len(names) * len('"":') + len("{}")
        if len(lines) == len(data) + len(texts) // len(names) * overhead:
            return False
    return bool(lines.count(b'"') != data.count(b'"') + 2 * (len(texts) - missing))


def _check_keys(line: bytes) -> bytes:
    try:
        members = json.loads(line, object_pairs_hook=list, parse_int=len, parse_float=len)
    except RecursionError:
        raise TooLargeError("the JSON nests too deeply; 200 levels are always accepted") from None
    for name, times in Counter(name for name, _ in members).items():
        if times > 1:
            raise RepeatedKeyError(f"appears {times} times; a column takes one value", field=name)
    return line


def _check_values(line: bytes) -> bytes:
    if len(line) > 2 * MAX_VALUES and line.count(b",") > MAX_VALUES:
        no_strings = pc.replace_substring_regex(pa.array([line], pa.binary()), _STRING, "")
        if bytes_of(no_strings).count(b",") > MAX_VALUES:
            raise TooLargeError(f"holds more than {MAX_VALUES} values; send it as several records")
    return line


def split_flat_objects(lines: bytes, count: int) -> tuple[list[str], pa.Array] | None:
    """Returns the keys and each value's JSON in column-major order, or None if the shape differs.

    `lines` holds `count` valid objects. It is cut at every `":`, and each segment must be a value
    followed by a comma and the next key. The first key of a nested object has no comma before it,
    so nested objects fail that test.
    """
    if count < _MIN_FLAT_RECORDS or not (names := _likely_keys(lines)):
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
    names = list(_read_objects(first)[0])
    same_count = sample.count(_KEY_END) == sample.count(b"\n") * len(names)
    return names if same_count and all(map(_PLAIN_KEY.fullmatch, names)) else None
