"""Puts a destination's format, columns, zip archive and encryption together."""

from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa

from ..compression.by_name import settings_for_name
from ..config.output import OutputSettings
from ..errors import ConfigError, InvalidRecordError
from ..records.arrow.records import ArrowRecords
from ..records.base import Records
from ..records.rejects import Rejects
from ..schema.apply import apply_schema, apply_schema_to_groups
from ..schema.parse import column_type
from .avro.container import Avro
from .base import Chunk, FileBody, Format
from .csv.writer import Csv
from .encryption import Encryptor
from .lines import Bytes, JsonArray, Ndjson, Text
from .parquet import Parquet
from .table.base import TableFormat
from .table.chunks import TableChunk
from .table.convert import K, TableConverter
from .zip import ZIP_OVERHEAD, gzip_to_zip

_FORMATS: dict[str, Callable[[OutputSettings, int], Format[Any]]] = {
    "ndjson": Ndjson,
    "json": JsonArray,
    "csv": Csv,
    "parquet": Parquet,
    "avro": Avro,
    "text": Text,
    "bytes": Bytes,
}


class OutputPipeline:
    def __init__(self, settings: OutputSettings, encryptor: Encryptor | None = None) -> None:
        """`encryptor` is given by `for_name`, so that a destination has only one."""
        self._configured = settings
        self._by_compression: dict[str, OutputPipeline] = {}
        self._rules = settings = _with_compression_of_extension(settings)
        limit = settings.max_object_bytes
        if settings.encrypt and not encryptor:
            encryptor = Encryptor(settings.encrypt, limit)
        self.encryptor = encryptor
        if self.encryptor:
            limit = self.encryptor.inner_limit(limit)
        if settings.compression == "zip":
            limit -= ZIP_OVERHEAD
        self.format = _FORMATS[settings.format](settings, limit)
        self.extension = self.format.extension + (Encryptor.extension if self.encryptor else "")
        if settings.extension is not None:
            self.extension = settings.extension and "." + settings.extension.removeprefix(".")
        checked = settings.columns is not None or settings.column_names != "any"
        self.is_light = not self.format.tabular and not checked
        """Whether preparing costs little more than a pass over the bytes."""
        self._tables = None
        if isinstance(self.format, TableFormat):
            self._tables = TableConverter(settings, self.format, self._prepare_now)
        self.shares_tables = bool(self._tables and self._tables.can_coalesce)

    def for_name(self, name: str | None) -> "OutputPipeline":
        """The output for a file that its caller has named, whose ending may choose the compression.

        Raises `InvalidRecordError` if the ending names one that the file cannot have.
        """
        if name is None:
            return self
        settings = settings_for_name(self._configured, name, otherwise="none")
        if settings.compression == self._rules.compression:
            return self
        if settings.compression not in self._by_compression:
            self._by_compression[settings.compression] = OutputPipeline(settings, self.encryptor)
        return self._by_compression[settings.compression]

    def shaped(self, groups: dict[str, Records]) -> dict[str, Records]:
        """A batch's groups, after the part of `prepare` that is cheaper for all of them at once."""
        return apply_schema_to_groups(groups, self._rules)

    def prepare(self, records: Records, rejects: Rejects) -> list[Chunk]:
        if self._tables:
            return [*self._tables.convert(records, rejects)]
        return self._prepare_now(records, rejects)

    def cells_of(self, chunks: list[Chunk]) -> int:
        """How many cells, empty ones included, were built for these pieces alone."""
        return sum(chunk.cells for chunk in chunks if isinstance(chunk, TableChunk))

    def prepare_together(self, groups: Mapping[K, Records]) -> Mapping[K, Chunk]:
        """Only if `shares_tables`. The groups that it leaves out still need `prepare`."""
        return self._tables.coalesce(groups) if self._tables else {}

    def _prepare_now(self, records: Records, rejects: Rejects) -> list[Any]:
        records = apply_schema(records, self._rules, rejects)
        return [chunk for chunk in self.format.prepare(records, rejects) if chunk.count]

    def empty_file(self, empty: Records) -> FileBody:
        """A file with no records. It has the declared columns, or else any that `empty` names."""
        if declared := self._rules.columns:
            fields = [pa.field(c.name, column_type(c).dtype, not c.required) for c in declared]
        else:
            fields = list(empty.table.schema) if isinstance(empty, ArrowRecords) else []
        return self.format.empty_file(pa.struct(fields))

    def wrap(self, content: FileBody, name: str) -> FileBody:
        """Puts a finished file into its zip archive, if it has one. `name` is its final name."""
        if self._rules.compression != "zip":
            return content
        return gzip_to_zip(content, name, encrypted=bool(self.encryptor))


def _with_compression_of_extension(settings: OutputSettings) -> OutputSettings:
    if not settings.extension:
        return settings
    try:
        return settings_for_name(settings, f".{settings.extension}", otherwise=settings.compression)
    except InvalidRecordError as error:
        raise ConfigError(f"extension: {error}") from None
