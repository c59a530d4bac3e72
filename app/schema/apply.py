"""Applies `columns`, `extraFields` and `columnNames` to records."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from ..config.columns import Column, ColumnRules, sql_name_error
from ..errors import ClientError
from ..records.arrow.kernels import as_array, literal, map_selected, true_indexes
from ..records.arrow.records import ArrowRecords, RowErrors, concat_records
from ..records.arrow.to_text import is_text
from ..records.base import Records, Rejects
from ..records.json.records import JsonRecords
from ..records.json.split_fields import unquoted
from ..records.limits import check_cells, check_columns
from . import times, types
from .output import cell_texts
from .types import ColumnType, ConversionError
from .validated_json import ValidatedJson

_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d*)?")
_ROUNDED = (
    "is in scientific notation, in which a spreadsheet drops digits; "
    "export the column as text, or with all its digits"
)
_NULL = pa.scalar(None, pa.string())


def apply_schema(records: Records, rules: ColumnRules, rejects: Rejects) -> Records:
    """Checks every record against `rules`, and adds each one that fails to `rejects`.

    The result suits any format: its tables have the declared columns, and JSON records keep their
    bytes in the JSON views. If `rules` declare nothing, the records are returned unchanged.
    """
    if rules.columns is None and rules.column_names == "any":
        return records
    if isinstance(records, ArrowRecords) and records.validated_for is rules:
        return records
    applier = _SchemaApplier(rules, rejects, records.size)
    if isinstance(records, ArrowRecords):
        converted = [applier.apply(block) for block in records.blocks()]
        return concat_records(converted) if converted else records

    columns = rules.columns or []
    lines = records.json_lines(rejects)
    as_json = {column.name for column in columns if column.type == "json" or column.is_exact}
    texts = JsonRecords(lines).text_rows(rejects, as_json)
    converted = [applier.apply(ArrowRecords(t.table, t.numbers), from_json=True) for t in texts]
    drop_extras = rules.extra_fields == "drop" and bool(applier.extra_names)
    return ValidatedJson(records, lines, converted, [c.name for c in columns], drop_extras)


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
    assert isinstance(converted, ArrowRecords)
    result: dict[str, Records] = {}
    start = 0
    for key, part in tables.items():
        rows = converted.slice(start, len(part.numbers))
        result[key] = replace(rows, numbers=part.numbers, validated_for=rules)
        start += len(part.numbers)
    return result


class _SchemaApplier:
    """Converts the blocks of one batch, and enforces the limits that span them."""

    def __init__(self, rules: ColumnRules, rejects: Rejects, size: int) -> None:
        """`size` is that of the whole batch, which bounds the cells that may be built."""
        self._rules = rules
        self._rejects = rejects
        self._size = size
        self._declared = {column.name: column for column in rules.columns or ()}
        self._required = {name for name, column in self._declared.items() if column.required}
        self._by_lowercase = {name.lower(): name for name in self._declared}
        self._appends = rules.columns is None or rules.extra_fields == "append"
        self._cells = 0
        self.extra_names: set[str] = set()

    def apply(self, block: ArrowRecords, *, from_json: bool = False) -> ArrowRecords:
        """`from_json`: the block is from `text_rows`, with json and exact columns as JSON."""
        extras = [name for name in block.table.column_names if name not in self._declared]
        self.extra_names.update(extras)
        check_columns(len(self._declared) + (len(self.extra_names) if self._appends else 0))
        self._cells += len(block.numbers) * len(self._declared)
        check_cells(self._cells, self._size)

        errors = RowErrors(block.numbers)
        kept = [name for name in extras if self._keeps_extra(block, name, errors)]
        columns, texts = {}, {name: block.texts[name] for name in kept if name in block.texts}
        for name, column in self._declared.items():
            columns[name], canonical = _convert_column(block, column, errors, from_json)
            if (zone := self._rules.cell_zone) and column.type not in ("string", "json"):
                canonical = cell_texts(column, columns[name], zone, canonical)
            if canonical is not None and column.type != "string":
                texts[name] = pa.chunked_array([canonical])
        columns.update({name: block.table[name] for name in kept})
        fields = [pa.field(n, c.type, n not in self._required) for n, c in columns.items()]
        table = pa.Table.from_arrays(list(columns.values()), schema=pa.schema(fields))
        return replace(block, table=table, texts=texts).take(errors.report(self._rejects))

    def _keeps_extra(self, block: ArrowRecords, name: str, errors: RowErrors) -> bool:
        """Whether to write an undeclared column. If it is refused, so are rows that use it."""
        if self._appends:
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
        if similar := self._by_lowercase.get(name.strip().lower()):
            return f"is not a declared column; did you mean {similar!r}?"
        return "is not a declared column; add it to columns, or set extraFields to append"


def _convert_column(
    block: ArrowRecords, column: Column, errors: RowErrors, from_json: bool
) -> tuple[pa.Array, pa.Array | None]:
    """A declared column's values, and their text if they were parsed."""
    target = column_type(column)
    if block.table.schema.get_field_index(column.name) < 0:
        texts = pa.nulls(len(block.numbers), pa.string())
        _check_required(column, texts, errors)
        return target.values(texts), texts
    original = as_array(block.table[column.name])
    if original.type == target.dtype and column.type not in ("string", "json"):
        _check_required(column, original, errors)
        _check_length(column, original, errors)
        return original, as_array(block.texts[column.name]) if column.name in block.texts else None

    is_csv = block.untyped and original.type == pa.string()
    as_json = column.type == "json" and not is_csv and not from_json
    texts = raw_texts = block.text(column.name, errors, as_json=as_json)
    if is_csv:
        texts = _from_csv(column, texts)
    elif column.type == "int64" and (from_json or pa.types.is_decimal(original.type)):
        texts = unquoted(types.without_zero_fraction(texts))
    elif column.is_exact and from_json:
        texts = unquoted(texts)
    elif pa.types.is_temporal(original.type):
        column = column.model_copy(update={"pattern": None})  # its text is ISO 8601 already
    _check_required(column, texts, errors)
    values, canonical = parse_column(column, texts, errors)
    _check_length(column, values, errors)
    if column.is_exact and is_text(original.type) and not canonical.equals(texts):
        # A JSON number is exact as it stands; only text may have come from a spreadsheet.
        was_string = pc.starts_with(raw_texts, '"') if from_json else True
        from_text = pc.and_(canonical.is_valid(), was_string)
        for index in types.possibly_rounded(pc.if_else(from_text, texts, None)):
            errors.add(index, column.name, _ROUNDED)
    return values, canonical


