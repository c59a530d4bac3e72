"""Records held as the JSON text that was sent."""

from collections.abc import Container, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, Self

import msgspec
import pyarrow as pa

from ...errors import InvalidRecordError
from ..arrow.kernels import concat_numbers
from ..base import BLOCK_BYTES, Lines, Records, Rejects, Rows, Values, missing_field
from .split_fields import CellLimit, expect_parsing, split_records, unescaped, unquoted
from .to_table import read_reference, read_with_arrow

_LARGE_BYTES = 4 * BLOCK_BYTES
_read_string = msgspec.json.Decoder(str).decode


class LineRecords(Records):
    """Records held in blocks of lines."""

    def __init__(self, blocks: list[Lines]) -> None:
        self.blocks = blocks

    @property
    def numbers(self) -> Sequence[int]:  # type: ignore[override]
        return self.blocks[0].numbers if len(self.blocks) == 1 else self._joined_numbers

    @cached_property
    def _joined_numbers(self) -> Sequence[int]:
        return concat_numbers([block.numbers for block in self.blocks])

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    def extend(self, later: Self) -> None:
        """Appends records that follow these in their batch. Call it before any other method."""
        self.blocks += later.blocks


class JsonRecords(LineRecords):
    """Valid JSON objects, one a line, with sftpost's reserved keys removed."""

    def __init__(self, blocks: list[Lines], sent: list[bytes] | None = None) -> None:
        """`sent` has each block's records as they arrived, separated by NUL bytes."""
        super().__init__(blocks)
        self._sent = sent

    def extend(self, later: Self) -> None:
        super().extend(later)
        if self._sent and later._sent:
            self._sent += later._sent

    def json_lines(self, rejects: Rejects) -> list[Lines]:
        return self.blocks

    def field_values(self, name: str, rejects: Rejects) -> Iterator[Values]:
        for block in self.blocks:
            yield _string_values(block, name) or _values_of_any_type(block, name, rejects)

    def text_rows(self, rejects: Rejects, as_json: Container[str] = ()) -> Iterator[Rows]:
        for cells, block in split_records(self.blocks, rejects, CellLimit(self.size)):
            columns = cells.columns(unquoted(cells.texts))
            if as_json:
                columns |= {n: c for n, c in cells.columns(cells.texts).items() if n in as_json}
            yield Rows(pa.Table.from_arrays(list(columns.values()), list(columns)), block.numbers)

    def typed_rows(self, rejects: Rejects) -> Rows:
        """Tries Arrow's fast parser, and falls back to the reader that defines the types."""
        return read_with_arrow(self.blocks, self.numbers) or read_reference(self.blocks, rejects)

    def originals(self, rejects: Rejects) -> Iterator[Values]:
        if not self._sent:
            return super().originals(rejects)
        blocks = zip(self._sent, self.blocks, strict=True)
        return ((sent.split(b"\0"), block.numbers) for sent, block in blocks)


@cache
def _field_decoder(name: str, dtype: type) -> msgspec.json.Decoder[Any]:
    record = msgspec.defstruct("Record", [("value", dtype)], rename={"value": name}, gc=False)
    return msgspec.json.Decoder(record)


def _string_values(block: Lines, name: str) -> Values | None:
    """The fast way. None if the block is large, or some record has no string in that field."""
    if block.size > _LARGE_BYTES:
        expect_parsing(block.data)
        return None
    try:
        records = _field_decoder(name, str).decode_lines(block.data)
    except msgspec.DecodeError:
        return None
    return [record.value.encode() for record in records], block.numbers


def _values_of_any_type(block: Lines, name: str, rejects: Rejects) -> Values:
    decoder = _field_decoder(name, msgspec.Raw)
    values, numbers = [], []
    for number, line in zip(block.numbers, block.split(), strict=True):
        try:
            text = memoryview(decoder.decode(line).value)
            values.append(_string_bytes(text) if text[0] == ord('"') else bytes(text))
            numbers.append(number)
        except msgspec.ValidationError:
            rejects.add(missing_field(name, number))
        except msgspec.DecodeError:
            reason = "holds half of a surrogate pair"
            rejects.add(InvalidRecordError(reason, record=number, field=name))
    return values, numbers


def _string_bytes(string: memoryview) -> bytes:
    return bytes(unescaped(string)) if len(string) > _LARGE_BYTES else _read_string(string).encode()
