"""Parquet bodies and files. A row group is read in steps of a few rows, which are joined in blocks.

A few bytes of Parquet can stand for gigabytes, and Arrow's reader takes no limit. So it runs in a
child process with limited memory, except for a source's file whose footer shows small row groups.
"""

import errno
import io
import math
import sys
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, NoReturn

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...errors import InvalidRecordError, MalformedError, TooLargeError
from ...records.base import BLOCK_BYTES
from ...subprocess_job import output_of
from ..arrow import in_schema, plain_schema
from ..base import Blocks, ReadContext
from ..child import DECODING_BYTES, memory_limit, read_in_child
from ..streams import as_file, spooled
from ..tables import file_blocks
from .raw_columns import RawColumns, read_footer

_STEP_BYTES = 8 * BLOCK_BYTES
"""The most that Arrow is asked to decode in one step, unless that is a single row."""
_MAX_ROWS = 2**14
_SMALL_GROUP_BYTES = 2 * _STEP_BYTES
_VALUE_BYTES = 32
_BLOCK_BYTES = 2 * BLOCK_BYTES
_MAX_ROW_BYTES = 16 * 2**20
_PAGE_BYTES = 2**20
_BAND_BYTES = 16 * 2**20
"""The pages of columns that are read together. Arrow holds up to three times as much for them."""

_Columns = list[str] | None
"""The columns to read, or None for all."""
_Steps = Iterator[pa.RecordBatch]
_Tables = Generator[pa.Table, None, None]
_Scratch = Callable[[], IO[Any]]
"""Opens an empty temporary file."""

_open_parquet = partial(
    pq.ParquetFile, buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
)


def read(chunks: Iterable[bytes], context: ReadContext) -> Blocks:
    if context.is_body:
        yield from read_in_child(_body_tables, "the Parquet file", chunks, context)
        return
    with spooled(chunks, context.spool) as file:
        yield from file_blocks(_tables(file, context), context)


def _body_tables(body: bytes, _max_bytes: int) -> Iterator[pa.Table]:
    return _tables(io.BytesIO(body), None)


def _tables(file: IO[bytes], context: ReadContext | None) -> Iterator[pa.Table]:
    """`context` is that of a source's file. Without one, this is running in a body's child."""
    with _as_malformed():
        raw_types, metadata = read_footer(file)
        parquet = _open_parquet(file, metadata=metadata)
        schema, groups = plain_schema(parquet.schema_arrow), _filled_row_groups(parquet)
        _check_footer(file, parquet.metadata, groups)
        raw = RawColumns(schema, raw_types)
        if context is None:
            decode = partial(_adaptive_tables, parquet, io.BytesIO)
        elif all(_max_decoded_size(parquet, group) <= _SMALL_GROUP_BYTES for group in groups):
            decode = partial(_decode_here, file, parquet)
        else:
            decode = partial(_decode_in_child, file, context)
    if raw.int96_columns:
        with closing(decode(raw.int96_columns)) as tables:
            raw.scan(tables)
    with closing(decode(None)) as tables:
        yield from map(raw.convert, tables if groups else [schema.empty_table()])


