"""Parquet, compressed column by column inside the file."""

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from ..config.output import OutputSettings
from ..records.base import Records
from ..records.lines import BLOCK_BYTES
from ..records.nested import Path
from ..records.rejects import Rejects
from .base import Content
from .stored_types import typed_blocks
from .table_format import Block, TableFormat

# The fastest levels whose files stay within 1.25x of the usual tool's default.
_DEFAULT_LEVELS = {"gzip": 1, "zstd": 1}
_FILE_OVERHEAD, _COLUMN_OVERHEAD, _LEVEL_OVERHEAD = 1024, 160, 48


class Parquet(TableFormat):
    extension = ".parquet"

    def __init__(self, settings: OutputSettings, limit: int) -> None:
        super().__init__(settings, limit, limit)
        self._compression = settings.compression  # Arrow's lz4 is LZ4_RAW
        self._level = settings.compression_level or _DEFAULT_LEVELS.get(settings.compression)

    def blocks(self, records: Records, rejects: Rejects) -> tuple[list[Block], bool]:
        return typed_blocks(records, rejects, {})

    def overhead(self, leaves: Iterable[Path]) -> int:
        steps = [step or "" for path in leaves for step in path]
        names = 2 * len("".join(steps).encode()) + _LEVEL_OVERHEAD * len(steps)
        return _FILE_OVERHEAD + _COLUMN_OVERHEAD * sum(1 for _ in leaves) + names

    def write(
        self, chunks: Iterable[pa.StructArray], kind: pa.StructType, *, bare: bool
    ) -> Content:
        sink = pa.BufferOutputStream()
        pq.write_table(
            pa.Table.from_batches(map(pa.RecordBatch.from_struct_array, chunks)),
            sink,
            compression="none" if bare else self._compression,
            compression_level=None if bare else self._level,
            use_dictionary=not bare,
            write_statistics=not bare,
            store_schema=not bare,
        )
        data = memoryview(sink.getvalue())
        parts = [bytes(data[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES)]
        return Content(parts, 0, len(data))
