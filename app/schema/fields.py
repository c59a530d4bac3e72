"""Finds the fields that columns read with `from`.

Each object on the way to such a field is replaced by its members, named with dots. After that, a
nested field is read, or is extra, as any other field is.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import ColumnRules, input_fields
from ..records.arrow.kernels import as_array, bytes_of, join_texts, literal, true_indexes
from ..records.arrow.records import ArrowRecords, RowErrors
from ..records.arrow.to_text import json_objects
from ..records.base import Lines, Rejects
from ..records.json.split_fields import CellLimit, as_lines, split_records

_TWICE = "is given twice, as a nested field and as a key with a dot; send only one"


class InputFields:
    """The fields that one set of columns reads."""

    def __init__(self, rules: ColumnRules) -> None:
        self._rules = rules
        self._columns = rules.columns or []
        self.read = set(input_fields(self._columns))
        paths = [column.from_ for column in self._columns if column.from_]
        self.parents = {path[:at] for path in paths for at, char in enumerate(path) if char == "."}

    def of_table(self, records: ArrowRecords) -> ArrowRecords | None:
        """None if the records must be read as JSON, as when a map or a union is on the way."""
        if not self.parents:
            return records
        fields, table = {}, records.table
        pending = [(name, table[name], False) for name in table.column_names]
        for name, values, is_inside_read in pending:
            dtype, is_parent = values.type, name in self.parents
            if is_parent and pa.types.is_struct(dtype):
                members = zip(dtype.names, values.flatten(), strict=True)
                inside = is_inside_read or name in self.read
                pending += [(f"{name}.{key}", member, inside) for key, member in members]
            elif is_parent and (dtype.num_fields or isinstance(dtype, pa.BaseExtensionType)):
                return None
            is_replaced = is_parent and (pa.types.is_struct(dtype) or pa.types.is_null(dtype))
            if name in self.read or not (is_inside_read or is_replaced):
                if name in fields:
                    return None
                fields[name] = values
        return replace(records, table=pa.table(fields))

    def of_json(self, blocks: list[Lines], rejects: Rejects) -> Iterator[ArrowRecords]:
        """Each block's fields, with every value as the JSON that was sent."""
        limit = CellLimit(sum(block.size for block in blocks))
        for cells, block in split_records(blocks, rejects, limit):
            errors = RowErrors(block.numbers)
            fields: dict[str, pa.Array] = {}
            pending = [(name, texts, False) for name, texts in cells.columns(cells.texts).items()]
            for name, texts, is_inside_read in pending:
                rest = texts
                if name in self.parents:
                    is_object = pc.starts_with(texts, "{")
                    members = _members(name, pc.if_else(is_object, texts, None), errors, limit)
                    inside = is_inside_read or name in self.read
                    pending += [(f"{name}.{key}", each, inside) for key, each in members.items()]
                    rest = pc.if_else(is_object, None, texts)
                if name in self.read:
                    self._add(fields, name, texts, errors)
                elif not is_inside_read and (rest is texts or rest.null_count < len(rest)):
                    self._add(fields, name, rest, errors)
            yield ArrowRecords(pa.table(fields), block.numbers).take(errors.report(rejects))

    def _add(
        self, fields: dict[str, pa.Array], name: str, texts: pa.Array, errors: RowErrors
    ) -> None:
        """If a record has both `"a.b"` and `b` inside `a`, the latter is an extra field."""
        if (first := fields.setdefault(name, texts)) is texts:
            return
        fields[name] = pc.coalesce(first, texts)
        if self._rules.extra_fields != "drop":
            for index in true_indexes(pc.and_(first.is_valid(), texts.is_valid())):
                errors.add(index, name, _TWICE)

    def renamed(self, constants: Mapping[str, str], block: Lines, rejects: Rejects) -> Lines:
        """Valid records as JSON with the columns' names, and with each constant's JSON."""
        (records,) = self.of_json([block], rejects)
        names = records.table.column_names
        fields = dict(zip(names, map(as_array, records.table.columns), strict=True))
        nulls = pa.nulls(len(records.numbers), pa.string())
        members = [
            (c.name, [fields.get(c.field or "", nulls).fill_null(literal("null"))])
            if c.field
            else (c.name, [nulls.fill_null(literal(constants[c.name]))])
            for c in self._columns
        ]
        parts = [json_objects(members, end="")]
        for name in names if self._rules.extra_fields == "append" else ():
            if name not in self.read:
                member = join_texts(f",{msgspec.json.encode(name).decode()}:", fields[name])
                parts.append(member.fill_null(literal("")))
        return Lines(bytes_of(join_texts(*parts, "}\n")), records.numbers)


def _members(
    name: str, objects: pa.Array, errors: RowErrors, limit: CellLimit
) -> dict[str, pa.Array]:
    """The JSON of each member of some objects. One that repeats a key is an error, and has none."""
    lines, refused = Lines(as_lines(objects, null="{}"), range(len(objects))), Rejects(len(objects))
    ((cells, kept),) = split_records([lines], refused, limit)
    members = cells.columns(cells.texts)
    if not refused.errors:
        return members
    for error in refused.errors:
        errors.add(
            error.record or 0, f"{name}.{error.field}" if error.field else name, error.reason
        )
    places = pc.index_in(pa.arange(0, len(objects)), pa.array(kept.numbers, pa.int64()))
    return {key: texts.take(places) for key, texts in members.items()}
