"""Records in, records that fit the declared columns out."""

from dataclasses import replace

from ..config.columns import ColumnRules
from ..errors import ClientError
from ..records.arrow.records import ArrowRecords, concat_records
from ..records.base import Records
from ..records.json.records import JsonRecords
from ..records.rejects import Rejects
from .applier import SchemaApplier
from .validated_json import ValidatedJson


def apply_schema(records: Records, rules: ColumnRules, rejects: Rejects) -> Records:
    """Checks every record now, and hands those that do not fit to `rejects`, once each.

    The result serves any format: its tables have the declared layout, and JSON that is asked for
    as JSON keeps its bytes. With nothing declared, the records are returned as they are.
    """
    if rules.columns is None and rules.column_names == "any":
        return records
    if isinstance(records, ArrowRecords) and records.fits is rules:
        return records
    shaper = SchemaApplier(rules, rejects, records.size)
    if isinstance(records, ArrowRecords):
        shaped = [shaper.shape(block) for block in records.blocks()]
        return concat_records(shaped) if shaped else records

    columns = rules.columns or []
    lines = records.json_lines(rejects)
    as_json = {column.name for column in columns if column.type == "json" or column.is_exact}
    texts = JsonRecords(lines).text_rows(rejects, as_json)
    shaped = [shaper.shape(ArrowRecords(t.table, t.numbers), from_json=True) for t in texts]
    drops = rules.extra_fields == "drop" and bool(shaper.extras)
    return ValidatedJson(records, lines, shaped, [column.name for column in columns], drops=drops)


def apply_schema_to_groups(groups: dict[str, Records], rules: ColumnRules) -> dict[str, Records]:
    """Shapes a table that was split by prefix in one go, as each go has a cost for each column.

    If any record does not fit, the groups are returned as they are, and `conform` reports it.
    """
    tables = {key: part for key, part in groups.items() if isinstance(part, ArrowRecords)}
    if not rules.columns or len(groups) < 2 or len(tables) < len(groups):
        return groups
    first, *others = parts = list(tables.values())
    if any(part.table.schema != first.table.schema for part in others):
        return groups
    count = sum(len(part.numbers) for part in parts)
    whole = replace(concat_records(parts), row_numbers=range(1, count + 1))
    try:
        shaped = apply_schema(whole, rules, Rejects())
    except ClientError:
        return groups
    assert isinstance(shaped, ArrowRecords)
    done: dict[str, Records] = {}
    start = 0
    for key, part in tables.items():
        own = shaped.slice(start, len(part.numbers))
        done[key] = replace(own, row_numbers=part.numbers, fits=rules)
        start += len(part.numbers)
    return done
