"""Unpacks, decodes and checks a source's file, a block at a time. Runs in the source's thread."""

from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass

from ..config.columns import ColumnRules
from ..decoding.base import Position, ReadContext, RecordLocation
from ..decoding.registry import decoder_of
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


@dataclass
class CheckedBlock:
    """A `RecordBlock` after `addFields` and the declared columns, with the records it left out."""

    groups: dict[str, Records]
    end: Position
    rejected: list[RejectedRecord]
    locate: Callable[[int], RecordLocation]
    weight: int
    """About the most bytes that its records can come to in a destination."""


def first_byte(file: ListedFile, context: ReadContext) -> int:
    """Where in the file, as it is on the server, the chunks must start."""
    return context.first_byte if encoding_of(file.name, context.settings).is_plain else 0


def read_blocks(
    chunks: Iterable[bytes], file: ListedFile, context: ReadContext, rules: ColumnRules
) -> Generator[CheckedBlock, None, None]:
    if not file.size:
        return
    settings, rejects = context.settings, context.rejects
    fields = {} if context.keep_originals else settings.add_fields
    added = AddedFields(fields, file) if fields else None
    rules = with_added_columns(rules, fields)
    chunks = unpack(chunks, encoding_of(file.name, settings), context)
    chunks = without_first(context.first_byte - first_byte(file, context), chunks)
    for block in decoder_of(settings).read(chunks, context):
        groups = {}
        for prefix, records in block.groups.items():
            extended = added.add(records, block.locate, rejects) if added else records
            if (checked := apply_schema(extended, rules, rejects)).size or checked.numbers:
                groups[prefix] = checked
        errors, rejects.errors = rejects.errors, []
        rejected = rejected_records(errors, file, block.locate)
        weight = sum(map(_weight, groups.values()))
        yield CheckedBlock(groups, block.end, rejected, block.locate, weight)


def rejected_records(
    errors: Sequence[ClientError], file: ListedFile, locate: Callable[[int], RecordLocation]
) -> list[RejectedRecord]:
    rows = []
    for error in sorted(errors, key=lambda error: error.record or 0):
        where = RecordLocation() if error.record is None else locate(error.record)
        text = where.text and where.text[:_KEPT_TEXT_BYTES].decode(errors="backslashreplace")
        field = error.field and escape_surrogates(error.field)
        name, cause = escape_surrogates(file.name), escape_surrogates(error.reason)
        rows.append(RejectedRecord(name, cause, where.line, where.record, field, text or None))
    return rows


def _weight(records: Records) -> int:
    if not isinstance(records, ArrowRecords):
        return records.size
    names = sum(len(name) + 2 for name in records.table.column_names)
    return records.size + names * len(records.numbers)
