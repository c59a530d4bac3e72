"""Parses the request headers that describe a batch."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from ..destination.request import BatchHeaders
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
_SINGLE = (
    b"authorization",
    b"content-type",
    b"idempotency-key",
    b"x-destination-prefix",
    b"x-file-name",
    b"x-record-type",
)


def combine_repeated(lines: Sequence[tuple[bytes, bytes]]) -> dict[bytes, bytes]:
    """Joins the lines of a header that is a list, and refuses lines that contradict each other."""
    headers: dict[bytes, bytes] = {}
    for name, value in lines:
        if name in _SINGLE and headers.get(name, value) != value:
            raise MalformedError(f"{name.decode().title()} is given twice, with different values")
        is_continued = name in _LISTS and name in headers
        headers[name] = b"%b, %b" % (headers[name], value) if is_continued else value
    return headers


def batch_headers(headers: Mapping[bytes, bytes]) -> BatchHeaders:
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


@lru_cache(maxsize=16)
def _codecs(content: bytes | None, transfer: bytes | None) -> tuple[str, ...]:
    """A sender applies Content-Encoding first, then Transfer-Encoding, each from left to right."""
    applied = []
    for header, header_name, ignored in (
        (content, "Content-Encoding", ("", "identity")),
        (transfer, "Transfer-Encoding", ("", "identity", "chunked")),
    ):
        for name in map(str.strip, (header or b"").decode("latin-1").lower().split(",")):
            if name in ENCODINGS:
                applied.append(ENCODINGS[name])
            elif name not in ignored:
                raise UnsupportedError(
                    f"{header_name} {name!r} is not one of {', '.join(ENCODINGS)}"
                )
    if len(applied) > _MAX_CODECS:
        raise UnsupportedError(f"the body is compressed more than {_MAX_CODECS} times")
    return tuple(reversed(applied))


def _text(header: bytes | None, name: str) -> str | None:
    try:
        return None if header is None else header.decode()
    except UnicodeDecodeError:
        raise InvalidRecordError(f"{name} is not valid UTF-8") from None
