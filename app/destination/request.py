"""A request as the API hands it to a destination, and reading its body within `bufferBytes`."""

import asyncio
import io
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from ..compression.reading import decompress
from ..config.root import Token
from ..errors import TooLargeError, TooSlowError
from ..tasks import TaskSet
from ..units import KIB, MIB, show_size
from .conversion import Converter
from .memory_budget import Lease

_LOOP_ITERATIONS_TO_NOTICE = 8
"""From resuming a paused socket to reporting its end, the event loop needs 4 iterations."""

# A body that stops for 15 s, or arrives at less than 4 KiB/s, gets a 408.
PAUSE_SECS = 15.0
SLOWEST_RATE = 4 * KIB

# After 32 KiB of a body, its whole Content-Length is reserved, so that half-read bodies cannot
# fill the buffer. The reservation is dropped if the client pauses for 0.5 s or is below 1 MiB/s.
_RESERVE_AFTER_BYTES = 32 * KIB
_MAX_RESERVED_PAUSE_SECS = 0.5
_MIN_RESERVED_RATE = MIB

READ_BYTES = 256 * KIB
"""The most that the HTTP server reads from a socket at once."""
READ_AHEAD_BYTES = 2 * READ_BYTES
"""The most that the HTTP server may read ahead for a request that waits for the buffer."""
_LIKELY_COMPRESSION_RATIO = 16


class DisconnectedError(Exception):
    """The client has disconnected, so it gets no response."""


@dataclass(slots=True)
class BatchHeaders:
    """The request headers that describe a batch."""

    content_type: str
    codecs: Sequence[str]
    """The compressions to undo, in that order."""
    length: int | None
    wait: float | None
    """From `Prefer: wait=`."""
    prefix: str | None
    record_type: str
    file_name: str | None
    idempotency_key: bytes | None


class BatchRequest(Protocol):
    """A request that posts a batch."""

    token: Token | None
    max_body_bytes: int

    def headers(self) -> BatchHeaders:
        """Raises a `ClientError` for a malformed header."""

    async def receive(self) -> tuple[bytes, bool]:
        """The next part of the body, and whether more follows. Raises `DisconnectedError`."""

    async def wait_for_disconnect(self) -> None:
        """May be called only after the whole body has been received."""


class DisconnectWatcher:
    """Notices that a request's client disconnects, until `close` is called."""

    __slots__ = ("_listeners", "_task", "disconnected")

    def __init__(self, request: BatchRequest, owner: TaskSet) -> None:
        self.disconnected = False
        self._listeners: list[Callable[[], object]] = []
        self._task = owner.start(self._watch(request))

    def on_disconnect(self, listener: Callable[[], object]) -> None:
        """Calls `listener` at the disconnect, or now if that has happened."""
        if self.disconnected:
            listener()
        else:
            self._listeners.append(listener)

    async def catch_up(self) -> None:
        """Learns of a disconnect that arrived while the socket was not being read."""
        for _ in range(_LOOP_ITERATIONS_TO_NOTICE):
            await asyncio.sleep(0)

    def close(self) -> None:
        self._task.cancel()
        del self._task  # its traceback refers to this object, which would make a cycle

    async def _watch(self, request: BatchRequest) -> None:
        await request.wait_for_disconnect()
        self.disconnected = True
        for listener in self._listeners:
            listener()


@dataclass(slots=True)
class RequestBody:
    """A body in memory."""

    chunks: deque[bytes] = field(default_factory=deque)
    size: int = 0

    def add(self, chunk: bytes) -> None:
        self.chunks.append(chunk)
        self.size += len(chunk)

    def consume(self) -> Iterator[bytes]:
        """Yields each chunk once, and frees it."""
        while self.chunks:
            yield self.chunks.popleft()


class _MinRate:
    """A timeout of up to `max_pause` seconds. Waiting uses it up, and each `rate` bytes add 1 s."""

    def __init__(self, max_pause: float, rate: float) -> None:
        self.timeout = self._max_pause = max_pause
        self._rate = rate

    def update(self, waited: float, received: int) -> None:
        self.timeout = min(self._max_pause, self.timeout - waited + received / self._rate)


async def read_body(
    request: BatchRequest, length: int | None, lease: Lease, converter: Converter
) -> RequestBody:
    """`length` is the Content-Length, if there is one. Afterwards `lease` covers the body."""
    _check_size(length or 0, request.max_body_bytes, lease)
    reservation = converter.reservation_for(length or 0)
    now = asyncio.get_running_loop().time
    body = RequestBody()
    to_continue = _MinRate(PAUSE_SECS, SLOWEST_RATE)
    to_keep_reservation = _MinRate(_MAX_RESERVED_PAUSE_SECS, _MIN_RESERVED_RATE)
    may_reserve, more = length is not None, True
    while more:
        reserved, started = lease.size > body.size, now()
        try:
            async with asyncio.timeout((to_keep_reservation if reserved else to_continue).timeout):
                chunk, more = await request.receive()
        except TimeoutError:
            if not reserved:
                rate = show_size(SLOWEST_RATE)
                raise TooSlowError(
                    f"the body stopped for {PAUSE_SECS:g}s, or came slower than {rate} a second"
                ) from None
            chunk, may_reserve = b"", False
        to_continue.update(now() - started, len(chunk))
        if reserved:
            to_keep_reservation.update(now() - started, len(chunk))
        body.add(chunk)
        _check_size(body.size, request.max_body_bytes, lease)
        wanted = reservation if may_reserve and body.size >= _RESERVE_AFTER_BYTES else body.size
        await lease.resize(wanted, uncounted=min(length or READ_AHEAD_BYTES, READ_AHEAD_BYTES))
    return body


async def decompress_body(
    compressed: RequestBody, codec: str, limit: int, lease: Lease, converter: Converter
) -> RequestBody:
    """Uses buffer space that is free now. If that is too little, measures, waits and repeats."""
    data = b"".join(compressed.consume())
    budget = lease.budget
    limit = min(limit, budget.limit)
    try:
        async with converter.thread_slots:
            likely = _LIKELY_COMPRESSION_RATIO * len(data)
            spare = min(likely, limit, (budget.limit - budget.used) // 2)
            lease.try_resize(len(data) + spare)
            body = await converter.offload(partial(_decompress, data, codec, limit, keep=spare))
    except TooLargeError:
        raise _too_large("unpacked, the body", limit, lease) from None
    if body.size and not body.chunks:
        lease.try_resize(len(data))
        await lease.resize(max(len(data), converter.reservation_for(body.size)))
        async with converter.thread_slots:
            body = await converter.offload(partial(_decompress, data, codec, limit, keep=limit))
    lease.try_resize(converter.reservation_for(body.size))
    return body


def _decompress(data: bytes, codec: str, limit: int, keep: int) -> RequestBody:
    """If the result is larger than `keep` bytes, returns only its size."""
    body = RequestBody()
    for chunk in decompress(codec, io.BytesIO(data), limit):
        body.add(chunk)
        if body.size > keep:
            body.chunks.clear()
    return body


def _check_size(size: int, limit: int, lease: Lease) -> None:
    if size > min(limit, lease.budget.limit):
        raise _too_large("the body", limit, lease)


def _too_large(what: str, limit: int, lease: Lease) -> TooLargeError:
    size = min(limit, lease.budget.limit)
    setting = "bufferBytes" if size == lease.budget.limit else "maxBodyBytes"
    return TooLargeError(f"{what} is larger than {setting}, {show_size(size)}; split the batch")
