"""Decrypts and decompresses a source's file, as its ending or the settings say."""

import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..compression.endings import COMPRESSIONS, PGP_ENDINGS
from ..compression.reading import STEP_BYTES, decompress
from ..config.source_format import Decryption, FileSettings
from ..decoding.base import ReadContext
from ..decoding.streams import as_file, spooled
from ..errors import MalformedError, UnsupportedError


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
        encrypted = name.lower().endswith(PGP_ENDINGS)
    else:  # `.asc` also stands for ASCII, and a blob may be wanted as it is
        is_raw = settings.format in ("blob", "chunks")
        encrypted = not is_raw and name.lower().endswith((".pgp", ".gpg"))
    name = name.rpartition(".")[0] if encrypted else name
    stem, _, ending = name.rpartition(".")
    by_ending = COMPRESSIONS.get(f".{ending.lower()}") if stem else None
    compression = (by_ending or "none") if settings.compression == "auto" else settings.compression
    return FileEncoding(encrypted, compression, stem if by_ending else name)


def unpack(
    chunks: Iterable[bytes], encoding: FileEncoding, context: ReadContext
) -> Iterable[bytes]:
    if encoding.encrypted:
        if not context.settings.decrypt:
            raise UnsupportedError("the file is encrypted; set decrypt on the source")
        chunks = _decrypted(chunks, context.settings.decrypt, context)
    if encoding.compression == "zip":
        return _unzipped(chunks, context.spool)
    if encoding.compression != "none":
        return decompress(encoding.compression, as_file(chunks))
    return chunks


def decryption_errors(settings: FileSettings) -> list[str]:
    """What is wrong with the `decrypt` key, if there is one."""
    if not settings.decrypt:
        return []
    from .. import pgp

    try:
        pgp.check_decryption_key(pgp.PrivateKey(*_key(settings.decrypt)))
    except pgp.PgpError as error:
        return [f"decrypt.privateKey: {error}"]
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
        try:
            pgp.decrypt_file(encrypted, plain, pgp.PrivateKey(*_key(key)), context.abandoned)
        except pgp.PgpError as error:
            raise MalformedError(f"the file cannot be decrypted: {error}") from None
        opened = plain.open("rb")
    with opened:
        yield from iter(partial(opened.read, STEP_BYTES), b"")


def _unzipped(chunks: Iterable[bytes], spool: Path | None) -> Iterator[bytes]:
    with spooled(chunks, spool) as file:
        yield from decompress("zip", file)
