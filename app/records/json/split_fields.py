"""Splits JSON objects into their fields' text, without parsing the values."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, repeat
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Raw
from msgspec.structs import astuple

from ...errors import InvalidRecordError, TooLargeError
from ..arrow.kernels import bytes_of, join_texts, literal, single_string, split_text, transpose
from ..growth import expect_memory
from ..lines import BLOCK_BYTES, Lines
from ..rejects import Rejects
from ..rows import CELL_BYTES, Rows, check_columns, check_sparse
from .split_flat import split_flat_objects

MAX_VALUES = 2_000_000
"""How many values one record may hold, as each of them may become a Python object."""

_SAMPLE_BYTES = 4096
_SPLITTING_BYTES, _OBJECT_BYTES, _COPIES = 16, 200, 3
"""While a block is split: the bytes for a cell and for a parsed value, and the text's copies."""
_MISSING = Raw(b"n")  # starts as null does
_MISSING_TEXT = literal("n")

_STRING_PART = re.compile(
    rb"(?:[^\\]{1,4096}+[\x80-\xbf]*+|\\u[dD][89abAB]..\\u....|\\u....|\\.){1,256}+"
)
"""Up to 1 MiB of a JSON string, ending after a whole character, escape or surrogate pair."""

_read_objects = msgspec.json.Decoder(dict[str, Raw]).decode_lines
_read_strings = msgspec.json.Decoder(str).decode_lines
_write_lines = msgspec.json.Encoder().encode_lines


class RepeatedKeyError(InvalidRecordError):
    """An object has two values for one key, and a column has room for one."""


@dataclass
class CellLimit:
    """Counts what a batch of `size` bytes is about to be spread over."""

    size: int
    cells: int = 0

    def spend(self, rows: int, columns: int) -> None:
        check_columns(columns)
        self.cells += rows * columns
        check_sparse(self.cells, self.size)
        expect_memory(working=CELL_BYTES * self.cells + _SPLITTING_BYTES * rows * columns)


@dataclass(frozen=True, slots=True)
class Cells:
    names: list[str]
    texts: pa.Array
    """The JSON of every cell, one column after another. Null and missing fields are null."""

    def columns(self, texts: pa.Array) -> dict[str, pa.Array]:
        """Cuts `texts`, or an array made from it, into columns."""
        rows = len(texts) // max(1, len(self.names))
        return {name: texts.slice(index * rows, rows) for index, name in enumerate(self.names)}


def text_rows(
    blocks: list[Lines], rejects: Rejects, as_json: Collection[str] = ()
) -> Iterator[Rows]:
    for cells, block in split_records(blocks, rejects, CellLimit(sum(b.size for b in blocks))):
        columns = cells.columns(unquoted(cells.texts))
        if as_json:
            columns |= {n: c for n, c in cells.columns(cells.texts).items() if n in as_json}
        yield Rows(pa.Table.from_arrays(list(columns.values()), list(columns)), block.numbers)


def split_records(
    blocks: list[Lines], rejects: Rejects, budget: CellLimit
) -> Iterator[tuple[Cells, Lines]]:
    """Each block's cells, and the block without the records that were rejected."""
    names: set[str] = set()
    for block in blocks:
        too_many = block.size > 2 * MAX_VALUES and block.data.count(b",") > MAX_VALUES
        kept = block.convert(_check_values, rejects) if too_many else block
        try:
            cells = split_objects(kept.data, kept.count, budget)
        except (RepeatedKeyError, RecursionError):
            kept = kept.convert(_check_keys, rejects)
            cells = split_objects(kept.data, kept.count, budget)
        names.update(cells.names)
        check_columns(len(names))
        yield cells, kept


def split_objects(lines: bytes, count: int, budget: CellLimit) -> Cells:
    """Takes `count` valid JSON objects, one a line."""
    expect_parsing(lines)
    if uniform := split_flat_objects(lines, count):
        budget.spend(count, len(uniform[0]))
        return Cells(uniform[0], _with_nulls(uniform[1]))
    try:
        names, values = _by_known_names(lines, count, budget)
    except ValueError:
        names, values = _by_any_names(lines, count, budget)
    data = _write_lines(values)
    texts = transpose(split_lines(data), count, len(names))
    if _may_repeat_keys(lines, names, data, texts):
        for line in lines.splitlines():
            _check_keys(line)
    return Cells(names, _with_nulls(texts))


def expect_parsing(lines: bytes) -> None:
    """A record that is longer than a block is parsed in one go, with an object for each value."""
    if len(lines) > 2 * BLOCK_BYTES:
        values = min(lines.count(b","), MAX_VALUES)
        expect_memory(working=_COPIES * len(lines) + _OBJECT_BYTES * values)


