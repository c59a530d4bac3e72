"""Records held as the JSON text that was sent."""

from collections.abc import Collection, Iterator, Sequence
from functools import cache, cached_property
from typing import Any

import msgspec

from ...errors import InvalidRecordError
from ..arrow.kernels import concat_numbers
from ..base import Records, Values
from ..lines import BLOCK_BYTES, Lines
from ..rejects import Rejects
from ..rows import Rows
from .split_fields import expect_parsing, text_rows, unescaped
from .to_table_arrow import read_with_arrow
from .to_table_reference import read_reference

_LONG_BYTES = 4 * BLOCK_BYTES
_string = msgspec.json.Decoder(str)


class LineRecords(Records):
    """Records held in blocks of lines."""

    def __init__(self, blocks: list[Lines]) -> None:
        self.blocks = blocks

    @cached_property
    def numbers(self) -> Sequence[int]:
        if len(self.blocks) == 1:
            return self.blocks[0].numbers
        return concat_numbers([block.numbers for block in self.blocks])

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)


class JsonRecords(LineRecords):
    """Checked JSON objects, one a line, without sftpost's own keys."""

    def __init__(self, blocks: list[Lines], sent: list[bytes] | None = None) -> None:
        """`sent` holds, for each block, its records as they were sent, with NUL between them."""
        super().__init__(blocks)
        self._sent = sent

    def json_lines(self, rejects: Rejects) -> list[Lines]:
        return self.blocks

    def field_values(self, name: str, rejects: Rejects) -> Iterator[Values]:
        for block in self.blocks:
            if block.size > _LONG_BYTES:
                expect_parsing(block.data)
                yield _mixed_values(block, name, rejects)
                continue
            try:
                strings = _field_decoder(name, str).decode_lines(block.data)
            except msgspec.DecodeError:
                yield _mixed_values(block, name, rejects)
            else:
                yield [record.value.encode() for record in strings], block.numbers

    def text_rows(self, rejects: Rejects, as_json: Collection[str] = ()) -> Iterator[Rows]:
        return text_rows(self.blocks, rejects, as_json)

    def typed_rows(self, rejects: Rejects) -> Rows:
        return read_with_arrow(self.blocks, self.numbers) or read_reference(self.blocks, rejects)

    def originals(self, rejects: Rejects) -> Iterator[Values]:
        if not self._sent:
            yield from super().originals(rejects)
            return
        for sent, block in zip(self._sent, self.blocks, strict=True):
            yield sent.split(b"\0"), block.numbers


@cache
def _field_decoder(name: str, kind: type) -> msgspec.json.Decoder[Any]:
    record = msgspec.defstruct("Record", [("value", kind)], rename={"value": name}, gc=False)
    return msgspec.json.Decoder(record)


def _mixed_values(block: Lines, name: str, rejects: Rejects) -> Values:
    decoder = _field_decoder(name, msgspec.Raw)
    values, numbers = [], []
    for number, line in zip(block.numbers, block.split(), strict=True):
        try:
            text = memoryview(decoder.decode(line).value)
            values.append(_own_text(text) if text[0] == ord('"') else bytes(text))
            numbers.append(number)
        except msgspec.ValidationError:
            rejects.add(missing_field(name, number))
        except msgspec.DecodeError:
            rejects.add(
                InvalidRecordError("holds half of a surrogate pair", record=number, field=name)
            )
    return values, numbers


def _own_text(string: memoryview) -> bytes:
    return (
        bytes(unescaped(string)) if len(string) > _LONG_BYTES else _string.decode(string).encode()
    )


def missing_field(name: str, number: int) -> InvalidRecordError:
    reason = "is missing; the destination writes this field of each record"
    return InvalidRecordError(reason, record=number, field=name)
