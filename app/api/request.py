"""A plain ASGI request, as a destination reads it: its headers, and the body."""

import asyncio
import base64
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from starlette.types import Receive

from ..config.root import Token
from ..destination.file_request import FileHeaders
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
_DIGESTS = (b"content-digest", b"repr-digest")  # equal for a body without Content-Encoding
_DIGEST = re.compile(rb"([A-Za-z0-9_.*-]+)=:([A-Za-z0-9+/]*)=*:(?:;.*)?")
_ALGORITHMS = {b"sha-256": "sha256", b"sha-512": "sha512", b"sha": "sha1", b"md5": "md5"}
_DIGEST_FORM = "Content-Digest must be sha-256=:BASE64: or sha-512=:BASE64:"
_LISTS = (b"content-encoding", b"transfer-encoding", b"prefer", *_DIGESTS)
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
class AsgiRequest:
    """Implements the destinations' `BatchRequest` and `FileRequest`."""

    token: Token | None
    id: str
    max_body_bytes: int
    _headers: Mapping[bytes, bytes]
    _receive: Receive
    disconnect: asyncio.Future[None] | None = None
    file_path: bytes = b""
    """What follows `/files/` in the URL, without its percent-encoding."""
    trailers: Sequence[tuple[bytes, bytes]] = ()
    """The server fills it in when a chunked body ends."""

    def headers(self) -> BatchHeaders:
        headers = self._headers
        wait = _WAIT.search(headers.get(b"prefer", b""))
        key, length = self._idempotency_key(), self._length()
        return BatchHeaders(
            content_type=headers.get(b"content-type", b"").decode("latin-1"),
            codecs=_codecs(headers.get(b"content-encoding"), headers.get(b"transfer-encoding")),
            length=length,
            wait=float(wait[1]) if wait else None,
            prefix=_text(headers.get(b"x-destination-prefix"), "X-Destination-Prefix"),
            record_type=_text(headers.get(b"x-record-type"), "X-Record-Type") or "",
            file_name=_text(headers.get(b"x-file-name"), "X-File-Name"),
            idempotency_key=key,
        )

    def file_headers(self) -> FileHeaders:
        common = self.headers()
        if common.codecs:
            raise UnsupportedError("a file lands as it is sent; send it without Content-Encoding")
        if b"content-range" in self._headers:
            raise MalformedError("a file cannot be sent in parts; send it without Content-Range")
        if common.content_type.lower().startswith("multipart/form-data"):
            raise UnsupportedError("send the file itself as the body (curl -T), not a form")
        return FileHeaders(
            path=_text(self.file_path, "the path") or "",
            length=common.length,
            digests=[pair for name in _DIGESTS for pair in _digests(self._headers.get(name))],
            prefix=common.prefix,
            record_type=common.record_type,
            file_name=common.file_name,
            idempotency_key=common.idempotency_key,
        )

    def trailer_digests(self) -> list[tuple[str, bytes]]:
        values = [value for name, value in self.trailers if name in _DIGESTS]
        return [pair for value in values for pair in _digests(value)]

    def _idempotency_key(self) -> bytes | None:
        key = self._headers.get(b"idempotency-key") or None
        if key and len(key) > MAX_KEY_LENGTH:
            raise MalformedError(f"Idempotency-Key is longer than {MAX_KEY_LENGTH} bytes")
        return key

    def _length(self) -> int | None:
        if (length := self._headers.get(b"content-length")) is not None:
            return int(length)
        if b"chunked" not in self._headers.get(b"transfer-encoding", b"").lower():
            raise LengthRequiredError("send Content-Length, or Transfer-Encoding: chunked")
        return None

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


def _digests(header: bytes | None) -> list[tuple[str, bytes]]:
    """RFC 9530. Unknown algorithms are ignored, unless that would leave the body unchecked."""
    found = []
    for member in () if header is None else header.split(b","):
        if not (match := _DIGEST.fullmatch(member.strip())):
            raise MalformedError(_DIGEST_FORM)
        if name := _ALGORITHMS.get(match[1].lower()):
            size = hashlib.new(name).digest_size
            if len(match[2]) != math.ceil(size * 4 / 3):
                raise MalformedError(f"{_DIGEST_FORM}, with the digest's {size} bytes and not hex")
            found.append((name, base64.b64decode(match[2] + b"==")))
    if header is not None and not found:
        raise MalformedError(_DIGEST_FORM)
    return found


def _text(header: bytes | None, name: str) -> str | None:
    try:
        return None if header is None else header.decode()
    except UnicodeDecodeError:
        raise InvalidRecordError(f"{name} is not valid UTF-8") from None
