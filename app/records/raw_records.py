"""Records that are just bytes: lines of text, or one whole body."""

from collections.abc import Iterator, Sequence

import msgspec

from ..errors import MalformedError, UnfitError
from .base import RAW_FIELD, Records, Values
from .json_records import LineRecords, missing_field
from .lines import Lines
from .rejects import Rejects


class TextRecords(LineRecords):
    """Each line is the record `{field: line}`. Only a view that needs text requires UTF-8."""

    def __init__(self, blocks: list[Lines], field: str = RAW_FIELD) -> None:
        super().__init__(blocks)
        self._field = field

    def json_lines(self, rejects: Rejects) -> list[Lines]:
        return [self._as_json(block, rejects) for block in self.blocks]

    def field_values(self, name: str, rejects: Rejects) -> Iterator[Values]:
        if name == self._field:
            yield from self.originals(rejects)
            return
        for number in self.numbers:
            rejects.add(missing_field(name, number))

    def originals(self, rejects: Rejects) -> Iterator[Values]:
        for block in self.blocks:
            yield block.values(), block.numbers

    def _as_json(self, block: Lines, rejects: Rejects) -> Lines:
        try:
            lines = block.data.decode().split("\n")[:-1]
        except UnicodeDecodeError:
            return self._as_json(block.convert(self._require_utf8, rejects), rejects)
        opening = b"{%b:" % msgspec.json.encode(self._field)
        strings = msgspec.json.Encoder().encode_lines(lines)
        data = (opening + strings.replace(b"\n", b"}\n" + opening))[: -len(opening)]
        return Lines(data, block.numbers)

    def _require_utf8(self, line: bytes) -> bytes:
        try:
            line.decode()
        except UnicodeDecodeError as error:
            raise not_utf8(error) from None
        return line


class BytesRecord(Records):
    """One record that has no fields, only its bytes."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    @property
    def numbers(self) -> Sequence[int]:
        return (1,)

    @property
    def size(self) -> int:
        return len(self._data)

    def json_lines(self, rejects: Rejects) -> list[Lines]:
        raise _needs_bytes_format()

    def field_values(self, name: str, rejects: Rejects) -> Iterator[Values]:
        raise _needs_bytes_format()

    def originals(self, rejects: Rejects) -> Iterator[Values]:
        yield [self._data], self.numbers


def not_utf8(error: UnicodeDecodeError) -> MalformedError:
    return MalformedError(
        f"is not valid UTF-8 at its byte {error.start + 1}; send UTF-8, or name the charset"
    )


def _needs_bytes_format() -> UnfitError:
    return UnfitError(
        "an application/octet-stream body can only go to a destination with format bytes; "
        "if it holds JSON, text or CSV, say so in Content-Type",
        record=1,
    )
