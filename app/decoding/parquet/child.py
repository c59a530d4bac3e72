"""Decodes a Parquet file to an Arrow stream, in a process of its own with limited memory."""

import math
import re
import resource
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import TooLargeError
from ..arrow.accepted_types import plain_schema
from .footer import read_footer
from .steps import STEP_BYTES, explained, gathered, groups_of, opened, steps_of, usual_rows

_MOST_MIB = 96
_PAGE_BYTES = 2**20
_BAND_BYTES = 16 * 2**20
"""The pages of columns that are read together. Arrow holds up to three times as much for them."""


def decode(descriptor: int, spool: Path | None, columns: list[str] | None) -> None:
    """Writes the given columns, or all of them."""
    with open(descriptor, "rb") as file, explained():
        parquet = opened(file, metadata=read_footer(file).metadata)
        schema = plain_schema(parquet.schema_arrow)
        schema = pa.schema(map(schema.field, columns)) if columns else schema
        _limit_memory()
        try:
            with pa.ipc.new_stream(sys.stdout.buffer, schema) as stream:
                for group in groups_of(parquet):
                    for table in gathered(_fitting_steps(parquet, schema, group, spool)):
                        stream.write_table(table)
        except MemoryError:
            raise TooLargeError(
                f"a row or the pages of the Parquet file need more than {_MOST_MIB} MiB to decode; "
                "it must be written with shorter rows, or with smaller row groups or pages"
            ) from None


def _limit_memory() -> None:
    """To `_MOST_MIB` more than now. Only Linux counts all of a process's memory for this."""
    with suppress(OSError, ValueError):  # another system, or a lower limit is in force
        (used,) = re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())
        limit = int(used) * 2**10 + _MOST_MIB * 2**20
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _fitting_steps(
    parquet: pq.ParquetFile, schema: pa.Schema, group: int, spool: Path | None
) -> Iterator[pa.RecordBatch]:
    """After a step that is too large, it starts the row group again with shorter ones."""
    rows, given = usual_rows(parquet, group), 0
    while True:
        seen = 0
        with suppress(MemoryError):
            for step in _steps(parquet, schema, group, rows, spool):
                if len(step) > 1 and step.nbytes > STEP_BYTES:
                    break
                seen += len(step)
                if seen > given:
                    yield step.slice(len(step) - (seen - given))
                    given = seen
            else:
                return
        if rows == 1:
            raise MemoryError
        rows = max(1, rows // 8)


def _steps(
    parquet: pq.ParquetFile, schema: pa.Schema, group: int, rows: int, spool: Path | None
) -> Iterator[pa.RecordBatch]:
    """Arrow holds pages of each column that it reads, so many columns go by way of the disk."""
    stored = parquet.metadata.row_group(group)
    sizes = (stored.column(n).total_uncompressed_size for n in range(stored.num_columns))
    count = min(len(schema), math.ceil(sum(min(n, _PAGE_BYTES) for n in sizes) / _BAND_BYTES))
    if count <= 1:
        yield from steps_of(parquet, group, rows, schema.names)
        return
    with ExitStack() as files:
        bands = []
        for names in (schema.names[n::count] for n in range(count)):
            file = files.enter_context(tempfile.TemporaryFile(dir=spool))
            with pa.ipc.new_stream(file, pa.schema(map(schema.field, names))) as stream:
                # Arrow may cut a step in two, and the bands must stay level.
                for table in gathered(steps_of(parquet, group, rows, names), rows, math.inf):
                    stream.write_table(table)
            file.seek(0)
            bands.append(pa.ipc.open_stream(file))
        for parts in zip(*bands, strict=True):
            columns = [parts[n % count].column(n // count) for n in range(len(schema))]
            yield pa.RecordBatch.from_arrays(columns, schema=schema)
