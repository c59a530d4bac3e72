"""Converts the Parquet columns that Arrow reads as bytes: INT96, ENUM, INTERVAL and DECIMAL."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidRecordError
from ...records.arrow.kernels import as_array, join_texts
from ...records.arrow.to_text import MIXED, each_as_text, text_of, unwritable_rows
from ...records.arrow.types import map_leaves
from ...records.limits import count_leaves
from ..exact_text import decimal_text, interval_text
from .footer import RawType

_JULIAN_DAY_OF_1970 = 2_440_588
_MICROS_PER_DAY = 86_400 * 10**6
_NANOSECOND_RANGE = range(-(2**63 // 1000), 2**63 // 1000)
"""The microseconds since 1970 that also fit an int64 as nanoseconds: the years 1677 to 2262."""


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
        self.int96_columns = [
            name for name, numbers in self._leaves.items() if any(map(self._is_int96, numbers))
        ]

    def scan(self, tables: Iterable[pa.Table]) -> None:
        """`tables` hold all the rows of `int96_columns`."""
        for table in tables:
            self._map_columns(table, self.int96_columns, self._note_range)

    def convert(self, table: pa.Table) -> pa.Table:
        return self._map_columns(table, self._leaves, self._converted)

    def _map_columns(
        self, table: pa.Table, names: Iterable[str], change: Callable[[int, pa.Array], pa.Array]
    ) -> pa.Table:
        for name in names:
            try:
                values = _map_numbered(as_array(table[name]), self._leaves[name], change)
            except ValueError:
                reason = "holds an INT96, ENUM or DECIMAL value that is out of range or not valid"
                raise InvalidRecordError(reason, field=name) from None
            table = table.set_column(table.column_names.index(name), name, values)
        return table

    def _is_int96(self, number: int) -> bool:
        return self._raw_types[number] == RawType("INT96")

    def _note_range(self, number: int, values: pa.Array) -> pa.Array:
        if self._is_int96(number):
            micros, nanos = _split_int96(values)
            if any(
                (end.as_py() or 0) not in _NANOSECOND_RANGE for end in pc.min_max(micros).values()
            ):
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


def _map_numbered(
    column: pa.Array, numbers: range, change: Callable[[int, pa.Array], pa.Array]
) -> pa.Array:
    remaining = iter(numbers)
    return map_leaves(column, lambda leaf: change(next(remaining), leaf))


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
