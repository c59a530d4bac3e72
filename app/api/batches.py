"""`POST /v1/destinations/{id}/batches`: the main job, as plain ASGI for the sake of speed."""

import asyncio
import secrets
from collections.abc import Mapping

import xxhash
from starlette.types import Receive, Scope

from ..config.root import Token
from ..decoding import json_body, ndjson, text
from ..decoding.media import decoder_for
from ..decoding.options import Options
from ..destination.attempts import Attempt
from ..destination.destination import Destination
from ..destination.preparing import Wishes
from ..errors import NoRoomError, RefusedError, SftpostError, ShuttingDownError
from ..receipts import Outcome
from ..records.base import Batch
from ..records.json_records import JsonRecords
from ..records.rejects import Rejects
from .body import HungUpError, read_body, unpack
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
    """Returns once the batch has landed or failed. Raises `HungUpError` if the caller leaves."""
    is_new = True
    destination.held_requests += 1
    try:
        _admit(destination)
        request = BatchHeaders.read(headers)
        attempt, is_new = await _hand_in(
            destination, token, request, scope, receive, max_body_bytes
        )
        outcome = await _hold(destination, attempt, receive)
    except SftpostError as error:
        outcome = Outcome(error.with_traceback(None))
    finally:
        destination.held_requests -= 1
    destination.metrics.batches[_label(outcome, is_new=is_new)].inc()
    return outcome


def _admit(destination: Destination) -> None:
    if destination.draining:
        raise ShuttingDownError("sftpost is shutting down; retry")
    if destination.held_requests > MAX_HELD_REQUESTS:
        raise NoRoomError(f"{MAX_HELD_REQUESTS} requests are waiting already; retry")


async def _hand_in(
    destination: Destination,
    token: Token | None,
    request: BatchHeaders,
    scope: Scope,
    receive: Receive,
    limit: int,
) -> tuple[Attempt, bool]:
    decoder, parameters = decoder_for(request.content_type)
    tenant = token.prefix if token else ""
    wishes = Wishes(destination.hold_for(request.wait), tenant, request.file_name)
    if request.file_name is not None:
        destination.preparer.check_file_name(request.file_name)
    if request.prefix is not None:
        destination.preparer.check_prefix(request.prefix, wishes, "X-Destination-Prefix")
    lease = destination.budget.lease()
    try:
        room = destination.room_for(request.length or 0)
        body = await read_body(scope, receive, request.length, limit, lease, room)
        if request.codec and body.size:
            body = await unpack(body, request.codec, limit, lease, destination)
        caller = token and token.name
        shape = (
            caller,
            request.content_type,
            request.prefix,
            request.record_type,
            request.file_name,
        )
        fingerprint = body.digest(xxhash.xxh3_128(ascii(shape).encode(), _SEED))
        key = (caller, request.key) if request.key else None
        attempt, is_new = destination.attempts.begin(fingerprint, key)

        def decode() -> Batch:
            options = Options(
                prefix=destination.default_prefix() if request.prefix is None else request.prefix,
                rejects=Rejects(destination.max_error_count),
                parameters=parameters,
                keep_originals=destination.needs_originals,
                columns=destination.settings.columns,
                max_bytes=limit,
            )
            groups = decoder(body.consume(), options) or {options.prefix: JsonRecords([])}
            return Batch(groups, options.rejects, request.record_type)

        if is_new:
            await destination.accept(
                decode, body.size, lease, wishes, attempt.receipt, light=decoder in _LIGHT
            )
    finally:
        lease.release()
    return attempt, is_new


async def _hold(destination: Destination, attempt: Attempt, receive: Receive) -> Outcome:
    """Races the receipt against a hang-up, which cancels nothing."""
    if attempt.receipt.outcome and attempt.receipt.outcome.error:
        return attempt.receipt.outcome
    loop = asyncio.get_running_loop()
    started = loop.time()
    outcome = attempt.receipt.future()

    async def watch() -> None:
        await receive()  # after the body, only the end of the connection is left to receive
        outcome.cancel()

    watcher = loop.create_task(watch())
    try:
        await outcome
    except asyncio.CancelledError:
        destination.attempts.hung_up(attempt)
        if not watcher.done():
            raise
        raise HungUpError from None
    finally:
        watcher.cancel()
    destination.metrics.hold_seconds.observe(loop.time() - started)
    return outcome.result()


def _label(outcome: Outcome, *, is_new: bool) -> str:
    if outcome.error is None:
        return "landed" if is_new else "replayed"
    if isinstance(outcome.error, RefusedError):
        return "refused"
    return "no_room" if isinstance(outcome.error, NoRoomError) else "failed"
