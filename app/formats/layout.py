"""The columns of a table file, and whether more rows may join them."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from ..records.json_exact import EXACT_INTEGERS
from ..records.nested import Path, common_type, items_of, nodes, reaches, running_total
from ..records.rows import MAX_CELLS, MAX_COLUMNS

VALUE_OVERHEAD = 12
"""The most that any format adds to a value: a length or a wider number, and a mark for null."""

_STRUCT, _INT64, _DOUBLE = pa.struct([]).id, pa.int64().id, pa.float64().id


@dataclass(frozen=True, slots=True)
class Layout:
    kind: pa.StructType
    leaves: frozenset[Path]
    integers: frozenset[Path]
    """The int64 columns that must not become doubles."""
    doubles: frozenset[Path]
    height: int
    """The rows, and the objects in lists: each has a cell for every column that it lacks."""
    cells: int
    """What the rows took before they were given each other's columns."""
    largest: int
    """No row takes more bytes than this, uncompressed, in its own columns."""
    listed: int
    """No row has more objects in lists than this."""

    @classmethod
    def of(cls, chunks: list[pa.StructArray], size: int, *, inferred: bool) -> Self:
        """`chunks` are of one type, and hold `size` bytes."""
        leaves, doubles = set(), set()
        integers: dict[Path, list[pa.Array]] = {}
        values = listed = 0
        for chunk in chunks:
            for path, array, kind in nodes(chunk):
                values += len(array)
                if (code := kind.id) == _INT64:
                    integers.setdefault(path, []).append(array)
                elif code == _DOUBLE:
                    doubles.add(path)
                elif code == _STRUCT and None in path:
                    listed += len(array)
                if path and not kind.num_fields:
                    leaves.add(path)
        height = sum(map(len, chunks)) + listed
        return cls(
            chunks[0].type,
            frozenset(leaves),
            _large(integers) if inferred else frozenset(integers),
            frozenset(doubles),
            height,
            height * len(leaves),
            size + VALUE_OVERHEAD * values,
            listed,
        )

    def joined(self, other: "Layout") -> "Layout | None":
        """None if a value would change, or the rows would be too wide or mostly empty."""
        if self.integers & other.doubles or self.doubles & other.integers:
            return None
        leaves = self.leaves if other.leaves <= self.leaves else self.leaves | other.leaves
        height, cells = self.height + other.height, self.cells + other.cells
        if len(leaves) > MAX_COLUMNS or height * len(leaves) > 2 * cells + MAX_CELLS:
            return None
        if (kind := common_type(self.kind, other.kind)) is None:
            return None
        return Layout(
            kind,
            leaves,
            self.integers | other.integers,
            self.doubles | other.doubles,
            height,
            cells,
            max(self.largest, other.largest),
            max(self.listed, other.listed),
        )


def _large(integers: dict[Path, list[pa.Array]]) -> frozenset[Path]:
    if not reaches([array for arrays in integers.values() for array in arrays], EXACT_INTEGERS):
        return frozenset()
    return frozenset(path for path, arrays in integers.items() if reaches(arrays, EXACT_INTEGERS))


def size_bounds(array: pa.Array) -> pa.Array:
    """For each value, a number of bytes that it stays within in any format."""
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    kind = array.type
    sizes = pa.repeat(pa.scalar(VALUE_OVERHEAD, pa.int64()), len(array))
    if kind.id == _STRUCT:
        for child in array.flatten():
            sizes = pc.add(sizes, size_bounds(child))
        return sizes
    if kind.num_fields:
        offsets, items = items_of(array)
        ends = running_total(size_bounds(items)).take(offsets)
        return pc.add(sizes, pc.subtract(ends[1:], ends[:-1]))
    if kind in (pa.string(), pa.binary()):
        return pc.add(sizes, pc.coalesce(pc.binary_length(array), pa.scalar(0, pa.int32())))
    return pc.add(sizes, pa.scalar(0 if kind == pa.null() else kind.bit_width // 8, pa.int64()))