@lru_cache(maxsize=4096)
def column_type(column: Column) -> ColumnType:
    if column.digits:
        return types.decimal(*column.digits)
    if column.type == "date":
        return times.date(column.pattern)
    if column.type == "timestamp":
        return times.timestamp(column.pattern, column.timezone)
    return types.SIMPLE_TYPES[column.type]


def _from_csv(column: Column, texts: pa.Array) -> pa.Array:
    """Replaces a decimal comma, and makes empty cells null: quoted CSV has no other null."""
    if column.type == "string" and not column.required:
        return texts
    if (empty := pc.equal(texts, literal(""))).true_count:
        texts = pc.if_else(empty, _NULL, texts)
    if column.decimal_mark == ",":  # a point would be a thousands separator, and must not parse
        texts = pc.replace_substring(pc.replace_substring(texts, ".", " _"), ",", ".")
    return texts


def _check_required(column: Column, values: pa.Array, errors: RowErrors) -> None:
    if column.required and values.null_count:
        for index in true_indexes(values.is_null()):
            errors.add(index, column.name, "is required, but is missing or empty")


def _check_length(column: Column, values: pa.Array, errors: RowErrors) -> None:
    if column.max_length is None:
        return
    if column.type == "bytes":
        unit, lengths = "bytes", pc.binary_length(values)
    else:
        unit, lengths = "characters", pc.utf8_length(values.cast(pa.string()))
    for index in true_indexes(pc.greater(lengths, pa.scalar(column.max_length, pa.int32()))):
        reason = f"has {lengths[index]} {unit}; the column's maxLength is {column.max_length}"
        errors.add(index, column.name, reason)


def parse_column(column: Column, texts: pa.Array, errors: RowErrors) -> tuple[pa.Array, pa.Array]:
    """Returns the values and their canonical text. Both are null in rows that have an error."""
    target = column_type(column)
    if column.type == "string":
        return texts, texts
    if target.canonical:
        with suppress(pa.ArrowInvalid):  # canonical but impossible, such as 30 February
            canonical = _normalise_rest(column, *_normalise_common(column, texts), errors)
            return target.values(canonical), canonical
    canonical = _normalise_rest(column, texts, texts.is_valid(), errors)
    return target.values(canonical), canonical


def _normalise_common(column: Column, texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Normalises the common spellings with Arrow. Also returns a mask of the texts that remain."""
    target = column_type(column)
    regex = f"^(?:{target.canonical})$"
    if column.pattern:  # even text that looks canonical may then mean another day
        pending = texts.is_valid()
    else:
        pending = pc.invert(pc.match_substring_regex(texts, regex))
    if not target.normalise_array or not pending.true_count:
        return texts, pending
    normalised = target.normalise_array(texts)
    done = pc.and_(pending, pc.match_substring_regex(normalised, regex)).fill_null(False)
    return pc.if_else(done, normalised, texts), pc.and_not(pending, done)


def _normalise_rest(column: Column, texts: pa.Array, mask: pa.Array, errors: RowErrors) -> pa.Array:
    """Normalises the texts under `mask` in Python, and records an error for each that fails."""
    target = column_type(column)
    reasons: dict[str, str] = {}

    def normalise(text: str) -> str | None:
        try:
            return target.normalise(text)
        except ConversionError as error:
            reasons[text] = f"{error}; expected {target.expected}"
        except ValueError:  # its message may hold the value
            reasons[text] = f"expected {target.expected}{_comma_hint(column, text)}"
        return None

    canonical = map_selected(texts, mask, normalise)
    if reasons:
        bad = pc.and_(texts.is_valid(), canonical.is_null())
        for index, text in zip(true_indexes(bad), texts.filter(bad).to_pylist(), strict=True):
            errors.add(index, column.name, reasons[text])
    return canonical


def _comma_hint(column: Column, text: str) -> str:
    if column.type not in ("int64", "float64") and not column.digits:
        return ""
    if column.decimal_mark == ",":
        return ", with no thousands separator (in CSV, its decimalMark is a comma)"
    hint = ', with no thousands separator (for a decimal comma in CSV, set decimalMark: ",")'
    if _THOUSANDS.fullmatch(text.strip()):  # a decimal comma would turn 1,250 into 1.25
        return ", with no thousands separator"
    return hint if "," in text else ""
