"""Decrypts, decompresses, decodes and checks a file by the block, in the source's thread."""

import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow as pa

from ..compression.endings import COMPRESSIONS, PGP_ENDINGS
from ..compression.reading import STEP_BYTES, decompress
from ..config.columns import Column, ColumnRules
from ..config.source_format import Decryption, FileSettings
from ..decoding.base import Position, ReadContext, RecordLocation
from ..decoding.registry import decoder_of
from ..decoding.streams import as_file, spooled, without_first
from ..errors import ClientError, InvalidRecordError, MalformedError, UnsupportedError
from ..records.arrow.records import ArrowRecords
from ..records.base import Lines, Records, Rejects
from ..records.json.records import JsonRecords
from ..schema.apply import apply_schema
from ..state.history import RejectedRecord, escape_surrogates
from .listing import ListedFile

Locate = Callable[[int], RecordLocation]
"""Gives the place in the file of the record with that number."""

_KEPT_TEXT_BYTES = 2000
_ADDED_TYPES = {"path": "string", "modTime": "timestamp", "offset": "int64"}
_NAME_TAKEN = "is in the record already; give addFields another name"
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@dataclass
class CheckedBlock:
    """A `RecordBlock` after `addFields` and the declared columns, with the records it left out."""

    groups: dict[str, Records]
    end: Position
    rejected: list[RejectedRecord]
    locate: Locate
    weight: int
    """About the most bytes that its records can come to in a destination."""


def first_byte(file: ListedFile, context: ReadContext) -> int:
    """Where in the file, as it is on the server, the chunks must start."""
    return context.first_byte if encoding_of(file.name, context.settings).is_plain else 0


def read_blocks(
    chunks: Iterable[bytes], file: ListedFile, context: ReadContext, rules: ColumnRules
) -> Generator[CheckedBlock, None, None]:
    settings, rejects = context.settings, context.rejects
    if not file.size and not _needs_signature(settings):
        return
    fields = {} if context.keep_originals else settings.add_fields
    added = AddedFields(fields, file) if fields else None
    rules = _with_added_columns(rules, fields)
    chunks = unpack(chunks, file.name, context)
    chunks = without_first(context.first_byte - first_byte(file, context), chunks)
    for block in decoder_of(settings).read(chunks, context):
        groups = {}
        for prefix, records in block.groups.items():
            extended = added.add(records, block.locate, rejects) if added else records
            if (checked := apply_schema(extended, rules, rejects)).size or checked.numbers:
                groups[prefix] = checked
        rejected, rejects.errors = rejected_records(rejects.errors, file, block.locate), []
        weight = sum(map(_weight, groups.values()))
        yield CheckedBlock(groups, block.end, rejected, block.locate, weight)


