"""Narrows Arrow's many types to those that Parquet and Avro have, without changing a value."""

from collections.abc import Iterator, Mapping

import pyarrow as pa
from pyarrow import types

from ...errors import InvalidRecordError
from ...records.arrow.to_text import MIXED
from ...records.arrow.type_info import cached_by_type
from ...records.arrow.types import cast_exactly
from ...records.base import Records
from ...records.rejects import Rejects
from .base import Block, blocks_of

Substitutes = Mapping[pa.DataType, pa.DataType]

_SUBSTITUTES: Substitutes = {
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
    pa.binary(0): pa.binary(),
    pa.float16(): pa.float32(),
    pa.date64(): pa.date32(),
    pa.time32("s"): pa.time32("ms"),
}
_AS_THEY_ARE = (
    types.is_null,
    types.is_boolean,
    types.is_integer,
    types.is_floating,
    types.is_string,
    types.is_binary,
    types.is_fixed_size_binary,
    types.is_date,
    types.is_time,
    lambda kind: kind in (pa.json_(), pa.uuid()),
)


class StoredTypes:
    def __init__(self, own: Substitutes) -> None:
        """`own` holds the substitutes that only this format needs."""
        self._stored = cached_by_type(
            lambda kind: pa.struct([f.with_type(_stored(f.type, f.name, own)) for f in kind])
        )

    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        """The records' typed rows, and whether the types were inferred."""
        rows = records.typed_rows(rejects)
        blocks = list(blocks_of(rows))
        if rows.inferred or not blocks:
            return blocks, rows.inferred
        kind = self._stored(blocks[0][0].type)
        return [part for block in blocks for part in _cast(block, kind, rejects)], False


def _stored(kind: pa.DataType, name: str, own: Substitutes) -> pa.DataType:
    if types.is_struct(kind) and kind.num_fields:
        return pa.struct([(field.name, _stored(field.type, name, own)) for field in kind])
    if types.is_map(kind):
        return pa.map_(_stored(kind.key_type, name, own), _stored(kind.item_type, name, own))
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return pa.list_(_stored(kind.value_type, name, own))
    if types.is_dictionary(kind):
        return _stored(kind.value_type, name, own)
    if kind == MIXED:
        return pa.json_()
    if types.is_timestamp(kind):
        return pa.timestamp("ms", kind.tz) if kind.unit == "s" else kind
    if types.is_decimal(kind) and 0 <= kind.scale <= kind.precision:
        return (pa.decimal128 if kind.precision <= 38 else pa.decimal256)(
            kind.precision, kind.scale
        )
    if isinstance(kind, pa.BaseExtensionType) or kind not in {**_SUBSTITUTES, **own}:
        if any(matches(kind) for matches in _AS_THEY_ARE):
            return kind
        reason = f"the file format has no type for Arrow's {kind}; cast it to a number or a string"
        raise InvalidRecordError(reason, field=name)
    return {**_SUBSTITUTES, **own}[kind]


def _cast(block: Block, kind: pa.StructType, rejects: Rejects) -> Iterator[Block]:
    """Halves a block that cannot be cast until the records at fault are found."""
    rows, numbers = block
    try:
        yield cast_exactly(rows, kind), numbers
        return
    except pa.ArrowInvalid:
        half = len(rows) // 2
    if not half:
        rejects.add(_misfit(rows, kind, numbers[0]))
        return
    for part in (slice(half), slice(half, None)):
        yield from _cast((rows[part], numbers[part]), kind, rejects)


def _misfit(row: pa.StructArray, kind: pa.StructType, number: int) -> InvalidRecordError:
    for field, value in zip(kind, row.flatten(), strict=True):
        try:
            cast_exactly(value, field.type)
        except pa.ArrowInvalid:
            reason = f"would change as {field.type}, the file format's nearest type to {value.type}"
            return InvalidRecordError(reason, record=number, field=field.name)
    raise AssertionError("a row that cannot be cast has a field that cannot")
