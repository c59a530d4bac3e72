"""Rearranges a block's decoded records: joins its prefixes, or drops what was delivered."""

from array import array
from bisect import bisect
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from ..columns import conform
from ..config.columns import ColumnRules
from ..records.arrow_records import ArrowRecords, concatenated
from ..records.base import Records, Values
from ..records.json_records import JsonRecords, LineRecords
from ..records.lines import Lines
from ..records.rejects import Rejects

NO_PREFIX = "\0"
"""The group of the records that carry no prefix. No valid prefix holds a NUL."""


def as_one_group(
    groups: dict[str, Records], rules: ColumnRules, *, keep_originals: bool
) -> dict[str, Records]:
    """All the records in the file's order, under one of the prefixes that they carried, if any.

    The records have been checked against `rules` already.
    """
    if len(groups) < 2:
        return groups
    key = next(prefix for prefix in groups if prefix != NO_PREFIX)
    if tables := [records for records in groups.values() if isinstance(records, ArrowRecords)]:
        joined = concatenated(tables)
        return {key: joined.take(pc.sort_indices(pa.array(joined.numbers, pa.uint32())))}
    parts = [records for records in groups.values() if isinstance(records, LineRecords)]
    lines = _in_order((block.values(), block.numbers) for part in parts for block in part.blocks)
    sent = None
    if keep_originals:
        originals, _ = _in_order(run for part in parts for run in part.originals(Rejects()))
        sent = [b"\0".join(originals)]
    return {key: conform(JsonRecords([Lines.of(*lines)], sent), rules, Rejects())}


def after(number: int, records: Records, rejects: Rejects) -> Records:
    """The records whose numbers are higher, for an `http` destination, which takes JSON."""
    if not (start := bisect(records.numbers, number)):
        return records
    if isinstance(records, ArrowRecords):
        return records.slice(start, len(records.numbers) - start)
    blocks = [(block, bisect(block.numbers, number)) for block in records.json_lines(rejects)]
    rest = [Lines.of(block.values()[at:], block.numbers[at:]) for block, at in blocks]
    return JsonRecords([block for block in rest if block.count])


def _in_order(runs: Iterable[Values]) -> Values:
    pairs = sorted(pair for values, numbers in runs for pair in zip(numbers, values, strict=True))
    return [value for _, value in pairs], array("I", [number for number, _ in pairs])
