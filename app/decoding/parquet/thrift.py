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
    """Damage raises EOFError, LookupError, RecursionError or ValueError."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._values = 0

    def field_headers(self) -> Iterator[tuple[int, int]]:
        """The number and type of each field of a struct. The caller reads its value."""
        number = 0
        while header := self._stream.read(1)[0]:
            step, kind = divmod(header, 16)
            number = number + step if step else self._value(I32)
            yield number, kind

    def field(self, kind: int) -> tuple[int, Any]:
        return kind, b"" if kind in _BOOLEANS else self._value(kind)

    def structs(self) -> Iterator[Struct]:
        """A list of structs, of which the caller keeps only one at a time."""
        before = self._values
        for _ in range(self._list_header()[1]):
            yield self._value(STRUCT)
            self._values = before + 1

    def _value(self, kind: int) -> Any:
        self._values += 1
        if self._values > _MAX_VALUES:
            raise TooLargeError("the Parquet file's footer is too large; write fewer columns")
        if kind == STRUCT:
            return {number: self.field(inner) for number, inner in self.field_headers()}
        if kind == LIST:
            item, count = self._list_header()
            return item, [self._value(item) for _ in range(count)]
        if kind in _INTEGERS:
            zigzag = self._varint()
            return (zigzag >> 1) ^ -(zigzag & 1)
        size = self._varint() if kind == _BINARY else _FIXED_SIZES[kind]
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


def encode(kind: int, value: Any) -> bytes:
    """Uses the long forms of field and list headers. A struct may be given already encoded."""
    if kind == STRUCT and isinstance(value, dict):
        fields = (bytes([f[0]]) + encode(I32, number) + encode(*f) for number, f in value.items())
        return b"".join(fields) + b"\0"
    if kind == LIST:
        item, items = value
        header = bytes([0xF0 | item]) + varint(len(items))
        return header + b"".join(encode(item, each) for each in items)
    if kind in _INTEGERS:
        return varint(2 * value if value >= 0 else -2 * value - 1)
    return (varint(len(value)) if kind == _BINARY else b"") + bytes(value)
