"""`format: file`: hashes, compresses and encrypts a client's file while it arrives."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from ..compression.endings import EXTENSIONS, PGP_ENDINGS
from ..compression.writing import Compressor, compressor_bytes, compressor_factory
from ..config.output import OutputSettings
from ..errors import ConfigError
from ..templates import FileInfo
from ..threads import Offload
from ..units import KIB
from .encryption import EncryptedStream, Encryptor
from .zip import entry_name, zip_stream

_INLINE_BYTES = 256 * KIB
"""Hashing this much takes about as long as handing it to a thread."""
_OTHER_ENDINGS = {"gzip": (".gzip", ".tgz"), "zstd": (".zstd",), "snappy": (".snappy",)}


class Output(Protocol):
    """Takes the bytes as they are stored. It may block, unless they are a whole small file."""

    def __call__(self, data: bytes, /, *, last: bool = False) -> None: ...


class WholeFileFormat:
    """What one destination does to each file: nothing, unless it sets compression or `encrypt`."""

    def __init__(self, settings: OutputSettings) -> None:
        self._settings = settings
        is_set = "compression" in settings.model_fields_set
        self.compression = settings.compression if is_set else "none"
        if settings.entry_name and self.compression != "zip":
            raise ConfigError("entryName: needs compression: zip")
        if settings.compression_level is not None and not is_set:
            raise ConfigError("compressionLevel: needs compression, which is none for format file")
        self._new_compressor = compressor_factory(self.compression, settings.compression_level)
        self.encryptor = Encryptor(settings.encrypt) if settings.encrypt else None
        self.compressor_bytes = compressor_bytes(self.compression, settings.compression_level)

    def stored_name(self, name: str) -> str:
        """`name` with the endings of the compression and encryption that it does not have yet."""
        pgp_ending = Encryptor.extension if self.encryptor else ""
        if self.encryptor and name.lower().endswith(PGP_ENDINGS):
            name, pgp_ending = name[:-4], name[-4:]
        ending = EXTENSIONS[self.compression]
        has_it = name.lower().endswith((ending, *_OTHER_ENDINGS.get(self.compression, ())))
        return name + ("" if has_it else ending) + pgp_ending

    def compressor(self, file: FileInfo, incoming: str, max_size: int) -> Compressor | None:
        """`incoming` is the file's name in the request. Raises if `entryName` cannot take it."""
        if self.compression != "zip":
            return None if self.compression == "none" else self._new_compressor()
        name = entry_name(self._settings, file, None if self.holds_its_name(incoming) else incoming)
        return zip_stream(self._new_compressor(), name, file.time, max_size)

    def holds_its_name(self, incoming: str) -> bool:
        """Whether the stored bytes start with an entry name that is made from the file's own."""
        is_archives_name = not incoming or self.stored_name(incoming) == incoming
        return self.compression == "zip" and bool(self._settings.entry_name or is_archives_name)


@dataclass
class WholeFileEncoder:
    """Passes one file's bytes to `output`. Call `write` for one part at a time, then `close`."""

    _algorithms: Iterable[str] | None
    """The hashes of the received bytes that `digests` gives, besides SHA-256. None for none."""
    _offload: Offload
    _disk: Offload
    _compressor: Compressor | None = None
    _encryptor: Encryptor | None = None
    _output: Output = field(default=lambda *_, **__: None)

    def __post_init__(self) -> None:
        self._is_unchanged = not (self._compressor or self._encryptor)
        is_hashed = self._is_unchanged or self._algorithms is not None
        names = ("sha256", *(self._algorithms or ())) if is_hashed else ()
        self._hashes = {name: hashlib.new(name) for name in names}
        self._stored = self._hashes["sha256"] if self._is_unchanged else hashlib.sha256()
        self._encrypted = self._encryptor and EncryptedStream(self._encryptor, self._store)
        self._is_first = True

    @property
    def digests(self) -> dict[str, bytes]:
        """Of the bytes as they were received, by algorithm."""
        return {name: hash_.digest() for name, hash_ in self._hashes.items()}

    @property
    def stored_sha256(self) -> str:
        return self._stored.hexdigest()

    async def write(self, chunks: list[bytes], *, last: bool) -> None:
        is_small = self._is_first and last and sum(map(len, chunks)) <= _INLINE_BYTES
        self._is_first = False
        if self._is_unchanged and is_small:
            self._pass_through(chunks, last=True)
        elif self._is_unchanged:
            await self._disk(partial(self._pass_through, chunks, last=last))
        else:
            data = await self._offload(partial(self._hash_and_compress, chunks, last=last))
            if self._encrypted:
                await self._encrypted.write(data, last=last)
            elif data or last:
                await self._disk(partial(self._store, data, last=last))

    async def close(self) -> None:
        if self._encrypted:
            await self._encrypted.close()

    def _pass_through(self, chunks: list[bytes], *, last: bool) -> None:
        self._output(self._hash_and_compress(chunks, last=last), last=last)

    def _hash_and_compress(self, chunks: list[bytes], *, last: bool) -> bytes:
        data = b"".join(chunks)
        chunks.clear()
        for hash_ in self._hashes.values():
            hash_.update(data)
        if self._compressor:
            return self._compressor.compress(data) + (self._compressor.finish() if last else b"")
        return data

    def _store(self, data: bytes, *, last: bool = False) -> None:
        self._stored.update(data)
        self._output(data, last=last)
