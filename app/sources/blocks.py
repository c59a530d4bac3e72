"""A file's bytes in, checked records out, a block at a time. Runs in a source's own thread."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass
from importlib import import_module

from ..config.columns import ColumnRules
from ..decoding.base import FileReader, Position, ReadContext, RecordLocation
from ..decoding.streams import without_first
from ..errors import ClientError
from ..records.arrow.records import ArrowRecords
from ..records.base import Records
from ..schema.apply import apply_schema
from ..state.history import RejectedRecord, escape_surrogates
from .added_fields import AddedFields, with_added_columns
from .listing import ListedFile
from .unpacking import encoding_of, unpack

_KEPT_TEXT_BYTES = 2000
_READERS = {
    "ndjson": "lines.read",
    "text": "lines.read",
    "json": "json.reader.read",
    "csv": "csv.file.read",
    "tsv": "csv.file.read",
    "delimited": "csv.file.read",
    "blob": "binary.read_blob",
    "chunks": "binary.read_chunks",
    "parquet": "parquet.reader.read",
    "avro": "avro.reader.read",
}


@dataclass
class CheckedBlock:
    groups: dict[str, Records]
    end: Position
    rejected: list[RejectedRecord]
    locate: Callable[[int], RecordLocation]
    weight: int
    """About the most bytes that its records can come to in a destination."""


def first_byte(file: ListedFile, reading: ReadContext) -> int:
    """Where in the file, as it is on the server, the chunks must start."""
    return reading.first_byte if encoding_of(file.name, reading.settings).is_plain else 0


def read_blocks(
    chunks: Iterable[bytes], file: ListedFile, reading: ReadContext, rules: ColumnRules
) -> Generator[CheckedBlock, None, None]:
    if not file.size:
        return
    settings, rejects = reading.settings, reading.rejects
    fields = {} if reading.keep_originals else settings.add_fields
    added = AddedFields(fields, file) if fields else None
    rules = with_added_columns(rules, fields)
    chunks = unpack(chunks, encoding_of(file.name, settings), reading)
    chunks = without_first(reading.first_byte - first_byte(file, reading), chunks)
    for part in _reader(reading)(chunks, reading):
        groups = {}
        for prefix, records in part.groups.items():
            whole = added.add(records, part.locate, rejects) if added else records
            if (fit := apply_schema(whole, rules, rejects)).size or fit.numbers:
                groups[prefix] = fit
        errors, rejects.errors = rejects.errors, []
        rejected = rejected_records(errors, file, part.locate)
        yield CheckedBlock(
            groups, part.end, rejected, part.locate, sum(map(_weight, groups.values()))
        )


def rejected_records(
    errors: Sequence[ClientError], file: ListedFile, locate: Callable[[int], RecordLocation]
) -> list[RejectedRecord]:
    rows = []
    for error in sorted(errors, key=lambda error: error.record or 0):
        spot = RecordLocation() if error.record is None else locate(error.record)
        text = spot.text and spot.text[:_KEPT_TEXT_BYTES].decode(errors="backslashreplace")
        field = error.field and escape_surrogates(error.field)
        cause = escape_surrogates(error.reason)
        rows.append(
            RejectedRecord(
                escape_surrogates(file.name), cause, spot.line, spot.record, field, text or None
            )
        )
    return rows


def _reader(reading: ReadContext) -> FileReader:
    # Loaded when needed, as the libraries of Parquet and Avro would slow every start.
    settings = reading.settings
    module, name = _READERS["text" if settings.escaped else settings.format].rsplit(".", 1)
    reader: FileReader = getattr(import_module(f"..decoding.{module}", __package__), name)
    return reader


def _weight(records: Records) -> int:
    if not isinstance(records, ArrowRecords):
        return records.size
    names = sum(len(name) + 2 for name in records.table.column_names)
    return records.size + names * len(records.numbers)
