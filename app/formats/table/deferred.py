"""Small JSON batches wait as text, and become a table together.

Building a table costs about as much for one record as for a hundred. A batch may only wait if
nothing in it can be refused later, so it must fit the mould of batches that came before it.
"""

from contextlib import suppress

from ...config.output import OutputSettings
from ...records.arrow.type_info import type_info
from ...records.base import Records
from ...records.json.records import JsonRecords
from ...records.json.to_table_arrow import count_objects
from ...records.json.to_table_reference import may_underflow
from ...records.lines import Lines
from ...records.rejects import Rejects
from . import schema_check
from .base import TableFormat
from .chunks import MIXED_FRACTION, DeferredChunk, Prepare, TableChunk, json_converter
from .schema import FileSchema

_SMALL_BYTES = 2**15
_REMEMBERED = 8
_MAX_LEAVES = 400
"""A mould for more takes too long to make."""
_MAX_BRACKETS = 500
"""However these nest, no thread's stack is too short for them."""
_CELLS_PER_BYTE = 4
_HELD_PER_VALUE, _HELD_PER_CELL, _MOST_PER_VALUE = 4, 9, 64


class _Shape:
    """Columns that batches have had."""

    def __init__(
        self, layout: FileSchema, form: schema_check.SchemaCheck, room: int, prepare: Prepare
    ) -> None:
        self.layout = layout.holding(0, 0, 0)
        self._mould = form
        self._room = room
        self._tables = json_converter(prepare)
        found = type_info(layout.kind)
        self._fields = sum(found.value_counts.values())
        self._lists_objects = bool(found.listed_objects)

    def piece(self, lines: Lines) -> DeferredChunk | None:
        if not self._mould.takes(lines.data) or (self.layout.doubles and may_underflow(lines.data)):
            return None
        objects = count_objects(lines.data, in_lists=self._lists_objects)
        cells = objects * self._fields
        values = cells + lines.data.count(b",")
        largest = 2 * lines.size + _MOST_PER_VALUE * values
        if (
            largest > self._room
            or cells > _CELLS_PER_BYTE * lines.size
            or objects + lines.data.count(b"[") - lines.count > _MAX_BRACKETS
        ):
            return None
        layout = self.layout.holding(objects, largest, objects - lines.count)
        size = max(lines.size + _HELD_PER_VALUE * values, _HELD_PER_CELL * cells)
        return DeferredChunk(lines, layout, size, self._tables, self._room // MIXED_FRACTION)


class DeferredConverter:
    """Stands before `prepare`, and learns from what that gives. Safe in several threads."""

    def __init__(self, settings: OutputSettings, table: TableFormat, prepare: Prepare) -> None:
        self._settings = settings
        self._format = table
        self._prepare = prepare
        # Under sql's rules, two names that are each allowed may be refused together.
        self._applies = bool(settings.columns) or settings.column_names == "any"
        self._shapes: list[_Shape] = []

    def prepare(self, records: Records, rejects: Rejects) -> list[TableChunk] | list[DeferredChunk]:
        if not (self._applies and isinstance(records, JsonRecords)) or records.size > _SMALL_BYTES:
            return self._prepare(records, rejects)
        data = b"".join(block.data for block in records.json_lines(rejects))
        lines = Lines(data, records.numbers)
        for shape in self._shapes:
            if piece := shape.piece(lines):
                return [piece]
        pieces = self._prepare(records, rejects)
        for made in pieces:
            self._learn(made.layout)
        return pieces

    def _learn(self, layout: FileSchema) -> None:
        others = self._shapes
        for shape in others:
            common = len(shape.layout.leaves & layout.leaves)
            both = shape.layout.joined(layout)
            if both and 2 * common > len(both.leaves):
                if (both.kind, both.integers) == (shape.layout.kind, shape.layout.integers):
                    return
                layout, others = both, [other for other in others if other is not shape]
                break
        # A shape with `userId` and `userid` would put a batch of each into one table.
        if 0 < len(layout.leaves) <= _MAX_LEAVES and not layout.names.clashes:
            with suppress(ValueError):
                room = self._format.room_for_row(layout)
                shape = _Shape(layout, self._mould_for(layout), room, self._prepare)
                self._shapes = [shape, *others][:_REMEMBERED]

    def _mould_for(self, layout: FileSchema) -> schema_check.SchemaCheck:
        if columns := self._settings.columns:
            if layout.kind.num_fields > len(columns):
                raise ValueError("some columns were appended")
            return schema_check.declared(columns)
        if self._settings.format == "csv":
            return schema_check.untyped(layout.kind.names)
        return schema_check.inferred(layout)
