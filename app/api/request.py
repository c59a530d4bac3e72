"""A plain ASGI request, as a destination reads it: the headers of a batch, and the body."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from starlette.types import Receive

from ..config.root import Token
from ..destination.request import BatchHeaders, DisconnectedError
from ..errors import InvalidRecordError, LengthRequiredError, MalformedError, UnsupportedError

ENCODINGS = {
    "gzip": "gzip",
    "x-gzip": "gzip",
    "deflate": "deflate",
    "zstd": "zstd",
    "lz4": "lz4",
    "snappy": "snappy-block",
    "x-snappy-framed": "snappy",
}
MAX_KEY_LENGTH = 255

_WAIT = re.compile(rb'(?:^|[,;])\s*wait\s*=\s*"?(\d{1,9}(?:\.\d{1,9})?)', re.IGNORECASE)
_MAX_CODECS = 2
_LISTS = (b"content-encoding", b"transfer-encoding", b"prefer")
_OWN_HEADERS = (b"x-destination-prefix", b"x-file-name", b"x-record-type")
_SINGLE = (b"authorization", b"content-type", b"idempotency-key", *_OWN_HEADERS)


def combine_repeated(lines: Sequence[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Joins the lines of a header that is a list, and refuses lines that contradict each other."""
    headers: dict[bytes, bytes] = {}
    for name, value in lines:
        if name in _SINGLE and headers.get(name, value) != value:
            raise MalformedError(f"{name.decode().title()} is given twice, with different values")
        is_continued = name in _LISTS and name in headers
        headers[name] = b"%b, %b" % (headers[name], value) if is_continued else value
    return headers


@dataclass(slots=True)
class AsgiBatchRequest:
    """Implements `destination.request.BatchRequest`."""

    token: Token | None
    max_body_bytes: int
    _headers: Mapping[bytes, bytes]
    _receive: Receive

    def headers(self) -> BatchHeaders:
        headers = self._headers
        wait = _WAIT.search(headers.get(b"prefer", b""))
        key = headers.get(b"idempotency-key") or None
        if key and len(key) > MAX_KEY_LENGTH:
            raise MalformedError(f"Idempotency-Key is longer than {MAX_KEY_LENGTH} bytes")
        length, transfer = headers.get(b"content-length"), headers.get(b"transfer-encoding")
        if length is None and b"chunked" not in (transfer or b"").lower():
            raise LengthRequiredError("send Content-Length, or Transfer-Encoding: chunked")
        return BatchHeaders(
            content_type=headers.get(b"content-type", b"").decode("latin-1"),
            codecs=_codecs(headers.get(b"content-encoding"), transfer),
            length=None if length is None else int(length),
            wait=float(wait[1]) if wait else None,
            prefix=_text(headers.get(b"x-destination-prefix"), "X-Destination-Prefix"),
            record_type=_text(headers.get(b"x-record-type"), "X-Record-Type") or "",
            file_name=_text(headers.get(b"x-file-name"), "X-File-Name"),
            idempotency_key=key,
        )

    async def receive(self) -> tuple[bytes, bool]:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise DisconnectedError
        return message.get("body", b""), message.get("more_body", False)

    async def wait_for_disconnect(self) -> None:
        await self._receive()  # after the body, ASGI's only message is the disconnect


@lru_cache(maxsize=16)
def _codecs(content: bytes | None, transfer: bytes | None) -> tuple[str, ...]:
    """A sender applies Content-Encoding first, then Transfer-Encoding, each from left to right."""
    applied = []
    for header, title, ignored in (
        (content, "Content-Encoding", ("", "identity")),
        (transfer, "Transfer-Encoding", ("", "identity", "chunked")),
    ):
        for name in map(str.strip, (header or b"").decode("latin-1").lower().split(",")):
            if name in ENCODINGS:
                applied.append(ENCODINGS[name])
            elif name not in ignored:
                raise UnsupportedError(f"{title} {name!r} is not one of {', '.join(ENCODINGS)}")
    if len(applied) > _MAX_CODECS:
        raise UnsupportedError(f"the body is compressed more than {_MAX_CODECS} times")
    return tuple(reversed(applied))


def _text(header: bytes | None, name: str) -> str | None:
    try:
        return None if header is None else header.decode()
    except UnicodeDecodeError:
        raise InvalidRecordError(f"{name} is not valid UTF-8") from None
