"""CSV, TSV and otherwise delimited files."""

from collections.abc import Iterable, Iterator
from functools import partial

from ..config.reading import FileSettings
from .csv_dialect import Dialect, check_delimiter
from .csv_reader import Block, CsvReader
from .parts import Part, Reading, Spot
from .routing import by_prefix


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


def read(chunks: Iterable[bytes], reading: Reading) -> Iterator[Part]:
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
        yield Part(groups, block.end, partial(_locate, block))


def _locate(block: Block, number: int) -> Spot:
    text = block._rows[number - block.start.count - 1].text
    return Spot(number, block.line_of(number), block.offset_of(number), text)
