"""Compressors that write one stream for a whole file, and can be measured midway."""

from typing import Protocol

import cramjam
import lz4.frame
import zstandard
from isal import isal_zlib
from zlib_ng import zlib_ng

_GZIP_FRAMING = 31
_STREAM_OVERHEAD = 256
_ZSTD_USUAL_REACH = {"window_log": 21, "hash_log": 17}
"""Level 3's. With its own, level 1 misses repeats that lie too far apart for a sample to show."""


class Compressor(Protocol):
    def compress(self, data: bytes) -> bytes: ...

    def flush(self) -> bytes:
        """Gives all that is held back, and leaves the stream open."""

    def finish(self) -> bytes: ...


def compressor(name: str, level: int | None = None) -> Compressor:
    """For `zip` this is gzip, whose deflate data the zip wrapper takes over. No level: fastest."""
    if name == "none":
        return _Plain()
    if name == "snappy":
        return _Snappy()
    if name == "lz4":
        return _Lz4(level or 0)
    level = 1 if level is None else level
    return _Zstd(level) if name == "zstd" else _Gzip(level)


def max_input_size(name: str, room: int) -> int:
    """How many bytes can be compressed into `room`, even if they do not shrink at all."""
    return room if name == "none" else room - room // 128 - _STREAM_OVERHEAD


class _Plain:
    def compress(self, data: bytes) -> bytes:
        return data

    def flush(self) -> bytes:
        return b""

    def finish(self) -> bytes:
        return b""


class _Gzip:
    def __init__(self, level: int) -> None:
        # At level 1 ISA-L is faster and tighter, and zlib-ng may grow its input by an eighth.
        library = isal_zlib if level == 1 else zlib_ng
        self._stream = library.compressobj(level, wbits=_GZIP_FRAMING)

    def compress(self, data: bytes) -> bytes:
        return bytes(self._stream.compress(data))

    def flush(self) -> bytes:
        return bytes(self._stream.flush(zlib_ng.Z_SYNC_FLUSH))

    def finish(self) -> bytes:
        return bytes(self._stream.flush())


class _Zstd:
    def __init__(self, level: int) -> None:
        reach = _ZSTD_USUAL_REACH if level == 1 else {}
        parameters = zstandard.ZstdCompressionParameters.from_level(
            level, write_checksum=True, **reach
        )
        self._stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()

    def compress(self, data: bytes) -> bytes:
        return self._stream.compress(data)

    def flush(self) -> bytes:
        return self._stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)

    def finish(self) -> bytes:
        return self._stream.flush()


class _Lz4(_Plain):
    def __init__(self, level: int) -> None:
        self._stream = lz4.frame.LZ4FrameCompressor(
            compression_level=level, content_checksum=True, auto_flush=True
        )
        self._header: bytes = self._stream.begin()

    def compress(self, data: bytes) -> bytes:
        header, self._header = self._header, b""
        return header + bytes(self._stream.compress(data))

    def finish(self) -> bytes:
        return self._header + bytes(self._stream.flush())


class _Snappy(_Plain):
    """Uses the one-shot call, as the library's stream object holds the GIL."""

    _IDENTIFIER_BYTES = 10

    def __init__(self) -> None:
        self._skip = 0

    def compress(self, data: bytes) -> bytes:
        framed = bytes(cramjam.snappy.compress(data))[self._skip :]
        if framed:
            self._skip = self._IDENTIFIER_BYTES
        return framed
