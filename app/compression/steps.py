"""Runs the standard library's bzip2 and LZMA decompressors in steps of bounded size.

`bz2.open` and `lzma.open` are not used, as they take a damaged second stream for the end of the
file, and the second takes no memory limit.
"""

import bz2
import errno
import lzma
from collections.abc import Callable, Iterator
from typing import IO

from ..errors import TooLargeError
from ..units import MIB, show_size

STEP_BYTES = MIB
_LZMA_BYTES = 96 * MIB
"""The most memory for an LZMA dictionary. `xz -9` needs 65 MiB, and a header may claim 4 GiB."""

Decompressor = bz2.BZ2Decompressor | lzma.LZMADecompressor


def lzma_decompressor(container: int = lzma.FORMAT_XZ) -> lzma.LZMADecompressor:
    """`FORMAT_AUTO` is not the default, as it takes NUL bytes for an empty .lzma file."""
    return lzma.LZMADecompressor(container, memlimit=_LZMA_BYTES)


def decompress_streams(
    new: Callable[[], Decompressor], source: IO[bytes], start: bytes = b""
) -> Iterator[bytes]:
    """Reads streams that follow one another, with any NUL bytes between or after them.

    `start` comes before the bytes of `source`. Raises `EOFError` if the last stream is cut off.
    """
    stream, data, padding = None, start, b""
    while data := data or source.read(STEP_BYTES // 16):
        if stream or (data := data.lstrip(padding)):
            stream, padding = stream or new(), b"\0"
            yield _step(stream, data)
            while not stream.eof and not stream.needs_input:
                yield _step(stream, b"")
            data, stream = (stream.unused_data, None) if stream.eof else (b"", stream)
    if stream:
        raise EOFError("it ends before its checksum")


def _step(stream: Decompressor, data: bytes) -> bytes:
    try:
        return stream.decompress(data, STEP_BYTES)
    except lzma.LZMAError as error:
        if "memory usage limit" not in str(error).lower():
            raise
        reason = f"the data needs more than {show_size(_LZMA_BYTES)} of memory to decompress"
        raise TooLargeError(
            f"{reason}; use a dictionary of at most 64 MiB, as xz -9 does"
        ) from None


def is_disk_error(error: BaseException) -> bool:
    """Libraries raise `OSError` for damaged data too. EINVAL is a seek to a damaged offset."""
    return getattr(error, "errno", None) not in (None, errno.EINVAL)
