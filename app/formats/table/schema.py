"""The columns and size bounds of table rows, and the rules for adding rows to a file."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import TooLargeError
from ...records.arrow import types as arrow_types
from ...records.arrow.kernels import int64
from ...records.arrow.types import Path, common_type, running_total, type_info, values_at
from ...records.base import BLOCK_BYTES
from ...records.json.to_table import EXACT_INTEGERS
from ...records.limits import MAX_CELLS, MAX_COLUMNS

_VALUE_OVERHEAD = 12
"""The most bytes that a format adds to a value: a length or a wider number, and a null flag."""
MAX_TEXT_GROWTH = 2  # CSV doubles each quote
_MAX_NAMES_SIZE = 2**20
"""For all of a file's column names. Writing Parquet takes more than ten copies of each."""
_MAX_PADDING_BYTES = 16 * 2**20  # for the nulls that merging adds to fixed-size binary columns


class FieldNames(NamedTuple):
    """A table's field names, grouped by `name_key` to find those that readers would confuse.

    Spark and most databases refuse a file with both `userId` and `userid`.
    """

    by_key: dict[Path, tuple[str, ...]]
    collisions: frozenset[Path]  # the keys that have several names
    size: int
    """In characters. A nested field counts with its parents' names, which Parquet repeats."""

    @classmethod
    def of(cls, dtype: pa.StructType, key_of: Callable[[str], str]) -> Self:
        by_key: dict[Path, tuple[str, ...]] = {}
        for path in type_info(dtype).fields:
            name = path[-1] or ""
            key = path if (last := key_of(name)) == name else (*path[:-1], last)
            by_key[key] = tuple(sorted((*by_key.get(key, ()), name)))
        collisions = frozenset(key for key, names in by_key.items() if len(names) > 1)
        return cls(by_key, collisions, _names_size(by_key, by_key))

    def check_size(self) -> None:
        if self.size > _MAX_NAMES_SIZE:
            raise TooLargeError(
                f"the batch's column names have more than {_MAX_NAMES_SIZE} characters in all; "
                "send data as values rather than as keys"
            )

    def merged(self, other: "FieldNames") -> "FieldNames | None":
        """None if the names are too long together, or either side would gain a collision."""
        existing, added = self.by_key, other.by_key
        if self.collisions != other.collisions:
            return None
        if added is existing or added.items() <= existing.items():
            return self
        if any(existing.get(key, names) != names for key, names in added.items()):
            return None
        size = self.size + _names_size(added, added.keys() - existing.keys())
        if size > _MAX_NAMES_SIZE:
            return None
        return FieldNames(existing | added, self.collisions, size)


def _names_size(by_key: dict[Path, tuple[str, ...]], keys: Iterable[Path]) -> int:
    return sum(len(step or "") for key in keys for step in (*key[:-1], *by_key[key]))


