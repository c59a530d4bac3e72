"""Refuses bytes that are not text in the stated charset, and says what they are instead.

Detection is used only for the error message. No text is ever read in a guessed charset.
"""

import codecs
import re

from ..errors import MalformedError
from .hints import Origin, compression_hint, setting_hint
from .registry import BY_NAME

SAMPLE_BYTES = 4096
"""How much of the start `check_text` looks at."""

# Each is long enough that a header such as `PK,name`, `BZh` or `PAR1` does not match.
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
    "snappy": rb"\xff\x06\x00\x00sNaPpY",
    "bzip2": rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zip": rb"PK(?:\x03\x04|\x05\x06|\x07\x08)",
    "sevenzip": rb"7z\xbc\xaf\x27\x1c",
    "rar": rb"Rar!\x1a\x07",
    "tar": rb".{257}ustar(?:\x0000|  \x00)|.{99}\x00(?:[0-7 ]{7}\x00){3}",
    "xls": rb"\xd0\xcf\x11\xe0",
    "pdf": rb"%PDF-\d\.\d *[\r\n]",
    "parquet": rb"PAR1\x15",
    "avro": rb"Obj\x01[\x01-\x1f].{0,400}?avro\.",
    "arrow": rb"ARROW1\x00\x00|\xff{4}..\x00\x00",
    "armor": rb"(?:\xef\xbb\xbf)?\s*-----BEGIN PGP [A-Z ,/\d]+-----\s*?[\r\n]",
    # The packet that holds the session key: for a public key (RFC 9580, 5.1) or a passphrase (5.3).
    "pgp": rb"(?:\x84.|\x85[\x00-\x08].|\xc1[\x0c-\xbf]|\xc1[\xc0-\xc8].)[\x03\x06]"
    rb"|[\x8c\xc3][\x04-\x7f][\x04-\x06][\x01-\x26]",
    "zeros": rb"\x00{8}",
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), pattern) for name, pattern in _SIGNATURES.items()),
    re.DOTALL,
)
_OTHER_FORMATS = {
    "bzip2": "compressed with bzip2, which only a source reads; unpack it, or use gzip",
    "xz": "compressed with xz, which only a source reads; unpack it, or use gzip",
    "sevenzip": "a 7z archive; unpack it first",
    "rar": "a RAR archive; unpack it first",
    "tar": "a tar archive; unpack it first",
    "xls": "an Excel workbook or another Office file; save it as CSV",
    "pdf": "a PDF document, not text",
    "zeros": "not text: it starts with NUL bytes, as a file does whose upload failed",
}
# UTF-32 comes first, as its little-endian BOM starts with that of UTF-16.
_WIDE_FORMS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_BOMS = {name: "\ufeff".encode(name) for name in (*_WIDE_FORMS, "utf-8")}
WIDE_CHARSETS = ("utf-16", "utf-32")
_WESTERN = ("cp1252", "iso8859-1", "iso8859-15", "cp1250", "iso8859-2")
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_BINARY_CONTROLS = 8
"""This many different control characters mean binary data. Text uses a few, as separators."""
_ASCII = re.compile(r"[\t\n\r -~]")
_RARE = re.compile("[\u0180-\u0385\u03cf-\u03ff\u0460-\u052f\u064b-\u065f\u0700-\u07ff]")
"""Rare characters whose UTF-8 other charsets produce by chance, as windows-1252 does in `É®`."""
_ALPHABET = re.compile("[\u0370-\u06ff\u0e00-\u0e7f -~]{4,}")
"""Greek, Cyrillic, Hebrew, Arabic and Thai, whose UTF-16 is often valid UTF-8 as well."""
_LATIN = re.compile("[\xa0-\u017f\u2010-\u20ac]")


def signature_of(start: bytes) -> str | None:
    """The name of the binary format that starts with these bytes, if it is a known one."""
    found = _SIGNATURE.match(start)
    return found.lastgroup if found else None


def check_text(start: bytes, charset: str | None, origin: Origin, *, growing: bool = False) -> None:
    """`start` is the first bytes as they came, and `charset` is Python's name or None for UTF-8."""
    start = start[:SAMPLE_BYTES]
    if growing and start.startswith(bytes(4)):
        return  # a log that was truncated under its writer starts with a hole
    if found := signature_of(start):
        raise MalformedError(f"the data is {describe(found, origin)}")
    stated = charset or "utf-8"
    if by_bom := next((name for name, bom in _BOMS.items() if start.startswith(bom)), None):
        if not by_bom.startswith(stated):
            actual = by_bom.removesuffix("-le").removesuffix("-be")
            raise _wrong_charset(f"is {actual.upper()}", actual, stated, origin)
    elif stated.startswith(WIDE_CHARSETS):
        _check_wide(start, stated, origin)
    elif wide := _wide_charset(start):
        raise _wrong_charset(f"looks like {wide[:6].upper()}", wide, stated, origin)
    elif b"\n" in start and b"\n".decode(stated, "replace") != "\n" and _is_utf8(start):  # EBCDIC
        raise _wrong_charset("looks like UTF-8", "utf-8", stated, origin)
    elif len(set(_CONTROL.findall(start))) >= _BINARY_CONTROLS and not _is_utf8(start):
        raise MalformedError("the data is binary, not text; it may be compressed or encrypted")


