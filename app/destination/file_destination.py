"""A destination with `format: file`, which takes whole files."""

import asyncio
import hashlib
import posixpath
from collections.abc import Hashable
from contextlib import aclosing, closing
from functools import partial

from .. import paths
from ..config.destination import ServerDestination
from ..delivery.deliverer import Deliverer
from ..delivery.spool import IN_MEMORY_BYTES, Spool, SpooledBody
from ..delivery.upload import DeliveryResult
from ..errors import (
    BufferFullError,
    InvalidRecordError,
    MalformedError,
    RetryableError,
    SftpostError,
    ShuttingDownError,
)
from ..formats.whole_file import WholeFileEncoder, WholeFileFormat
from ..pgp import SMALL_FILE_BYTES
from ..receipts import Outcome, Receipt
from ..tasks import TaskSet
from ..templates import FileInfo, parse_template
from ..threads import Offload
from ..units import KIB, MIB
from .destination import Destination
from .failures import NOT_LANDED, outcome_label
from .file_request import FileHeaders, FileRequest, check_file_size, read_blocks
from .file_transfer import FileTransfer
from .idempotency import IdempotencyCache, IdempotencyEntry
from .naming import FileNamer, check_record_type
from .request import CancelScope, DisconnectWatcher

_BLOCK_BYTES = 64 * KIB, 3 * MIB // 2
"""The least and most of a body that a thread gets at once. From 2 MiB, allocating is slower."""
_ALL_BLOCKS_BYTES = 8 * MIB
"""The bodies that are arriving share this much."""
_CLEAN_UP_SECS = 2.0
"""How long a refusal waits for its temporary file to be removed."""


