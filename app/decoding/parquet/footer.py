"""Reads the types in a Parquet footer, and relabels those that Arrow cannot decode.

Arrow wraps an INT96 timestamp outside the years 1677 to 2262 around, and refuses a file with a
decimal of more than 76 digits. Relabelled as bytes, both reach `raw_columns` unchanged.
pyarrow cannot edit a footer, so this does. The numbers below are those of parquet.thrift.
"""

import io
from typing import IO, Any, Literal, NamedTuple

import pyarrow.parquet as pq

from ...errors import InvalidRecordError, MalformedError
from ..exact_text import INTERVAL, MAX_DECIMAL_PRECISION
from .thrift import I32, LIST, STRUCT, Struct, ThriftReader, encode

_MAGIC = b"PAR1"
_SCHEMA, _ROW_GROUPS, _COLUMN_ORDERS = 2, 4, 7  # fields of FileMetaData
_COLUMNS, _COLUMN_METADATA = 1, 3  # of RowGroup; of ColumnChunk
_TYPE, _LENGTH, _NAME, _CHILDREN = 1, 2, 4, 5  # of SchemaElement
_CONVERTED, _SCALE, _PRECISION, _LOGICAL = 6, 7, 8, 10
_INT96, _BYTES, _FIXED_BYTES = 3, 6, 7  # physical types
_ENUM, _DECIMAL, _INTERVAL, _VARIANT = 4, 5, 21, 16  # converted or logical types


class RawType(NamedTuple):
    """What a column that Arrow gives as bytes stands for."""

    name: Literal["INT96", "ENUM", "INTERVAL", "DECIMAL"]
    scale: int = 0


class Footer(NamedTuple):
    """What `read_footer` found."""

    raw_types: list[RawType | None]
    """One for each leaf column."""
    metadata: pq.FileMetaData | None = None
    """What Arrow must use instead of the file's own footer."""


def read_footer(file: IO[bytes]) -> Footer:
    size = file.seek(0, io.SEEK_END)
    file.seek(max(0, size - 8))
    tail = file.read(8)
    length = int.from_bytes(tail[:4], "little")
    if tail[4:] == b"PARE":
        raise InvalidRecordError(
            "the Parquet file uses Parquet's own encryption, which is not supported"
        )
    try:
        if tail[4:] != _MAGIC or length > size - 8:
            raise EOFError
        file.seek(size - 8 - length)
        return _parse(ThriftReader(io.BytesIO(file.read(length))))
    except (AttributeError, EOFError, LookupError, RecursionError, TypeError, ValueError):
        reason = "it is cut off, damaged or of another format (it has no valid footer)"
        raise MalformedError(f"the file is not valid Parquet: {reason}") from None


def _parse(reader: ThriftReader) -> Footer:
    footer: Struct = {}
    headers = reader.field_headers()
    while _SCHEMA not in footer:
        number, field_type = next(headers, (0, 0))
        footer[number] = reader.field(field_type)
    leaves = _leaves(_items(footer, _SCHEMA)[1:])
    raw_types = list(map(_raw_type, leaves))
    unreadable = [n for n, raw in enumerate(raw_types) if raw and raw.name in ("INT96", "DECIMAL")]
    if not unreadable:
        return Footer(raw_types)  # without reading the row groups, which can be many

    for number in unreadable:
        _label_as_bytes(leaves[number])
    types = {number: leaves[number][_TYPE] for number in unreadable}
    for number, field_type in headers:
        if number == _ROW_GROUPS:
            groups = [_encode_group(group, types) for group in reader.structs()]
            footer[number] = LIST, (STRUCT, groups)
        else:
            footer[number] = reader.field(field_type)
    footer.pop(_COLUMN_ORDERS, None)  # an order may be tied to a type; only statistics need it
    data = encode(STRUCT, footer)
    file = io.BytesIO(_MAGIC + data + len(data).to_bytes(4, "little") + _MAGIC)
    return Footer(raw_types, pq.read_metadata(file))


def _leaves(elements: list[Struct]) -> list[Struct]:
    for element in elements:
        if _VARIANT in _get(element, _LOGICAL, {}):
            reason = "Parquet's type VARIANT is not supported; write the column as JSON instead"
            raise InvalidRecordError(reason, field=_get(element, _NAME).decode(errors="replace"))
    return [element for element in elements if _TYPE in element and not _get(element, _CHILDREN)]


def _raw_type(leaf: Struct) -> RawType | None:
    physical, converted = _get(leaf, _TYPE), _get(leaf, _CONVERTED)
    logical = _get(leaf, _LOGICAL, {})
    if physical == _INT96:
        return RawType("INT96")
    if physical == _BYTES and (converted == _ENUM or _ENUM in logical):
        return RawType("ENUM")
    if converted == _INTERVAL and (physical, _get(leaf, _LENGTH)) == (_FIXED_BYTES, INTERVAL.size):
        return RawType("INTERVAL")
    if physical in (_BYTES, _FIXED_BYTES) and (converted == _DECIMAL or _DECIMAL in logical):
        digits = _get(logical, _DECIMAL, {})
        scale, precision = _get(digits, 1, _get(leaf, _SCALE, 0)), _get(digits, 2, 0)
        if (precision or _get(leaf, _PRECISION, 0)) > MAX_DECIMAL_PRECISION:
            return RawType("DECIMAL", int(scale))
    return None


def _label_as_bytes(leaf: Struct) -> None:
    for field in (_CONVERTED, _SCALE, _PRECISION, _LOGICAL):
        leaf.pop(field, None)
    if _get(leaf, _TYPE) == _INT96:
        leaf.update({_TYPE: (I32, _FIXED_BYTES), _LENGTH: (I32, 12)})


def _encode_group(group: Struct, types: dict[int, tuple[int, Any]]) -> bytes:
    """A row group repeats each column's physical type, and Arrow checks that they agree."""
    columns = _items(group, _COLUMNS)
    for number, physical in types.items():
        _get(columns[number], _COLUMN_METADATA)[_TYPE] = physical
    return encode(STRUCT, group)


def _get(struct: Struct, number: int, default: Any = None) -> Any:
    return struct[number][1] if number in struct else default


def _items(struct: Struct, number: int) -> list[Struct]:
    _, items = _get(struct, number)
    return list(items)
