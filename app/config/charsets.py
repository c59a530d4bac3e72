"""The names of character sets, in settings, Content-Type and `--charset`."""

import codecs

from ..errors import UnsupportedError

# Python codecs that are not charsets; some take quadratic time.
_NOT_CHARSETS = {"idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined"}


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
