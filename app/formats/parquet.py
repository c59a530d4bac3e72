"""Parquet, compressed column by column inside the file."""

from collections.abc import Iterable
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq

from ..config.output import OutputSettings
from ..records.arrow.types import Path, type_info, values_at
from ..records.base import BLOCK_BYTES
from .base import LARGE_RECORD_BYTES, FileBody
from .table.base import TypedFormat
from .table.encoder import FilePlan
from .table.schema import memory_size

# The fastest levels whose files stay within 1.25 times their size at the codec's default.
_DEFAULT_LEVELS = {"gzip": 3, "zstd": 1}
_FILE_OVERHEAD, _COLUMN_OVERHEAD, _LEVEL_OVERHEAD = 1024, 160, 48
_ROW_GROUP_BYTES = 32 * BLOCK_BYTES
"""In memory, for a file that is written as its rows arrive."""
_MIN_DICTIONARY_ROWS, _MAX_DISTINCT_RATIO = 64, 0.9
_QUICK_ROWS, _SAMPLE_ROWS, _SAMPLE_ARRAYS = 512, 4096, 4  # how much is searched for repeats


class Parquet(TypedFormat):
    """The `parquet` format."""

    extension = ".parquet"
    text_growth = 1
    concat_below = 2048  # low, as the writer holds every concatenated copy at the same time

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        super().__init__(limit)
        self._compression = settings.compression  # Arrow's lz4 is LZ4_RAW
        self._level = settings.compression_level or _DEFAULT_LEVELS.get(settings.compression)

    def overhead(self, leaves: frozenset[Path]) -> int:
        steps = [step or "" for path in leaves for step in path]
        names = 2 * len("".join(steps).encode()) + _LEVEL_OVERHEAD * len(steps)
        return _FILE_OVERHEAD + _COLUMN_OVERHEAD * len(leaves) + names

    def writer(self, dtype: pa.StructType, plan: FilePlan) -> "_ParquetWriter":
        return _ParquetWriter(dtype, self._compression, self._level, minimal=plan.minimal)

    def write(self, arrays: Iterable[pa.Array], dtype: pa.StructType, plan: FilePlan) -> FileBody:
        """The rows are in memory already, so they need not be cut into small row groups."""
        writer = self.writer(dtype, plan)
        writer.rows = list(arrays)
        parts = writer.finish()
        return FileBody(parts, 0, sum(map(len, parts)))


class _ParquetWriter:
    """The first row group decides which columns get a dictionary and statistics."""

    def __init__(
        self, dtype: pa.StructType, compression: str, level: int | None, *, minimal: bool
    ) -> None:
        self.rows: list[pa.StructArray] = []
        self._dtype, self._size, self._minimal = dtype, 0, minimal
        self._compression, self._level = ("none", None) if minimal else (compression, level)
        self._parts: list[bytes] = []  # a single buffer would be copied as it grew, and at the end
        sink = SimpleNamespace(write=self._parts.append, closed=False, close=lambda: None)
        self._stream = pa.BufferedOutputStream(pa.PythonFile(sink, mode="w"), BLOCK_BYTES)
        self._writer: pq.ParquetWriter | None = None

    def write(self, rows: pa.StructArray) -> list[bytes]:
        self.rows.append(rows)
        self._size += memory_size(rows)
        if self._size >= _ROW_GROUP_BYTES:
            self._write_rows()
        return self._take()

    def finish(self) -> list[bytes]:
        if self.rows or not self._writer:
            self._write_rows()
        assert self._writer
        self._writer.close()
        self._stream.close()
        return self._take()

    def _write_rows(self) -> None:
        rows, self.rows, self._size = pa.chunked_array(self.rows, self._dtype), [], 0
        table = pa.Table.from_struct_array(rows)
        self._writer = self._writer or pq.ParquetWriter(
            self._stream,
            table.schema,
            compression=self._compression,
            compression_level=self._level,
            use_dictionary=not self._minimal and _dictionary_columns(rows),
            write_statistics=not self._minimal and _statistics_columns(rows),
            store_schema=not self._minimal,
        )
        self._writer.write_table(table)

    def _take(self) -> list[bytes]:
        parts, self._parts[:] = self._parts[:], ()
        return parts


def _statistics_columns(rows: pa.ChunkedArray) -> list[str] | bool:
    """All but the columns over 4 MiB in one array: statistics copy a value up to 8 times."""
    if not (large := [array for array in rows.chunks if array.nbytes > LARGE_RECORD_BYTES]):
        return True
    return [
        _column_name(path)
        for path in type_info(rows.type).leaves
        if all(values_at(array, path).nbytes <= LARGE_RECORD_BYTES for array in large)
    ]


def _column_name(path: Path) -> str:
    return ".".join("list.element" if step is None else step for step in path)


def _dictionary_columns(rows: pa.ChunkedArray) -> list[str]:
    """The columns that are worth a dictionary. For any other it costs both time and space."""
    if len(rows) < _MIN_DICTIONARY_ROWS:
        return []
    sample = rows[:_SAMPLE_ROWS].chunks[:_SAMPLE_ARRAYS]
    has_more = len(rows) > min(_QUICK_ROWS, len(sample[0]))

    def has_repeats(path: Path) -> bool:
        if _has_repeats(values_at(sample[0], path)[:_QUICK_ROWS]):
            return True
        parts = (values_at(array, path)[:_SAMPLE_ROWS] for array in sample)
        return has_more and _has_repeats(pa.concat_arrays(list(parts)))

    return [_column_name(path) for path in type_info(rows.type).leaves if has_repeats(path)]


def _has_repeats(values: pa.Array) -> bool:
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    count = len(values) - values.null_count
    distinct = len(values.unique()) - bool(values.null_count) if count else 0
    return bool(0 < distinct <= _MAX_DISTINCT_RATIO * count)
