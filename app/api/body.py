"""Reads and unpacks a request's body, counting every byte against the destination's buffer."""

import asyncio
import io
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import xxhash
from starlette.types import Message, Receive, Scope

from ..compression.reading import decompress
from ..destination.destination import Destination
from ..destination.memory_budget import Lease
from ..errors import TooLargeError, TooSlowError
from ..units import KIB, MIB, show_size

ARRIVED = "sftpost.arrived"
"""Set in a request's scope once its whole body is in memory, which spares it a timer."""

PAUSE_SECS = 15.0
SLOWEST_RATE = 4 * KIB

# Once a body has begun in earnest, room for all of it is set aside, so that large bodies queue
# rather than crowd each other out half-read. A sender that is not brisk loses that room again.
_EARNEST_BYTES = 32 * KIB
_BRISK_PAUSE_SECS = 0.5
_BRISK_RATE = MIB

READ_BYTES = 256 * KIB
_SOCKET_BYTES = 2 * READ_BYTES
"""The most that the HTTP server reads ahead for a request that is waiting for room."""
_LIKELY_RATIO = 16


class DisconnectedError(Exception):
    """The caller left before its body had arrived."""


@dataclass(slots=True)
class Body:
    chunks: deque[bytes] = field(default_factory=deque)
    size: int = 0

    def add(self, chunk: bytes) -> None:
        self.chunks.append(chunk)
        self.size += len(chunk)

    def consume(self) -> Iterator[bytes]:
        """Yields each chunk once, and lets go of it."""
        while self.chunks:
            yield self.chunks.popleft()

    def digest(self, hasher: xxhash.xxh3_128) -> bytes:
        for chunk in self.chunks:
            hasher.update(chunk)
        return hasher.digest()


@dataclass(slots=True)
class _MinRate:
    """Seconds of patience, which waiting uses up and arriving bytes restore."""

    most: float
    rate: float
    left: float = field(init=False)

    def __post_init__(self) -> None:
        self.left = self.most

    def note(self, waited: float, received: int) -> None:
        self.left = min(self.most, self.left - waited + received / self.rate)


async def read_body(
    scope: Scope, receive: Receive, declared: int | None, limit: int, lease: Lease, room: int
) -> Body:
    """`room` is what to set aside for a body of the declared size."""
    _check_size(declared or 0, limit, lease)
    if not scope.get(ARRIVED):
        return await _read_as_it_comes(receive, declared, limit, lease, room)
    body = Body()
    body.add((await _receive(receive))["body"])
    _check_size(body.size, limit, lease)
    await lease.resize(body.size, outside=body.size)
    return body


async def _read_as_it_comes(
    receive: Receive, declared: int | None, limit: int, lease: Lease, room: int
) -> Body:
    clock = asyncio.get_running_loop().time
    body = Body()
    alive, brisk = _MinRate(PAUSE_SECS, SLOWEST_RATE), _MinRate(_BRISK_PAUSE_SECS, _BRISK_RATE)
    reserving = declared is not None
    while True:
        reserved = lease.size > body.size
        started = clock()
        message = await _receive_within(receive, brisk.left if reserved else alive.left)
        chunk = message.get("body", b"") if message else b""
        alive.note(clock() - started, len(chunk))
        if reserved:
            brisk.note(clock() - started, len(chunk))
            reserving = message is not None
        elif message is None:
            raise TooSlowError(
                f"the body stopped for {PAUSE_SECS:g}s, or came slower than "
                f"{show_size(SLOWEST_RATE)} a second"
            )
        body.add(chunk)
        _check_size(body.size, limit, lease)
        wanted = room if reserving and body.size >= _EARNEST_BYTES else body.size
        await lease.resize(wanted, outside=min(declared or _SOCKET_BYTES, _SOCKET_BYTES))
        if message and not message.get("more_body"):
            return body


async def unpack(
    packed: Body, codec: str, limit: int, lease: Lease, destination: Destination
) -> Body:
    """Unpacks into room that is free now or, failing that, measures first and waits for room."""
    data = b"".join(packed.consume())
    budget = lease.budget
    limit = min(limit, budget.limit)

    try:
        async with destination.turn:
            spare = min(_LIKELY_RATIO * len(data), limit, (budget.limit - budget.used) // 2)
            lease.try_resize(len(data) + spare)
            body = await destination.offload(partial(_unpack, data, codec, limit, keep=spare))
    except TooLargeError:
        raise _too_large("unpacked, the body", limit, lease) from None
    if body.size and not body.chunks:
        lease.try_resize(len(data))
        await lease.resize(max(len(data), destination.room_for(body.size)))
        async with destination.turn:
            body = await destination.offload(partial(_unpack, data, codec, limit, keep=limit))
    lease.try_resize(destination.room_for(body.size))
    return body


def _unpack(data: bytes, codec: str, limit: int, keep: int) -> Body:
    """Past `keep` bytes, it keeps nothing and only counts."""
    body = Body()
    for chunk in decompress(codec, io.BytesIO(data), limit):
        body.add(chunk)
        if body.size > keep:
            body.chunks.clear()
    return body


async def _receive_within(receive: Receive, seconds: float) -> Message | None:
    try:
        async with asyncio.timeout(seconds):
            return await _receive(receive)
    except TimeoutError:
        return None


async def _receive(receive: Receive) -> Message:
    message = await receive()
    if message["type"] == "http.disconnect":
        raise DisconnectedError
    return message


def _check_size(size: int, limit: int, lease: Lease) -> None:
    if size > min(limit, lease.budget.limit):
        raise _too_large("the body", limit, lease)


def _too_large(what: str, limit: int, lease: Lease) -> TooLargeError:
    size = min(limit, lease.budget.limit)
    setting = "bufferBytes" if size == lease.budget.limit else "maxBodyBytes"
    return TooLargeError(f"{what} is larger than {setting}, {show_size(size)}; split the batch")
