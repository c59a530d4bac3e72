"""Checks of hosts, URLs and header values. No message repeats the value, which may be secret."""

import re
from urllib.parse import SplitResult, urlsplit

_HEADER_VALUE = re.compile(r"(?! )[^\x00-\x1f\x7f\ud800-\udfff]*(?<! )")


def check_host(host: str, scheme: str) -> str:
    """Raises ValueError unless `host` is a name or address, with no `scheme`://, user or port."""
    if not host or re.search(r"[\s/@]|^[^:]*:[^:]*$", host):
        raise ValueError(f"must be a name or address alone, with no {scheme}://, user or port")
    return host


def check_url(text: str) -> SplitResult:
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
    return url


def check_header_value(text: str) -> str:
    """Raises ValueError unless a header can carry `text` unchanged."""
    if not _HEADER_VALUE.fullmatch(text):
        raise ValueError("must be one line of text, with no space at either end")
    return text
