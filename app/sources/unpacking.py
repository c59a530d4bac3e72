"""Takes off a file's encryption and compression, as its ending or the settings say."""

import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..compression.reading import STEP_BYTES, decompress
from ..compression.unzip import unzip
from ..config.source_format import Decryption, FileSettings
from ..decoding.base import ReadContext
from ..decoding.streams import as_file, spooled
from ..errors import MalformedError, UnsupportedError

_COMPRESSIONS = {"gz": "gzip", "zst": "zstd", "lz4": "lz4", "sz": "snappy", "zip": "zip"}


class FileEncoding(NamedTuple):
    encrypted: bool
    compression: str
    inner_name: str

    @property
    def is_plain(self) -> bool:
        return not self.encrypted and self.compression == "none"


def encoding_of(name: str, settings: FileSettings) -> FileEncoding:
    stem, _, ending = name.rpartition(".")
    encrypted = ending.lower() in (("pgp", "gpg", "asc") if settings.decrypt else ("pgp", "gpg"))
    if settings.format in ("blob", "chunks") and not settings.decrypt:
        encrypted = False  # its bytes may be what is wanted
    name = stem if encrypted else name
    stem, _, ending = name.rpartition(".")
    by_ending = _COMPRESSIONS.get(ending.lower()) if stem else None
    compression = (by_ending or "none") if settings.compression == "auto" else settings.compression
    return FileEncoding(encrypted, compression, stem if by_ending else name)


def unpack(chunks: Iterable[bytes], packing: FileEncoding, reading: ReadContext) -> Iterable[bytes]:
    if packing.encrypted:
        if not reading.settings.decrypt:
            raise UnsupportedError("the file is encrypted; set decrypt on the source")
        chunks = _decrypted(chunks, reading.settings.decrypt, reading)
    if packing.compression == "zip":
        return _unzipped(chunks, reading.spool)
    if packing.compression != "none":
        return decompress(packing.compression, as_file(chunks))
    return chunks


def decryption_errors(settings: FileSettings) -> list[str]:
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


def _decrypted(chunks: Iterable[bytes], key: Decryption, reading: ReadContext) -> Iterator[bytes]:
    from .. import pgp  # slow to load

    with tempfile.TemporaryDirectory(dir=reading.spool) as folder:
        sealed, plain = Path(folder, "sealed"), Path(folder, "plain")
        with sealed.open("wb") as file:
            file.writelines(chunks)
        try:
            pgp.decrypt_file(sealed, plain, pgp.PrivateKey(*_key(key)), reading.abandoned)
        except pgp.PgpError as error:
            raise MalformedError(f"the file cannot be decrypted: {error}") from None
        opened = plain.open("rb")
    with opened:
        yield from iter(partial(opened.read, STEP_BYTES), b"")


def _unzipped(chunks: Iterable[bytes], spool: Path | None) -> Iterator[bytes]:
    with spooled(chunks, spool) as file:
        yield from unzip(file)
