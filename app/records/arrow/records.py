"""Records held as an Arrow table: decoded from Arrow or CSV, or converted to declared columns."""

from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InvalidRecordError
from ..base import BLOCK_BYTES, Lines, Records, Rejects, Rows, Values, missing_field
from ..limits import expect_memory, fits_a_file, record_too_large
from . import to_text
from .kernels import as_array, bytes_of, concat_numbers, join_texts, take_numbers
from .types import cached_by_type

_BLOCK_ROWS = 2**16
_TEXT_COPIES = 3  # of a large record, while it is turned into text


class RowErrors:
    """Collects the first error of each row of a block, to report them in row order."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self._numbers = numbers
        self._first_errors: dict[int, tuple[str, str]] = {}

    def add(self, index: int, name: str, reason: str) -> None:
        self._first_errors.setdefault(index, (name, reason))

    def report(self, rejects: Rejects) -> pa.Array | None:
        """Adds the errors to `rejects`. Returns the valid rows' indexes, or None if all are."""
        if not self._first_errors:
            return None
        for index in sorted(self._first_errors):
            name, reason = self._first_errors[index]
            rejects.add(InvalidRecordError(reason, record=self._numbers[index], field=name))
        valid = [index for index in range(len(self._numbers)) if index not in self._first_errors]
        return pa.array(valid, pa.uint32())


