"""Which decoder reads which media type."""

from collections.abc import Mapping
from email.message import Message
from functools import lru_cache

from ..errors import UnsupportedError
from . import text
from .arrow import reader
from .csv import body
from .json import body as json_body
from .json import ndjson
from .options import Decoder

DECODERS: dict[str, Decoder] = {
    "application/x-ndjson": ndjson.decode,
    "application/ndjson": ndjson.decode,
    "application/jsonl": ndjson.decode,
    "application/json": json_body.decode,
    "application/x-www-form-urlencoded": json_body.decode,  # what curl sends by default
    "text/plain": text.decode_lines,
    "application/octet-stream": text.decode_bytes,
    "text/csv": body.decode_csv,
    "application/csv": body.decode_csv,
    "text/tab-separated-values": body.decode_tsv,
    "application/vnd.apache.arrow.stream": reader.decode,
}


@lru_cache(maxsize=64)
def decoder_for(content_type: str) -> tuple[Decoder, Mapping[str, str]]:
    """The decoder for a Content-Type header, and the header's parameters."""
    header = Message()
    header["Content-Type"] = content_type or "application/json"
    try:
        (media_type, _), *parameters = header.get_params() or [("", "")]
    except (TypeError, ValueError):  # how the parser takes broken RFC 2231 continuations
        raise UnsupportedError("the parameters of Content-Type are malformed") from None
    if media_type.lower() not in DECODERS:
        known = ", ".join(name for name in DECODERS if "form" not in name)
        raise UnsupportedError(f"Content-Type {media_type!r} is not one of {known}")
    return DECODERS[media_type.lower()], {name: str(value) for name, value in parameters}
