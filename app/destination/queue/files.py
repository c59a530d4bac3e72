"""A destination that queues whole files."""

import posixpath
from contextlib import aclosing

from ...config.destination import ServerDestination
from ...errors import RetryableError, ShuttingDownError
from ...formats.whole_file import WholeFileEncoder, WholeFileFormat
from ...journal.claims import is_pinned
from ...journal.queue.rows import Kind, PartitionName
from ...journal.queue.storing import NewDelivery, Piece
from ...journal.schema import FINAL_STATES
from ...receipts import Outcome, Receipt, RelayedFile
from ...units import MIB
from ..batch_reader import admit
from ..failures import NOT_STORED
from ..file_request import (
    FileHeaders,
    FileRequest,
    check_file_size,
    file_fingerprint,
    new_delivery,
    read_blocks,
    tenant_prefix,
)
from ..memory_budget import MemoryBudget
from ..numbering import Numbering
from ..relayed_request import put_relayed, start_relay
from ..request import CancelScope
from ..whole_file_name import WholeFileNamer
from .content import FilePart, pack
from .destination import QueuedDestination, QueueParts
from .intake import UPLOAD_BYTES
from .layouts import WholeFileLayout
from .naming import QueueNamer
from .runner import QueueRunner

_PART_BYTES = MIB
_BYTES_PER_FILE = UPLOAD_BYTES + 3 * _PART_BYTES
"""The most of one file that is in memory while it arrives."""


class QueuedFiles(QueuedDestination):
    """Stores each file as it is sent. It is compressed and encrypted when it is delivered."""

    def __init__(self, settings: ServerDestination, parts: QueueParts) -> None:
        deliverer, self._format = parts.deliverer, WholeFileFormat(settings)
        self._settings, self._max_bytes = settings, parts.spec.max_bytes
        self._prefixes = QueueNamer(
            settings.prefix_template, settings, "", is_scheduled=settings.is_scheduled
        )
        self._namer = WholeFileNamer(settings, self._format, deliverer, self._prefixes)
        layout = WholeFileLayout(self._format, self._namer, parts.builder())
        numbering = Numbering(settings, self._prefixes, deliverer.journal)
        runner = QueueRunner(parts.spec, settings, layout, numbering, deliverer, True)
        super().__init__(parts, runner, settings.buffer_bytes, self._format.encryptor)
        self._budget = MemoryBudget(settings.buffer_bytes, settings.stall_after_secs, lambda: None)
        self._receiving: set[CancelScope] = set()

    @property
    def buffer_bytes(self) -> int:
        return self._budget.used

    async def put(self, request: FileRequest) -> Outcome:
        return await self._respond(self._accept(request))

    def relay(self, file: RelayedFile) -> Receipt:
        storing = put_relayed(self.put, file, "queue.maxBytes", self._max_bytes)
        return start_relay(storing, self._tasks, self._settings.id)

    def order_key(self, path: str) -> object:
        return self._namer.order_key(path)

    def release_key(self, key: str) -> None:
        self._deliverer.journal.release_source_key(key)

    async def stop(self) -> None:
        self._budget.close(NOT_STORED)
        for scope in self._receiving:
            scope.cancel()
        await super().stop()

    async def _accept(self, request: FileRequest) -> Outcome:
        admit(self._held, is_draining=self.draining)
        headers = request.file_headers()
        partition = self._partition(headers, tenant_prefix(request, headers))
        check_file_size(headers.length or 0, self._settings.max_file_bytes)
        wanted = new_delivery(self._own, request, headers)
        earlier = await self._own.find_key(wanted) if wanted.key else None
        ends = None if not earlier or is_pinned(earlier) else earlier.keep_until
        has_expired = ends and ends <= self._own.journal.now()
        is_repeat = bool(earlier and earlier.state in FINAL_STATES and not has_expired)
        if not is_repeat:
            await self._intake.check_room(headers.length or 0)
        wanted.records = wanted.rejected = 0
        new, lease = NewDelivery(wanted), self._budget.lease()
        try:
            size = _BYTES_PER_FILE if headers.length is None else 2 * headers.length
            await lease.resize(min(size, _BYTES_PER_FILE, self._budget.limit))
            digests = await self._receive(request, headers, None if is_repeat else partition, new)
            fingerprint = file_fingerprint(request, headers, digests)
            wanted.fingerprint = wanted.key and fingerprint
            if not is_repeat:
                return await self._intake.store(new)
        finally:
            self._intake.discard(new)
            lease.release()
        expired = RetryableError("the Idempotency-Key has just become free; retry")
        return await self._intake.earlier(wanted) or Outcome(expired)

    def _partition(self, headers: FileHeaders, tenant_prefix: str) -> PartitionName:
        """Names the file on trial, and raises if that fails."""
        prefix, incoming = (
            self._namer.prefix(headers, tenant_prefix),
            posixpath.basename(headers.path),
        )
        self._format.compressor(self._namer.named(headers, prefix, None), incoming, 0)
        stored = self._prefixes.stored(prefix, tenant_prefix, headers.record_type)
        return PartitionName(Kind.FILE, stored, headers.record_type, headers.file_name, incoming)

    async def _receive(
        self,
        request: FileRequest,
        headers: FileHeaders,
        partition: PartitionName | None,
        new: NewDelivery,
    ) -> dict[str, bytes]:
        """Returns the body's digests. Without a `partition` it keeps nothing."""
        pieces: list[Piece] = []

        def keep(data: bytes, *, last: bool = False) -> None:
            if partition and (data or not new.pieces):
                block, size = pack(FilePart(0, data))
                pieces.append(Piece(partition, 0, size, block))

        encoder = WholeFileEncoder(
            dict(headers.digests), self._offload, self._offload, _output=keep
        )
        blocks = read_blocks(request, self._settings.max_file_bytes, lambda: _PART_BYTES)
        part: list[bytes] = []
        with CancelScope() as scope:
            self._receiving.add(scope)
            try:
                async with aclosing(blocks):
                    async for block, last in blocks:
                        part += block
                        if last or sum(map(len, part)) >= _PART_BYTES:
                            await encoder.write(part, last=last)
                            await self._intake.add(new, pieces)
                            pieces.clear()
            finally:
                self._receiving.discard(scope)
        if scope.cancelled:
            raise ShuttingDownError(NOT_STORED)
        return encoder.digests