class FileSchema(msgspec.Struct, frozen=True):
    """The columns of a chunk or an open file, with bounds on the size of its rows."""

    dtype: pa.StructType
    leaves: frozenset[Path]
    integers: frozenset[Path]  # the int64 columns that must not be widened to float64
    doubles: frozenset[Path]
    names: FieldNames
    max_fixed_width: int  # as in `TypeInfo`
    objects: int  # the rows plus the objects in lists; each needs a null in any column it lacks
    cells: int  # the cells that the chunks had before they were padded to the same columns
    max_row_bytes: int  # an upper bound for any one row, uncompressed and before padding
    max_listed: int  # an upper bound on the objects in any one row's lists

    @classmethod
    def of(cls, arrays: list[pa.Array], size: int, names: FieldNames, *, inferred: bool) -> Self:
        """`arrays` have one struct type, and take `size` bytes of memory."""
        info = type_info(arrays[0].type)
        listed = sum(map(info.count_listed_objects, arrays))
        objects = sum(map(len, arrays)) + listed
        integers = _large_integers(arrays, info.integers) if inferred else info.integers
        columns = info.dtype, info.leaves, integers, info.doubles, names, info.max_fixed_width
        values = sum(map(info.count_values, arrays))
        max_bytes = MAX_TEXT_GROWTH * size + _VALUE_OVERHEAD * values
        return cls(*columns, objects, objects * len(info.leaves), max_bytes, listed)

    def with_rows(self, objects: int, max_row_bytes: int, max_listed: int) -> "FileSchema":
        """The same columns, with the figures of other rows."""
        paths = self.leaves, self.integers, self.doubles
        figures = objects, objects * len(self.leaves), max_row_bytes, max_listed
        return FileSchema(self.dtype, *paths, self.names, self.max_fixed_width, *figures)

    def merged(self, other: "FileSchema") -> "FileSchema | None":
        """None if a value would change, names collide, or the table gets too wide or sparse."""
        objects = self.objects + other.objects
        row_bytes = max(self.max_row_bytes, other.max_row_bytes)
        listed = max(self.max_listed, other.max_listed)
        is_dense = self.cells == self.objects * len(self.leaves)
        if is_dense and self.dtype is other.dtype and self.integers == other.integers:
            return self.with_rows(objects, row_bytes, listed)  # the usual case
        if self.integers & other.doubles or self.doubles & other.integers:
            return None
        if (names := self.names.merged(other.names)) is None:
            return None
        leaves = self.leaves if other.leaves <= self.leaves else self.leaves | other.leaves
        cells = self.cells + other.cells
        if len(leaves) > MAX_COLUMNS or objects * len(leaves) > 2 * cells + MAX_CELLS:
            return None
        max_fixed_width = max(self.max_fixed_width, other.max_fixed_width)
        if (objects * len(leaves) - cells) * max_fixed_width > _MAX_PADDING_BYTES:
            return None
        if (dtype := common_type(self.dtype, other.dtype)) is None:
            return None
        paths = leaves, self.integers | other.integers, self.doubles | other.doubles
        return FileSchema(dtype, *paths, names, max_fixed_width, objects, cells, row_bytes, listed)


def _large_integers(arrays: list[pa.StructArray], paths: frozenset[Path]) -> frozenset[Path]:
    """The columns among `paths` that hold an integer which float64 might round."""

    def any_large(*candidates: Path) -> bool:
        columns = [values_at(array, path) for array in arrays for path in candidates]
        return arrow_types.any_magnitude_reaches(columns, EXACT_INTEGERS)

    return frozenset(filter(any_large, paths) if any_large(*paths) else ())


def memory_size(rows: pa.Array) -> int:
    """The bytes held, plus one for each row so that arrays of nulls do not count as empty."""
    return int(rows.nbytes) + len(rows)


def small_slices(rows: pa.Array) -> Iterator[pa.Array]:
    """The rows in slices of at most 2 MiB, however uneven they are, or of one row."""
    if len(rows) < 2 or (size := memory_size(rows)) <= 2 * BLOCK_BYTES:
        yield rows
        return
    step = max(1, len(rows) * BLOCK_BYTES // size)
    for start in range(0, len(rows), step):
        yield from small_slices(rows.slice(start, step))


def size_bounds(array: pa.Array, text_growth: int) -> pa.Array:
    """An upper bound on each value's bytes in a file, if text grows `text_growth` times."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    dtype = array.type
    sizes = pa.repeat(int64(_VALUE_OVERHEAD), len(array))
    if pa.types.is_struct(dtype):
        for child in array.flatten():  # in slices, as measuring takes 8 bytes for each list item
            parts = [size_bounds(part, text_growth) for part in small_slices(child)]
            sizes = pc.add(sizes, pa.concat_arrays(parts))
        return sizes
    if dtype.num_fields:
        offsets, items = arrow_types.offsets_and_items(array)
        ends = running_total(size_bounds(items, text_growth)).take(offsets)
        return pc.add(sizes, pc.subtract(ends[1:], ends[:-1]))
    if dtype in (pa.string(), pa.binary()):
        lengths = pc.coalesce(pc.binary_length(array), pa.scalar(0, pa.int32()))
        return pc.add(sizes, pc.multiply(lengths, int64(text_growth)))
    return pc.add(sizes, int64(0 if dtype == pa.null() else dtype.bit_width // 8))
