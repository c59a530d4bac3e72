"""Parquet, compressed column by column inside the file."""

import io
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..config.output import OutputSettings
from ..records.arrow.type_info import Path, type_info, values_at
from ..records.base import Records
from ..records.lines import BLOCK_BYTES
from ..records.rejects import Rejects
from .base import LARGE_RECORD_BYTES, FileBody
from .table.base import Block, TableFormat
from .table.type_mapping import StoredTypes

# The fastest levels whose files stay within 1.25x of the usual tool's default.
_DEFAULT_LEVELS = {"gzip": 3, "zstd": 1}
_TYPES = StoredTypes({})
_FILE_OVERHEAD, _COLUMN_OVERHEAD, _LEVEL_OVERHEAD = 1024, 160, 48
_FEW_ROWS, _GLANCE, _SAMPLE, _SAMPLE_CHUNKS, _MOSTLY = 64, 512, 4096, 4, 0.9


class Parquet(TableFormat):
    extension = ".parquet"
    quoting = 1
    joins_below = 2048  # the writer takes all rows at once, so joined copies would add up

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        super().__init__(settings, limit, limit)
        self._compression = settings.compression  # Arrow's lz4 is LZ4_RAW
        self._level = settings.compression_level or _DEFAULT_LEVELS.get(settings.compression)

    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        return _TYPES.blocks(records, rejects)

    def overhead(self, leaves: frozenset[Path]) -> int:
        steps = [step or "" for path in leaves for step in path]
        names = 2 * len("".join(steps).encode()) + _LEVEL_OVERHEAD * len(steps)
        return _FILE_OVERHEAD + _COLUMN_OVERHEAD * len(leaves) + names

    def write(
        self, chunks: Iterable[pa.StructArray], kind: pa.StructType, *, bare: bool
    ) -> FileBody:
        rows = pa.chunked_array(list(chunks), kind)
        sink = _Sink()
        stream = pa.BufferedOutputStream(pa.PythonFile(sink, mode="w"), BLOCK_BYTES)
        pq.write_table(
            pa.Table.from_struct_array(rows),
            stream,
            compression="none" if bare else self._compression,
            compression_level=None if bare else self._level,
            use_dictionary=not bare and _repetitive(rows),
            write_statistics=not bare and _without_large_values(rows),
            store_schema=not bare,
        )
        stream.close()
        return FileBody(sink.parts, 0, sum(map(len, sink.parts)))


class _Sink(io.RawIOBase):
    """Keeps the file in parts. One growing buffer would be copied as it grew, and at the end."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.parts.append(data)
        return len(data)


def _without_large_values(rows: pa.ChunkedArray) -> list[str] | bool:
    """The columns to keep statistics for. Those take up to 8 copies of a column's largest value."""
    if not (large := [chunk for chunk in rows.chunks if chunk.nbytes > LARGE_RECORD_BYTES]):
        return True
    return [
        _column_name(path)
        for path in type_info(rows.type).leaves
        if all(values_at(chunk, path).nbytes <= LARGE_RECORD_BYTES for chunk in large)
    ]


def _column_name(path: Path) -> str:
    return ".".join("list.element" if step is None else step for step in path)


def _repetitive(rows: pa.ChunkedArray) -> list[str]:
    """The columns that are worth a dictionary. For any other it costs both time and space."""
    if len(rows) < _FEW_ROWS:
        return []
    sample = rows[:_SAMPLE].chunks[:_SAMPLE_CHUNKS]
    has_more = len(rows) > min(_GLANCE, len(sample[0]))
    return [
        _column_name(path)
        for path in type_info(rows.type).leaves
        if _repeats(values_at(sample[0], path)[:_GLANCE])
        or (has_more and _repeats(pa.concat_arrays([values_at(c, path)[:_SAMPLE] for c in sample])))
    ]


def _repeats(values: pa.Array) -> bool:
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    count = len(values) - values.null_count
    return bool(count and len(values.unique()) - bool(values.null_count) <= _MOSTLY * count)
