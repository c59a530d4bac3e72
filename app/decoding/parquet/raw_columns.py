"""The Parquet columns that Arrow reads as bytes, and we convert: INT96, ENUM, INTERVAL and DECIMAL.

Arrow wraps an INT96 timestamp outside the years 1677 to 2262 around, and refuses a file with a
decimal of more than 76 digits. So `read_footer` relabels both as bytes, which pyarrow cannot do.
The numbers of fields and types are those of parquet.thrift.
"""

import io
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import IO, Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...errors import InvalidRecordError, MalformedError
from ...records.arrow.kernels import as_array, join_texts
from ...records.arrow.to_text import MIXED, each_as_text, text_of, unwritable_rows
from ...records.arrow.types import map_leaves
from ...records.limits import count_leaves
from ..tables import INTERVAL, MAX_DIGITS, decimal_text, interval_text
from .thrift import I32, LIST, STRUCT, Struct, ThriftReader, encode

_MAGIC = b"PAR1"
_SCHEMA, _ROW_GROUPS, _COLUMN_ORDERS = 2, 4, 7  # fields of FileMetaData
_COLUMNS, _COLUMN_METADATA = 1, 3  # of RowGroup; of ColumnChunk
_TYPE, _LENGTH, _NAME, _CHILDREN = 1, 2, 4, 5  # of SchemaElement
_CONVERTED, _SCALE, _PRECISION, _LOGICAL = 6, 7, 8, 10
_INT96, _BYTES, _FIXED_BYTES = 3, 6, 7  # physical types
_ENUM, _DECIMAL, _INTERVAL, _VARIANT = 4, 5, 21, 16  # converted or logical types

