"""Parquet files."""

from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import MalformedError
from ..records.lines import BLOCK_BYTES
from .arrow_types import in_schema, plain_schema
from .parts import Part, Reading
from .streams import spooled

_FIRST_ROWS = 64
_MOST_ROWS = 2**14


def read(chunks: Iterable[bytes], reading: Reading) -> Iterator[Part]:
    with spooled(chunks, reading.spool) as file:
        yield from reading.table_parts(_tables(file))


def _tables(file: IO[bytes]) -> Iterator[pa.Table]:
    try:
        parquet = pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
        schema = plain_schema(parquet.schema_arrow)
        for group in range(parquet.num_row_groups):
            # A dictionary hides how large rows are, so the first few are measured.
            first = next(parquet.iter_batches(_FIRST_ROWS, [group], use_threads=False), None)
            if not first:
                continue
            stored = parquet.metadata.row_group(group)
            row_bytes = max(first.nbytes // len(first), stored.total_byte_size // stored.num_rows)
            rows = max(1, min(_MOST_ROWS, 2 * BLOCK_BYTES // max(1, row_bytes)))
            for batch in parquet.iter_batches(rows, [group], use_threads=False):
                batch.validate(full=True)
                yield pa.table(in_schema(batch, schema))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).partition("\n")[0]
        raise MalformedError(f"the file is not valid Parquet: {reason}") from None
