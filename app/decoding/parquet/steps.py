"""Taking rows from a Parquet file in steps, and making blocks of those."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InvalidRecordError, MalformedError, TooLargeError
from ...records.lines import BLOCK_BYTES
from ..arrow.accepted_types import in_schema, plain_schema

STEP_BYTES = 8 * BLOCK_BYTES
"""What a step of several rows may come to."""
MOST_ROWS = 2**14
_BLOCK_BYTES = 2 * BLOCK_BYTES
_ROW_BYTES = 16 * 2**20

opened = partial(
    pq.ParquetFile, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
)


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise  # the disk's fault; EINVAL is a seek to a damaged offset
        reason = str(error).partition("\n")[0]
        raise MalformedError(f"the file is not valid Parquet: {reason}") from None


def groups_of(parquet: pq.ParquetFile) -> list[int]:
    plain_schema(parquet.schema_arrow)  # refuses a bad one even if there are no rows
    return [n for n in range(parquet.num_row_groups) if parquet.metadata.row_group(n).num_rows]


def steps_of(
    parquet: pq.ParquetFile, group: int, most: int, columns: list[str] | None = None
) -> Iterator[pa.RecordBatch]:
    """Steps of up to `most` rows, in plain types."""
    rows, left = min(most, usual_rows(parquet, group)), parquet.metadata.row_group(group).num_rows
    for found in parquet.iter_batches(rows, [group], columns, use_threads=False):
        # Arrow takes a name with a dot for a path too, and may give more columns than asked for.
        step = found.select(columns) if columns else found
        _validate(step)
        plain = in_schema(step, plain_schema(step.schema))
        if len(plain) == 1 and plain.nbytes > _ROW_BYTES:
            raise TooLargeError(f"a row of the Parquet file holds more than {_ROW_BYTES} bytes")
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


def usual_rows(parquet: pq.ParquetFile, group: int) -> int:
    """How many rows make a block, as far as the footer can tell."""
    stored = parquet.metadata.row_group(group)
    values = sum(stored.column(n).num_values for n in range(stored.num_columns))
    size = max(1, stored.total_byte_size, 8 * values)
    return int(max(1, min(MOST_ROWS, _BLOCK_BYTES * stored.num_rows // size)))


def gathered(
    steps: Iterable[pa.RecordBatch], most_rows: int = MOST_ROWS, most_bytes: float = BLOCK_BYTES
) -> Iterator[pa.Table]:
    """One long value makes the steps short, but need not make the blocks so."""
    held, rows, size = [], 0, 0
    for step in steps:
        held.append(step)
        rows, size = rows + len(step), size + step.nbytes
        if rows >= most_rows or size >= most_bytes:
            yield pa.Table.from_batches(held).combine_chunks()
            held, rows, size = [], 0, 0
    if held:
        yield pa.Table.from_batches(held).combine_chunks()
