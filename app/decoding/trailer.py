"""`skipLastLines` for text: leaves the last lines out of a stream before any reader sees them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from ..errors import TooLargeError
from ..records.base import BLOCK_BYTES
from ..units import show_size
from .base import MAX_LINE_BYTES
from .lookalikes import SAMPLE_ROWS

_BLANK = b" \t\r\n\x1a\0"
_SAMPLE_BYTES = 2**16


def check_trailer_size(size: int) -> None:
    """The last lines so far stay in memory, until later ones show that they are records."""
    if size > (limit := 2 * MAX_LINE_BYTES):
        raise TooLargeError(f"the lines that skipLastLines counts are over {show_size(limit)}")


@dataclass
class Trailer:
    """The lines that end a text. Blank lines after them belong to them, and are not counted."""

    lines: int
    separator: bytes | None = None
    """What ends a line, if not LF, CRLF or CR."""
    delimiter: bytes = b""
    """That of CSV, and its quote, as a spreadsheet saves an empty row as these."""
    _before: bytes = field(default=b"", init=False)
    _skipped: bytes = field(default=b"", init=False)

    def strip(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """The text before the trailer. It holds back whatever may turn out to be the trailer."""
        held, parts, size = b"", [], 0
        for chunk in chunks:
            parts.append(chunk)
            if (size := size + len(chunk)) >= BLOCK_BYTES:
                text, parts, size = b"".join([held, *parts]), [], 0
                start = self._start(text)
                yield self._keep(text[:start])
                check_trailer_size(len(held := text[start:]))
        text = b"".join([held, *parts])
        start = self._start(text)
        self._skipped = text[start : start + _SAMPLE_BYTES]
        yield self._keep(text[:start])

    def starts_with_record(self, count: int, is_like: Callable[[bytes, list[bytes]], bool]) -> bool:
        """Call it after `strip`, with the number of records.

        `is_like` gets the first skipped line, and the lines of the last records.
        """
        first = next(filter(bytes.strip, self._skipped.splitlines()), None)
        before = self._before.splitlines()[-min(count, SAMPLE_ROWS) :]
        return bool(first and count > 0 and is_like(first, before))

    def _keep(self, text: bytes) -> bytes:
        self._before = (self._before + text[-_SAMPLE_BYTES:])[-_SAMPLE_BYTES:]
        return text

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
