"""A window that moves through text of any length, which arrives in chunks of any size."""

import codecs
from collections.abc import Iterable, Iterator

from .blocks import as_utf8


def is_utf8(charset: str | None) -> bool:
    """Refuses a charset that is not known."""
    nothing: list[bytes] = []
    return as_utf8(nothing, charset) is nothing


class TextWindow:
    def __init__(
        self, chunks: Iterable[bytes], charset: str | None, offset: int, *, growing: bool
    ) -> None:
        """`growing` says that the last chunk may end anywhere, even inside a character."""
        self.offset = offset
        """The bytes of UTF-8 before the window."""
        self._growing = growing
        self._chunks = iter(chunks) if is_utf8(charset) else self._converted(chunks, str(charset))
        self._held = memoryview(b"")

    def peek(self, size: int) -> tuple[bytes, bool]:
        """Up to `size` bytes, and whether they are the last; if so, they end in a line end.

        Any others lose a last CR, which might be half of a CRLF.
        """
        self._fill(size + 1)
        data = bytes(self._held[:size])
        if len(self._held) > size or self._growing:
            return data.removesuffix(b"\r"), False
        return (data + b"\n" if data and data[-1] not in b"\r\n" else data), True

    def skip(self, size: int) -> None:
        while size > 0 and self._fill(1):
            step = min(size, len(self._held))
            self._held = self._held[step:]
            self.offset += step
            size -= step

    def _fill(self, size: int) -> bool:
        parts: list[bytes | memoryview] = [self._held] if self._held else []
        held = len(self._held)
        while held < size and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            held += len(chunk)
        if held > len(self._held):
            self._held = memoryview(b"".join(parts))
        return held >= size

    def _converted(self, chunks: Iterable[bytes], charset: str) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(charset)()
        for chunk in chunks:
            for start in range(0, len(chunk), 2**20):
                yield decoder.decode(chunk[start : start + 2**20]).encode()
        yield decoder.decode(b"", final=not self._growing).encode()
