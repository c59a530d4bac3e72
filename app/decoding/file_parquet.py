"""Parquet files."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..errors import MalformedError
from ..records.lines import BLOCK_BYTES
from .arrow_types import in_schema, plain_schema
from .parts import Part, Reading
from .streams import spooled

_FIRST_ROWS = 64
_MOST_ROWS = 2**14
_WORST_BYTES = 8 * BLOCK_BYTES
"""What one step may come to, if each of its rows has the longest values of the dictionaries."""
_open = partial(pq.ParquetFile, buffer_size=2**16, pre_buffer=False)


def read(chunks: Iterable[bytes], reading: Reading) -> Iterator[Part]:
    with spooled(chunks, reading.spool) as file:
        yield from reading.table_parts(_tables(file))


def _tables(file: IO[bytes]) -> Iterator[pa.Table]:
    try:
        parquet = _open(file)
        schema = plain_schema(parquet.schema_arrow)
        for group in range(parquet.num_row_groups):
            stored = parquet.metadata.row_group(group)
            if not stored.num_rows:
                continue
            # Dictionaries hide how large rows are, so they and the first few rows are measured.
            safe = max(1, _WORST_BYTES // max(1, _longest_row(file, parquet.metadata, group)))
            first = next(parquet.iter_batches(min(_FIRST_ROWS, safe), [group], use_threads=False))
            row_bytes = max(first.nbytes // len(first), stored.total_byte_size // stored.num_rows)
            rows = max(1, min(_MOST_ROWS, 2 * BLOCK_BYTES // max(1, row_bytes)))
            steps = parquet.iter_batches(min(rows, safe), [group], use_threads=False)
            yield from _gathered(steps, schema, rows)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).partition("\n")[0]
        raise MalformedError(f"the file is not valid Parquet: {reason}") from None


def _longest_row(file: IO[bytes], metadata: pq.FileMetaData, group: int) -> int:
    """Arrow gives a column's whole dictionary with its first row, unless it also has deltas."""
    columns = map(metadata.row_group(group).column, range(metadata.num_columns))
    coded = [n for n, column in enumerate(columns) if "DELTA" not in str(column.encodings)]
    parquet = _open(file, metadata=metadata, read_dictionary=coded)
    first = next(parquet.iter_batches(1, [group], use_threads=False))
    return sum(map(_longest_entry, first.columns))


def _longest_entry(values: pa.Array) -> int:
    if pa.types.is_dictionary(values.type):
        return int(pc.max(pc.binary_length(values.dictionary)).as_py() or 0)
    if pa.types.is_struct(values.type):
        return sum(map(_longest_entry, values.flatten()))
    return _longest_entry(values.values) if pa.types.is_nested(values.type) else 0


def _gathered(steps: Iterable[pa.RecordBatch], schema: pa.Schema, rows: int) -> Iterator[pa.Table]:
    """One long value makes the steps short, but need not make the blocks so."""
    held, size = [], 0
    for step in steps:
        step.validate(full=True)
        held.append(in_schema(step, schema))
        size += held[-1].nbytes
        if len(held) * len(step) >= rows or size >= 2 * BLOCK_BYTES:
            yield pa.Table.from_batches(held).combine_chunks()
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held).combine_chunks()
