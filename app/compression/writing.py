"""Streaming compressors, and the choice of a level when `compressionLevel` is not set."""

import io
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import cramjam
from isal import isal_zlib
from lz4.frame import LZ4FrameCompressor
from zlib_ng import zlib_ng
from zstandard import COMPRESSOBJ_FLUSH_BLOCK, ZstdCompressionParameters, ZstdCompressor

GZIP_HEADER_BYTES, GZIP_TRAILER_BYTES = 10, 8
_GZIP_FRAMING = 31
_SNAPPY_IDENTIFIER_BYTES = 10
_STREAM_OVERHEAD = 256
_ZSTD_LEVEL_3_WINDOW = {"window_log": 21, "hash_log": 17}
"""Also used at level 1, whose own window misses distant repeats that no sample would reveal."""
_LEVELS_TO_TRY = {"gzip": (1, 3, 4, 6), "zip": (1, 3, 4, 6), "zstd": (1, 3)}
"""Fastest first. The last is the default of the `gzip` or `zstd` command."""
_TOLERANCE = 1.21
"""Files should be at most 1.25 times their size at that default; 0.04 is for sampling error."""
_SAMPLE_BYTES = 2**17
_SAMPLE_EVERY_BYTES = 2**25


class Compressor(NamedTuple):
    """The functions that write one compressed stream. Each returns the output that is ready."""

    compress: Callable[[bytes], bytes]
    flush: Callable[[], bytes] = lambda: b""  # ends the current block, and leaves the stream open
    finish: Callable[[], bytes] = lambda: b""


def compressor(name: str, level: int | None = None) -> Compressor:
    """With no `level`, the fastest. `zip` gives gzip, which `gzip_to_zip` later repackages."""
    if name == "none":
        return Compressor(lambda data: data)
    if name == "snappy":
        return _snappy()
    if name == "lz4":
        return _lz4(level or 0)
    level = 1 if level is None else level
    return _zstd(level) if name == "zstd" else _gzip(level)


def max_input_size(name: str, limit: int) -> int:
    """The most input that is sure to fit in `limit` bytes, even if it does not compress."""
    return limit if name == "none" else limit - limit // 128 - _STREAM_OVERHEAD


def compressor_bytes(name: str, level: int | None) -> int:
    """A compressor's memory. Only zstd's high levels matter: about 80 MiB at level 19."""
    if name != "zstd" or level is None:
        return 0
    return ZstdCompressionParameters.from_level(level).estimated_compression_context_size()


def _gzip(level: int) -> Compressor:
    # At level 1 ISA-L is faster and tighter, and zlib-ng may grow its input by an eighth.
    library = isal_zlib if level == 1 else zlib_ng
    stream = library.compressobj(level, wbits=_GZIP_FRAMING)
    return Compressor(stream.compress, partial(stream.flush, zlib_ng.Z_SYNC_FLUSH), stream.flush)


def _zstd(level: int) -> Compressor:
    window = _ZSTD_LEVEL_3_WINDOW if level == 1 else {}
    parameters = ZstdCompressionParameters.from_level(level, write_checksum=True, **window)
    stream = ZstdCompressor(compression_params=parameters).compressobj()
    return Compressor(stream.compress, partial(stream.flush, COMPRESSOBJ_FLUSH_BLOCK), stream.flush)


def _lz4(level: int) -> Compressor:
    stream = LZ4FrameCompressor(compression_level=level, content_checksum=True, auto_flush=True)
    header = io.BytesIO(stream.begin())  # only the first `read` returns it
    return Compressor(
        compress=lambda data: header.read() + stream.compress(data),
        finish=lambda: header.read() + stream.flush(),
    )


def _snappy() -> Compressor:
    """Uses the one-shot call, as the library's stream object holds the GIL."""
    skip = 0

    def compress(data: bytes) -> bytes:
        nonlocal skip
        if framed := bytes(cramjam.snappy.compress(data))[skip:]:
            skip = _SNAPPY_IDENTIFIER_BYTES  # every call repeats it, and the stream needs it once
        return framed

    return Compressor(compress)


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
        stream = compressor(self._name, self._level)
        return stream._replace(compress=partial(self._sample_and_compress, stream))

    def _sample_and_compress(self, stream: Compressor, data: bytes) -> bytes:
        self._until_sample -= len(data)
        if self._until_sample < 0:
            self._sample += data[:_SAMPLE_BYTES]
            if len(self._sample) >= _SAMPLE_BYTES:
                sample, self._sample = bytes(self._sample), bytearray()
                self._until_sample = _SAMPLE_EVERY_BYTES
                self._level = self._fastest_for(sample)
        return stream.compress(data)

    def _fastest_for(self, sample: bytes) -> int:
        def size(level: int) -> int:
            stream = compressor(self._name, level)
            return len(stream.compress(sample)) + len(stream.finish())

        *faster, default = _LEVELS_TO_TRY[self._name]
        max_size = _TOLERANCE * size(default)
        return next((level for level in faster if size(level) <= max_size), default)