def _decode_here(file: IO[bytes], parquet: pq.ParquetFile, columns: _Columns) -> _Tables:
    with _as_malformed():
        for group in _filled_row_groups(parquet):
            max_rows = max(1, _STEP_BYTES // max(1, _longest_row(file, parquet.metadata, group)))
            yield from _join(_read_steps(parquet, group, max_rows, columns))


def _decode_in_child(file: IO[bytes], context: ReadContext, columns: _Columns) -> _Tables:
    fd = file.fileno()
    job = partial(_write_arrow_stream, fd, context.spool, columns)
    output = output_of(
        job, MalformedError, stall_secs=math.inf, abandoned=context.abandoned, descriptors=[fd]
    )
    with closing(output):
        stream = as_file(output)
        yield from (pa.Table.from_batches([block]) for block in pa.ipc.open_stream(stream))
        stream.read()  # raises if the child's exit status is not 0


def _write_arrow_stream(descriptor: int, spool: Path | None, columns: _Columns) -> None:
    """Runs in the child, and writes to its standard output."""
    with open(descriptor, "rb") as file, _as_malformed():
        _, metadata = read_footer(file)
        parquet = _open_parquet(file, metadata=metadata)
        scratch = partial(tempfile.TemporaryFile, dir=spool)
        tables = _adaptive_tables(parquet, scratch, columns)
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
    parquet = _open_parquet(pageless, metadata=metadata)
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
    parquet = _open_parquet(file, metadata=metadata, read_dictionary=coded)
    first = next(parquet.iter_batches(1, [group], use_threads=False), None)
    longest = sum(map(_longest_entry, first.columns)) if first else 0
    return longest + _VALUE_BYTES * int(metadata.num_columns)


def _longest_entry(values: pa.Array) -> int:
    if pa.types.is_dictionary(values.type):
        return int(pc.max(pc.binary_length(values.dictionary)).as_py() or 0)
    if pa.types.is_struct(values.type):
        return sum(map(_longest_entry, values.flatten()))
    return _longest_entry(values.values) if pa.types.is_nested(values.type) else 0


@contextmanager
def _as_malformed(*, except_memory: bool = False) -> Iterator[None]:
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


def _filled_row_groups(parquet: pq.ParquetFile) -> list[int]:
    return [n for n in range(parquet.num_row_groups) if parquet.metadata.row_group(n).num_rows]


def _read_steps(parquet: pq.ParquetFile, group: int, max_rows: int, columns: _Columns) -> _Steps:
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
    return int(max(1, min(_MAX_ROWS, _BLOCK_BYTES * stored.num_rows // size)))


def _join(steps: _Steps, max_rows: int = _MAX_ROWS, max_bytes: float = BLOCK_BYTES) -> _Tables:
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


def _adaptive_tables(parquet: pq.ParquetFile, scratch: _Scratch, columns: _Columns) -> _Tables:
    """Reads in steps that shrink until they fit, so call it only under `memory_limit`."""
    schema = plain_schema(parquet.schema_arrow)
    schema = pa.schema(map(schema.field, columns)) if columns else schema
    with _as_malformed(except_memory=True):
        for group in _filled_row_groups(parquet):
            yield from _join(_fitting_steps(parquet, schema, group, scratch))


def _fitting_steps(
    parquet: pq.ParquetFile, schema: pa.Schema, group: int, scratch: _Scratch
) -> _Steps:
    """Reads a row group. After a step that is too large, starts again with 1/8 of the rows."""
    rows, yielded = _rows_per_block(parquet, group), 0
    while True:
        seen = 0
        with suppress(MemoryError):
            for step in _banded_steps(parquet, schema, group, rows, scratch):
                if len(step) > 1 and step.nbytes > _STEP_BYTES:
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


def _banded_steps(
    parquet: pq.ParquetFile, schema: pa.Schema, group: int, rows: int, scratch: _Scratch
) -> _Steps:
    """Reads a band of columns at a time into scratch files, as Arrow holds pages of each column."""
    stored = parquet.metadata.row_group(group)
    sizes = (stored.column(n).total_uncompressed_size for n in range(stored.num_columns))
    count = min(len(schema), math.ceil(sum(min(n, _PAGE_BYTES) for n in sizes) / _BAND_BYTES))
    if count <= 1:
        yield from _read_steps(parquet, group, rows, schema.names)
        return
    with ExitStack() as files:
        bands = []
        for names in (schema.names[n::count] for n in range(count)):
            file = files.enter_context(scratch())
            with pa.ipc.new_stream(file, pa.schema(map(schema.field, names))) as stream:
                # Arrow may cut a step in two, and all bands must have the same steps.
                for table in _join(_read_steps(parquet, group, rows, names), rows, math.inf):
                    stream.write_table(table)
            file.seek(0)
            bands.append(pa.ipc.open_stream(file))
        for parts in zip(*bands, strict=True):
            columns = [parts[n % count].column(n // count) for n in range(len(schema))]
            yield pa.RecordBatch.from_arrays(columns, schema=schema)
