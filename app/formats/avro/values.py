"""Avro's binary encoding, a whole column at a time, in Arrow's kernels and outside the GIL.

A column becomes parts: binary arrays, or constants, whose rows are joined end to end. A null in a
part stands for no bytes. A nullable value starts with its branch of `["null", type]`.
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
"""A number is looked up two of its bytes at a time."""
_MORE = 1 << _DIGIT_BITS
_SKIP_NULLS = pc.JoinOptions("replace", "")


def long(number: int) -> bytes:
    """A number that is not negative."""
    return varint(2 * number)


def encode(rows: pa.StructArray) -> bytes:
    return bytes_of(_joined(_parts(rows, nullable=False)))


def _parts(values: pa.Array, *, nullable: bool) -> Parts:
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        return _parts(text_of(values) if kind == pa.uuid() else values.storage, nullable=nullable)
    if types.is_struct(kind):
        return _record(values, nullable=nullable)
    if kind.num_fields:
        return _blocks(values, nullable=nullable)
    if types.is_boolean(kind):
        branch = _PRESENT * nullable
        return [_choice(values, branch + b"\x01", branch + b"\x00", _NULL * nullable)]
    if types.is_floating(kind):
        return [*_branch(values, nullable=nullable), _own_bytes(values)]
    if types.is_integer(kind) or types.is_temporal(kind):
        return _integers(values, nullable=nullable)
    data = pc.binary_reverse(_own_bytes(values)) if types.is_decimal(kind) else values
    data = data.view(pa.binary()) if types.is_string(kind) else data.cast(pa.binary())
    return [*_counts(pc.binary_length(data), nullable=nullable), data]


def _record(values: pa.StructArray, *, nullable: bool) -> Parts:
    children = zip(values.type, values.flatten(), strict=True)
    parts = [part for field, child in children for part in _parts(child, nullable=field.nullable)]
    if values.null_count:
        parts = [pc.if_else(values.is_valid(), _joined(parts), _bytes(None))]
    return [*_branch(values, nullable=nullable), *parts]


def _blocks(values: pa.Array, *, nullable: bool) -> Parts:
    """A list or a map is a count and that many items, unless it is empty, and then a zero."""
    offsets, items = offsets_and_items(values)
    if is_avro_map(values.type):
        parts = _parts(items, nullable=False)
    else:
        parts = _parts(items, nullable=values.type.field(0).nullable)
    contents = pc.binary_join(pa.ListArray.from_arrays(offsets, _joined(parts)), _bytes(b""))
    counts = pc.subtract(offsets[1:], offsets[:-1])
    end = _choice(pc.greater(counts, _number(0, pa.int32())), _END, b"", b"")
    if values.null_count:
        counts = pc.if_else(values.is_valid(), counts, _number(None, pa.int32()))
    return [*_counts(counts, nullable=nullable), contents, end]


def _integers(values: pa.Array, *, nullable: bool) -> Parts:
    if types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
    if values.type != pa.int64():
        values = values.cast(pa.int64())
    # Arrow ignores a shift by 63.
    signs = pc.shift_right(pc.shift_right(values, _number(62, pa.int64())), _number(1, pa.int64()))
    zigzag = pc.bit_wise_xor(pc.add(values, values), signs)
    return _varints(zigzag.view(pa.uint64()), nullable=nullable)


def _counts(counts: pa.Array, *, nullable: bool) -> Parts:
    unsigned = counts.view(pa.uint32())
    return _varints(pc.add(unsigned, unsigned), nullable=nullable)


def _varints(numbers: pa.Array, *, nullable: bool) -> Parts:
    kind = numbers.type
    largest = pc.max(numbers).as_py() or 0
    table = _first_digits(_PRESENT * nullable)
    parts: Parts = []
    while True:
        digits = numbers
        if largest >= _MORE:
            # A number that goes on has the bit `_MORE` set. One that does not is the smaller.
            low = pc.bit_wise_and(numbers, _number(_MORE - 1, kind))
            digits = pc.min_element_wise(numbers, pc.bit_wise_or(low, _number(_MORE, kind)))
        if not parts and numbers.null_count:
            digits = pc.coalesce(digits, _number(2 * _MORE, kind))
        parts.append(table.take(digits))
        if not (largest := largest >> _DIGIT_BITS):
            return parts
        numbers, table = pc.shift_right(numbers, _number(_DIGIT_BITS, kind)), _later_digits()


@cache
def _first_digits(branch: bytes) -> pa.Array:
    """Each digit as a number's last, then each as one that goes on, and then null."""
    last = (branch + varint(digit) for digit in range(_MORE))
    going_on = (branch + varint(digit + _MORE)[:2] for digit in range(_MORE))
    return pa.array([*last, *going_on, _NULL], pa.binary())


@cache
def _later_digits() -> pa.Array:
    """A last digit of 0 means that the number has already ended."""
    return pa.concat_arrays([pa.array([b""], pa.binary()), _first_digits(b"")[1:]])


def _branch(values: pa.Array, *, nullable: bool) -> Parts:
    if not nullable:
        return []
    return [
        _choice(values.is_valid(), _PRESENT, _NULL, _NULL)
        if values.null_count
        else _bytes(_PRESENT)
    ]


def _choice(flags: pa.Array, true: bytes, false: bytes, null: bytes) -> pa.Array:
    indexes = flags.cast(pa.uint8())
    if flags.null_count:
        indexes = pc.coalesce(indexes, _number(2, pa.uint8()))
    return _choices(false, true, null).take(indexes)


@cache
def _choices(*choices: bytes) -> pa.Array:
    return pa.array(choices, pa.binary())


def _own_bytes(values: pa.Array) -> pa.Array:
    """Arrow holds numbers in little-endian order, as Avro does its floats."""
    return values.view(pa.binary(values.type.byte_width)).cast(pa.binary())


def _joined(parts: Parts) -> pa.Array:
    if len(parts) == 1 and not parts[0].null_count:
        return parts[0]
    return pc.binary_join_element_wise(*parts, _bytes(b""), options=_SKIP_NULLS)


@cache
def _bytes(value: bytes | None) -> pa.Scalar:
    return pa.scalar(value, pa.binary())


@cache
def _number(value: int | None, kind: pa.DataType) -> pa.Scalar:
    return pa.scalar(value, kind)
