"""`POST /v1/destinations/{id}/batches`: the main job, as plain ASGI for the sake of speed."""

import asyncio
import secrets
from collections.abc import Mapping
from contextlib import closing
from functools import partial

import xxhash
from starlette.types import Receive, Scope

from ..config.root import Token
from ..decoding import text
from ..decoding.json import body as json_body
from ..decoding.json import ndjson
from ..decoding.options import Decoder, Options
from ..decoding.registry import decoder_for
from ..destination.destination import Destination
from ..destination.idempotency import IdempotencyEntry
from ..destination.validation import BatchOptions
from ..errors import BufferFullError, ClientError, SftpostError, ShuttingDownError
from ..receipts import Outcome, Receipt
from ..records.base import Batch
from ..records.json.records import JsonRecords
from ..records.rejects import Rejects
from .body import Body, DisconnectedError, read_body, unpack
from .disconnect import DisconnectWatcher
from .headers import BatchHeaders

MAX_HELD_REQUESTS = 10_000

_LIGHT = (ndjson.decode, json_body.decode, text.decode_lines, text.decode_bytes)
_SEED = secrets.randbits(64)


async def post_batch(
    destination: Destination,
    token: Token | None,
    headers: Mapping[bytes, bytes],
    scope: Scope,
    receive: Receive,
    max_body_bytes: int,
) -> Outcome:
    """Returns once the batch has landed or failed, or raises `DisconnectedError`."""
    is_new = True
    destination.held_requests += 1
    lease = destination.budget.lease()
    try:
        _admit(destination)
        request = BatchHeaders.read(headers)
        decoder, parameters = decoder_for(request.content_type)
        wishes = _wishes(destination, token, request)
        room = destination.room_for(request.length or 0)
        body = await read_body(scope, receive, request.length, max_body_bytes, lease, room)
        with closing(DisconnectWatcher(receive)) as client:
            for codec in request.codecs if body.size else ():
                body = await unpack(body, codec, max_body_bytes, lease, destination)
            if lease.waited:
                # A client that timed out while waiting for room is likely to have a retry in
                # the same queue, and each would land. It got no 200, so it still has the batch.
                await client.catch_up()
                if client.disconnected:
                    raise DisconnectedError
            attempt, is_new = _begin(destination, token, request, body)
            client.on_disconnect(partial(destination.attempts.hung_up, attempt))
            if is_new:
                decode = partial(
                    _decode, destination, request, decoder, parameters, body, max_body_bytes
                )
                await destination.accept(
                    decode, body.size, lease, wishes, attempt.receipt, light=decoder in _LIGHT
                )
            body.chunks.clear()
            lease.release()
            outcome = await _hold(destination, attempt.receipt, client)
    except SftpostError as error:
        outcome = Outcome(error.with_traceback(None))
    finally:
        lease.release()
        destination.held_requests -= 1
    destination.metrics.batches[_label(outcome, is_new=is_new)].inc()
    return outcome


def _admit(destination: Destination) -> None:
    if destination.draining:
        raise ShuttingDownError("sftpost is shutting down; retry")
    if destination.held_requests > MAX_HELD_REQUESTS:
        raise BufferFullError(f"{MAX_HELD_REQUESTS} requests are waiting already; retry")


def _wishes(destination: Destination, token: Token | None, request: BatchHeaders) -> BatchOptions:
    """Refuses a bad name or prefix, before the body is read."""
    tenant = token.prefix if token else ""
    wishes = BatchOptions(destination.hold_for(request.wait), tenant, request.file_name)
    if request.file_name is not None:
        destination.preparer.check_file_name(request.file_name)
    if request.prefix is not None:
        destination.preparer.check_prefix(request.prefix, wishes, "X-Destination-Prefix")
    return wishes


def _begin(
    destination: Destination, token: Token | None, request: BatchHeaders, body: Body
) -> tuple[IdempotencyEntry, bool]:
    caller = token and token.name
    shape = (caller, request.content_type, request.prefix, request.record_type, request.file_name)
    fingerprint = body.digest(xxhash.xxh3_128(ascii(shape).encode(), _SEED))
    return destination.attempts.begin(fingerprint, (caller, request.key) if request.key else None)


def _decode(
    destination: Destination,
    request: BatchHeaders,
    decoder: Decoder,
    parameters: Mapping[str, str],
    body: Body,
    limit: int,
) -> Batch:
    options = Options(
        prefix=destination.default_prefix() if request.prefix is None else request.prefix,
        rejects=Rejects(destination.max_error_count),
        parameters=parameters,
        keep_originals=destination.needs_originals,
        columns=destination.settings.columns,
        max_bytes=limit,
    )
    # CSV and Arrow can grow, and are read again if they must first reserve more memory.
    chunks = body.consume() if decoder in _LIGHT else iter(body.chunks)
    groups = decoder(chunks, options) or {options.prefix: JsonRecords([])}
    body.chunks.clear()
    return Batch(groups, options.rejects, request.record_type)


async def _hold(destination: Destination, receipt: Receipt, client: DisconnectWatcher) -> Outcome:
    """Waits for the outcome or a disconnect, which cancels nothing."""
    if client.disconnected:
        raise DisconnectedError
    if receipt.outcome and receipt.outcome.error:
        return receipt.outcome
    loop = asyncio.get_running_loop()
    started = loop.time()
    outcome = receipt.future()
    client.on_disconnect(outcome.cancel)
    try:
        await outcome
    except asyncio.CancelledError:
        if not client.disconnected:
            raise
        raise DisconnectedError from None
    destination.metrics.hold_seconds.observe(loop.time() - started)
    return outcome.result()


def _label(outcome: Outcome, *, is_new: bool) -> str:
    if outcome.error is None:
        return "landed" if is_new else "replayed"
    if isinstance(outcome.error, ClientError):
        return "refused"
    return "no_room" if isinstance(outcome.error, BufferFullError) else "failed"
