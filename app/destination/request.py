"""A request as the API hands it to a destination, and reading its body within `bufferBytes`."""

import asyncio
import io
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, Self

from ..compression.reading import decompress
from ..config.root import Token
from ..errors import TooLargeError, TooSlowError
from ..receipts import Outcome, Receipt
from ..tasks import TaskSet
from ..units import KIB, MIB, show_size
from .conversion import Converter
from .memory_budget import Lease

_LOOP_ITERATIONS_TO_NOTICE = 8
"""From resuming a paused socket to reporting its end, the event loop needs about 5 iterations."""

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


class HttpRequest(Protocol):
    """A request whose body a destination reads."""

    token: Token | None
    id: str
    """The `X-Request-Id`."""
    disconnect: asyncio.Future[None] | None
    """Set for a small request that arrived whole. It is cheaper than `wait_for_disconnect`."""

    async def receive(self) -> tuple[bytes, bool]:
        """The next part of the body, and whether more follows. Raises `DisconnectedError`."""

    async def wait_for_disconnect(self) -> None:
        """May be called only after the whole body has been received."""


class BatchRequest(HttpRequest, Protocol):
    """A request that posts a batch."""

    max_body_bytes: int

    def headers(self) -> BatchHeaders:
        """Raises a `ClientError` for a malformed header."""


class CancelScope:
    """A `with` block that `cancel` or a timeout ends silently. `asyncio.timeout` is slower."""

    def __init__(self, timeout: float | None = None) -> None:
        self.cancelled = False
        self._task = asyncio.current_task()
        # `call_soon` runs only if the block waits, so a body that has arrived costs no timer.
        loop = asyncio.get_running_loop()
        self._timer = None if timeout is None else loop.call_soon(self._start_timer, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> bool:
        if self._timer:
            self._timer.cancel()
        task, self._task, self._timer = self._task, None, None
        assert task
        # Swallows our own cancellation, but not one from outside, such as the shutdown's.
        return self.cancelled and not task.uncancel() and error_type is asyncio.CancelledError

    def cancel(self, *_: object) -> None:
        if self._task:
            self.cancelled = self._task.cancel()

    def _start_timer(self, timeout: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(timeout, self.cancel)


class DisconnectWatcher:
    """Notices that a request's client disconnects, until `close` is called."""

    def __init__(self, request: HttpRequest, owner: TaskSet) -> None:
        self.on_disconnect: Callable[[], object] | None = None
        self.disconnected = False
        self._waiter: asyncio.Future[None] | None = None
        self._watching = request.disconnect or owner.start(request.wait_for_disconnect())
        self._watching.add_done_callback(self._notice)

    async def catch_up(self) -> None:
        """Learns of a disconnect that arrived while the socket was not being read."""
        for _ in range(_LOOP_ITERATIONS_TO_NOTICE):
            await asyncio.sleep(0)

    async def wait_for(self, receipt: Receipt) -> Outcome:
        """Returns the batch's outcome, or raises `DisconnectedError` if that comes first."""
        if not (self.disconnected or receipt.outcome):
            self._waiter = self._watching.get_loop().create_future()
            receipt.when_settled(self._wake)
            await self._waiter
        if self.disconnected or not receipt.outcome:
            raise DisconnectedError
        return receipt.outcome

    def close(self) -> None:
        self.on_disconnect = None
        self._watching.remove_done_callback(self._notice)
        if isinstance(self._watching, asyncio.Task):
            self._watching.cancel()

    def _notice(self, watching: asyncio.Future[None]) -> None:
        if not watching.cancelled():
            self.disconnected = True
            if self.on_disconnect:
                self.on_disconnect()
            self._wake()

    def _wake(self, _: object = None) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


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


class MinRate:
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
    body = RequestBody()
    if request.disconnect and length is not None:  # it has arrived, so it needs no timeout
        body.add((await request.receive())[0])
        await lease.resize(body.size, body.size)
        return body
    loop = asyncio.get_running_loop()
    to_continue = MinRate(PAUSE_SECS, SLOWEST_RATE)
    to_keep_reservation = MinRate(_MAX_RESERVED_PAUSE_SECS, _MIN_RESERVED_RATE)
    may_reserve, more = length is not None, True
    while more:
        reserved, started, chunk = lease.size > body.size, loop.time(), b""
        with CancelScope((to_keep_reservation if reserved else to_continue).timeout) as timeout:
            chunk, more = await request.receive()
        if timeout.cancelled and not reserved:
            rate = f"{show_size(SLOWEST_RATE)} a second"
            raise TooSlowError(f"the body stopped for {PAUSE_SECS:g}s, or came slower than {rate}")
        may_reserve &= not timeout.cancelled
        to_continue.update(loop.time() - started, len(chunk))
        if reserved:
            to_keep_reservation.update(loop.time() - started, len(chunk))
        body.add(chunk)
        _check_size(body.size, request.max_body_bytes, lease)
        reserves = may_reserve and body.size >= _RESERVE_AFTER_BYTES
        wanted = converter.reservation_for(length or 0) if reserves else body.size
        uncounted = min(length or READ_AHEAD_BYTES, READ_AHEAD_BYTES) if more else len(chunk)
        await lease.resize(wanted, uncounted)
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