def texts_of(values: Iterable[Raw]) -> pa.Array:
    """The JSON of each value; null is null."""
    return _with_nulls(split_lines(_write_lines(values)))


def as_lines(texts: pa.Array) -> bytes:
    """The values that are not null, each followed by a line feed."""
    return bytes_of(join_texts(texts.drop_null(), "\n"))


def split_lines(data: bytes) -> pa.Array:
    """Lines of valid UTF-8, each ended by a line feed, as a string array."""
    return split_text(data, b"\n")[:-1]


def unquoted(texts: pa.Array) -> pa.Array:
    """Turns JSON strings into their own text, and leaves other JSON as it is."""
    if b"\\" not in bytes_of(texts):
        return pc.ascii_trim(texts, '"')
    if texts.nbytes > 4 * BLOCK_BYTES:
        return _unquoted_in_parts(texts)
    escaped = pc.match_substring_regex(texts, r'^"[^\\]*\\')
    strings = _read_strings(as_lines(texts.filter(escaped)))
    return pc.replace_with_mask(pc.ascii_trim(texts, '"'), escaped, pa.array(strings, pa.string()))


def _unquoted_in_parts(texts: pa.Array) -> pa.Array:
    """Halves the values until a long one is alone, so that it is copied only once."""
    if half := len(texts) // 2:
        return pa.concat_arrays([unquoted(texts[:half]), unquoted(texts[half:])])
    text = memoryview(texts[0].as_buffer()).cast("B")
    return single_string(unescaped(text)) if text[0] == ord('"') else texts


def unescaped(string: memoryview) -> bytearray:
    """The UTF-8 of a JSON string. It goes in parts, as a `str` takes up to 4 bytes a character."""
    plain = bytearray()
    for part in _STRING_PART.finditer(string[1:-1]):
        plain += _read_strings(b'"%b"' % part[0])[0].encode()
    return plain


def _with_nulls(texts: pa.Array) -> pa.Array:
    valid = pc.invert(pc.starts_with(texts, "n"))
    return pa.Array.from_buffers(texts.type, len(texts), [valid.buffers()[1], *texts.buffers()[1:]])


def _by_known_names(lines: bytes, count: int, budget: CellLimit) -> tuple[list[str], Iterable[Raw]]:
    """Twice as fast, but raises ValueError unless the first objects have all the names."""
    sample = lines[: lines.find(b"\n", _SAMPLE_BYTES) + 1]
    if not 0 < 4 * len(sample) < len(lines) or len(sample) > 32 * _SAMPLE_BYTES:
        raise ValueError("too few objects to be worth it")
    names = _names(_read_objects(sample))
    CellLimit(budget.size, budget.cells).spend(count, len(names))
    objects = _decoder(tuple(names)).decode_lines(lines)
    budget.spend(count, len(names))
    return names, chain.from_iterable(map(astuple, objects))


def _by_any_names(lines: bytes, count: int, budget: CellLimit) -> tuple[list[str], Iterable[Raw]]:
    objects = _read_objects(lines)
    check_columns(max(map(len, objects), default=0))
    names = _names(objects)
    budget.spend(count, len(names))
    rows = (map(row.get, names, repeat(_MISSING)) for row in objects)
    return names, chain.from_iterable(rows)


def _names(objects: list[dict[str, Raw]]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(objects)))


@lru_cache(maxsize=16)
def _decoder(names: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    rename = {f"field{index}": name for index, name in enumerate(names)}
    fields = [(field, Raw, _MISSING) for field in rename]
    return msgspec.json.Decoder(
        msgspec.defstruct("Record", fields, rename=rename, forbid_unknown_fields=True, gc=False)
    )


def _may_repeat_keys(lines: bytes, names: list[str], data: bytes, texts: pa.Array) -> bool:
    """The parser keeps the last of a repeated key, which leaves some text unaccounted for."""
    missing = pc.equal(texts, _MISSING_TEXT).true_count
    if names and not missing:
        around = len("".join(names).encode()) + len(names) * len('"":') + len("{}")
        if len(lines) == len(data) + len(texts) // len(names) * around:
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
        bare = pc.replace_substring_regex(pa.array([line], pa.binary()), r'"(?:[^"\\]|\\.)*"', "")
        if bytes_of(bare).count(b",") > MAX_VALUES:
            raise TooLargeError(f"holds more than {MAX_VALUES} values; send it as several records")
    return line
