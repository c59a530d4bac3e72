"""JSON records that fit the declared columns: shaped as a table, and as sent in any other view."""

from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import TypeVar

import msgspec
import pyarrow as pa

from ..records.arrow.records import ArrowRecords, concat_records
from ..records.base import Records, Values
from ..records.json.records import JsonRecords, LineRecords
from ..records.lines import Lines
from ..records.rejects import Rejects
from ..records.rows import Rows

T = TypeVar("T")

_read_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class ValidatedJson(LineRecords):
    def __init__(
        self,
        source: Records,
        lines: list[Lines],
        shaped: list[ArrowRecords],
        declared: Sequence[str],
        *,
        drops: bool,
    ) -> None:
        """`shaped` has the declared columns of the good records, then any appended ones as text."""
        count = sum(len(block.numbers) for block in shaped)
        if count < sum(block.count for block in lines):
            good = _Numbers([block.numbers for block in shaped])
            lines = [Lines.of(*good.among(block.values(), block.numbers)) for block in lines]
        super().__init__([block for block in lines if block.count])
        self._source = source
        self._shaped = shaped
        self._declared = declared
        self._names = frozenset(declared)
        self._drops = drops

    def json_lines(self, rejects: Rejects) -> list[Lines]:
        if not self._drops:
            return self.blocks
        return [block.convert(self._only_declared, rejects) for block in self.blocks]

    def field_values(self, name: str, rejects: Rejects) -> Iterator[Values]:
        return JsonRecords(self.blocks).field_values(name, rejects)

    def originals(self, rejects: Rejects) -> Iterator[Values]:
        good = _Numbers([block.numbers for block in self.blocks])
        for values, numbers in self._source.originals(rejects):
            yield good.among(values, numbers)

    def text_rows(self, rejects: Rejects, as_json: Collection[str] = ()) -> Iterator[Rows]:
        if as_json:  # the text of an appended column no longer says which values were strings
            yield from JsonRecords(self.json_lines(rejects)).text_rows(rejects, as_json)
            return
        for block in self._shaped:
            yield from block.text_rows(rejects)

    def typed_rows(self, rejects: Rejects) -> Rows:
        if not self._shaped:
            return Rows(pa.table({}), ())
        parts = [ArrowRecords(b.table.select(self._declared), b.numbers) for b in self._shaped]
        declared = concat_records(parts)
        names = {name for block in self._shaped for name in block.table.column_names}
        if not (appended := names.difference(self._declared)):
            return declared.typed_rows(rejects)
        inferred = JsonRecords(self.blocks).typed_rows(rejects)
        if inferred.count < len(declared.numbers):
            kept, _ = _Numbers([inferred.numbers]).among(range(len(self.numbers)), self.numbers)
            declared = declared.take(pa.array(kept, pa.uint32()))
        if not self._declared:
            names_kept = [name for name in inferred.table.column_names if name in appended]
            return replace(inferred, table=inferred.table.select(names_kept))
        table = declared.table
        for field in inferred.table.schema:
            if field.name in appended:
                table = table.append_column(field, inferred.table[field.name])
        return Rows(table, inferred.numbers)

    def _only_declared(self, line: bytes) -> bytes:
        members = _read_members(line)
        kept = {name: value for name, value in members.items() if name in self._names}
        return line if len(kept) == len(members) else msgspec.json.encode(kept)


class _Numbers:
    """A set of record numbers, at a byte for each."""

    def __init__(self, runs: Sequence[Sequence[int]]) -> None:
        runs = [run for run in runs if run]
        self._held = bytearray(runs[-1][-1] + 1 if runs else 0)
        for run in runs:
            for number in run:
                self._held[number] = 1

    def among(self, values: Sequence[T], numbers: Sequence[int]) -> tuple[list[T], Sequence[int]]:
        """The values whose numbers are in the set, and those numbers."""
        good = [number < len(self._held) and self._held[number] for number in numbers]
        return list(compress(values, good)), array("I", compress(numbers, good))
