"""CSV and TSV request bodies."""

from collections.abc import Iterable

import pyarrow as pa

from ...records.arrow.records import ArrowRecords, concat_records
from ...records.base import Records
from ...records.growth import expect_memory
from ..options import Options
from ..reserved_columns import by_prefix_or_empty
from ..table_limits import check_names
from .dialect import from_parameters
from .reader import CsvReader


def decode_csv(chunks: Iterable[bytes], options: Options) -> dict[str, Records]:
    return _decode(chunks, options, ",")


def decode_tsv(chunks: Iterable[bytes], options: Options) -> dict[str, Records]:
    return _decode(chunks, options, "\t")


def _decode(chunks: Iterable[bytes], options: Options, delimiter: str) -> dict[str, Records]:
    dialect = from_parameters(options.parameters, delimiter)
    reader = CsvReader(dialect, options.rejects, options.columns, options.keep_originals)
    parts, size = [], 0
    for block in reader.blocks(chunks):
        check_names(block.end.count * sum(len(name) + 4 for name in block.end.names), options)
        parts.append(block.records)
        expect_memory(working=(size := size + block.records.size))
    if not parts:
        columns = {name: pa.array([], pa.string()) for name in reader.names if name}
        parts = [ArrowRecords(pa.table(columns), [])]
    return by_prefix_or_empty(concat_records(parts), options)
