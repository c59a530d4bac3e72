"""Turns UTF-8 into a file's encoding, and finds beforehand what could not be written exactly."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from ..config.encodings import ASCII, MULTIBYTE, WITH_BOM, is_ebcdic
from ..config.output import OutputSettings
from ..errors import ConfigError
from ..records.arrow.kernels import bytes_of

_MAX_CHARACTER_BYTES = 4
_LATIN1_ATTEMPTS = 3


class Charset:
    """A destination's `encoding`, less the characters that its format refuses in a value."""

    def __init__(self, settings: OutputSettings, refused: Mapping[str, str] = {}) -> None:
        """`refused` gives the reason for each character."""
        self._codec = codec = codec_of(settings)
        self.is_utf8 = codec == "utf-8"
        self._is_unicode = codec.startswith("utf-")
        has_bom = settings.encoding in WITH_BOM if settings.bom is None else settings.bom
        self.bom = "\ufeff".encode(codec) if has_bom else b""
        self.unit = len(" ".encode(codec))
        """The bytes of a space. Every character takes a multiple of them."""
        self.growth = 2 if codec in ("gb18030", "euc_jp") else self.unit
        """The most bytes that one byte of UTF-8 becomes."""
        self._keeps_ascii = self.unit == 1 and not is_ebcdic(codec)
        self._is_like_latin1 = codec in ("cp1252", "iso8859-1", "iso8859-15")
        self._refused = {"\x85": "ends a line in EBCDIC"} if is_ebcdic(codec) else {}
        self._refused |= refused
        self._plain = ASCII.translate(None, "".join(self._refused).encode())
        self._find_refused = re.compile("|".join(map(re.escape, self._refused))).search
        self._is_multibyte = codec in MULTIBYTE or self.unit == 2
        self.takes_all = self._is_unicode and not self._refused

    def encode(self, data: bytes) -> bytes:
        """`data` is UTF-8 in which `problem` found none."""
        if self.is_utf8 or (self._keeps_ascii and data.isascii()):
            return data
        text = original = data.decode()
        # Python writes Latin-1 many times faster than a code page. So each of a few other
        # characters, such as the euro sign, becomes the Latin-1 character that has its byte.
        for _ in range(_LATIN1_ATTEMPTS if self._is_like_latin1 else 0):
            try:
                return text.encode("latin-1")
            except UnicodeEncodeError as error:
                char = text[error.start]
            text = text.replace(char, char.encode(self._codec).decode("latin-1"))
        return original.encode(self._codec)

    def lengths(self, texts: pa.Array) -> pa.Array:
        """Each text's size in the encoding, in `unit`s."""
        if self.is_utf8 or bytes_of(texts).isascii():
            return pc.binary_length(texts)
        if not self._is_multibyte:
            return pc.utf8_length(texts)
        sizes = [None if text is None else self.length(text) for text in texts.to_pylist()]
        return pa.array(sizes, pa.int32())

    def length(self, text: str) -> int:
        return len(text.encode(self._codec, "replace")) // self.unit

    def longest(self, texts: Iterable[str]) -> int:
        """The largest `length`, of texts in which `problem` found none."""
        if self.is_utf8:
            return max(map(len, map(str.encode, texts)), default=0)
        return max(map(self.length if self._is_multibyte else len, texts), default=0)

    def problem(self, data: bytes) -> str | None:
        """Why UTF-8 `data` cannot be written as a value, or None if it can."""
        if self.takes_all:
            return None
        rest = data.translate(None, self._plain).decode(errors="replace")  # nulls can hide junk
        if self._refused and (found := self._find_refused(rest)):
            return f"holds {_shown(found[0])}, which {self._refused[found[0]]}"
        return None if self._is_unicode else self.lacking(rest)

    def lacking(self, text: str) -> str | None:
        """Names a character that the encoding lacks, or would turn into another."""
        if self._codec not in MULTIBYTE:
            with suppress(UnicodeError):
                text.encode(self._codec)
                return None
        if lacked := [char for char in set(text) if not _has(self._codec, char)]:
            return f"holds {_shown(min(lacked))}, which the encoding {self._codec} lacks"
        return None

    def require(self, setting: str, text: str) -> None:
        """Stops the start unless the encoding has all of a setting's text."""
        if reason := self.lacking(text):
            raise ConfigError(f"{setting}: {reason}")


def codec_of(settings: OutputSettings) -> str:
    return WITH_BOM.get(settings.encoding, settings.encoding)


def sharing_a_byte(settings: OutputSettings, chars: str) -> str:
    """The characters whose second byte is one of `chars`, as U+8868's is `\\` in Shift JIS."""
    if (codec := codec_of(settings)) not in MULTIBYTE:
        return ""
    pairs = (bytes([first, ord(c)]) for c in chars if c.isascii() for first in range(128, 256))
    decoded = (pair.decode(codec, "replace") for pair in pairs)
    return "".join(char for char in decoded if len(char) == 1 and char != "\ufffd")


@lru_cache(maxsize=2**15)
def _has(codec: str, char: str) -> bool:
    """Shift JIS would write the yen sign as a backslash, and EUC-KR a rare syllable as four."""
    encoded = char.encode(codec, "replace")
    return encoded.decode(codec, "replace") == char and len(encoded) <= _MAX_CHARACTER_BYTES


def _shown(char: str) -> str:
    return f"U+{ord(char):04X}" + (f" ({char})" if char.isprintable() else "")
