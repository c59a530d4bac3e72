"""Streaming compressors, and the choice of a level when `compressionLevel` is not set."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import cramjam
import lz4.frame
import zstandard
from isal import isal_zlib
from zlib_ng import zlib_ng

GZIP_HEADER_BYTES, GZIP_TRAILER_BYTES = 10, 8
_GZIP_FRAMING = 31
_STREAM_OVERHEAD = 256
_ZSTD_LEVEL_3_WINDOW = {"window_log": 21, "hash_log": 17}
"""Also used at level 1, whose own window misses distant repeats that no sample would reveal."""
_LEVELS_TO_TRY = {"gzip": (1, 3, 4, 6), "zip": (1, 3, 4, 6), "zstd": (1, 3)}
"""Fastest first. The last is the default of the `gzip` or `zstd` command."""
_TOLERANCE = 1.21
"""Files should be at most 1.25 times their size at that default; 0.04 is for sampling error."""
_SAMPLE_BYTES = 2**17
_SAMPLE_EVERY_BYTES = 2**25


class Compressor(Protocol):
    """Writes one compressed stream."""

    def compress(self, data: bytes) -> bytes: ...

    def flush(self) -> bytes:
        """Returns all buffered output, and leaves the stream open."""

    def finish(self) -> bytes: ...


def compressor(name: str, level: int | None = None) -> Compressor:
    """With no `level`, the fastest. `zip` gives gzip, which `gzip_to_zip` later repackages."""
    if name == "none":
        return _Plain()
    if name == "snappy":
        return _Snappy()
    if name == "lz4":
        return _Lz4(level or 0)
    level = 1 if level is None else level
    return _Zstd(level) if name == "zstd" else _Gzip(level)


def max_input_size(name: str, limit: int) -> int:
    """The most input that is sure to fit in `limit` bytes, even if it does not compress."""
    return limit if name == "none" else limit - limit // 128 - _STREAM_OVERHEAD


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
        window = _ZSTD_LEVEL_3_WINDOW if level == 1 else {}
        parameters = zstandard.ZstdCompressionParameters.from_level(
            level, write_checksum=True, **window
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


def compressor_factory(name: str, level: int | None) -> Callable[[], Compressor]:
    """Returns a function that makes a compressor for each file of one destination."""
    if level is None and name in _LEVELS_TO_TRY:
        return _LevelTuner(name).compressor
    return partial(compressor, name, level)


class _LevelTuner:
    """Picks the fastest level within `_TOLERANCE`, from a 128 KiB sample of every 32 MiB.

    Threads share it without a lock, as a race only causes an extra sample.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._level = _LEVELS_TO_TRY[name][-2]
        self._until_sample = 0
        self._sample = bytearray()

    def compressor(self) -> Compressor:
        return _SampledCompressor(compressor(self._name, self._level), self._observe)

    def _observe(self, data: bytes) -> None:
        self._until_sample -= len(data)
        if self._until_sample < 0:
            self._sample += data[:_SAMPLE_BYTES]
            if len(self._sample) >= _SAMPLE_BYTES:
                sample, self._sample = bytes(self._sample), bytearray()
                self._until_sample = _SAMPLE_EVERY_BYTES
                self._level = self._fastest_for(sample)

    def _fastest_for(self, sample: bytes) -> int:
        def size(level: int) -> int:
            stream = compressor(self._name, level)
            return len(stream.compress(sample)) + len(stream.finish())

        *faster, default = _LEVELS_TO_TRY[self._name]
        max_size = _TOLERANCE * size(default)
        return next((level for level in faster if size(level) <= max_size), default)


class _SampledCompressor:
    def __init__(self, inner: Compressor, observe: Callable[[bytes], None]) -> None:
        self._inner, self._observe = inner, observe

    def compress(self, data: bytes) -> bytes:
        self._observe(data)
        return self._inner.compress(data)

    def flush(self) -> bytes:
        return self._inner.flush()

    def finish(self) -> bytes:
        return self._inner.finish()
