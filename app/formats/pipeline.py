"""Combines the declared columns, format, zip archive and encryption of one destination."""

from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from typing import Any

import pyarrow as pa

from ..compression.endings import COMPRESSIONS, PGP_ENDINGS
from ..compression.writing import Compressor, compressor_factory
from ..config.output import LEVELS, NO_LIMIT, OutputSettings
from ..errors import ConfigError, InvalidRecordError
from ..records.arrow.records import ArrowRecords
from ..records.base import Records, Rejects
from ..schema.apply import apply_schema, apply_schema_to_groups
from ..schema.convert import column_type
from ..templates import FileInfo, parse_template
from .avro import Avro
from .base import Chunk, FileBody, Format
from .csv import Csv
from .encryption import Encryptor
from .fixed import Fixed
from .lines import JsonArray, LaidOutText, LineFormat, Text
from .parquet import Parquet
from .table.base import TableFormat
from .table.chunks import TableChunk
from .table.convert import K, TableConverter
from .zip import ZIP_OVERHEAD, entry_name, gzip_to_zip, zip_stream

_FORMATS: dict[str, Callable[[OutputSettings, int], Format[Any]]] = {
    "ndjson": LineFormat,
    "json": JsonArray,
    "csv": Csv,
    "fixed": Fixed,
    "parquet": Parquet,
    "avro": Avro,
    "text": LaidOutText,
    "bytes": Text,
}
_COMPRESSIONS = COMPRESSIONS | {
    ".gzip": "gzip",
    ".zstd": "zstd",
    ".snappy": "snappy",
    **dict.fromkeys((".csv", ".tsv", ".psv", ".txt", ".json", ".jsonl", ".ndjson"), "none"),
}
_NOT_WRITTEN = (".bz2", ".xz", ".lzma", ".7z", ".rar", ".tar", ".tgz", ".tar.gz", ".xlsx")
_COMPRESSED_INSIDE = ("parquet", "avro")