@dataclass(frozen=True, eq=False)
class ArrowRecords(Records):
    """A record for each row. Column names are unique, and none is one of sftpost's own keys."""

    table: pa.Table
    numbers: Sequence[int]
    untyped: bool = False  # whether these are CSV cells: text that stands for a value of any type
    sent: pa.ChunkedArray | None = None  # each row's bytes as they arrived, if a format needs them
    texts: Mapping[str, pa.ChunkedArray] = field(default_factory=dict)
    """For columns that were parsed from text, that text, so that `1.10` stays `1.10`."""
    validated_for: object = None  # the `ColumnRules` that have already been applied, if any

    @cached_property
    def size(self) -> int:
        parts = [self.table, *self.texts.values(), *([] if self.sent is None else [self.sent])]
        return sum(part.nbytes for part in parts)

    @cached_property
    def _name_bytes(self) -> int:
        """The bytes that field names would take if the records were written as JSON."""
        per_row = sum(len(name) + to_text.NAME_OVERHEAD for name in self.table.column_names)
        return len(self.numbers) * per_row + self._nested_name_bytes

    @cached_property
    def _nested_name_bytes(self) -> int:
        chunks = (chunk for name in self._nested_columns for chunk in self.table[name].chunks)
        return sum(map(to_text.name_bytes, chunks))

    @property
    def _nested_columns(self) -> list[str]:
        return _nested_names(pa.struct(self.table.schema))

    def take(self, indexes: pa.Array | None) -> Self:
        """The rows at `indexes`; all of them for None."""
        if indexes is None:
            return self
        table = self.table.take(indexes) if self.table.num_columns else self.table
        numbers = take_numbers(self.numbers, indexes)
        sent = None if self.sent is None else self.sent.take(indexes)
        texts = {name: column.take(indexes) for name, column in self.texts.items()}
        return replace(self, table=table, numbers=numbers, sent=sent, texts=texts)

    def slice(self, start: int, count: int) -> Self:
        table, numbers = self.table.slice(start, count), self.numbers[start : start + count]
        sent = None if self.sent is None else self.sent.slice(start, count)
        texts = {name: column.slice(start, count) for name, column in self.texts.items()}
        return replace(self, table=table, numbers=numbers, sent=sent, texts=texts)

    def blocks(self) -> Iterator[Self]:
        """Slices of at most about 2 MiB as JSON, or of one row. Wide tables get larger ones."""
        count = len(self.numbers)
        json_size = self.size + self._name_bytes
        limit = max(2 * BLOCK_BYTES, 2**12 * self.table.num_columns)
        if count <= 1 or (json_size <= limit and count <= _BLOCK_ROWS):
            if count:
                yield self
            return
        step = max(1, min(_BLOCK_ROWS, count * limit * 3 // (4 * max(json_size, 1))))
        for start in range(0, count, step):
            yield from self.slice(start, step).blocks()

    def typed_rows(self, rejects: Rejects) -> Rows:
        return Rows(self.table, self.numbers)

    def text_rows(self, rejects: Rejects, as_json: Container[str] = ()) -> Iterator[Rows]:
        if not as_json and _all_text(pa.struct(self.table.schema)):
            yield from (block.typed_rows(rejects) for block in self.blocks())
            return
        size = 0
        for block in self._blocks_that_fit(self._nested_columns, rejects):
            errors = RowErrors(block.numbers)
            names = block.table.column_names
            columns = [block.text(name, errors, as_json=name in as_json) for name in names]
            texts = ArrowRecords(pa.Table.from_arrays(columns, names), block.numbers)
            expect_memory(kept=(size := size + texts.size))
            yield texts.take(errors.report(rejects)).typed_rows(rejects)

    def json_lines(self, rejects: Rejects) -> list[Lines]:
        names = self._name_bytes - self._nested_name_bytes
        expect_memory(kept=names)
        lines, size, remaining = [], 0, len(self.numbers)
        for block in self._blocks_that_fit(self.table.column_names, rejects):
            lines.append(block._as_lines(rejects))
            size, remaining = size + lines[-1].size, remaining - len(block.numbers)
            expect_memory(kept=size + names * remaining // len(self.numbers))
        return lines

    def field_values(self, name: str, rejects: Rejects) -> Iterator[Values]:
        if name not in self.table.column_names:
            for number in self.numbers:
                rejects.add(missing_field(name, number))
            return
        for block in self._blocks_that_fit({name}.intersection(self._nested_columns), rejects):
            errors = RowErrors(block.numbers)
            values = as_array(block.table[name])
            if not to_text.is_bytes(values.type):
                values = block.text(name, errors)
            values = values.cast(pa.binary()).fill_null(b"" if self.untyped else b"null")
            if (valid := errors.report(rejects)) is None:
                yield values.to_pylist(), block.numbers
            else:
                yield values.take(valid).to_pylist(), take_numbers(block.numbers, valid)

    def originals(self, rejects: Rejects) -> Iterator[Values]:
        if self.sent is None:
            yield from super().originals(rejects)
            return
        for block in self.blocks():
            assert block.sent is not None
            yield block.sent.to_pylist(), block.numbers

    def text(self, name: str, errors: RowErrors, *, as_json: bool = False) -> pa.Array:
        """One column of a block as exact text."""
        values = as_array(self.table[name])
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if as_json:
            texts = pc.if_else(values.is_valid(), join_texts(*self._json_parts(name)), None)
        else:
            texts = as_array(self.texts[name]) if name in self.texts else to_text.text_of(values)
        if not to_text.is_text(values.type):
            for index, reason in to_text.unwritable_rows(texts):
                errors.add(index, name, reason)
        return texts

    def _blocks_that_fit(self, as_json: Collection[str], rejects: Rejects) -> Iterator[Self]:
        """Like `blocks`, but rejects a record whose `as_json` columns cannot fit in a file."""
        for block in self.blocks():
            if len(block.numbers) == 1 and block.size + block._name_bytes > 2 * BLOCK_BYTES:
                chunks = [chunk for name in as_json for chunk in block.table[name].chunks]
                growth = sum(to_text.name_bytes(c) + to_text.escape_bytes(c) for c in chunks)
                if not fits_a_file(growth):
                    rejects.add(record_too_large(growth, block.numbers[0]))
                    continue
                expect_memory(working=_TEXT_COPIES * (block.size + growth))
            yield block

    def _json_parts(self, name: str) -> list[pa.Array | str]:
        texts = as_array(self.texts[name]) if name in self.texts else None
        return to_text.json_parts(as_array(self.table[name]), texts)

    def _as_lines(self, rejects: Rejects) -> Lines:
        names = self.table.column_names
        if not names or not self.numbers:
            return Lines(b"{}\n" * len(self.numbers), self.numbers)
        members = ((name, self._json_parts(name)) for name in names)
        data = bytes_of(to_text.json_objects(members, "}\n"))
        if not to_text.has_error_marker(data):
            return Lines(data, self.numbers)
        errors = RowErrors(self.numbers)
        for name in names:
            self.text(name, errors, as_json=True)
        return self.take(errors.report(rejects))._as_lines(rejects)


def concat_records(parts: Sequence[ArrowRecords]) -> ArrowRecords:
    """Concatenates one or more parts with the same columns, without copying their values."""
    first = parts[0]
    if len(parts) == 1:
        return first
    table = pa.concat_tables([part.table for part in parts])
    numbers = concat_numbers([part.numbers for part in parts])
    sent = _concat_chunked([part.sent for part in parts if part.sent is not None])
    texts = {name: _concat_chunked([part.texts[name] for part in parts]) for name in first.texts}
    return replace(first, table=table, numbers=numbers, sent=sent, texts=texts)


def _concat_chunked(columns: Sequence[pa.ChunkedArray]) -> pa.ChunkedArray | None:
    chunks = [chunk for column in columns for chunk in column.chunks]
    return pa.chunked_array(chunks, columns[0].type) if columns else None


@cached_by_type
def _nested_names(fields: pa.StructType) -> list[str]:
    return [field.name for field in fields if field.type.num_fields]


@cached_by_type
def _all_text(fields: pa.StructType) -> bool:
    return all(field.type == pa.string() and field.nullable for field in fields)
