"""Applies `columns`, `extraFields` and `columnNames` to records."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import pyarrow as pa

from ..config.columns import Column, ColumnRules, input_fields, sql_name_error
from ..errors import ClientError
from ..records.arrow.kernels import as_array, int64, true_indexes
from ..records.arrow.records import ArrowRecords, RowErrors, concat_records
from ..records.arrow.to_text import unwritable_rows
from ..records.base import Records, Rejects
from ..records.json.records import JsonRecords
from ..records.json.split_fields import unquoted
from ..records.limits import check_cells, check_columns, expect_memory
from .convert import constant, convert_column
from .fields import InputFields
from .output import cell_texts
from .validated_json import ValidatedJson, only_fields

_OR_DROP = "leave it out, or set extraFields to drop"


def apply_schema(records: Records, rules: ColumnRules, rejects: Rejects) -> Records:
    """Checks every record against `rules`, and adds each one that fails to `rejects`.

    The result suits any format: its tables have the declared columns, and JSON records keep their
    values' bytes in the JSON views. If `rules` declare nothing, the records are returned unchanged.
    """
    if rules.columns is None and rules.column_names == "any":
        return records
    if isinstance(records, ArrowRecords) and records.validated_for is rules:
        return records
    fields = InputFields(rules)
    applier = _SchemaApplier(rules, fields, rejects, records.size)
    if isinstance(records, ArrowRecords) and (table := fields.of_table(records)):
        converted = [applier.apply(block) for block in table.blocks()]
        return concat_records(converted) if converted else records

    columns = rules.columns or []
    lines, names = records.json_lines(rejects), [column.name for column in columns]
    as_json = {c.field for c in columns if c.field and (c.type == "json" or c.is_exact)}
    if rules.renames:
        blocks = (_unquote_fields(block, as_json) for block in fields.of_json(lines, rejects))
        converted = [applier.apply(block, as_json) for block in blocks]
        constants = {c.name: constant(c).json for c in columns if c.value is not None}
        renamed = partial(fields.renamed, constants)
        return ValidatedJson(records, lines, converted, names, renamed, renames=True)
    texts = JsonRecords(lines).text_rows(rejects, as_json)
    converted = [applier.apply(ArrowRecords(t.table, t.numbers), as_json) for t in texts]
    drops = rules.extra_fields == "drop" and bool(applier.extra_names)
    rewrite = partial(only_fields, frozenset(names)) if drops else None
    return ValidatedJson(records, lines, converted, names, rewrite)


def _unquote_fields(block: ArrowRecords, as_json: Collection[str]) -> ArrowRecords:
    fields = zip(block.table.column_names, map(as_array, block.table.columns), strict=True)
    table = pa.table({name: t if name in as_json else unquoted(t) for name, t in fields})
    return replace(block, table=table)


def apply_schema_to_groups(groups: dict[str, Records], rules: ColumnRules) -> dict[str, Records]:
    """Converts all prefixes of an Arrow batch in one call, to share the cost for each column.

    If any record fails, returns `groups` unchanged, so that `apply_schema` reports the error later.
    """
    tables = {key: part for key, part in groups.items() if isinstance(part, ArrowRecords)}
    if not rules.columns or len(groups) < 2 or len(tables) < len(groups):
        return groups
    first, *others = parts = list(tables.values())
    if any(part.table.schema != first.table.schema for part in others):
        return groups
    count = sum(len(part.numbers) for part in parts)
    combined = replace(concat_records(parts), numbers=range(1, count + 1))
    try:
        converted = apply_schema(combined, rules, Rejects())
    except ClientError:
        return groups
    if not isinstance(converted, ArrowRecords):  # `from` goes through a map or a union
        return groups
    result: dict[str, Records] = {}
    start = 0
    for key, part in tables.items():
        rows = converted.slice(start, len(part.numbers))
        result[key] = replace(rows, numbers=part.numbers, validated_for=rules)
        start += len(part.numbers)
    return result


class _SchemaApplier:
    """Converts the blocks of one batch, and enforces the limits that span them."""

    def __init__(
        self, rules: ColumnRules, fields: InputFields, rejects: Rejects, size: int
    ) -> None:
        """`size` is that of the whole batch, which bounds the cells that may be built."""
        self._rules = rules
        self._fields = fields
        self._rejects = rejects
        self._size = size
        self._declared = {column.name: column for column in rules.columns or ()}
        self._required = {name for name, column in self._declared.items() if column.required}
        self._by_lowercase = {name.lower(): name for name in self._declared}
        self._read_by_lowercase = {name.lower(): name for name in input_fields(rules.columns)}
        self._appends = rules.columns is None or rules.extra_fields == "append"
        self._constant_bytes = sum(len(c.value or "") for c in self._declared.values())
        self._rows = 0
        self.extra_names: set[str] = set()

    def apply(self, block: ArrowRecords, as_json: Collection[str] = ()) -> ArrowRecords:
        """`as_json` names the fields whose text is JSON, so that a string still has its quotes."""
        extras = [name for name in block.table.column_names if name not in self._fields.read]
        self.extra_names.update(extras)
        check_columns(len(self._declared) + (len(self.extra_names) if self._appends else 0))
        self._rows += len(block.numbers)
        check_cells(self._rows * len(self._declared), self._size)
        expect_memory(kept=self._rows * self._constant_bytes)

        errors = RowErrors(block.numbers)
        kept = [name for name in extras if self._keeps_extra(block, name, errors)]
        columns, texts = {}, {name: block.texts[name] for name in kept if name in block.texts}
        for name, column in self._declared.items():
            columns[name], canonical = self._convert(block, column, errors, as_json)
            if canonical is not None and column.type != "string":
                texts[name] = pa.chunked_array([canonical])
        columns.update({name: block.table[name] for name in kept})
        fields = [pa.field(n, c.type, n not in self._required) for n, c in columns.items()]
        table = pa.Table.from_arrays(list(columns.values()), schema=pa.schema(fields))
        return replace(block, table=table, texts=texts).take(errors.report(self._rejects))

    def _convert(
        self, block: ArrowRecords, column: Column, errors: RowErrors, as_json: Collection[str]
    ) -> tuple[pa.Array, pa.Array | None]:
        """A column's values, and their text if they were parsed or are written as cells."""
        if (field := column.field) is None:
            fixed, firsts = constant(column), pa.repeat(int64(0), len(block.numbers))
            values, texts = fixed.value.take(firsts), fixed.text.take(firsts)
        else:
            values, texts = convert_column(block, column, field, errors, field in as_json)
        if (zone := self._rules.cell_zone) and column.type not in ("string", "json"):
            texts = cell_texts(column, values, zone, texts)
            if column.type in ("date", "timestamp"):
                for index, reason in unwritable_rows(texts):
                    errors.add(index, field or column.name, reason)
        return values, texts

    def _keeps_extra(self, block: ArrowRecords, name: str, errors: RowErrors) -> bool:
        """Whether to write an undeclared column. If it is refused, so are rows that use it."""
        if name in self._declared and self._rules.extra_fields != "drop":
            has = "a constant value" if self._declared[name].field is None else "another from"
            reason: str | None = f"is not read, as the column of that name has {has}; {_OR_DROP}"
        elif self._appends:
            reason = self._sql_name_error(name)
        elif self._rules.extra_fields == "refuse":
            reason = self._undeclared_error(name)
        else:
            return False
        if reason:
            for index in true_indexes(as_array(block.table[name]).is_valid()):
                errors.add(index, name, reason)
        return not reason

    def _sql_name_error(self, name: str) -> str | None:
        if self._rules.column_names != "sql":
            return None
        problem = sql_name_error(name)
        if not problem and (other := self._by_lowercase.setdefault(name.lower(), name)) != name:
            problem = f"differs from {other!r} only in letter case"
        return problem and f"this name {problem}, and columnNames is sql"

    def _undeclared_error(self, name: str) -> str:
        if name in self._fields.parents:
            return "is not an object, but a column's from names a field inside it"
        if similar := self._read_by_lowercase.get(name.strip().lower()):
            return f"is not a declared column; did you mean {similar!r}?"
        return "is not a declared column; add it to columns, or set extraFields to append"
