"""Drops the records of a block that an `http` destination took before a request failed."""

from bisect import bisect

from ..records.arrow.records import ArrowRecords
from ..records.base import Records
from ..records.json.records import JsonRecords
from ..records.lines import Lines
from ..records.rejects import Rejects


def records_after(number: int, records: Records, rejects: Rejects) -> Records:
    """The records whose numbers are higher than `number`."""
    if not (start := bisect(records.numbers, number)):
        return records
    if isinstance(records, ArrowRecords):
        return records.slice(start, len(records.numbers) - start)
    blocks = [(block, bisect(block.numbers, number)) for block in records.json_lines(rejects)]
    rest = [Lines.of(block.values()[at:], block.numbers[at:]) for block, at in blocks]
    return JsonRecords([block for block in rest if block.count])
