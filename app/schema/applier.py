"""Gives one block of records the declared columns, and finds the rows that do not fit."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import Column, ColumnRules
from ..config.sql_names import sql_name_error
from ..records.arrow.kernels import as_array, true_indexes
from ..records.arrow.records import ArrowRecords, RowErrors
from ..records.arrow.to_text import is_text
from ..records.json.split_fields import unquoted
from ..records.rejects import Rejects
from ..records.rows import check_cells, check_columns
from . import numbers, parse


class SchemaApplier:
    """Takes the blocks of one batch in turn."""

    def __init__(self, rules: ColumnRules, rejects: Rejects, size: int) -> None:
        """`size` is that of the whole batch, which bounds the cells that may be built."""
        self._rules = rules
        self._rejects = rejects
        self._size = size
        self._declared = {column.name: column for column in rules.columns or ()}
        self._required = {name for name, column in self._declared.items() if column.required}
        self._spellings = {name.lower(): name for name in self._declared}
        self._appends = rules.columns is None or rules.extra_fields == "append"
        self._cells = 0
        self.extras: dict[str, None] = {}
        """The undeclared names that were seen, in order."""

    def shape(self, block: ArrowRecords, *, from_json: bool = False) -> ArrowRecords:
        """`from_json` says that the block is JSON's text, with `json` and exact numbers as JSON."""
        extras = [name for name in block.table.column_names if name not in self._declared]
        self.extras.update(dict.fromkeys(extras))
        check_columns(len(self._declared) + (len(self.extras) if self._appends else 0))
        self._cells += len(block.numbers) * len(self._declared)
        check_cells(self._cells, self._size)

        found = RowErrors(block.numbers)
        kept = [name for name in extras if self._keeps(block, name, found)]
        columns, texts = {}, {name: block.texts[name] for name in kept if name in block.texts}
        for name, column in self._declared.items():
            columns[name], plain = _column(block, column, found, from_json)
            if plain is not None and column.type != "string":
                texts[name] = pa.chunked_array([plain])
        columns.update({name: block.table[name] for name in kept})
        fields = [pa.field(n, c.type, n not in self._required) for n, c in columns.items()]
        table = pa.Table.from_arrays(list(columns.values()), schema=pa.schema(fields))
        shaped = replace(block, table=table, texts=texts)
        return shaped.take(found.report(self._rejects))

    def _keeps(self, block: ArrowRecords, name: str, found: RowErrors) -> bool:
        """Whether an undeclared column is written. If it is refused, so is each value in it."""
        if self._appends:
            reason = self._name_fault(name)
        elif self._rules.extra_fields == "refuse":
            reason = self._undeclared(name)
        else:
            return False
        if reason:
            for index in true_indexes(as_array(block.table[name]).is_valid()):
                found.add(index, name, reason)
        return not reason

    def _name_fault(self, name: str) -> str | None:
        if self._rules.column_names != "sql":
            return None
        fault = sql_name_error(name)
        if not fault and (other := self._spellings.setdefault(name.lower(), name)) != name:
            fault = f"differs from {other!r} only in letter case"
        return fault and f"this name {fault}, and columnNames is sql"

    def _undeclared(self, name: str) -> str:
        if meant := self._spellings.get(name.strip().lower()):
            return f"is not a declared column; did you mean {meant!r}?"
        return "is not a declared column; add it to columns, or set extraFields to append"


def _column(
    block: ArrowRecords, column: Column, found: RowErrors, from_json: bool
) -> tuple[pa.Array, pa.Array | None]:
    """A declared column's values, and their text if they were parsed."""
    kind = parse.column_type(column)
    if block.table.schema.get_field_index(column.name) < 0:
        texts = pa.nulls(len(block.numbers), pa.string())
        parse.check_required(column, texts, found)
        return kind.values(texts), texts
    given = as_array(block.table[column.name])
    if given.type == kind.type and column.type not in ("string", "json"):
        parse.check_required(column, given, found)
        parse.check_length(column, given, found)
        return given, as_array(block.texts[column.name]) if column.name in block.texts else None

    is_cell = block.untyped and given.type == pa.string()
    as_json = column.type == "json" and not is_cell and not from_json
    texts = as_sent = block.text(column.name, found, as_json=as_json)
    if is_cell:
        texts = parse.from_csv(column, texts)
    elif column.type == "int64" and (from_json or pa.types.is_decimal(given.type)):
        texts = unquoted(numbers.unambiguous(texts))
    elif column.is_exact and from_json:
        texts = unquoted(texts)
    elif pa.types.is_temporal(given.type):
        column = column.model_copy(update={"pattern": None})
    parse.check_required(column, texts, found)
    values, plain = parse.parse(column, texts, found)
    parse.check_length(column, values, found)
    if column.is_exact and is_text(given.type) and not plain.equals(texts):
        # A JSON number is exact as it stands; only text may have come from a spreadsheet.
        typed = pc.and_(plain.is_valid(), pc.starts_with(as_sent, '"') if from_json else True)
        parse.check_rounding(column, pc.if_else(typed, texts, None), found)
    return values, plain