def check_not_utf8(data: bytes, charset: str, origin: Origin) -> None:
    """Refuses UTF-8 under a charset such as windows-1252, which would turn each `é` into `Ã©`."""
    if charset.startswith(WIDE_CHARSETS):
        return
    text = _RARE.sub("", codecs.getincrementaldecoder("utf-8")("replace").decode(data))
    invalid = text.count("\ufffd")
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    # In other charsets, such as GBK, a few characters can be valid UTF-8 by chance.
    is_latin = charset in _WESTERN and valid >= invalid and _LATIN.search(text)
    if is_latin and invalid:
        raise MalformedError(f"the text mixes UTF-8 with {charset}; save all of it as UTF-8")
    if is_latin or valid >= 8 * (invalid + 1):
        raise _wrong_charset("looks like UTF-8", "utf-8", charset, origin)


def describe(name: str, origin: Origin) -> str:
    """What data with that signature is, and how to have it read."""
    is_source, unpack = origin == "source", compression_hint(origin, name)
    if name in ("gzip", "zstd", "lz4", "snappy") or (is_source and name in ("bzip2", "xz")):
        return f"compressed with {name}; {unpack}"
    if is_source and name == "tar":
        return f"a tar archive; {unpack}"
    if name == "zip":
        workbook = "for a workbook, set `format: xlsx`" if is_source else "save a workbook as CSV"
        return f"a zip archive or a workbook; {workbook}, and for an archive, {unpack}"
    if name in ("armor", "pgp"):
        hint = "decrypt it first"
        if origin == "source":
            hint = "set decrypt on the source, and have the name end in .pgp, .gpg or .asc"
        return f"{'armored' if name == 'armor' else 'binary'} OpenPGP; {hint}"
    if name in ("parquet", "avro", "arrow"):
        hint = "convert it to NDJSON or CSV"
        if origin == "body":
            how = "as a stream, with" if name == "arrow" else "with"
            hint = f"post it {how} Content-Type {BY_NAME[name].media_types[0]}"
        elif name != "arrow":
            hint = f"set `format: {name}` on the source" if is_source else f"use --format {name}"
        return f"{name.title()}, not text; {hint}"
    return _OTHER_FORMATS[name]


def _wrong_charset(finding: str, actual: str, stated: str, origin: Origin) -> MalformedError:
    hint = setting_hint(origin, "charset", actual)
    return MalformedError(f"the text {finding}, not {stated}; " + hint)


def _check_wide(start: bytes, stated: str, origin: Origin) -> None:
    """Requires a line end in UTF-16 or UTF-32 without a BOM, as nearly any bytes would decode."""
    text = _decoded(start, stated)
    if not start or (text and "\0" not in text and ("\n" in text or "\r" in text)):
        return
    if (wide := _wide_charset(start)) and wide != stated:
        raise _wrong_charset(f"looks like {wide} without a byte order mark", wide, stated, origin)
    if not wide and _is_utf8(start):
        raise _wrong_charset("looks like UTF-8", "utf-8", stated, origin)
    if not wide:
        reason = f"the text has neither a byte order mark nor a line end in {stated}; "
        hint = "add one, or to name another charset, " + setting_hint(origin, "charset", "NAME")
        raise MalformedError(reason + hint)


def _wide_charset(start: bytes) -> str | None:
    """The kind of UTF-16 or UTF-32 that the bytes look like. Their ASCII characters hold NULs."""
    for name in ("utf-16-le", "utf-16-be"):
        if _ALPHABET.fullmatch(_decoded(start, name)):
            return name
    if b"\0" not in start:
        return None
    texts = {name: _decoded(start, name) for name in _WIDE_FORMS}
    counts = {name: len(_ASCII.findall(text)) for name, text in texts.items() if "\0" not in text}
    best = max(counts, key=lambda name: ("\n" in texts[name], counts[name]), default=None)
    if not best or not counts[best]:
        return None
    is_mostly_ascii = 2 * counts[best] > len(texts[best])
    # Text in other scripts has few NULs, but so has UTF-8 with a stray one.
    is_other_script = "\n" in texts[best] and (_CONTROL.search(start) or not _is_utf8(start))
    return best if is_mostly_ascii or is_other_script or best.startswith("utf-32") else None


def _is_utf8(start: bytes) -> bool:
    return bool(_decoded(start, "utf-8"))


def _decoded(start: bytes, charset: str) -> str:
    """The text, or "" if the bytes are not valid. They may end inside a character."""
    try:
        return codecs.getincrementaldecoder(charset)().decode(start)
    except UnicodeError:
        return ""
