"""Encrypts each finished file to the partner's OpenPGP key."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from .. import pgp
from ..config.credentials import CredentialError
from ..config.output import Encryption
from ..errors import ConfigError, RetryableError
from ..subprocess_job import ChildError
from .base import FileBody

_ROOM_FOR_A_LARGER_KEY = 2048
_ARMOR_LINE, _BYTES_IN_ARMOR_LINE = 65, 48
_PARALLEL_FILES = 2


class Encryptor:
    """Encrypts one destination's files. It reads the keys for each file, so they can be rotated."""

    extension = ".pgp"

    def __init__(self, settings: Encryption, limit: int) -> None:
        self._settings = settings
        self._limit = limit
        # These threads wait for child processes. In the shared threads, that wait would delay
        # the batches of other destinations.
        self._threads = ThreadPoolExecutor(_PARALLEL_FILES, thread_name_prefix="encrypt")
        try:
            self._empty_size = self._size_of_empty_file()
        except RetryableError as error:
            raise ConfigError(str(error)) from None

    def inner_limit(self, limit: int) -> int:
        """The largest content that is sure to be within `limit` once encrypted."""
        room = limit - self._empty_size - _ROOM_FOR_A_LARGER_KEY
        room -= room // 1024  # the lengths of partial packets
        return room * _BYTES_IN_ARMOR_LINE // _ARMOR_LINE if self._settings.armor else room

    async def encrypt(self, content: FileBody) -> FileBody:
        """Cancelling it ends the child process."""
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        try:
            chunks = await loop.run_in_executor(
                self._threads, self._encrypt, content.chunks, abandoned
            )
        finally:
            abandoned.set()
        encrypted = FileBody(chunks, content.records, content.unpacked_size)
        if encrypted.size > self._limit:
            raise RetryableError(
                "encrypt: the new keys make files larger than maxObjectBytes; restart sftpost"
            )
        return encrypted

    def _encrypt(self, chunks: list[bytes], abandoned: threading.Event) -> list[bytes]:
        keys = self._read_keys()
        with _blaming("encrypt"):
            return pgp.encrypt(chunks, *keys, abandoned, armor=self._settings.armor)

    def _size_of_empty_file(self) -> int:
        """Also proves that the keys work."""
        public_key, signer = self._read_keys()
        if signer:
            with _blaming("encrypt.signWith"):
                pgp.check_signing_key(signer)
        with _blaming("encrypt"):
            return len(pgp.encrypt_in_process(b"", public_key, signer, armor=self._settings.armor))

    def _read_keys(self) -> tuple[bytes, pgp.PrivateKey | None]:
        settings = self._settings
        with _blaming("encrypt.publicKey"):
            public_key = settings.public_key.read_bytes()
            pgp.check_public_key(public_key)
        with _blaming("encrypt.passphrase"):
            passphrase = settings.passphrase.read() if settings.passphrase else None
        if settings.sign_with is None:
            return public_key, None
        with _blaming("encrypt.signWith"):
            return public_key, pgp.PrivateKey(settings.sign_with.read_bytes(), passphrase)


@contextmanager
def _blaming(setting: str) -> Iterator[None]:
    try:
        yield
    except (pgp.PgpError, ChildError, CredentialError) as error:
        raise RetryableError(f"{setting}: {error}") from None
