"""A destination with `format: file`, which takes whole files."""

import asyncio
import posixpath
from contextlib import aclosing, closing, suppress
from copy import copy
from functools import partial

from ..config.destination import ServerDestination
from ..delivery.deliverer import Deliverer
from ..delivery.spool import IN_MEMORY_BYTES, Spool, SpooledBody
from ..delivery.upload import DeliveryResult
from ..errors import (
    BufferFullError,
    JournalDownError,
    RetryableError,
    SftpostError,
    ShuttingDownError,
)
from ..formats.whole_file import WholeFileEncoder, WholeFileFormat
from ..journal.claims import is_pinned
from ..journal.entries import Delivery
from ..journal.schema import DeliveryState
from ..pgp import SMALL_FILE_BYTES
from ..receipts import Outcome, Receipt, RelayedFile
from ..tasks import TaskSet
from ..templates import FileInfo
from ..threads import Offload
from ..units import KIB, MIB
from .attempts import DeliveryAttempt
from .destination import Destination
from .failures import NOT_LANDED, for_client, outcome_label
from .file_relay import RelayIntake
from .file_request import (
    FileHeaders,
    FileRequest,
    check_file_size,
    file_fingerprint,
    new_delivery,
    read_blocks,
    tenant_prefix,
)
from .file_transfer import FileTransfer
from .idempotency import Repeats, as_replay
from .naming import FileNamer
from .relayed_request import put_relayed, start_relay
from .request import CancelScope, DisconnectWatcher
from .whole_file_name import WholeFileNamer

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
        self._namer = WholeFileNamer(
            settings, self._format, deliverer, FileNamer(settings.prefix_template, settings, "")
        )
        self._now = asyncio.get_running_loop().time
        self._repeats = Repeats(deliverer, lambda: self._draining, by_content=not settings.replaces)
        self._tasks, self._closing = TaskSet(), TaskSet()
        self._receiving: dict[CancelScope, SftpostError | None] = {}
        """The bodies that are arriving, each with the error that has ended it early."""
        self._held = self._transfers = 0
        self._draining = False
        self._bytes_per_file = IN_MEMORY_BYTES + self._format.compressor_bytes
        self._bytes_per_file += SMALL_FILE_BYTES if settings.encrypt else 0
        self.spool = spool.share(settings.spool_bytes)
        self._relay = RelayIntake(
            settings, self._format, self._namer, self._repeats, deliverer, offload, disk
        )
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
            attempt, is_new, fingerprint = await self._accept(request)
            with closing(DisconnectWatcher(request, self._tasks)) as client:
                client.on_disconnect = partial(self._repeats.on_disconnect, attempt, fingerprint)
                started = self._now()
                outcome = await client.wait_for(attempt.response)
                self._metrics.hold_seconds.observe(self._now() - started)
                outcome = outcome if is_new else as_replay(outcome, attempt)
        except SftpostError as error:
            outcome = Outcome(error.with_traceback(None))
        finally:
            self._held -= 1
        self._metrics.batches[outcome_label(outcome, is_new=is_new)].inc()
        return outcome

    def relay(self, file: RelayedFile) -> Receipt:
        return start_relay(self._put_relayed(file), self._tasks, self._settings.id)

    def order_key(self, path: str) -> object:
        return self._namer.order_key(path)

    def release_key(self, key: str) -> None:
        self._deliverer.journal.release_source_key(key)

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

    async def _put_relayed(self, file: RelayedFile) -> Outcome:
        if self._relay.needs_spool(file):
            return await put_relayed(self.put, file, "spoolBytes", self.spool.limit)
        self._held += 1
        try:
            return await self._relay.deliver(file)
        finally:
            self._held -= 1

    async def _accept(self, request: FileRequest) -> tuple[DeliveryAttempt, bool, str]:
        """Receives the body. Returns its attempt, whether that is new, and its fingerprint."""
        if self._draining:
            raise ShuttingDownError("sftpost is shutting down; retry")
        headers = request.file_headers()
        file = self._namer.name(headers, tenant_prefix(request, headers))
        check_file_size(headers.length or 0, self._settings.max_file_bytes)
        wanted = new_delivery(self._deliverer.journal, request, headers)
        earlier = await self._deliverer.journal.find_key(wanted) if wanted.key else None
        has_landed = self._has_landed(earlier)
        needs_numbers = self._namer.needs_numbers(headers) and not has_landed
        stamped = retried = None
        if needs_numbers and self._format.holds_its_name(posixpath.basename(headers.path)):
            if earlier and earlier.stamp and earlier.state != DeliveryState.LANDED:
                retried = earlier
            stamped = retried or copy(wanted)
            file, needs_numbers = await self._namer.number(headers, file, stamped), False
        transfer = self._new_transfer(file, headers, only_hash=has_landed, is_repeat=bool(earlier))
        self._transfers += 1
        try:
            # With `ifExists: replace`, the start fixes a file's place in the order. Otherwise a
            # small file gains nothing from an early start, and a repeat is rarely needed.
            is_large = headers.length is None or headers.length > IN_MEMORY_BYTES
            starts_early = self._settings.replaces or (is_large and not earlier)
            if starts_early and not (has_landed or needs_numbers):
                transfer.start_upload()
            await self._receive(request, transfer, wanted)
            fingerprint = file_fingerprint(request, headers, transfer.encoder.digests)
            if wanted.key is None:
                attempt, is_new = self._repeats.without_key(wanted, fingerprint)
            else:
                wanted.fingerprint = fingerprint
                with closing(DisconnectWatcher(request, self._tasks)) as client:
                    attempt, is_new = await self._repeats.with_key(wanted, client)
        except BaseException:
            await self._discard(transfer)
            raise
        is_outdated = has_landed or bool(retried and not _continues(attempt, retried))
        if is_new and not (attempt.is_replay or is_outdated):
            if stamped:
                attempt.delivery.stamp = stamped.stamp
            self._tasks.start(self._land(transfer, attempt, headers if needs_numbers else None))
            return attempt, True, fingerprint
        if is_new:
            expired = RetryableError("the Idempotency-Key has just become free; retry")
            attempt.settle(Outcome(None if attempt.is_replay else expired))
        await self._discard(transfer)
        return attempt, is_new and not attempt.is_replay, fingerprint

    def _has_landed(self, earlier: Delivery | None) -> bool:
        now = self._deliverer.journal.journal.now
        is_live = earlier and (is_pinned(earlier) or (earlier.keep_until or 0) > now())
        return bool(earlier and is_live and earlier.state == DeliveryState.LANDED)

    def _new_transfer(
        self, file: FileInfo, headers: FileHeaders, *, only_hash: bool, is_repeat: bool
    ) -> FileTransfer:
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
            if not is_repeat:  # another process may be landing it
                self._deliverer.fail_fast(file.prefix)
            size = self._settings.max_file_bytes if headers.length is None else headers.length
            compressor = self._format.compressor(file, posixpath.basename(headers.path), size)
            if headers.length and not compressor:
                body.expect(headers.length)
            encoder = new_encoder(compressor, self._format.encryptor, body.append)
        return FileTransfer(file, body, self._deliverer, encoder, self._tasks)

    async def _receive(
        self, request: FileRequest, transfer: FileTransfer, wanted: Delivery
    ) -> None:
        """Raises the error of an upload that fails before the body has ended."""

        async def interrupt_unless_repeat(error: SftpostError | None) -> None:
            # A repeat finds its name taken by the first request, and still gets that one's outcome.
            with suppress(JournalDownError):
                is_repeat = wanted.key and await self._deliverer.journal.find_key(wanted)
                if scope in self._receiving and not is_repeat:
                    self._interrupt(scope, error)

        def on_upload_end(upload: asyncio.Task[DeliveryResult]) -> None:
            if scope in self._receiving:
                self._tasks.start(interrupt_unless_repeat(upload.result().error))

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

    async def _land(
        self, transfer: FileTransfer, attempt: DeliveryAttempt, to_number: FileHeaders | None
    ) -> None:
        try:
            attempt.accept(0)
            if to_number:
                transfer.file = await self._namer.number(to_number, transfer.file, attempt.delivery)
            outcome = await transfer.land(attempt.delivery)
        except (Exception, asyncio.CancelledError) as error:  # noqa: BLE001 - receipts must settle
            outcome = Outcome(for_client(error, self._settings.id))
        self._closing.start(self._free(transfer))
        attempt.response.when_settled(partial(self._on_response, attempt))
        attempt.settle(outcome)

    def _on_response(self, attempt: DeliveryAttempt, outcome: Outcome) -> None:
        # The client will probably send it again.
        if (outcome.error or attempt.abandoned) and not attempt.claim:
            self._metrics.possible_duplicates.inc(len(outcome.files) + len(outcome.unconfirmed))

    async def _discard(self, transfer: FileTransfer) -> None:
        transfer.body.fail(RetryableError("the request ended before its file was accepted"))
        await asyncio.wait([self._closing.start(self._free(transfer))], timeout=_CLEAN_UP_SECS)

    async def _free(self, transfer: FileTransfer) -> None:
        try:
            await transfer.close()
        finally:
            self._transfers -= 1


def _continues(attempt: DeliveryAttempt, earlier: Delivery) -> bool:
    """If not, the numbers that the file took from `earlier` may belong to another file."""
    return (attempt.delivery.id, attempt.delivery.stamp) == (earlier.id, earlier.stamp)
