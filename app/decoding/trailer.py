"""`skipLastLines` for text: leaves the last lines out of a stream before any reader sees them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..errors import TooLargeError
from ..records.base import BLOCK_BYTES
from ..units import show_size
from .base import MAX_LINE_BYTES

_BLANK = b" \t\r\n\x1a"


def check_trailer_size(size: int) -> None:
    """The last lines so far stay in memory, until later ones show that they are records."""
    if size > (limit := 2 * MAX_LINE_BYTES):
        raise TooLargeError(f"the lines that skipLastLines counts are over {show_size(limit)}")


@dataclass(frozen=True)
class Trailer:
    """The lines that end a text. Blank lines after them belong to them, and are not counted."""

    lines: int
    separator: bytes | None = None
    """What ends a line, if not LF, CRLF or CR."""
    delimiter: bytes = b""
    """That of CSV, as a spreadsheet saves an empty row as delimiters."""

    def strip(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """The text before the trailer. It holds back whatever may turn out to be the trailer."""
        held, parts, size = b"", [], 0
        for chunk in chunks:
            parts.append(chunk)
            if (size := size + len(chunk)) >= BLOCK_BYTES:
                text, parts, size = b"".join([held, *parts]), [], 0
                start = self._start(text)
                yield text[:start]
                check_trailer_size(len(held := text[start:]))
        text = b"".join([held, *parts])
        yield text[: self._start(text)]

    def _start(self, text: bytes) -> int:
        end = len(text.rstrip(_BLANK + self.delimiter + (self.separator or b"")))
        start = 0
        for _ in range(self.lines):
            if self.separator:
                end = text.rfind(self.separator, 0, end)
                start = end + len(self.separator)
            else:
                feed = text.rfind(b"\n", 0, end)
                start = max(feed, text.rfind(b"\r", feed + 1, end)) + 1
                end = start - 2 if text.endswith(b"\r\n", 0, start) else start - 1
            if end < 0:
                return 0
        return start
