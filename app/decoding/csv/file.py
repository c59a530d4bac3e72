"""CSV, TSV and otherwise delimited files."""

from collections.abc import Iterable, Iterator
from functools import partial

from ...config.source_format import FileSettings
from ..base import ReadContext, RecordBlock, RecordLocation
from ..reserved_columns import by_prefix
from .dialect import Dialect, check_delimiter
from .reader import CsvBlock, CsvReader


def dialect_of(settings: FileSettings) -> Dialect:
    """Raises ValueError for a delimiter that cannot be one."""
    return Dialect(
        check_delimiter(settings.delimiter or ("\t" if settings.format == "tsv" else ",")),
        header=settings.header is not False,
        quoted=settings.quoted is not False,
        trusts_quotes=bool(settings.quoted),
        skip_lines=settings.skip_lines,
        charset=settings.encoding,
        keep_empty_rows=settings.empty_rows == "keep",
        from_source=True,
    )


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