def rejected_records(
    errors: Sequence[ClientError], file: ListedFile, locate: Locate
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


def _with_added_columns(rules: ColumnRules, fields: Mapping[str, str]) -> ColumnRules:
    """Declared columns need not list the added fields."""
    if not rules.columns:
        return rules
    declared = {name for column in rules.columns for name in (column.name, column.field)}
    added = [Column(name=n, type=_ADDED_TYPES[fields[n]]) for n in fields if n not in declared]
    return rules.model_copy(update={"columns": rules.columns + added})


class AddedFields:
    """`addFields`: copies a file's path or time, or a record's offset, into each of its records."""

    def __init__(self, fields: Mapping[str, str], file: ListedFile) -> None:
        time = None
        if file.modified is not None:
            time = datetime.fromtimestamp(file.modified, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        self._fields = fields
        self._values = {"path": escape_surrogates(file.name), "modTime": time}
        self._keys = {name: msgspec.json.encode(name) for name in fields}

    def add(self, records: Records, locate: Locate, rejects: Rejects) -> Records:
        if isinstance(records, ArrowRecords):
            return self._to_table(records, locate)
        blocks = [self._without_clashes(block, rejects) for block in records.json_lines(rejects)]
        return JsonRecords([self._to_lines(block, locate) for block in blocks if block.count])

    def _to_table(self, records: ArrowRecords, locate: Locate) -> ArrowRecords:
        columns = dict(zip(records.table.column_names, records.table.columns, strict=True))
        for name, what in self._fields.items():
            if name in columns:
                raise InvalidRecordError(_NAME_TAKEN, field=name)
            if what == "offset":
                columns[name] = pa.array([locate(n).offset for n in records.numbers], pa.int64())
            else:
                value = pa.scalar(self._values[what], pa.string())
                columns[name] = pa.repeat(value, len(records.numbers))
        return replace(records, table=pa.table(columns))

    def _to_lines(self, block: Lines, locate: Locate) -> Lines:
        encode = msgspec.json.encode
        members = [
            [b"%b:%b" % (self._keys[name], encode(locate(n).offset)) for n in block.numbers]
            if what == "offset"
            else repeat(b"%b:%b" % (self._keys[name], encode(self._values[what])))
            for name, what in self._fields.items()
        ]
        lines = []
        for line, *added in zip(block.values(), *members, strict=False):
            start = line.rstrip()[:-1].rstrip()
            lines.append(b"%b%b%b}" % (start, b"," * (start[-1:] != b"{"), b",".join(added)))
        return Lines.of(lines, block.numbers)

    def _without_clashes(self, block: Lines, rejects: Rejects) -> Lines:
        def check(line: bytes) -> bytes:
            if taken := self._keys.keys() & _members(line).keys():
                raise InvalidRecordError(_NAME_TAKEN, field=min(taken))
            return line

        # Parse the lines only if one may hold such a key, as it is or escaped.
        needles = (b"\\u", b"\\/", *self._keys.values())
        return block.convert(check, rejects) if any(s in block.data for s in needles) else block


class FileEncoding(NamedTuple):
    """The encryption and compression around a file's content."""

    encrypted: bool
    compression: str
    inner_name: str
    """The file's name without their endings."""

    @property
    def is_plain(self) -> bool:
        return not self.encrypted and self.compression == "none"


def encoding_of(name: str, settings: FileSettings) -> FileEncoding:
    if settings.decrypt:
        has_ending = name.lower().endswith(PGP_ENDINGS)
    else:  # `.asc` also stands for ASCII, and a blob may be wanted as it is
        is_raw = settings.format in ("blob", "chunks", "file")
        has_ending = not is_raw and name.lower().endswith((".pgp", ".gpg"))
    encrypted = has_ending or _needs_signature(settings)
    name = name.rpartition(".")[0] if has_ending else name
    if settings.format == "file":
        return FileEncoding(encrypted, "none", name)
    stem, _, ending = name.rpartition(".")
    by_ending = COMPRESSIONS.get(f".{ending.lower()}") if stem else None
    compression = (by_ending or "none") if settings.compression == "auto" else settings.compression
    return FileEncoding(encrypted, compression, stem if by_ending else name)


def _needs_signature(settings: FileSettings) -> bool:
    return bool(settings.decrypt and settings.decrypt.signed_by)


def unpack(chunks: Iterable[bytes], name: str, context: ReadContext) -> Iterable[bytes]:
    """Decrypts and decompresses. With `format: file`, it only decrypts."""
    encoding = encoding_of(name, context.settings)
    if encoding.encrypted:
        if not context.settings.decrypt:
            raise UnsupportedError("the file is encrypted; set decrypt on the source")
        chunks = _decrypted(chunks, context.settings.decrypt, context)
    if encoding.compression == "zip":
        return _unzipped(chunks, context.spool)
    if encoding.compression != "none":
        return decompress(encoding.compression, as_file(chunks))
    return chunks


def _unzipped(chunks: Iterable[bytes], spool: Path | None) -> Iterator[bytes]:
    with spooled(chunks, spool) as file:
        yield from decompress("zip", file)


def decryption_errors(settings: FileSettings) -> list[str]:
    """What is wrong with the keys in `decrypt`, if there are any."""
    if settings.decrypt:
        from .. import pgp

        try:
            pgp.check_decryption_key(pgp.PrivateKey(*_key(settings.decrypt)))
        except pgp.PgpError as error:
            return [f"decrypt.privateKey: {error}"]
        try:
            if settings.decrypt.signed_by:
                pgp.check_verification_key(settings.decrypt.signed_by.read_bytes())
        except pgp.PgpError as error:
            return [f"decrypt.signedBy: {error}"]
    return []


def _key(settings: Decryption) -> tuple[bytes, str | None]:
    passphrase = settings.passphrase.read() if settings.passphrase else None
    return settings.private_key.read_bytes(), passphrase


def _decrypted(chunks: Iterable[bytes], key: Decryption, context: ReadContext) -> Iterator[bytes]:
    from .. import pgp  # slow to load

    with tempfile.TemporaryDirectory(dir=context.spool) as folder:
        encrypted, plain = Path(folder, "encrypted"), Path(folder, "plain")
        with encrypted.open("wb") as file:
            file.writelines(chunks)
        private_key = pgp.PrivateKey(*_key(key))
        signed_by = key.signed_by.read_bytes() if key.signed_by else None
        try:
            pgp.decrypt_file(encrypted, plain, private_key, context.abandoned, signed_by)
        except pgp.PgpError as error:
            verb = "decrypted and verified" if signed_by else "decrypted"
            raise MalformedError(f"the file cannot be {verb}: {error}") from None
        opened = plain.open("rb")
    with opened:
        yield from iter(partial(opened.read, STEP_BYTES), b"")
