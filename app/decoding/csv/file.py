"""CSV, TSV and otherwise delimited files."""

from collections.abc import Iterable, Iterator
from functools import partial

from ..base import ReadContext, RecordBlock, RecordLocation
from ..reserved_columns import by_prefix
from .dialect import dialect_of
from .reader import CsvBlock, CsvReader


def read(chunks: Iterable[bytes], reading: ReadContext) -> Iterator[RecordBlock]:
    reader = CsvReader(
        dialect_of(reading.settings),
        reading.rejects,
        reading.columns,
        reading.keep_originals,
        reading.resume,
        reading.growing,
    )
    for block in reader.blocks(chunks):
        groups = by_prefix(block.records, reading.options())
        yield RecordBlock(groups, block.end, partial(_locate, block))


def _locate(block: CsvBlock, number: int) -> RecordLocation:
    text = block._rows[number - block.start.count - 1].text
    return RecordLocation(number, block.line_of(number), block.offset_of(number), text)
