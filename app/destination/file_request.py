"""A request that puts a whole file, and reading its body a block at a time."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..errors import MalformedError, TooLargeError, TooSlowError
from ..journal.destination import DestinationJournal
from ..journal.entries import Delivery
from ..receipts import RelayedFile
from ..units import KIB, show_size
from .request import CancelScope, HttpRequest, MinRate

# A body that stops for 60 s, or arrives at less than 1 KiB/s, gets a 408. Both allow more than for
# a batch, as a file may be piped from the program that makes it.
PAUSE_SECS = 60.0
SLOWEST_RATE = KIB
_GATHER_SECS = 0.05
RELAYED_FINGERPRINT = "relayed"
"""A source never uses one key for two contents, so a repeat is known without reading the file."""


@dataclass(slots=True)
class FileHeaders:
    """The parts of the request that describe a file."""

    path: str
    length: int | None
    digests: Sequence[tuple[str, bytes]]
    """From `Content-Digest`, each with hashlib's name of its algorithm."""
    prefix: str | None
    record_type: str
    file_name: str | None
    idempotency_key: bytes | None
    relayed: RelayedFile | None = None
    """Set for a file from a source, which has its own key and prefix."""


class FileRequest(HttpRequest, Protocol):
    """A request that puts a whole file."""

    def file_headers(self) -> FileHeaders:
        """Raises a `ClientError` for a malformed header or path."""

    def trailer_digests(self) -> Sequence[tuple[str, bytes]]:
        """The digests that followed a chunked body. Call it after the body has ended."""


def tenant_prefix(request: FileRequest, headers: FileHeaders) -> str:
    """The folder that the file's token or source is confined to."""
    owner = request.token or headers.relayed
    return owner.prefix if owner else ""


def new_delivery(own: DestinationJournal, request: FileRequest, headers: FileHeaders) -> Delivery:
    if headers.relayed:
        return own.new_source_delivery(headers.relayed.key)
    token = request.token.name if request.token else None
    return own.new_delivery(token, request.id, headers.idempotency_key)


def check_file_size(size: int, limit: int) -> None:
    if size > limit:
        raise TooLargeError(f"the file is larger than maxFileBytes, {show_size(limit)}")


def file_fingerprint(request: FileRequest, headers: FileHeaders, digests: dict[str, bytes]) -> str:
    """A hash of the token, the body and its place. Raises if the body is not what was announced."""
    if headers.relayed:
        return RELAYED_FINGERPRINT
    for name, wanted in [*headers.digests, *request.trailer_digests()]:
        if name not in digests:
            raise MalformedError("a Content-Digest that follows the body must be sha-256")
        if digests[name] != wanted:
            raise MalformedError("the body does not match its Content-Digest")
    place = headers.path, headers.prefix, headers.record_type, headers.file_name
    description = ascii((request.token and request.token.name, place)).encode()
    return hashlib.sha256(description + digests["sha256"]).hexdigest()[:32]


async def read_blocks(
    request: FileRequest, limit: int, block_bytes: Callable[[], int]
) -> AsyncGenerator[tuple[list[bytes], bool], None]:
    """Yields the body in blocks, each with whether it is the last.

    A block ends at `block_bytes()`, or 0.05 s after its first byte, so that a slow client's bytes
    do not stay in memory.
    """
    now = asyncio.get_running_loop().time
    to_continue = MinRate(PAUSE_SECS, SLOWEST_RATE)
    block: list[bytes] = []
    size = block_end = 0
    block_due, more = 0.0, True
    while more:
        started, chunk = now(), b""
        with CancelScope(block_due - started if block else to_continue.timeout) as timeout:
            chunk, more = await request.receive()
        if timeout.cancelled and not block and not chunk and more:
            rate = f"{show_size(SLOWEST_RATE)} a second"
            raise TooSlowError(f"the body stopped for {PAUSE_SECS:g}s, or came slower than {rate}")
        to_continue.update(now() - started, len(chunk))
        if chunk and not block:
            block_end, block_due = size + block_bytes(), now() + _GATHER_SECS
        block += [chunk] if chunk else []
        check_file_size(size := size + len(chunk), limit)
        if not more or (block and (timeout.cancelled or size >= block_end or now() >= block_due)):
            yield block, not more
            block = []
