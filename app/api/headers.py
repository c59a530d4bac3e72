"""The request headers that shape a batch."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from ..errors import MalformedError, UnfitError, UnsupportedError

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


@dataclass(slots=True)
class BatchHeaders:
    content_type: str
    codec: str | None
    length: int | None
    wait: float | None
    prefix: str | None
    record_type: str
    file_name: str | None
    key: bytes | None

    @classmethod
    def read(cls, headers: Mapping[bytes, bytes]) -> Self:
        wait = _WAIT.search(headers.get(b"prefer", b""))
        key = headers.get(b"idempotency-key") or None
        if key and len(key) > MAX_KEY_LENGTH:
            raise MalformedError(f"Idempotency-Key is longer than {MAX_KEY_LENGTH} bytes")
        length = headers.get(b"content-length")
        return cls(
            content_type=headers.get(b"content-type", b"").decode("latin-1"),
            codec=_codec(headers.get(b"content-encoding")),
            length=None if length is None else int(length),
            wait=float(wait[1]) if wait else None,
            prefix=_text(headers.get(b"x-destination-prefix"), "X-Destination-Prefix"),
            record_type=_text(headers.get(b"x-record-type"), "X-Record-Type") or "",
            file_name=_text(headers.get(b"x-file-name"), "X-File-Name"),
            key=key,
        )


def _codec(header: bytes | None) -> str | None:
    name = header.decode("latin-1").lower() if header else "identity"
    if name != "identity" and name not in ENCODINGS:
        raise UnsupportedError(f"Content-Encoding {name!r} is not one of {', '.join(ENCODINGS)}")
    return ENCODINGS.get(name)


def _text(header: bytes | None, name: str) -> str | None:
    try:
        return None if header is None else header.decode()
    except UnicodeDecodeError:
        raise UnfitError(f"{name} is not valid UTF-8") from None
