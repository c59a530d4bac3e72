"""Checks of values in settings, options and headers. `send` starts fast as they need no pydantic.

No message repeats a host, URL or header value, which may be secret.
"""

import codecs
import re
from decimal import Decimal
from urllib.parse import urlsplit

from ..errors import UnsupportedError

_HEADER_VALUE = re.compile(r"(?! )[^\x00-\x1f\x7f\ud800-\udfff]*(?<! )")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
# Python codecs that are not charsets; some take quadratic time.
_NOT_CHARSETS = {"idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined"}


def check_host(host: str, scheme: str) -> str:
    """Raises ValueError unless `host` is a name or address, with no `scheme`://, user or port."""
    if not host or re.search(r"[\s/@]|^[^:]*:[^:]*$", host):
        raise ValueError(f"must be a name or address alone, with no {scheme}://, user or port")
    return host


def check_url(text: str) -> str:
    """Raises ValueError unless `text` is an address to post to."""
    try:
        url = urlsplit(text)
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
        (url.hostname or "").encode("idna")
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("must be a URL that starts with http:// or https:// and a host")
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("must be ASCII without spaces; percent-encode other characters")
    if "@" in url.netloc:
        raise ValueError("must hold no user name or password; give a token instead")
    return text


def check_header_value(text: str) -> str:
    """Raises ValueError unless a header can carry `text` unchanged."""
    if not _HEADER_VALUE.fullmatch(text):
        raise ValueError("must be one line of text, with no space at either end")
    return text


def codec_name(charset: str | None) -> str | None:
    """Python's name for a charset, or None for UTF-8. Refuses one that is not known."""
    if charset is None:
        return None
    try:
        name = codecs.lookup(charset).name
        if name in _NOT_CHARSETS:
            raise LookupError
        "a".encode(name)
    except (LookupError, ValueError):
        raise UnsupportedError(f"charset {charset!r} is not known") from None
    return None if name in ("utf-8", "utf-8-sig", "ascii") else name


def parse_size(given: object) -> int:
    if isinstance(given, int) and not isinstance(given, bool):
        return given
    match = _SIZE.fullmatch(given.strip()) if isinstance(given, str) else None
    if not match:
        raise ValueError("must be a number of bytes, or a size such as '128 MiB' or '32 MB'")
    number, unit, binary = match.groups()
    power = "kmgt".index(unit.lower()) + 1 if unit else 0
    return int(Decimal(number) * (1024 if binary else 1000) ** power)
