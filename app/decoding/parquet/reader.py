"""Parquet files.

A few bytes of Parquet can stand for gigabytes, and Arrow's reader takes no limit. So a file is
decoded here only if its footer shows it to be light, and otherwise in a child process that has one.
"""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from types import SimpleNamespace
from typing import IO, NoReturn

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...errors import MalformedError
from ...subprocess_job import output_of
from ..arrow.accepted_types import plain_schema
from ..base import ReadContext, RecordBlock
from ..streams import as_file, spooled
from . import child
from .footer import read_footer
from .raw_columns import RawColumns
from .steps import STEP_BYTES, explained, gathered, groups_of, opened, steps_of

_LIGHT_BYTES = 2 * STEP_BYTES
_VALUE_BYTES = 32


def read(chunks: Iterable[bytes], reading: ReadContext) -> Iterator[RecordBlock]:
    with spooled(chunks, reading.spool) as file:
        yield from reading.table_parts(_tables(file, reading))


def _tables(file: IO[bytes], reading: ReadContext) -> Iterator[pa.Table]:
    with explained():
        footer = read_footer(file)
        parquet = opened(file, metadata=footer.metadata)
        groups = groups_of(parquet)
        _check_footer(file, parquet.metadata, groups)
        is_light = all(_weight(parquet, group) <= _LIGHT_BYTES for group in groups)
        raw = RawColumns(plain_schema(parquet.schema_arrow), footer.raw_types)
    decode = partial(_decode_here, file, parquet) if is_light else partial(_in_child, file, reading)
    if raw.int96_columns:
        with closing(decode(raw.int96_columns)) as tables:
            raw.scan(tables)
    with closing(decode(None)) as tables:
        yield from map(raw.convert, tables)


def _decode_here(
    file: IO[bytes], parquet: pq.ParquetFile, columns: list[str] | None
) -> Generator[pa.Table, None, None]:
    with explained():
        for group in groups_of(parquet):
            safe = max(1, STEP_BYTES // max(1, _longest_row(file, parquet.metadata, group)))
            yield from gathered(steps_of(parquet, group, safe, columns))


def _in_child(
    file: IO[bytes], reading: ReadContext, columns: list[str] | None
) -> Generator[pa.Table, None, None]:
    job = partial(child.decode, file.fileno(), reading.spool, columns)
    output = output_of(
        job,
        MalformedError,
        stall_secs=math.inf,
        abandoned=reading.abandoned,
        descriptors=[file.fileno()],
    )
    with closing(output):
        stream = as_file(output)
        yield from (pa.Table.from_batches([block]) for block in pa.ipc.open_stream(stream))
        stream.read()  # to the child's exit status


def _check_footer(file: IO[bytes], metadata: pq.FileMetaData, groups: list[int]) -> None:
    """Asking pyarrow about a damaged column aborts the process, whereas its reader raises.

    The reader looks at every column before it asks for a page, which is where we stop it.
    """

    def stop(_size: int) -> NoReturn:
        raise EOFError

    pageless = SimpleNamespace(closed=False, seek=file.seek, tell=file.tell, read=stop)
    parquet = opened(pageless, metadata=metadata)
    for group in groups:
        with suppress(EOFError):
            next(parquet.iter_batches(1, [group], use_threads=False), None)


def _weight(parquet: pq.ParquetFile, group: int) -> int:
    """The most that a row group can come to, leaving out dictionary entries that rows repeat."""
    stored, weight = parquet.metadata.row_group(group), 0
    for number in range(stored.num_columns):
        column, kind = stored.column(number), parquet.schema.column(number)
        size = column.total_uncompressed_size
        weight += size + column.num_values * max(0, kind.length)
        if kind.max_repetition_level or "DELTA_BYTE_ARRAY" in column.encodings:
            longest = size if kind.physical_type == "BYTE_ARRAY" else 0
            weight += column.num_values * (_VALUE_BYTES + longest)
    return weight


def _longest_row(file: IO[bytes], metadata: pq.FileMetaData, group: int) -> int:
    """Arrow gives a column's whole dictionary with its first row, unless it also has deltas."""
    columns = map(metadata.row_group(group).column, range(metadata.num_columns))
    coded = [n for n, column in enumerate(columns) if "DELTA" not in str(column.encodings)]
    parquet = opened(file, metadata=metadata, read_dictionary=coded)
    first = next(parquet.iter_batches(1, [group], use_threads=False), None)
    longest = sum(map(_longest_entry, first.columns)) if first else 0
    return longest + _VALUE_BYTES * int(metadata.num_columns)


def _longest_entry(values: pa.Array) -> int:
    if pa.types.is_dictionary(values.type):
        return int(pc.max(pc.binary_length(values.dictionary)).as_py() or 0)
    if pa.types.is_struct(values.type):
        return sum(map(_longest_entry, values.flatten()))
    return _longest_entry(values.values) if pa.types.is_nested(values.type) else 0
