"""JSON records after `apply_schema`."""

from array import array
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import TypeVar

import msgspec
import pyarrow as pa

from ..records.arrow.records import ArrowRecords, concat_records
from ..records.base import Lines, Records, Rejects, Rows, Values
from ..records.json.records import JsonRecords, LineRecords
from ..records.limits import expect_memory

T = TypeVar("T")

_read_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass(eq=False)
class ValidatedJson(LineRecords):
    """Gives the declared columns in its table views, and the JSON as sent in the others."""

    source: Records
    blocks: list[Lines]
    converted: list[ArrowRecords]  # the valid records' declared columns, then appended ones as text
    declared: Sequence[str]
    rewrite: Callable[[Lines, Rejects], Lines] | None  # drops or renames fields
    renames: bool = False

    def __post_init__(self) -> None:
        """Leaves out the lines of the records that were rejected."""
        blocks, numbers = self.blocks, [block.numbers for block in self.converted]
        if sum(map(len, numbers)) < sum(block.count for block in blocks):
            valid = _NumberSet(numbers)
            blocks = [Lines.of(*valid.filter(block.values(), block.numbers)) for block in blocks]
        self.blocks = [block for block in blocks if block.count]

    def json_lines(self, rejects: Rejects) -> list[Lines]:
        if not self.rewrite:
            return self.blocks
        blocks, size = [], 0
        for block in self.blocks:
            blocks.append(self.rewrite(block, rejects))
            expect_memory(kept=(size := size + blocks[-1].size))
        return blocks

    def field_values(self, name: str, rejects: Rejects) -> Iterator[Values]:
        blocks = self.json_lines(rejects) if self.renames else self.blocks
        return JsonRecords(blocks).field_values(name, rejects)

    def originals(self, rejects: Rejects) -> Iterator[Values]:
        valid = _NumberSet([block.numbers for block in self.blocks])
        for values, numbers in self.source.originals(rejects):
            yield valid.filter(values, numbers)

    def text_rows(self, rejects: Rejects, as_json: Container[str] = ()) -> Iterator[Rows]:
        if as_json:  # the text of an appended column no longer says which values were strings
            yield from JsonRecords(self.json_lines(rejects)).text_rows(rejects, as_json)
            return
        for block in self.converted:
            yield from block.text_rows(rejects)

    def typed_rows(self, rejects: Rejects) -> Rows:
        if not self.converted:
            return Rows(pa.table({}), ())
        parts = [ArrowRecords(b.table.select(self.declared), b.numbers) for b in self.converted]
        declared = concat_records(parts)
        names = {name for block in self.converted for name in block.table.column_names}
        if not (appended := names.difference(self.declared)):
            return declared.typed_rows(rejects)
        inferred = JsonRecords(self.json_lines(rejects)).typed_rows(rejects)
        if inferred.count < len(declared.numbers):
            kept, _ = _NumberSet([inferred.numbers]).filter(range(len(self.numbers)), self.numbers)
            declared = declared.take(pa.array(kept, pa.uint32()))
        if not self.declared:
            names_kept = [name for name in inferred.table.column_names if name in appended]
            return replace(inferred, table=inferred.table.select(names_kept))
        table = declared.table
        for field in inferred.table.schema:
            if field.name in appended:
                table = table.append_column(field, inferred.table[field.name])
        return Rows(table, inferred.numbers)


def only_fields(names: frozenset[str], block: Lines, rejects: Rejects) -> Lines:
    return block.convert(partial(_only_members, names), rejects)


def _only_members(names: frozenset[str], line: bytes) -> bytes:
    members = _read_members(line)
    kept = {name: value for name, value in members.items() if name in names}
    return line if len(kept) == len(members) else msgspec.json.encode(kept)


class _NumberSet:
    """A set of record numbers that takes one byte for each."""

    def __init__(self, parts: Sequence[Sequence[int]]) -> None:
        parts = [part for part in parts if part]
        self._present = bytearray(parts[-1][-1] + 1 if parts else 0)
        for part in parts:
            for number in part:
                self._present[number] = 1

    def filter(self, values: Sequence[T], numbers: Sequence[int]) -> tuple[list[T], Sequence[int]]:
        """The values whose numbers are in the set, and those numbers."""
        valid = [number < len(self._present) and self._present[number] for number in numbers]
        return list(compress(values, valid)), array("I", compress(numbers, valid))
