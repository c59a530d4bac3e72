"""Records that are just bytes: lines of text, or one whole body."""

from collections.abc import Container, Iterator
from typing import NoReturn

import msgspec
import pyarrow as pa

from ..errors import InvalidRecordError, MalformedError
from .arrow.kernels import as_array, concat_numbers, is_utf8, split_lines
from .arrow.records import ArrowRecords
from .base import BLOCK_BYTES, RAW_FIELD, Lines, Records, Rejects, Rows, Values, missing_field
from .json.records import JsonRecords, LineRecords
from .limits import expect_memory

_COPIES = 3  # of a block, while it is turned into JSON
_OFFSET_BYTES = 4  # for each value of an Arrow string array


class TextRecords(LineRecords):
    """Each line is the record `{field: line}`. Only a view that needs text requires UTF-8."""

    def __init__(self, blocks: list[Lines], field: str = RAW_FIELD) -> None:
        super().__init__(blocks)
        self.field = field

    def json_lines(self, rejects: Rejects) -> list[Lines]:
        overhead = len(self.field) + len('{"":""}')
        remaining = self.size + overhead * len(self.numbers)
        lines, size = [], 0
        for block in self.blocks:
            expect_memory(kept=size + remaining, working=_COPIES * block.size)
            lines += (converted := self._as_json(block, rejects))
            size += sum(part.size for part in converted)
            remaining -= block.size + overhead * block.count
        return lines

    def field_values(self, name: str, rejects: Rejects) -> Iterator[Values]:
        if name == self.field:
            yield from self.originals(rejects)
            return
        for number in self.numbers:
            rejects.add(missing_field(name, number))

    def text_rows(self, rejects: Rejects, as_json: Container[str] = ()) -> Iterator[Rows]:
        if self.field in as_json:
            yield from JsonRecords(self.json_lines(rejects)).text_rows(rejects, as_json)
            return
        expect_memory(working=self.size + _OFFSET_BYTES * len(self.numbers))
        for block in self.blocks:
            valid = self._valid_utf8(block, rejects)
            yield Rows(pa.table({self.field: split_lines(valid.data)}), valid.numbers)

    def typed_rows(self, rejects: Rejects) -> Rows:
        parts = list(self.text_rows(rejects))
        column = pa.chunked_array([as_array(rows.table[0]) for rows in parts], pa.string())
        numbers = concat_numbers([rows.numbers for rows in parts])
        return Rows(pa.table({self.field: column}), numbers, inferred=True)

    def originals(self, rejects: Rejects) -> Iterator[Values]:
        return ((block.values(), block.numbers) for block in self.blocks)

    def _as_json(self, block: Lines, rejects: Rejects) -> list[Lines]:
        block = self._valid_utf8(block, rejects)
        if block.size > 4 * BLOCK_BYTES:  # as a `str`, a long line takes up to four times its size
            table = pa.table({self.field: split_lines(block.data)})
            return ArrowRecords(table, block.numbers).json_lines(rejects)
        lines = block.data.decode().split("\n")[:-1]
        opening = b"{%b:" % msgspec.json.encode(self.field)
        strings = msgspec.json.Encoder().encode_lines(lines)
        data = (opening + strings.replace(b"\n", b"}\n" + opening))[: -len(opening)]
        return [Lines(data, block.numbers)]

    def _valid_utf8(self, block: Lines, rejects: Rejects) -> Lines:
        return block if is_utf8(block.data) else block.convert(_require_utf8, rejects)


def _require_utf8(line: bytes) -> bytes:
    try:
        line.decode()
    except UnicodeDecodeError as error:
        raise not_utf8(error) from None
    return line


class BytesRecord(Records):
    """One record that has no fields, only its bytes."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.numbers = (1,)

    @property
    def size(self) -> int:
        return len(self._data)

    def _refuse(self, *_args: object, **_options: object) -> NoReturn:
        raise InvalidRecordError(
            "an application/octet-stream body can only go to a destination with format bytes; "
            "if it holds JSON, text or CSV, say so in Content-Type",
            record=1,
        )

    json_lines = field_values = text_rows = typed_rows = _refuse

    def originals(self, rejects: Rejects) -> Iterator[Values]:
        yield [self._data], self.numbers


def not_utf8(error: UnicodeDecodeError) -> MalformedError:
    reason = f"is not valid UTF-8 at its byte {error.start + 1}; send UTF-8, or name the charset"
    return MalformedError(reason)
