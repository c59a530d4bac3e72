"""Chooses the level that a destination compresses at, unless `compressionLevel` does."""

from collections.abc import Callable
from functools import partial

from .writing import Compressor, compressor

_LADDERS = {"gzip": (1, 3, 4, 6), "zip": (1, 3, 4, 6), "zstd": (1, 3)}
"""Fastest first. The last is the default of the usual tool."""
_TOLERANCE = 1.21
"""Leaves room for a sample's error within the promise of 1.25 times the usual size."""
_SAMPLE_BYTES = 2**17
_SAMPLE_EVERY_BYTES = 2**25


def compressor_factory(name: str, level: int | None) -> Callable[[], Compressor]:
    """Gives what makes each file's compressor."""
    if level is None and name in _LADDERS:
        return _Tuner(name).compressor
    return partial(compressor, name, level)


class _Tuner:
    """Finds the fastest level that keeps the size near the usual, which depends on the data.

    Threads share it without a lock: a race costs one sample more.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._level = _LADDERS[name][-2]
        self._until_sample = 0
        self._sample = bytearray()

    def compressor(self) -> Compressor:
        return _Watched(compressor(self._name, self._level), self._see)

    def _see(self, data: bytes) -> None:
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

        *faster, usual = _LADDERS[self._name]
        most = _TOLERANCE * size(usual)
        return next((level for level in faster if size(level) <= most), usual)


class _Watched:
    def __init__(self, inner: Compressor, see: Callable[[bytes], None]) -> None:
        self._inner, self._see = inner, see

    def compress(self, data: bytes) -> bytes:
        self._see(data)
        return self._inner.compress(data)

    def flush(self) -> bytes:
        return self._inner.flush()

    def finish(self) -> bytes:
        return self._inner.finish()
