"""Operations on Arrow arrays that pyarrow.compute lacks."""

from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import pyarrow as pa
import pyarrow.compute as pc

_MAX_CACHED_CHARS = 256
_MAX_CELLS_PER_TAKE = 2**19
"""`transpose` goes a column at a time above this, as one call needs 32 bytes for each cell."""
_short_literal = lru_cache(maxsize=64)(partial(pa.scalar, type=pa.string()))


def literal(text: str) -> pa.Scalar:
    """A string scalar, with its type given: inferring it takes longer than a small kernel does."""
    return _short_literal(text) if len(text) <= _MAX_CACHED_CHARS else pa.scalar(text, pa.string())


def int64(number: int) -> pa.Scalar:
    return pa.scalar(number, pa.int64())


def join_texts(*parts: pa.Array | str) -> pa.Array:
    """Concatenates the parts row by row. A row is null if any of its parts is."""
    texts = [literal(part) if isinstance(part, str) else part for part in parts]
    return pc.binary_join_element_wise(*texts, literal(""))


def as_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def bytes_of(texts: pa.Array) -> bytes:
    """The values of a string array, concatenated."""
    _, offsets, data = texts.buffers()
    if not len(texts) or data is None:
        return b""
    ends = memoryview(offsets)[4 * texts.offset : 4 * (texts.offset + len(texts) + 1)].cast("i")
    return bytes(memoryview(data)[ends[0] : ends[-1]])


def single_string(data: bytes | bytearray) -> pa.Array:
    """Valid UTF-8 as an array of one string, without a copy."""
    offsets = pa.py_buffer(array("i", [0, len(data)]))
    return pa.Array.from_buffers(pa.string(), 1, [None, offsets, pa.py_buffer(data)])


def is_utf8(data: bytes) -> bool:
    """Unlike `data.decode()`, this builds no string, which could take four times the size."""
    try:
        if not data.isascii():
            single_string(data).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def split_text(data: bytes, separator: bytes) -> pa.Array:
    """Valid UTF-8 as a string array."""
    return pc.split_pattern(single_string(data), separator).values


def split_lines(data: bytes) -> pa.Array:
    """Lines of valid UTF-8, each ended by a line feed, as a string array."""
    return split_text(data, b"\n")[:-1]


def transpose(cells: pa.Array, rows: int, columns: int) -> pa.Array:
    """Reorders cells from row-major to column-major order."""
    if min(rows, columns) < 2:
        return cells
    if len(cells) > _MAX_CELLS_PER_TAKE:
        indexes = (pa.arange(first, len(cells), columns) for first in range(columns))
        return pa.concat_arrays(list(map(cells.take, indexes)))
    positions = pa.arange(0, len(cells) * columns, columns)
    wraps = pc.divide(positions, int64(len(cells)))
    return cells.take(pc.subtract(positions, pc.multiply(wraps, int64(len(cells) - 1))))


def map_selected(texts: pa.Array, mask: pa.Array, change: Callable[[str], str | None]) -> pa.Array:
    """Applies `change` in Python where `mask` is true, once for each distinct value."""
    if not mask.true_count:
        return texts
    mask = mask.fill_null(False)
    selected = texts.filter(mask).dictionary_encode()
    changed = pa.array([change(text) for text in selected.dictionary.to_pylist()], pa.string())
    return pc.replace_with_mask(texts, mask, changed.take(selected.indices))


def true_indexes(mask: pa.Array) -> list[int]:
    return pc.indices_nonzero(mask).to_pylist() if mask.true_count else []


def take_numbers(numbers: Sequence[int], indexes: pa.Array) -> Sequence[int]:
    """`numbers[index]` for each index, without a Python object for each."""
    if not len(indexes):
        return ()
    if isinstance(numbers, range):
        taken = pc.add(indexes.cast(pa.uint32()), pa.scalar(numbers.start, pa.uint32()))
    else:
        buffer = pa.py_buffer(numbers if isinstance(numbers, array) else array("I", numbers))
        taken = pa.Array.from_buffers(pa.uint32(), len(numbers), [None, buffer]).take(indexes)
    return array("I", taken.buffers()[1].to_pybytes()[: 4 * len(taken)])


def concat_numbers(parts: Sequence[Sequence[int]]) -> Sequence[int]:
    """Concatenates ascending record numbers. The result is a `range` if it has no gaps."""
    parts = [part for part in parts if part]
    if not parts:
        return ()
    first, last = parts[0][0], parts[-1][-1]
    if sum(map(len, parts)) == last - first + 1:
        return range(first, last + 1)
    numbers = array("I")
    for part in parts:
        numbers.extend(part)
    return numbers
