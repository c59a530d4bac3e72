"""Narrows Arrow's many types to those that Parquet and Avro have, without changing a value."""

from collections.abc import Iterator

import pyarrow as pa
from pyarrow import types

from ...errors import InvalidRecordError
from ...records.arrow.to_text import MIXED
from ...records.arrow.type_info import cached_by_type
from ...records.arrow.types import cast_exactly
from ...records.base import Records, Rejects
from .base import Block, TableFormat, blocks_of

Substitutes = dict[pa.DataType, pa.DataType]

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
_SUPPORTED = (
    types.is_null,
    types.is_boolean,
    types.is_integer,
    types.is_floating,
    types.is_string,
    types.is_binary,
    types.is_fixed_size_binary,
    types.is_date,
    types.is_time,
    lambda dtype: dtype in (pa.json_(), pa.uuid()),
)


class TypedFormat(TableFormat):
    """Base of the table formats that store typed values."""

    substitutes: tuple[tuple[pa.DataType, pa.DataType], ...] = ()  # adds to `_SUBSTITUTES`

    def __init__(self, limit: int) -> None:
        super().__init__(limit, limit)
        table = _SUBSTITUTES | dict(self.substitutes)
        self._stored_type = cached_by_type(
            lambda row: pa.struct([f.with_type(_stored_type(f.type, f.name, table)) for f in row])
        )

    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        rows = records.typed_rows(rejects)
        blocks = list(blocks_of(rows))
        if rows.inferred or not blocks:
            return blocks, rows.inferred
        dtype = self._stored_type(blocks[0][0].type)
        return [part for block in blocks for part in _cast(block, dtype, rejects)], False


def _stored_type(dtype: pa.DataType, name: str, table: Substitutes) -> pa.DataType:
    if types.is_struct(dtype) and dtype.num_fields:
        return pa.struct([(field.name, _stored_type(field.type, name, table)) for field in dtype])
    if types.is_map(dtype):
        return pa.map_(
            _stored_type(dtype.key_type, name, table), _stored_type(dtype.item_type, name, table)
        )
    if types.is_list(dtype) or types.is_large_list(dtype) or types.is_fixed_size_list(dtype):
        return pa.list_(_stored_type(dtype.value_type, name, table))
    if types.is_dictionary(dtype):
        return _stored_type(dtype.value_type, name, table)
    if dtype == MIXED:
        return pa.json_()
    if types.is_timestamp(dtype):
        return pa.timestamp("ms", dtype.tz) if dtype.unit == "s" else dtype
    if types.is_decimal(dtype) and 0 <= dtype.scale <= dtype.precision:
        decimal = pa.decimal128 if dtype.precision <= 38 else pa.decimal256
        return decimal(dtype.precision, dtype.scale)
    if isinstance(dtype, pa.BaseExtensionType) or dtype not in table:
        if any(matches(dtype) for matches in _SUPPORTED):
            return dtype
        reason = f"the file format has no type for Arrow's {dtype}; cast it to a number or a string"
        raise InvalidRecordError(reason, field=name)
    return table[dtype]


def _cast(block: Block, dtype: pa.StructType, rejects: Rejects) -> Iterator[Block]:
    """Casts a block. If that fails, bisects it to find and reject the records that would change."""
    rows, numbers = block
    try:
        yield cast_exactly(rows, dtype), numbers
        return
    except pa.ArrowInvalid:
        half = len(rows) // 2
    if not half:
        rejects.add(_cast_error(rows, dtype, numbers[0]))
        return
    for part in (slice(half), slice(half, None)):
        yield from _cast((rows[part], numbers[part]), dtype, rejects)


def _cast_error(row: pa.StructArray, dtype: pa.StructType, number: int) -> InvalidRecordError:
    for field, value in zip(dtype, row.flatten(), strict=True):
        try:
            cast_exactly(value, field.type)
        except pa.ArrowInvalid:
            reason = f"would change as {field.type}, the file format's nearest type to {value.type}"
            return InvalidRecordError(reason, record=number, field=field.name)
    raise AssertionError("a row that cannot be cast has a field that cannot")
