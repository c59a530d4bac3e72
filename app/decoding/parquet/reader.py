"""Parquet bodies and files.

A few bytes of Parquet can stand for gigabytes, and Arrow's reader takes no limit. So it runs in a
child process with limited memory, except for a source's file whose footer shows small row groups.
"""

import io
import math
import sys
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import IO, NoReturn

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...errors import MalformedError, TooLargeError
from ...subprocess_job import output_of
from ..arrow.accepted_types import plain_schema
from ..base import ReadContext, RecordBlock
from ..child import DECODING_BYTES, memory_limit, read_in_child
from ..streams import as_file, spooled
from ..tables import file_blocks
from . import steps
from .footer import read_footer
from .raw_columns import RawColumns

_SMALL_GROUP_BYTES = 2 * steps.STEP_BYTES
_VALUE_BYTES = 32


def read(chunks: Iterable[bytes], context: ReadContext) -> Iterator[RecordBlock]:
    if context.is_body:
        yield from read_in_child(_body_tables, "the Parquet file", chunks, context)
        return
    with spooled(chunks, context.spool) as file:
        yield from file_blocks(_tables(file, context), context)


def _body_tables(body: bytes, _max_bytes: int) -> Iterator[pa.Table]:
    return _tables(io.BytesIO(body), None)


def _tables(file: IO[bytes], context: ReadContext | None) -> Iterator[pa.Table]:
    """`context` is that of a source's file. Without one, this is running in a body's child."""
    with steps.as_malformed():
        footer = read_footer(file)
        parquet = steps.open_parquet(file, metadata=footer.metadata)
        schema, groups = plain_schema(parquet.schema_arrow), steps.filled_row_groups(parquet)
        _check_footer(file, parquet.metadata, groups)
        raw = RawColumns(schema, footer.raw_types)
        if context is None:
            decode = partial(steps.adaptive_tables, parquet, io.BytesIO)
        elif all(_max_decoded_size(parquet, group) <= _SMALL_GROUP_BYTES for group in groups):
            decode = partial(_decode_here, file, parquet)
        else:
            decode = partial(_decode_in_child, file, context)
    if raw.int96_columns:
        with closing(decode(raw.int96_columns)) as tables:
            raw.scan(tables)
    with closing(decode(None)) as tables:
        yield from map(raw.convert, tables if groups else [schema.empty_table()])


def _decode_here(
    file: IO[bytes], parquet: pq.ParquetFile, columns: list[str] | None
) -> Generator[pa.Table, None, None]:
    with steps.as_malformed():
        for group in steps.filled_row_groups(parquet):
            max_rows = max(
                1, steps.STEP_BYTES // max(1, _longest_row(file, parquet.metadata, group))
            )
            yield from steps.join_steps(steps.read_steps(parquet, group, max_rows, columns))


def _decode_in_child(
    file: IO[bytes], context: ReadContext, columns: list[str] | None
) -> Generator[pa.Table, None, None]:
    output = output_of(
        partial(_write_arrow_stream, file.fileno(), context.spool, columns),
        MalformedError,
        stall_secs=math.inf,
        abandoned=context.abandoned,
        descriptors=[file.fileno()],
    )
    with closing(output):
        stream = as_file(output)
        yield from (pa.Table.from_batches([block]) for block in pa.ipc.open_stream(stream))
        stream.read()  # raises if the child's exit status is not 0


def _write_arrow_stream(descriptor: int, spool: Path | None, columns: list[str] | None) -> None:
    """Runs in the child, and writes to its standard output."""
    with open(descriptor, "rb") as file, steps.as_malformed():
        parquet = steps.open_parquet(file, metadata=read_footer(file).metadata)
        scratch = partial(tempfile.TemporaryFile, dir=spool)
        tables = steps.adaptive_tables(parquet, scratch, columns)
        try:
            with memory_limit(DECODING_BYTES):
                first = next(tables)
                with pa.ipc.new_stream(sys.stdout.buffer, first.schema) as stream:
                    for table in chain([first], tables):
                        stream.write_table(table)
        except MemoryError:
            raise TooLargeError(
                f"a row or the pages of the Parquet file need more than {DECODING_BYTES >> 20} MiB "
                "to decode; it must be written with shorter rows, "
                "or with smaller row groups or pages"
            ) from None


def _check_footer(file: IO[bytes], metadata: pq.FileMetaData, groups: list[int]) -> None:
    """Has Arrow's reader check each column's metadata, and stops it when it asks for a page.

    The reader raises for a damaged column, whereas asking pyarrow about one aborts the process.
    """

    def stop(_size: int) -> NoReturn:
        raise EOFError

    pageless = SimpleNamespace(closed=False, seek=file.seek, tell=file.tell, read=stop)
    parquet = steps.open_parquet(pageless, metadata=metadata)
    for group in groups:
        with suppress(EOFError):
            next(parquet.iter_batches(1, [group], use_threads=False), None)


def _max_decoded_size(parquet: pq.ParquetFile, group: int) -> int:
    """The most that a row group can come to, leaving out dictionary entries that rows repeat."""
    stored, total = parquet.metadata.row_group(group), 0
    for number in range(stored.num_columns):
        column, stored_type = stored.column(number), parquet.schema.column(number)
        size = column.total_uncompressed_size
        total += size + column.num_values * max(0, stored_type.length)
        if stored_type.max_repetition_level or "DELTA_BYTE_ARRAY" in column.encodings:
            longest = size if stored_type.physical_type == "BYTE_ARRAY" else 0
            total += column.num_values * (_VALUE_BYTES + longest)
    return total


def _longest_row(file: IO[bytes], metadata: pq.FileMetaData, group: int) -> int:
    """Adds up the longest entry of each dictionary, which Arrow gives whole with the first row."""
    columns = map(metadata.row_group(group).column, range(metadata.num_columns))
    coded = [n for n, column in enumerate(columns) if "DELTA" not in str(column.encodings)]
    parquet = steps.open_parquet(file, metadata=metadata, read_dictionary=coded)
    first = next(parquet.iter_batches(1, [group], use_threads=False), None)
    longest = sum(map(_longest_entry, first.columns)) if first else 0
    return longest + _VALUE_BYTES * int(metadata.num_columns)


def _longest_entry(values: pa.Array) -> int:
    if pa.types.is_dictionary(values.type):
        return int(pc.max(pc.binary_length(values.dictionary)).as_py() or 0)
    if pa.types.is_struct(values.type):
        return sum(map(_longest_entry, values.flatten()))
    return _longest_entry(values.values) if pa.types.is_nested(values.type) else 0