class FileDestination(Destination):
    """Checks each request, recognises a repeated one, and gives it a `FileTransfer`."""

    def __init__(
        self,
        settings: ServerDestination,
        deliverer: Deliverer,
        spool: Spool,
        offload: Offload,
        disk: Offload,
    ) -> None:
        """`offload` runs the work of the processor, and `disk` the calls to the spool's disk."""
        super().__init__(deliverer, settings.buffer_bytes)
        self._settings, self._offload, self._disk = settings, offload, disk
        self._format = WholeFileFormat(settings)
        self._namer = FileNamer(settings.prefix_template, settings, "")
        self._now = asyncio.get_running_loop().time
        self._idempotency = IdempotencyCache(self._now, by_content=not settings.replaces)
        self._tasks, self._closing = TaskSet(), TaskSet()
        self._receiving: dict[CancelScope, SftpostError | None] = {}
        """The bodies that are arriving, each with the error that has ended it early."""
        self._held = self._transfers = 0
        self._draining = False
        self._bytes_per_file = IN_MEMORY_BYTES + self._format.compressor_bytes
        self._bytes_per_file += SMALL_FILE_BYTES if settings.encrypt else 0
        self.spool = spool.share(settings.spool_bytes)
        self._metrics.spool_bytes.set_function(lambda: self.spool.used)
        self._metrics.spool_limit.set(self.spool.limit)

    @property
    def draining(self) -> bool:
        return self._draining

    @property
    def held_requests(self) -> int:
        return self._held

    @property
    def open_files(self) -> int:
        return len(self._receiving)

    @property
    def buffer_bytes(self) -> int:
        return self._transfers * self._bytes_per_file

    async def put(self, request: FileRequest) -> Outcome:
        is_new = True
        self._held += 1
        try:
            entry, is_new = await self._accept(request)
            with closing(DisconnectWatcher(request, self._tasks)) as client:
                client.on_disconnect = partial(self._idempotency.on_disconnect, entry)
                started = self._now()
                outcome = await client.wait_for(entry.receipt)
                self._metrics.hold_seconds.observe(self._now() - started)
        except SftpostError as error:
            outcome = Outcome(error.with_traceback(None))
        finally:
            self._held -= 1
        self._metrics.batches[outcome_label(outcome, is_new=is_new)].inc()
        return outcome

    async def drain(self) -> None:
        self._draining = True
        while self._held or self._transfers:  # noqa: ASYNC110 - only at shutdown
            await asyncio.sleep(0.02)

    async def stop(self) -> None:
        self._draining = True
        for scope in self._receiving:
            self._interrupt(scope, ShuttingDownError(NOT_LANDED))
        while self._receiving:  # noqa: ASYNC110 - only at shutdown
            await asyncio.sleep(0.01)
        await self._tasks.cancel_and_wait()
        await self._closing.wait()
        await self._deliverer.stop()
        if self._format.encryptor:
            await self._format.encryptor.close()

    async def _accept(self, request: FileRequest) -> tuple[IdempotencyEntry, bool]:
        """Receives the body. Returns the entry that gets its outcome, and whether it is new."""
        if self._draining:
            raise ShuttingDownError("sftpost is shutting down; retry")
        headers, token = request.file_headers(), request.token and request.token.name
        key = (token, headers.idempotency_key) if headers.idempotency_key else None
        file = self._name(headers, request.token.prefix if request.token else "")
        check_file_size(headers.length or 0, self._settings.max_file_bytes)
        has_outcome = self._idempotency.has_outcome(key)
        transfer = self._new_transfer(file, headers, only_hash=has_outcome)
        self._transfers += 1
        try:
            # With `ifExists: replace`, the start fixes a file's place in the order. Otherwise a
            # small file gains nothing from an early start, and a repeat is rarely needed.
            is_large = headers.length is None or headers.length > IN_MEMORY_BYTES
            is_repeat = key in self._idempotency
            if not has_outcome and (self._settings.replaces or (is_large and not is_repeat)):
                transfer.start_upload()
            await self._receive(request, transfer, key)
            digests = transfer.encoder.digests
            for name, wanted in [*headers.digests, *request.trailer_digests()]:
                if name not in digests:
                    raise MalformedError("a Content-Digest that follows the body must be sha-256")
                if digests[name] != wanted:
                    raise MalformedError("the body does not match its Content-Digest")
            if has_outcome and not self._idempotency.has_outcome(key):
                raise RetryableError("the Idempotency-Key has just expired; retry")
            place = headers.path, headers.prefix, headers.record_type, headers.file_name
            fingerprint = hashlib.sha256(ascii((token, place)).encode() + digests["sha256"])
            entry, is_new = self._idempotency.begin(fingerprint.digest(), key)
        except BaseException:
            await self._discard(transfer)
            raise
        if is_new:
            self._tasks.start(self._land(transfer, entry.receipt))
        else:
            await self._discard(transfer)
        return entry, is_new

    def _name(self, headers: FileHeaders, tenant_prefix: str) -> FileInfo:
        check_record_type(headers.record_type)
        folder, incoming = posixpath.split(headers.path)
        given, template = headers.file_name, self._settings.file_name
        if given is not None and (problem := paths.name_problem(given)):
            raise InvalidRecordError(f"X-File-Name {problem}")
        if problem := paths.prefix_problem(headers.path, 0):
            raise InvalidRecordError(f"the path {problem}")
        needs_name = not template or parse_template(template).names & {"name", "stem"}
        if needs_name and given is None and not incoming:
            raise InvalidRecordError("the URL ends in /; add the file's name after /files/")
        name = None if given is None and template else self._format.stored_name(given or incoming)
        own = self._namer.prefix(headers.record_type) if headers.prefix is None else headers.prefix
        prefix = tenant_prefix + own + (folder and f"{folder}/")
        file = self._namer.new_file(prefix, headers.record_type, name, incoming)
        self._deliverer.check_file(file)
        if problem := paths.name_problem(posixpath.basename(file.path)):
            raise InvalidRecordError(f"the name {problem}")
        return file

    def _new_transfer(self, file: FileInfo, headers: FileHeaders, only_hash: bool) -> FileTransfer:
        """Raises at once if there is no room. A repeat whose outcome is known needs none."""
        if (
            self.buffer_bytes + self._bytes_per_file > self._settings.buffer_bytes
            and self._transfers
        ):
            raise BufferFullError(f"{self._transfers} files fill bufferBytes already; retry")
        body = SpooledBody(self.spool, self._disk)
        new_encoder = partial(WholeFileEncoder, dict(headers.digests), self._offload, self._disk)
        if only_hash:
            encoder = new_encoder()
        else:
            self._deliverer.fail_fast(file.prefix)
            size = self._settings.max_file_bytes if headers.length is None else headers.length
            compressor = self._format.compressor(file, posixpath.basename(headers.path), size)
            if headers.length and not compressor:
                body.expect(headers.length)
            encoder = new_encoder(compressor, self._format.encryptor, body.append)
        return FileTransfer(file, body, encoder, self._deliverer, self._tasks)

    async def _receive(self, request: FileRequest, transfer: FileTransfer, key: Hashable) -> None:
        """Raises the error of an upload that fails before the body has ended."""

        def on_upload_end(upload: asyncio.Task[DeliveryResult]) -> None:
            # A repeat finds its name taken by the first request, and still gets that one's outcome.
            if scope in self._receiving and key not in self._idempotency:
                self._interrupt(scope, upload.result().error)

        if transfer.uploading:
            transfer.uploading.add_done_callback(on_upload_end)
        blocks = read_blocks(request, self._settings.max_file_bytes, self._block_bytes)
        scope = CancelScope()
        self._receiving[scope] = None
        try:
            with scope:
                async with aclosing(blocks):
                    await transfer.receive(blocks)
        finally:
            error = self._receiving.pop(scope)
        if error:
            raise error

    def _interrupt(self, scope: CancelScope, error: SftpostError | None) -> None:
        if error and not self._receiving[scope]:
            self._receiving[scope] = error
            scope.cancel()

    def _block_bytes(self) -> int:
        least, most = _BLOCK_BYTES
        return max(least, min(most, _ALL_BLOCKS_BYTES // len(self._receiving)))

    async def _land(self, transfer: FileTransfer, receipt: Receipt) -> None:
        try:
            outcome = await transfer.land()
            if outcome.error or receipt.abandoned:  # the client will probably send it again
                self._metrics.possible_duplicates.inc(len(outcome.files) + len(outcome.unconfirmed))
            receipt.settle(outcome)
        finally:
            self._closing.start(self._free(transfer))

    async def _discard(self, transfer: FileTransfer) -> None:
        transfer.body.fail(RetryableError("the request ended before its file was accepted"))
        await asyncio.wait([self._closing.start(self._free(transfer))], timeout=_CLEAN_UP_SECS)

    async def _free(self, transfer: FileTransfer) -> None:
        try:
            await transfer.close()
        finally:
            self._transfers -= 1
