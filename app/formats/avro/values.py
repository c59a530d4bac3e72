"""Avro's binary encoding, a whole column at a time, in Arrow's kernels and outside the GIL.

Each column is encoded as `Parts`: binary arrays or constants, which are concatenated row by row,
with nulls counting as empty. A nullable value starts with its branch in `["null", type]`.
"""

from functools import cache

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ...records.arrow.kernels import bytes_of
from ...records.arrow.to_text import text_of
from ...records.arrow.types import offsets_and_items
from ...records.avro import varint
from .schema import is_avro_map

Parts = list[pa.Array | pa.Scalar]

_NULL, _PRESENT, _END = b"\x00", b"\x02", b"\x00"
_DIGIT_BITS = 14
"""Varints are encoded by table look-up, one 14-bit "digit" (two bytes of output) at a time."""
_CONTINUES = 1 << _DIGIT_BITS
_SKIP_NULLS = pc.JoinOptions("replace", "")


def long(number: int) -> bytes:
    """Encodes a non-negative integer as Avro's `long`."""
    return varint(2 * number)


def encode(rows: pa.StructArray) -> bytes:
    return bytes_of(_concat(_parts(rows, nullable=False)))


def _parts(values: pa.Array, *, nullable: bool) -> Parts:
    dtype = values.type
    if isinstance(dtype, pa.BaseExtensionType):
        return _parts(text_of(values) if dtype == pa.uuid() else values.storage, nullable=nullable)
    if types.is_struct(dtype):
        return _record(values, nullable=nullable)
    if dtype.num_fields:
        return _list_or_map(values, nullable=nullable)
    if types.is_boolean(dtype):
        branch = _PRESENT * nullable
        return [_choice(values, branch + b"\x01", branch + b"\x00", _NULL * nullable)]
    if types.is_floating(dtype):
        return [*_branch(values, nullable=nullable), _raw_bytes(values)]
    if types.is_integer(dtype) or types.is_temporal(dtype):
        return _integers(values, nullable=nullable)
    data = pc.binary_reverse(_raw_bytes(values)) if types.is_decimal(dtype) else values
    data = data.view(pa.binary()) if types.is_string(dtype) else data.cast(pa.binary())
    return [*_counts(pc.binary_length(data), nullable=nullable), data]


def _record(values: pa.StructArray, *, nullable: bool) -> Parts:
    children = zip(values.type, values.flatten(), strict=True)
    parts = [part for field, child in children for part in _parts(child, nullable=field.nullable)]
    if values.null_count:
        parts = [pc.if_else(values.is_valid(), _concat(parts), _bytes(None))]
    return [*_branch(values, nullable=nullable), *parts]


def _list_or_map(values: pa.Array, *, nullable: bool) -> Parts:
    """A list or a map is a count and that many items, unless it is empty, and then a zero."""
    offsets, items = offsets_and_items(values)
    if is_avro_map(values.type):
        parts = _parts(items, nullable=False)
    else:
        parts = _parts(items, nullable=values.type.field(0).nullable)
    contents = pc.binary_join(pa.ListArray.from_arrays(offsets, _concat(parts)), _bytes(b""))
    counts = pc.subtract(offsets[1:], offsets[:-1])
    end = _choice(pc.greater(counts, _scalar(0, pa.int32())), _END, b"", b"")
    if values.null_count:
        counts = pc.if_else(values.is_valid(), counts, _scalar(None, pa.int32()))
    return [*_counts(counts, nullable=nullable), contents, end]


def _integers(values: pa.Array, *, nullable: bool) -> Parts:
    if types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    if values.type != pa.int64():
        values = values.cast(pa.int64())
    # Arrow ignores a shift by 63.
    signs = pc.shift_right(pc.shift_right(values, _scalar(62, pa.int64())), _scalar(1, pa.int64()))
    zigzag = pc.bit_wise_xor(pc.add(values, values), signs)
    return _varints(zigzag.view(pa.uint64()), nullable=nullable)


def _counts(counts: pa.Array, *, nullable: bool) -> Parts:
    unsigned = counts.view(pa.uint32())
    return _varints(pc.add(unsigned, unsigned), nullable=nullable)


def _varints(numbers: pa.Array, *, nullable: bool) -> Parts:
    dtype = numbers.type
    largest = pc.max(numbers).as_py() or 0
    table = _first_digits(_PRESENT * nullable)
    parts: Parts = []
    while True:
        digits = numbers
        if largest >= _CONTINUES:
            # The low digit plus `_CONTINUES`, or the number itself if it has only one digit.
            low = pc.bit_wise_and(numbers, _scalar(_CONTINUES - 1, dtype))
            digits = pc.min_element_wise(numbers, pc.bit_wise_or(low, _scalar(_CONTINUES, dtype)))
        if not parts and numbers.null_count:
            digits = pc.coalesce(digits, _scalar(2 * _CONTINUES, dtype))
        parts.append(table.take(digits))
        if not (largest := largest >> _DIGIT_BITS):
            return parts
        numbers, table = pc.shift_right(numbers, _scalar(_DIGIT_BITS, dtype)), _later_digits()


@cache
def _first_digits(branch: bytes) -> pa.Array:
    """The look-up table: every digit as a final one, then as a continued one, then null."""
    last = (branch + varint(digit) for digit in range(_CONTINUES))
    continuing = (branch + varint(digit + _CONTINUES)[:2] for digit in range(_CONTINUES))
    return pa.array([*last, *continuing, _NULL], pa.binary())


@cache
def _later_digits() -> pa.Array:
    """The table for digits after the first, where a final 0 means the number has ended."""
    return pa.concat_arrays([pa.array([b""], pa.binary()), _first_digits(b"")[1:]])


def _branch(values: pa.Array, *, nullable: bool) -> Parts:
    if not nullable:
        return []
    if not values.null_count:
        return [_bytes(_PRESENT)]
    return [_choice(values.is_valid(), _PRESENT, _NULL, _NULL)]


def _choice(flags: pa.Array, true: bytes, false: bytes, null: bytes) -> pa.Array:
    indexes = flags.cast(pa.uint8())
    if flags.null_count:
        indexes = pc.coalesce(indexes, _scalar(2, pa.uint8()))
    return _choices(false, true, null).take(indexes)


@cache
def _choices(*choices: bytes) -> pa.Array:
    return pa.array(choices, pa.binary())


def _raw_bytes(values: pa.Array) -> pa.Array:
    """Arrow holds numbers in little-endian order, as Avro does its floats."""
    return values.view(pa.binary(values.type.byte_width)).cast(pa.binary())


def _concat(parts: Parts) -> pa.Array:
    if len(parts) == 1 and not parts[0].null_count:
        return parts[0]
    return pc.binary_join_element_wise(*parts, _bytes(b""), options=_SKIP_NULLS)


@cache
def _bytes(value: bytes | None) -> pa.Scalar:
    return pa.scalar(value, pa.binary())


@cache
def _scalar(value: int | None, dtype: pa.DataType) -> pa.Scalar:
    return pa.scalar(value, dtype)
