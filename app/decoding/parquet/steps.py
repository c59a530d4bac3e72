"""Reads a Parquet row group in steps of a few rows, and joins those into blocks."""

import errno
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InvalidRecordError, MalformedError, TooLargeError
from ...records.base import BLOCK_BYTES
from ..arrow.accepted_types import in_schema, plain_schema

STEP_BYTES = 8 * BLOCK_BYTES
"""The largest step of more than one row."""
MAX_ROWS = 2**14
_BLOCK_BYTES = 2 * BLOCK_BYTES
_MAX_ROW_BYTES = 16 * 2**20
_PAGE_BYTES = 2**20
_BAND_BYTES = 16 * 2**20
"""The pages of columns that are read together. Arrow holds up to three times as much for them."""

_Scratch = Callable[[], IO[Any]]
"""Opens an empty temporary file."""

open_parquet = partial(
    pq.ParquetFile, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
)


@contextmanager
def as_malformed(*, except_memory: bool = False) -> Iterator[None]:
    """Turns Arrow's errors into `MalformedError`. A damaged size can cause a `MemoryError` too."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if except_memory and isinstance(error, MemoryError):
            raise
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # the disk failed; EINVAL is only a seek to a damaged offset
        reason = str(error).partition("\n")[0]
        raise MalformedError(f"the file is not valid Parquet: {reason}") from None


def filled_row_groups(parquet: pq.ParquetFile) -> list[int]:
    return [n for n in range(parquet.num_row_groups) if parquet.metadata.row_group(n).num_rows]


def read_steps(
    parquet: pq.ParquetFile, group: int, max_rows: int, columns: list[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Steps of up to `max_rows` rows, in plain types."""
    rows = min(max_rows, _rows_per_block(parquet, group))
    left = parquet.metadata.row_group(group).num_rows
    for found in parquet.iter_batches(rows, [group], columns, use_threads=False):
        # Arrow takes a name with a dot for a path too, and may give more columns than asked for.
        step = found.select(columns) if columns else found
        _validate(step)
        plain = in_schema(step, plain_schema(step.schema))
        if len(plain) == 1 and plain.nbytes > _MAX_ROW_BYTES:
            raise TooLargeError(f"a row of the Parquet file holds more than {_MAX_ROW_BYTES} bytes")
        left -= len(plain)
        yield plain
    if left:
        raise MalformedError("the file is not valid Parquet: it lacks rows that its footer counts")


def _validate(step: pa.RecordBatch) -> None:
    step.validate()
    for name, column in zip(step.schema.names, step.columns, strict=True):
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            reason = (
                f"holds a value that its type, {column.type}, does not allow, such as text that is "
                "not UTF-8, the time 24:00 or a decimal with too many digits"
            )
            raise InvalidRecordError(reason, field=name) from None


def _rows_per_block(parquet: pq.ParquetFile, group: int) -> int:
    """How many rows make a block, as far as the footer can tell."""
    stored = parquet.metadata.row_group(group)
    values = sum(stored.column(n).num_values for n in range(stored.num_columns))
    size = max(1, stored.total_byte_size, 8 * values)
    return int(max(1, min(MAX_ROWS, _BLOCK_BYTES * stored.num_rows // size)))


def join_steps(
    steps: Iterable[pa.RecordBatch], max_rows: int = MAX_ROWS, max_bytes: float = BLOCK_BYTES
) -> Iterator[pa.Table]:
    """Joins steps into blocks, so that one long value does not make every block small."""
    pending, rows, size = [], 0, 0
    for step in steps:
        pending.append(step)
        rows, size = rows + len(step), size + step.nbytes
        if rows >= max_rows or size >= max_bytes:
            yield pa.Table.from_batches(pending).combine_chunks()
            pending, rows, size = [], 0, 0
    if pending:
        yield pa.Table.from_batches(pending).combine_chunks()


def adaptive_tables(
    parquet: pq.ParquetFile, scratch: _Scratch, columns: list[str] | None
) -> Generator[pa.Table, None, None]:
    """The given columns, or all. Call it only under `memory_limit`, as it tries what fits."""
    schema = plain_schema(parquet.schema_arrow)
    schema = pa.schema(map(schema.field, columns)) if columns else schema
    with as_malformed(except_memory=True):
        for group in filled_row_groups(parquet):
            yield from join_steps(_fitting_steps(parquet, schema, group, scratch))


def _fitting_steps(
    parquet: pq.ParquetFile, schema: pa.Schema, group: int, scratch: _Scratch
) -> Iterator[pa.RecordBatch]:
    """Reads a row group. After a step that is too large, starts again with 1/8 of the rows."""
    rows, yielded = _rows_per_block(parquet, group), 0
    while True:
        seen = 0
        with suppress(MemoryError):
            for step in _steps(parquet, schema, group, rows, scratch):
                if len(step) > 1 and step.nbytes > STEP_BYTES:
                    break
                seen += len(step)
                if seen > yielded:
                    yield step.slice(len(step) - (seen - yielded))
                    yielded = seen
            else:
                return
        if rows == 1:
            raise MemoryError
        rows = max(1, rows // 8)


def _steps(
    parquet: pq.ParquetFile, schema: pa.Schema, group: int, rows: int, scratch: _Scratch
) -> Iterator[pa.RecordBatch]:
    """Reads many columns in bands, each into a scratch file, as Arrow holds pages of every one."""
    stored = parquet.metadata.row_group(group)
    sizes = (stored.column(n).total_uncompressed_size for n in range(stored.num_columns))
    count = min(len(schema), math.ceil(sum(min(n, _PAGE_BYTES) for n in sizes) / _BAND_BYTES))
    if count <= 1:
        yield from read_steps(parquet, group, rows, schema.names)
        return
    with ExitStack() as files:
        bands = []
        for names in (schema.names[n::count] for n in range(count)):
            file = files.enter_context(scratch())
            with pa.ipc.new_stream(file, pa.schema(map(schema.field, names))) as stream:
                # Arrow may cut a step in two, and all bands must have the same steps.
                for table in join_steps(read_steps(parquet, group, rows, names), rows, math.inf):
                    stream.write_table(table)
            file.seek(0)
            bands.append(pa.ipc.open_stream(file))
        for parts in zip(*bands, strict=True):
            columns = [parts[n % count].column(n // count) for n in range(len(schema))]
            yield pa.RecordBatch.from_arrays(columns, schema=schema)