_JULIAN_DAY_OF_1970 = 2_440_588
_MICROS_PER_DAY = 86_400 * 10**6
_NANOSECOND_RANGE = range(-(2**63 // 1000), 2**63 // 1000)
"""The microseconds since 1970 that also fit an int64 as nanoseconds: the years 1677 to 2262."""


class RawType(NamedTuple):
    """What a column that Arrow gives as bytes stands for."""

    name: Literal["INT96", "ENUM", "INTERVAL", "DECIMAL"]
    scale: int = 0


_Footer = tuple[list[RawType | None], pq.FileMetaData | None]
_Change = Callable[[int, pa.Array], pa.Array]


def read_footer(file: IO[bytes]) -> _Footer:
    """Each leaf column's raw type, and any metadata that Arrow must use instead of the file's."""
    size = file.seek(0, io.SEEK_END)
    file.seek(max(0, size - 8))
    tail = file.read(8)
    length = int.from_bytes(tail[:4], "little")
    if tail[4:] == b"PARE":
        reason = "the Parquet file uses Parquet's own encryption, which is not supported"
        raise InvalidRecordError(reason)
    try:
        if tail[4:] != _MAGIC or length > size - 8:
            raise EOFError
        file.seek(size - 8 - length)
        return _parse(ThriftReader(io.BytesIO(file.read(length))))
    except (AttributeError, EOFError, LookupError, RecursionError, TypeError, ValueError):
        reason = "it is cut off, damaged or of another format (it has no valid footer)"
        raise MalformedError(f"the file is not valid Parquet: {reason}") from None


def _parse(reader: ThriftReader) -> _Footer:
    footer: Struct = {}
    headers = reader.field_headers()
    while _SCHEMA not in footer:
        number, field_type = next(headers, (0, 0))
        footer[number] = reader.field(field_type)
    _, elements = _get(footer, _SCHEMA)
    leaves = _leaves(elements[1:])
    raw_types = list(map(_raw_type, leaves))
    unreadable = [n for n, raw in enumerate(raw_types) if raw and raw.name in ("INT96", "DECIMAL")]
    if not unreadable:
        return raw_types, None  # without reading the row groups, which can be many

    for leaf in (leaves[number] for number in unreadable):  # label them as plain bytes
        for field in (_CONVERTED, _SCALE, _PRECISION, _LOGICAL):
            leaf.pop(field, None)
        if _get(leaf, _TYPE) == _INT96:
            leaf.update({_TYPE: (I32, _FIXED_BYTES), _LENGTH: (I32, 12)})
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
    return raw_types, pq.read_metadata(file)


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
        if (precision or _get(leaf, _PRECISION, 0)) > MAX_DIGITS:
            return RawType("DECIMAL", int(scale))
    return None


def _encode_group(group: Struct, types: dict[int, tuple[int, Any]]) -> bytes:
    """A row group repeats each column's physical type, and Arrow checks that they agree."""
    _, columns = _get(group, _COLUMNS)
    for number, physical in types.items():
        _get(columns[number], _COLUMN_METADATA)[_TYPE] = physical
    return encode(STRUCT, group)


def _get(struct: Struct, number: int, default: Any = None) -> Any:
    return struct[number][1] if number in struct else default


class RawColumns:
    """Converts the tables of one file.

    An INT96 column spans more years than a timestamp in nanoseconds, and is finer than one in
    microseconds. So `scan` first sees all its values, and it gets one type that holds them all.
    """

    def __init__(self, schema: pa.Schema, raw_types: Sequence[RawType | None]) -> None:
        self._raw_types = raw_types
        self._leaves: dict[str, range] = {}
        """For each column that needs converting, the numbers of its leaf columns."""
        self._out_of_range: set[int] = set()
        """The INT96 leaves with a value outside the range of nanoseconds."""
        self._has_nanos: set[int] = set()
        """The INT96 leaves with a fraction of a microsecond."""
        start = 0
        for column in schema:
            numbers = range(start, start := start + count_leaves([column]))
            if any(raw_types[numbers.start : numbers.stop]):
                self._leaves[column.name] = numbers
        self._int96 = {n for n, raw in enumerate(raw_types) if raw == RawType("INT96")}
        self.int96_columns = [n for n, leaves in self._leaves.items() if self._int96 & set(leaves)]

    def scan(self, tables: Iterable[pa.Table]) -> None:
        """`tables` hold all the rows of `int96_columns`."""
        for table in tables:
            self._map_columns(table, self.int96_columns, self._note_range)

    def convert(self, table: pa.Table) -> pa.Table:
        return self._map_columns(table, self._leaves, self._converted)

    def _map_columns(self, table: pa.Table, names: Collection[str], change: _Change) -> pa.Table:
        """Calls `change` with the number and the values of each leaf of the named columns."""
        numbers = (number for name in names for number in self._leaves[name])
        for name in names:
            try:
                values = map_leaves(as_array(table[name]), lambda leaf: change(next(numbers), leaf))
            except ValueError:
                reason = "holds an INT96, ENUM or DECIMAL value that is out of range or not valid"
                raise InvalidRecordError(reason, field=name) from None
            table = table.set_column(table.column_names.index(name), name, values)
        return table

    def _note_range(self, number: int, values: pa.Array) -> pa.Array:
        if number in self._int96:
            micros, nanos = _split_int96(values)
            ends = pc.min_max(micros).as_py().values()
            if any((end or 0) not in _NANOSECOND_RANGE for end in ends):
                self._out_of_range.add(number)
            if pc.max(nanos).as_py():
                self._has_nanos.add(number)
        return values

    def _converted(self, number: int, values: pa.Array) -> pa.Array:
        match self._raw_types[number]:
            case RawType("INT96"):
                return self._timestamps(number, *_split_int96(values))
            case RawType("ENUM"):
                return values.cast(pa.string())
            case RawType("INTERVAL"):
                return each_as_text(values, interval_text)
            case RawType("DECIMAL", scale):
                return MIXED.wrap_array(each_as_text(values, partial(decimal_text, scale=scale)))
        return values

    def _timestamps(self, number: int, micros: pa.Array, nanos: pa.Array) -> pa.Array:
        if number not in self._out_of_range:
            return pc.add(pc.multiply(micros, 1000), nanos).view(pa.timestamp("ns"))
        times = micros.view(pa.timestamp("us"))
        if number not in self._has_nanos:
            return times
        texts = text_of(times)
        if any(unwritable_rows(texts)):
            raise ValueError
        return join_texts(texts, pc.ascii_lpad(nanos.cast(pa.string()), 3, "0"))


def _split_int96(values: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The microseconds since 1970, and the 0 to 999 nanoseconds beyond them.

    A value is the nanoseconds within a day, which some writers make negative, and a Julian day.
    """
    in_day = pc.binary_slice(values, 0, 8).view(pa.int64())
    days = pc.binary_slice(values, 8, 12).view(pa.int32()).cast(pa.int64())
    whole_micros = pc.round_to_multiple(in_day, 1000, round_mode="down")
    midnight = pc.multiply_checked(pc.subtract(days, _JULIAN_DAY_OF_1970), _MICROS_PER_DAY)
    micros = pc.add_checked(midnight, pc.divide(whole_micros, 1000))
    return micros, pc.subtract(in_day, whole_micros)
