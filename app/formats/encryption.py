"""Encrypts each finished file to the partner's OpenPGP key."""

import asyncio
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from queue import SimpleQueue

from .. import pgp
from ..config.credentials import CredentialError
from ..config.output import Encryption
from ..errors import BufferFullError, ConfigError, RetryableError
from ..subprocess_job import ChildError
from .base import FileBody

_KEY_ROTATION_MARGIN = 2048  # bytes, in case a larger key replaces the one read at the start
_ARMOR_LINE, _BYTES_IN_ARMOR_LINE = 65, 48
_PARALLEL_FILES = 2
_PARALLEL_STREAMS = 16
"""Each has a child process of about 35 MiB for as long as its client is sending."""
_STREAM_SLOT_SECS = 30


class Encryptor:
    """Encrypts one destination's files. It reads the keys for each file, so they can be rotated."""

    extension = ".pgp"

    def __init__(self, settings: Encryption, limit: float = math.inf) -> None:
        self.stream_slots = asyncio.Semaphore(_PARALLEL_STREAMS)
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

    def encrypt_stream(
        self, chunks: Iterable[bytes], output: Callable[[bytes], None], cancelled: threading.Event
    ) -> None:
        """Blocks until done. It has no timeout, as `chunks` may come slowly."""
        keys, armor = self._read_keys(), self._settings.armor
        with _errors_of_setting("encrypt"):
            encrypted = pgp.encrypt_stream(chunks, *keys, cancelled, math.inf, armor=armor)
            with closing(encrypted):
                for data in encrypted:
                    output(data)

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


class EncryptedStream:
    """Encrypts one file while it arrives, so that no plain text is written to disk."""

    def __init__(self, encryptor: Encryptor, output: Callable[..., None]) -> None:
        """`output` is called in a thread. For a small file it is called once, with `last=True`."""
        self._encryptor, self._output = encryptor, output
        self._start = bytearray()
        self._input: SimpleQueue[tuple[bytes, Future[None]] | None] = SimpleQueue()
        self._cancelled = threading.Event()
        self._child: asyncio.Future[None] | None = None

    async def write(self, data: bytes, *, last: bool) -> None:
        """Returns when the child process has taken `data`. After the last, when it has ended."""
        if self._child is None:
            self._start += data
            if len(self._start) <= pgp.SMALL_FILE_BYTES:
                if last:
                    body = await self._encryptor.encrypt(FileBody([bytes(self._start)], 0))
                    await asyncio.to_thread(self._output, b"".join(body.parts), last=True)
                return
            data, self._start = bytes(self._start), bytearray()
            self._child = await self._start_child()
        taken: Future[None] = Future()
        self._input.put((data, taken))
        if last:
            self._input.put(None)
        awaited = [self._child] if last else [self._child, asyncio.wrap_future(taken)]
        done, _ = await asyncio.wait(awaited, timeout=pgp.STALL_SECS, return_when=FIRST_COMPLETED)
        if not done:
            raise RetryableError(f"encrypt: the child process took nothing for {pgp.STALL_SECS} s")
        if self._child.done():
            self._child.result()

    async def close(self) -> None:
        """Ends the child process, if it has not finished, and joins its thread."""
        self._cancelled.set()
        self._input.put(None)
        if self._child:
            await asyncio.wait([self._child])

    async def _start_child(self) -> asyncio.Future[None]:
        try:
            async with asyncio.timeout(_STREAM_SLOT_SECS):
                await self._encryptor.stream_slots.acquire()
        except TimeoutError:
            raise BufferFullError(f"{_PARALLEL_STREAMS} files are being encrypted; retry") from None
        thread = ThreadPoolExecutor(1, thread_name_prefix="encrypt")
        arguments = self._chunks(), self._output, self._cancelled
        child = asyncio.wrap_future(thread.submit(self._encryptor.encrypt_stream, *arguments))
        thread.shutdown(wait=False)
        child.add_done_callback(self._on_child_end)
        return child

    def _on_child_end(self, child: asyncio.Future[None]) -> None:
        self._encryptor.stream_slots.release()
        child.exception()  # or asyncio would log the error of a child that `close` ended

    def _chunks(self) -> Iterator[bytes]:
        for data, taken in iter(self._input.get, None):
            yield data
            taken.set_result(None)


@contextmanager
def _errors_of_setting(setting: str) -> Iterator[None]:
    try:
        yield
    except (pgp.PgpError, ChildError, CredentialError) as error:
        raise RetryableError(f"{setting}: {error}") from None
