"""Encrypts each finished file to the partner's OpenPGP key."""

import asyncio
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from .. import pgp
from ..config.credentials import CredentialError
from ..config.output import Encryption
from ..errors import ConfigError, RetryableError
from ..subprocess_job import ChildError
from .base import FileBody

_KEY_ROTATION_MARGIN = 2048  # bytes, in case a larger key replaces the one read at the start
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
        size = limit - self._empty_size - _KEY_ROTATION_MARGIN
        size -= size // 1024  # the lengths of partial packets
        return size * _BYTES_IN_ARMOR_LINE // _ARMOR_LINE if self._settings.armor else size

    async def encrypt(self, body: FileBody) -> FileBody:
        """Cancelling it ends the child process."""
        loop, cancelled = asyncio.get_running_loop(), threading.Event()
        try:
            parts = await loop.run_in_executor(self._threads, self._encrypt, body.parts, cancelled)
        finally:
            cancelled.set()
        encrypted = replace(body, parts=parts)
        if encrypted.size > self._limit:
            reason = "the new keys make files larger than maxObjectBytes; restart sftpost"
            raise RetryableError(f"encrypt: {reason}")
        return encrypted

    async def close(self) -> None:
        """Joins the threads. One whose `encrypt` was cancelled may still be ending its child."""
        await asyncio.to_thread(self._threads.shutdown)

    def _encrypt(self, parts: list[bytes], cancelled: threading.Event) -> list[bytes]:
        keys = self._read_keys()
        with _errors_of_setting("encrypt"):
            return pgp.encrypt(parts, *keys, cancelled, armor=self._settings.armor)

    def _size_of_empty_file(self) -> int:
        """Encrypts an empty file to measure the overhead, which also checks the keys."""
        public_key, signer = self._read_keys()
        if signer:
            with _errors_of_setting("encrypt.signWith"):
                pgp.check_signing_key(signer)
        with _errors_of_setting("encrypt"):
            return len(pgp.encrypt_in_process(b"", public_key, signer, armor=self._settings.armor))

    def _read_keys(self) -> tuple[bytes, pgp.PrivateKey | None]:
        settings = self._settings
        with _errors_of_setting("encrypt.publicKey"):
            public_key = settings.public_key.read_bytes()
            pgp.check_public_key(public_key)
        with _errors_of_setting("encrypt.passphrase"):
            passphrase = settings.passphrase.read() if settings.passphrase else None
        if settings.sign_with is None:
            return public_key, None
        with _errors_of_setting("encrypt.signWith"):
            return public_key, pgp.PrivateKey(settings.sign_with.read_bytes(), passphrase)


@contextmanager
def _errors_of_setting(setting: str) -> Iterator[None]:
    try:
        yield
    except (pgp.PgpError, ChildError, CredentialError) as error:
        raise RetryableError(f"{setting}: {error}") from None
