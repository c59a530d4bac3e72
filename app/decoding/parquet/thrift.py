"""Thrift's compact protocol, in which a Parquet footer is written. It needs no schema."""

from collections.abc import Iterator
from typing import IO, Any

from ...errors import TooLargeError
from ...records.avro import varint

I32, LIST, STRUCT = 5, 9, 12
_BOOLEANS, _INTEGERS, _BINARY = (1, 2), (4, 5, 6), 8
_FIXED_SIZES = {1: 1, 2: 1, 3: 1, 7: 8}
_MAX_VALUES = 400_000
"""Bounds what a footer takes in memory. A schema and a row group of 2,000 columns need less."""

Struct = dict[int, tuple[int, Any]]
"""Each field's type and value, by its number. A list's value is its items' type and the items."""


class ThriftReader:
    """Reads values. Damage raises EOFError, LookupError, RecursionError or ValueError."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._values = 0

    def field_headers(self) -> Iterator[tuple[int, int]]:
        """The number and type of each field of a struct. The caller reads its value."""
        number = 0
        while header := self._stream.read(1)[0]:
            step, field_type = divmod(header, 16)
            number = number + step if step else self._value(I32)
            yield number, field_type

    def field(self, field_type: int) -> tuple[int, Any]:
        return field_type, b"" if field_type in _BOOLEANS else self._value(field_type)

    def structs(self) -> Iterator[Struct]:
        """A list of structs, of which the caller keeps only one at a time."""
        before = self._values
        for _ in range(self._list_header()[1]):
            yield self._value(STRUCT)
            self._values = before + 1

    def _value(self, field_type: int) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES:
            raise TooLargeError("the Parquet file's footer is too large; write fewer columns")
        if field_type == STRUCT:
            return {number: self.field(inner) for number, inner in self.field_headers()}
        if field_type == LIST:
            item, count = self._list_header()
            return item, [self._value(item) for _ in range(count)]
        if field_type in _INTEGERS:
            zigzag = self._varint()
            return (zigzag >> 1) ^ -(zigzag & 1)
        size = self._varint() if field_type == _BINARY else _FIXED_SIZES[field_type]
        if len(data := self._stream.read(min(size, 2**32))) < size:
            raise EOFError
        return data

    def _list_header(self) -> tuple[int, int]:
        count, item = divmod(self._stream.read(1)[0], 16)
        return item, count if count < 15 else self._varint()

    def _varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self._stream.read(1)[0]
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise ValueError


def encode(field_type: int, value: Any) -> bytes:
    """Uses the long forms of field and list headers. A struct may be given already encoded."""
    if field_type == STRUCT and isinstance(value, dict):
        fields = (bytes([f[0]]) + encode(I32, number) + encode(*f) for number, f in value.items())
        return b"".join(fields) + b"\0"
    if field_type == LIST:
        item, items = value
        header = bytes([0xF0 | item]) + varint(len(items))
        return header + b"".join(encode(item, each) for each in items)
    if field_type in _INTEGERS:
        return varint(2 * value if value >= 0 else -2 * value - 1)
    return (varint(len(value)) if field_type == _BINARY else b"") + bytes(value)
