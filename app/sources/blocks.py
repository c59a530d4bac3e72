"""Decrypts, decompresses, decodes and checks a file by the block, in the source's thread."""

import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..compression.endings import COMPRESSIONS, PGP_ENDINGS, READ_ONLY_COMPRESSIONS
from ..compression.reading import STEP_BYTES, decompress
from ..config.columns import ColumnRules
from ..config.fixed_layout import reading_output
from ..config.source_format import Decryption, FileSettings
from ..decoding.base import Locate, Position, ReadContext, RecordLocation
from ..decoding.registry import decoder_of
from ..decoding.streams import as_file, spooled, without_first
from ..errors import ClientError, MalformedError, UnsupportedError
from ..records.arrow.records import ArrowRecords
from ..records.base import Records
from ..schema.apply import apply_schema
from ..state.history import RejectedRecord, escape_surrogates
from .added_fields import AddedFields, with_added_columns
from .listing import ListedFile
from .members import ARCHIVES, chosen_members

_KEPT_TEXT_BYTES = 2000
_RAW_FORMATS = ("blob", "chunks", "file")
_ENDINGS = COMPRESSIONS | READ_ONLY_COMPRESSIONS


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
    settings = context.settings
    if not file.size and not _needs_signature(settings):
        return
    rules = reading_output(rules) if settings.format == "fixed" else rules
    encoding = encoding_of(file.name, settings)
    if encoding.compression in ARCHIVES:
        chunks = _unpacked(chunks, encoding._replace(compression="none"), context)
        yield from _archive_blocks(chunks, encoding.compression, file, context, rules)
    else:
        chunks = _unpacked(chunks, encoding, context)
        chunks = without_first(context.first_byte - first_byte(file, context), chunks)
        yield from _checked_blocks(chunks, file, None, context, rules)


def _archive_blocks(
    chunks: Iterable[bytes], kind: str, file: ListedFile, context: ReadContext, rules: ColumnRules
) -> Iterator[CheckedBlock]:
    """Reads each member as a file. Positions and errors say which member they refer to."""
    with closing(chosen_members(chunks, kind, context)) as members:
        for index, member in members:
            if index < context.start.member or not member.size:
                continue
            name = escape_surrogates(member.name)
            own = context if index == context.start.member else replace(context, resume=None)
            try:
                content = _unpacked(member.chunks, _member_encoding(name, own.settings), own)
                content = without_first(own.first_byte, content)
                for block in _checked_blocks(content, file, name, own, rules):
                    yield replace(block, end=replace(block.end, member=index))
            except ClientError as error:
                reason = _in_member(error.reason, name)
                raise type(error)(reason, record=error.record, field=error.field) from None


def _checked_blocks(
    chunks: Iterable[bytes],
    file: ListedFile,
    member: str | None,
    context: ReadContext,
    rules: ColumnRules,
) -> Iterator[CheckedBlock]:
    settings, rejects = context.settings, context.rejects
    fields = {} if context.keep_originals else settings.add_fields
    added = AddedFields(fields, file, member) if fields else None
    rules = with_added_columns(rules, fields)
    chunks = _observed(chunks, context.on_content) if context.on_content else chunks
    for block in decoder_of(settings).read(chunks, context):
        locate = partial(_locate_in, member, block.locate) if member else block.locate
        groups = {}
        for prefix, records in block.groups.items():
            extended = added.add(records, block.locate, rejects) if added else records
            if (checked := apply_schema(extended, rules, rejects)).size or checked.numbers:
                groups[prefix] = checked
        rejected, rejects.errors = rejected_records(rejects.errors, file, locate), []
        weight = sum(map(_weight, groups.values()))
        yield CheckedBlock(groups, block.end, rejected, locate, weight)


def _observed(chunks: Iterable[bytes], observe: Callable[[bytes], object]) -> Iterator[bytes]:
    for chunk in chunks:
        observe(chunk)
        yield chunk


def _locate_in(member: str, locate: Locate, number: int) -> RecordLocation:
    return locate(number)._replace(member=member)


def _in_member(reason: str, member: str | None) -> str:
    return f"{reason} (in the archive's file {member!r})" if member else reason


def rejected_records(
    errors: Sequence[ClientError], file: ListedFile, locate: Locate
) -> list[RejectedRecord]:
    rows = []
    for error in sorted(errors, key=lambda error: error.record or 0):
        where = RecordLocation() if error.record is None else locate(error.record)
        text = where.text and where.text[:_KEPT_TEXT_BYTES].decode(errors="backslashreplace")
        field = error.field and escape_surrogates(error.field)
        name = escape_surrogates(file.name)
        cause = _in_member(escape_surrogates(error.reason), where.member)
        rows.append(RejectedRecord(name, cause, where.line, where.record, field, text or None))
    return rows


def _weight(records: Records) -> int:
    if not isinstance(records, ArrowRecords):
        return records.size
    names = sum(len(name) + 2 for name in records.table.column_names)
    return records.size + names * len(records.numbers)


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
    encoding = _by_endings(name, settings)
    encrypted = encoding.encrypted or _needs_signature(settings)
    # `gzip` on `a.tar.gz` names only the outer of its two layers.
    is_tar = encoding.compression == "tar" and settings.compression not in ("none", "zip")
    by_setting = settings.compression != "auto" and settings.format != "file" and not is_tar
    compression = settings.compression if by_setting else encoding.compression
    return FileEncoding(encrypted, compression, encoding.inner_name)


def _by_endings(name: str, settings: FileSettings) -> FileEncoding:
    """A blob may be wanted as it is, so fewer endings count for it."""
    is_raw = settings.format in _RAW_FORMATS
    if settings.decrypt:
        encrypted = name.lower().endswith(PGP_ENDINGS)
    else:  # `.asc` also stands for ASCII
        encrypted = not is_raw and name.lower().endswith((".pgp", ".gpg"))
    name = name.rpartition(".")[0] if encrypted else name
    stem, _, ending = name.rpartition(".")
    compression = (COMPRESSIONS if is_raw else _ENDINGS).get(f".{ending.lower()}")
    if not stem or not compression or settings.format == "file":
        return FileEncoding(encrypted, "none", name)
    if not is_raw and compression != "zip" and stem.lower().endswith(".tar"):
        return FileEncoding(encrypted, "tar", stem[: -len(".tar")])
    return FileEncoding(encrypted, compression, stem)


def _member_encoding(name: str, settings: FileSettings) -> FileEncoding:
    if settings.format in _RAW_FORMATS:
        return FileEncoding(False, "none", name)
    encoding = _by_endings(name, settings)
    if encoding.compression in ARCHIVES:  # an archive can be made to hold itself
        reason = "an archive inside an archive is not read; unpack it, or leave it out with members"
        raise UnsupportedError(reason)
    return encoding


def _needs_signature(settings: FileSettings) -> bool:
    return bool(settings.decrypt and settings.decrypt.signed_by)


def unpack(chunks: Iterable[bytes], name: str, context: ReadContext) -> Iterable[bytes]:
    """Decrypts and decompresses to one stream of bytes. With `format: file`, it only decrypts."""
    return _unpacked(chunks, encoding_of(name, context.settings), context)


def _unpacked(
    chunks: Iterable[bytes], encoding: FileEncoding, context: ReadContext
) -> Iterable[bytes]:
    if encoding.encrypted:
        if not context.settings.decrypt:
            raise UnsupportedError("the file is encrypted; set decrypt on the source")
        chunks = _decrypted(chunks, context.settings.decrypt, context)
    if encoding.compression == "zip":
        return _unzipped(chunks, context.spool)
    if encoding.compression not in ("none", "tar"):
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
