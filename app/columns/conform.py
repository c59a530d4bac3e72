"""Records in, records that fit the declared columns out."""

from ..config.columns import ColumnRules
from ..records.arrow_records import ArrowRecords, concatenated
from ..records.base import Records
from ..records.json_records import JsonRecords
from ..records.rejects import Rejects
from .shaped_json import ShapedJson
from .shaping import Shaper


def conform(records: Records, rules: ColumnRules, rejects: Rejects) -> Records:
    """Checks every record now, and hands those that do not fit to `rejects`, once each.

    The result serves any format: its tables have the declared layout, and JSON that is asked for
    as JSON keeps its bytes. With nothing declared, the records are returned as they are.
    """
    if rules.columns is None and rules.column_names == "any":
        return records
    shaper = Shaper(rules, rejects, records.size)
    if isinstance(records, ArrowRecords):
        shaped = [shaper.shape(block) for block in records.blocks()]
        return concatenated(shaped) if shaped else records

    columns = rules.columns or []
    lines = records.json_lines(rejects)
    texts = JsonRecords(lines).text_rows(rejects, {c.name for c in columns if c.type == "json"})
    shaped = [shaper.shape(ArrowRecords(t.table, t.numbers), from_json=True) for t in texts]
    drops = rules.extra_fields == "drop" and bool(shaper.extras)
    return ShapedJson(records, lines, shaped, [column.name for column in columns], drops=drops)
