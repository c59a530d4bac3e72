"""The checks of a request that posts a batch, and the decoding of its body."""

import secrets
from dataclasses import dataclass
from functools import partial

import xxhash

from ..decoding.body import decode_body
from ..decoding.registry import decoder_for
from ..delivery.deliverer import Deliverer
from ..errors import BufferFullError, ShuttingDownError
from ..formats.pipeline import OutputPipeline
from ..records.base import Batch, Rejects
from ..records.json.records import JsonRecords
from ..threads import Offload
from .conversion import Conversion, Converter
from .memory_budget import Lease, MemoryBudget
from .naming import FileNamer
from .options import BatchOptions, DestinationOptions
from .request import (
    BatchHeaders,
    BatchRequest,
    DisconnectedError,
    DisconnectWatcher,
    RequestBody,
    decompress_body,
)
from .validation import BatchValidator

MAX_HELD_REQUESTS = 10_000

_FINGERPRINT_SEED = secrets.randbits(64)
"""For batches without a key. With one, all processes must get the same hash."""


@dataclass
class BatchReader:
    """Turns one destination's requests into `Conversion`s, with or without a queue."""

    _options: DestinationOptions
    _output: OutputPipeline
    _namer: FileNamer
    _deliverer: Deliverer
    _budget: MemoryBudget
    _offload: Offload

    def __post_init__(self) -> None:
        options, output = self._options, self._output
        self.validator = BatchValidator(options, output, self._namer, self._deliverer)
        self.converter = Converter(options, output, self.validator, self._budget, self._offload)

    def batch_options(
        self, request: BatchRequest, headers: BatchHeaders, landing_secs: float = 0
    ) -> BatchOptions:
        """Also refuses a bad media type, name or prefix, before the body is read."""
        decoder_for(headers.content_type)
        hold = self._options.hold_secs
        if headers.wait is not None:  # leave time to land within the wait that the client prefers
            hold = min(hold, 0.75 * headers.wait - 2 * landing_secs)
        tenant_prefix = request.token.prefix if request.token else ""
        options = BatchOptions(hold, tenant_prefix, headers.file_name)
        if headers.file_name is not None:
            self.validator.check_file_name(headers.file_name)
        if headers.prefix is not None:
            self.validator.check_prefix(headers.prefix, options, "X-Destination-Prefix")
        return options

    async def unpack(
        self,
        request: BatchRequest,
        headers: BatchHeaders,
        body: RequestBody,
        lease: Lease,
        client: DisconnectWatcher,
    ) -> RequestBody:
        """Undoes `Content-Encoding`. Raises if the client has left while the body waited."""
        for codec in headers.codecs if body.size else ():
            body = await decompress_body(body, codec, request.max_body_bytes, lease, self.converter)
        if lease.waited:
            # A client that timed out during the wait has probably sent a retry, and both would
            # land. It got no response, so it still has the batch, and this one is dropped.
            await client.catch_up()
            if client.disconnected:
                raise DisconnectedError
        return body

    def prefix(self, headers: BatchHeaders) -> str:
        """That of the records that carry none."""
        return self._namer.prefix(headers.record_type) if headers.prefix is None else headers.prefix

    def conversion(
        self,
        request: BatchRequest,
        headers: BatchHeaders,
        body: RequestBody,
        options: BatchOptions,
        prefix: str | None = None,
    ) -> Conversion:
        decoder, _ = decoder_for(headers.content_type)
        cheap = decoder.cheap_to_decode
        decode = partial(self._decode, headers, prefix, cheap, body, request.max_body_bytes)
        return Conversion(decode, body.size, options, cheap, decoder.uses_child)

    def _decode(
        self, headers: BatchHeaders, prefix: str | None, cheap: bool, body: RequestBody, limit: int
    ) -> Batch:
        prefix = self.prefix(headers) if prefix is None else prefix
        rejects = Rejects(self._options.output.max_error_count)
        groups = decode_body(
            # A table can grow, and is read again if it must first reserve more memory.
            body.consume() if cheap else iter(body.chunks),
            headers.content_type,
            prefix,
            rejects,
            keep_originals=self._output.format.needs_originals,
            columns=self._options.output.columns,
            max_bytes=limit,
        )
        body.chunks.clear()
        return Batch(groups or {prefix: JsonRecords([])}, rejects, headers.record_type)


def admit(held_requests: int, *, is_draining: bool) -> None:
    if is_draining:
        raise ShuttingDownError("sftpost is shutting down; retry")
    if held_requests > MAX_HELD_REQUESTS:
        raise BufferFullError(f"{MAX_HELD_REQUESTS} requests are waiting already; retry")


def batch_fingerprint(request: BatchRequest, headers: BatchHeaders, body: RequestBody) -> str:
    """A hash of the token, the body, and the headers that describe the batch."""
    place = headers.prefix, headers.record_type, headers.file_name
    description = ascii((request.token and request.token.name, headers.content_type, place))
    seed = 0 if headers.idempotency_key else _FINGERPRINT_SEED
    fingerprint = xxhash.xxh3_128(description.encode(), seed)
    for chunk in body.chunks:
        fingerprint.update(chunk)
    return fingerprint.hexdigest()
