"""The columns of a table file, and whether more rows may join them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ...records.arrow.type_info import Path, type_info, values_at
from ...records.arrow.types import (
    any_magnitude_reaches,
    common_type,
    offsets_and_items,
    running_total,
)
from ...records.json.to_table_reference import EXACT_INTEGERS
from ...records.rows import MAX_CELLS, MAX_COLUMNS

VALUE_OVERHEAD = 12
"""The most that any format adds to a value: a length or a wider number, and a mark for null."""
QUOTING = 2
"""CSV doubles each quote."""
MAX_NAMES_SIZE = 2**20
"""For all of a file's column names. Writing Parquet takes more than ten copies of each."""
_MOST_WIDE_PADDING = 16 * 2**20


class Names(NamedTuple):
    """A table's field names. Those with the same key are one name to a strict reader.

    Spark and most databases refuse a file with both `userId` and `userid`.
    """

    by_key: dict[Path, tuple[str, ...]]
    clashes: frozenset[Path]
    """The keys that have several names."""
    size: int
    """In characters. A nested field counts with its parents' names, which Parquet repeats."""

    @classmethod
    def of(cls, kind: pa.StructType, key_of: Callable[[str], str]) -> Self:
        by_key: dict[Path, tuple[str, ...]] = {}
        for path in type_info(kind).fields:
            name = path[-1] or ""
            key = path if (last := key_of(name)) == name else (*path[:-1], last)
            by_key[key] = tuple(sorted((*by_key.get(key, ()), name)))
        clashes = frozenset(key for key, names in by_key.items() if len(names) > 1)
        return cls(by_key, clashes, _names_size(by_key, by_key))

    def joined(self, other: "Names") -> "Names | None":
        """None if they are too long together, or either side would get a clash that is new."""
        own, added = self.by_key, other.by_key
        if self.clashes != other.clashes:
            return None
        if added is own or added.items() <= own.items():
            return self
        if any(own.get(key, names) != names for key, names in added.items()):
            return None
        size = self.size + _names_size(added, added.keys() - own.keys())
        return Names(own | added, self.clashes, size) if size <= MAX_NAMES_SIZE else None


def _names_size(by_key: dict[Path, tuple[str, ...]], keys: Iterable[Path]) -> int:
    return sum(len(step or "") for key in keys for step in (*key[:-1], *by_key[key]))


class FileSchema(msgspec.Struct, frozen=True):
    kind: pa.StructType
    leaves: frozenset[Path]
    integers: frozenset[Path]
    """The int64 columns that must not become doubles."""
    doubles: frozenset[Path]
    names: Names
    widest: int
    """As in `Survey`."""
    height: int
    """The rows, and the objects in lists: each has a cell for every column that it lacks."""
    cells: int
    """What the rows took before they were given each other's columns."""
    largest: int
    """No row takes more bytes than this, uncompressed, in its own columns."""
    listed: int
    """No row has more objects in lists than this."""

    @classmethod
    def of(cls, chunks: list[pa.StructArray], size: int, names: Names, *, inferred: bool) -> Self:
        """`chunks` are of one type, and hold `size` bytes."""
        found = type_info(chunks[0].type)
        listed = sum(map(found.count_listed_objects, chunks))
        height = sum(map(len, chunks)) + listed
        return cls(
            found.dtype,
            found.leaves,
            _large(chunks, found.integers) if inferred else found.integers,
            found.doubles,
            names,
            found.max_fixed_width,
            height,
            height * len(found.leaves),
            QUOTING * size + VALUE_OVERHEAD * sum(map(found.count_values, chunks)),
            listed,
        )

    def holding(self, height: int, largest: int, listed: int) -> "FileSchema":
        """The same columns, for other rows."""
        columns = self.kind, self.leaves, self.integers, self.doubles, self.names, self.widest
        return FileSchema(*columns, height, height * len(self.leaves), largest, listed)

    def joined(self, other: "FileSchema") -> "FileSchema | None":
        """None if a value would change, names clash, or the rows be too wide or mostly empty."""
        is_dense = self.cells == self.height * len(self.leaves)
        if (
            is_dense and self.kind is other.kind and self.integers == other.integers
        ):  # the usual case
            largest, listed = max(self.largest, other.largest), max(self.listed, other.listed)
            return self.holding(self.height + other.height, largest, listed)
        if self.integers & other.doubles or self.doubles & other.integers:
            return None
        if (names := self.names.joined(other.names)) is None:
            return None
        leaves = self.leaves if other.leaves <= self.leaves else self.leaves | other.leaves
        height, cells = self.height + other.height, self.cells + other.cells
        if len(leaves) > MAX_COLUMNS or height * len(leaves) > 2 * cells + MAX_CELLS:
            return None
        widest = max(self.widest, other.widest)
        if (height * len(leaves) - cells) * widest > _MOST_WIDE_PADDING:
            return None
        if (kind := common_type(self.kind, other.kind)) is None:
            return None
        return FileSchema(
            kind,
            leaves,
            self.integers | other.integers,
            self.doubles | other.doubles,
            names,
            widest,
            height,
            cells,
            max(self.largest, other.largest),
            max(self.listed, other.listed),
        )


def _large(chunks: list[pa.StructArray], paths: frozenset[Path]) -> frozenset[Path]:
    def any_large(*chosen: Path) -> bool:
        return any_magnitude_reaches(
            [values_at(c, path) for c in chunks for path in chosen], EXACT_INTEGERS
        )

    return frozenset(filter(any_large, paths) if any_large(*paths) else ())


def size_bounds(array: pa.Array, quoting: int) -> pa.Array:
    """The most bytes that each value takes in a file, where text grows `quoting` times."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    kind = array.type
    sizes = pa.repeat(pa.scalar(VALUE_OVERHEAD, pa.int64()), len(array))
    if pa.types.is_struct(kind):
        for child in array.flatten():
            sizes = pc.add(sizes, size_bounds(child, quoting))
        return sizes
    if kind.num_fields:
        offsets, items = offsets_and_items(array)
        ends = running_total(size_bounds(items, quoting)).take(offsets)
        return pc.add(sizes, pc.subtract(ends[1:], ends[:-1]))
    if kind in (pa.string(), pa.binary()):
        lengths = pc.coalesce(pc.binary_length(array), pa.scalar(0, pa.int32()))
        return pc.add(sizes, pc.multiply(lengths, pa.scalar(quoting, pa.int64())))
    return pc.add(sizes, pa.scalar(0 if kind == pa.null() else kind.bit_width // 8, pa.int64()))
