"""Small steps on Arrow arrays that pyarrow.compute lacks."""

from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

_LONGEST_CACHED = 256
_INDEXED_AT_ONCE = 2**19
"""Reordering all cells in one call takes 32 bytes of indexes for each."""


def literal(text: str) -> pa.Scalar:
    """A string scalar. Left to infer the type, pyarrow takes longer than a small kernel does."""
    return _short_literal(text) if len(text) <= _LONGEST_CACHED else pa.scalar(text, pa.string())


@lru_cache(maxsize=64)
def _short_literal(text: str) -> pa.Scalar:
    return pa.scalar(text, pa.string())


def join_texts(*parts: pa.Array | str) -> pa.Array:
    """The parts end to end, row by row; null where any is null."""
    texts = [literal(part) if isinstance(part, str) else part for part in parts]
    return pc.binary_join_element_wise(*texts, literal(""))


def as_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def bytes_of(texts: pa.Array) -> bytes:
    """Every value of a string array, end to end."""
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


def transpose(cells: pa.Array, rows: int, columns: int) -> pa.Array:
    """Turns row after row into column after column."""
    if min(rows, columns) < 2:
        return cells
    if len(cells) > _INDEXED_AT_ONCE:
        indexes = (pa.arange(first, len(cells), columns) for first in range(columns))
        return pa.concat_arrays(list(map(cells.take, indexes)))
    true_indexes = pa.arange(0, len(cells) * columns, columns)
    wraps = pc.divide(true_indexes, pa.scalar(len(cells), pa.int64()))
    return cells.take(
        pc.subtract(true_indexes, pc.multiply(wraps, pa.scalar(len(cells) - 1, pa.int64())))
    )


def map_selected(
    texts: pa.Array, chosen: pa.Array, change: Callable[[str], str | None]
) -> pa.Array:
    """Changes the chosen values in Python, each distinct one once."""
    if not chosen.true_count:
        return texts
    chosen = chosen.fill_null(False)
    picked = texts.filter(chosen).dictionary_encode()
    changed = pa.array([change(text) for text in picked.dictionary.to_pylist()], pa.string())
    return pc.replace_with_mask(texts, chosen, changed.take(picked.indices))


def true_indexes(chosen: pa.Array) -> list[int]:
    """Where a boolean array is true."""
    return pc.indices_nonzero(chosen).to_pylist() if chosen.true_count else []


def take_numbers(numbers: Sequence[int], indexes: pa.Array) -> Sequence[int]:
    """`numbers[index]` for each index, without a Python object for each."""
    if not len(indexes):
        return ()
    if isinstance(numbers, range):
        taken = pc.add(indexes.cast(pa.uint32()), pa.scalar(numbers.start, pa.uint32()))
    else:
        held = pa.py_buffer(numbers if isinstance(numbers, array) else array("I", numbers))
        taken = pa.Array.from_buffers(pa.uint32(), len(numbers), [None, held]).take(indexes)
    return array("I", taken.buffers()[1].to_pybytes()[: 4 * len(taken)])


def concat_numbers(runs: Sequence[Sequence[int]]) -> Sequence[int]:
    """Runs of rising record numbers, end to end."""
    runs = [run for run in runs if run]
    if not runs:
        return ()
    first, last = runs[0][0], runs[-1][-1]
    if sum(map(len, runs)) == last - first + 1:
        return range(first, last + 1)
    numbers = array("I")
    for run in runs:
        numbers.extend(run)
    return numbers