class OutputPipeline:
    """Turns records into chunks (`prepare`), and encoded files into what is uploaded (`wrap`)."""

    def __init__(self, settings: OutputSettings, encryptor: Encryptor | None = None) -> None:
        """`for_name` passes its `encryptor` on, so that a destination has only one."""
        self._configured = settings
        self._by_compression: dict[str, OutputPipeline] = {}
        self._by_name = lru_cache(maxsize=256)(self._find_for_name)  # each batch asks several times
        try:
            if settings.file_name:
                example = parse_template(settings.file_name).example()
                settings = _settings_for_name(settings, example, otherwise="none")
            elif settings.extension:
                ending = f".{settings.extension}"
                otherwise = "none" if settings.format == "fixed" else settings.compression
                settings = _settings_for_name(settings, ending, otherwise)
        except InvalidRecordError as error:
            raise ConfigError(
                f"{'fileName' if settings.file_name else 'extension'}: {error}"
            ) from None
        self.compression = settings.compression
        self._settings = settings
        self._new_compressor = compressor_factory(settings.compression, settings.compression_level)
        limit = settings.max_object_bytes
        if settings.encrypt:
            encryptor = encryptor or Encryptor(settings.encrypt, limit)
            limit = encryptor.inner_limit(limit)
        self.encryptor = encryptor
        if settings.compression == "zip":
            limit -= ZIP_OVERHEAD
        self.format = _FORMATS[settings.format](settings, limit)
        self.extension = self.format.extension + (Encryptor.extension if self.encryptor else "")
        if settings.extension is not None:
            self.extension = settings.extension and "." + settings.extension.removeprefix(".")
        checked = settings.columns is not None or settings.column_names != "any"
        self.is_cheap_to_prepare = not self.format.tabular and not checked
        """Whether preparing costs little more than a pass over the bytes."""
        self.is_cheap_to_encode = not self.format.tabular and settings.compression_level is None
        self.holds_its_name = (
            bool(settings.preamble or settings.trailer) or self.compression == "zip"
        )
        """Whether a file's bytes may depend on its name, time or numbers."""
        self._tables = None
        if isinstance(self.format, TableFormat):
            self._tables = TableConverter(settings, self.format, self.prepare_now)
        self.can_coalesce = bool(self._tables and self._tables.can_coalesce)

    def for_name(self, name: str | None) -> "OutputPipeline":
        """The pipeline for a file that the client named, as its ending may choose the compression.

        Raises `InvalidRecordError` if the ending names one that the file cannot have.
        """
        return self if name is None else self._by_name(name)

    def _find_for_name(self, name: str) -> "OutputPipeline":
        settings = _settings_for_name(self._configured, name, otherwise="none")
        if settings.compression == self._settings.compression:
            return self
        if settings.compression not in self._by_compression:
            named = settings.model_copy(update={"file_name": None})
            self._by_compression[settings.compression] = OutputPipeline(named, self.encryptor)
        return self._by_compression[settings.compression]

    @cached_property
    def plain(self) -> "OutputPipeline":
        """The same format with no size limit, stream compression or encryption."""
        changes: dict[str, object] = dict.fromkeys(("file_name", "extension", "encrypt"))
        changes |= {"max_object_bytes": NO_LIMIT, "compression": self.compression}
        if self._settings.format not in _COMPRESSED_INSIDE:
            changes |= {"compression": "none", "compression_level": None}
        return OutputPipeline(self._settings.model_copy(update=changes))

    def compressor(self, file: FileInfo, max_size: int) -> Compressor | None:
        """For the bytes that `plain` writes, of which there are at most `max_size`."""
        if self.compression == self.plain.compression:
            return None
        stream = self._new_compressor()
        if self.compression != "zip":
            return stream
        return zip_stream(stream, entry_name(self._settings, file), file.time, max_size)

    def apply_schema_to_groups(self, groups: dict[str, Records]) -> dict[str, Records]:
        """An optional step before `prepare`, which saves time for a batch with many prefixes."""
        return apply_schema_to_groups(groups, self._settings)

    def prepare(self, records: Records, rejects: Rejects) -> list[Chunk]:
        if self._tables:
            return [*self._tables.convert(records, rejects)]
        return self.prepare_now(records, rejects)

    def count_cells(self, chunks: list[Chunk]) -> int:
        """The cells, empty ones included, in the chunks that have a table of their own."""
        return sum(chunk.cells for chunk in chunks if isinstance(chunk, TableChunk))

    def coalesce(self, groups: Mapping[K, Records]) -> Mapping[K, Chunk]:
        """Prepares several batches as one table. The groups left out still need `prepare`."""
        return self._tables.coalesce(groups) if self._tables else {}

    def prepare_now(self, records: Records, rejects: Rejects) -> list[Any]:
        """Like `prepare`, but a table's chunks are always `TableChunk`s."""
        records = apply_schema(records, self._settings, rejects)
        return [chunk for chunk in self.format.prepare(records, rejects) if chunk.count]

    def empty_file(self, empty: Records, file: FileInfo) -> FileBody:
        """A file with no records. It has the declared columns, or else any that `empty` names."""
        if declared := self._settings.columns:
            fields = [pa.field(c.name, column_type(c).dtype, not c.required) for c in declared]
        else:
            fields = list(empty.table.schema) if isinstance(empty, ArrowRecords) else []
        return self.format.empty_file(pa.struct(fields), file)

    def check_file(self, file: FileInfo) -> None:
        """Raises if a template cannot take the file's name or record type."""
        self.format.check_file(file)
        if self._settings.compression == "zip":
            entry_name(self._settings, file)

    def wrap(self, body: FileBody) -> FileBody:
        """Puts a finished file into its zip archive, if it has one."""
        if self._settings.compression != "zip":
            return body
        assert body.file
        return gzip_to_zip(body, entry_name(self._settings, body.file), body.file.time)


def _settings_for_name(settings: OutputSettings, name: str, otherwise: str) -> OutputSettings:
    """The settings with the compression that `name` ends in, or `otherwise` if it says none.

    Raises `InvalidRecordError` for an ending that the file's bytes could not match.
    """
    name = name.lower()
    may_be_encrypted = settings.encrypt or settings.format == "bytes"
    if name.endswith((".pgp", ".gpg")) and not may_be_encrypted:
        raise InvalidRecordError(f"ends in {name[-4:]}, but the destination has no encrypt setting")
    if "compression" in settings.model_fields_set:
        return settings
    if settings.encrypt and name.endswith(PGP_ENDINGS):
        name = name.rpartition(".")[0]
    if ending := next(filter(name.endswith, _NOT_WRITTEN), ""):
        raise InvalidRecordError(f"ends in {ending}, which sftpost does not write; use .gz or .zip")
    ending = next(filter(name.endswith, _COMPRESSIONS), "")
    compression = _COMPRESSIONS.get(ending, otherwise)
    if settings.format in _COMPRESSED_INSIDE:
        if ending and compression != "none":
            reason = f"{settings.format} is compressed inside; end in .{settings.format}"
            raise InvalidRecordError(f"ends in {ending}, but {reason}")
        return settings
    low, high = LEVELS.get(compression, (0, -1))
    level = settings.compression_level
    level = level if level is not None and low <= level <= high else None
    return settings.model_copy(update={"compression": compression, "compression_level": level})
