"""Compresses a file as one stream, while keeping it within a size limit."""

from collections.abc import Callable

import zstandard

from ..compression.writing import Compressor, compressor_factory, max_input_size
from ..config.output import OutputSettings
from .base import LARGE_RECORD_BYTES, FileBody


def stream_factory(settings: OutputSettings, limit: int) -> "Callable[[], SizedStream]":
    new_compressor = compressor_factory(settings.compression, settings.compression_level)
    return lambda: SizedStream(settings.compression, new_compressor(), limit)


def compressor_bytes(settings: OutputSettings) -> int:
    """A compressor's memory. Only zstd's high levels matter: about 80 MiB at level 19."""
    if settings.compression != "zstd" or settings.compression_level is None:
        return 0
    parameters = zstandard.ZstdCompressionParameters.from_level(settings.compression_level)
    return parameters.estimated_compression_context_size()


class SizedStream:
    """Assumes that input does not shrink, until `flush` shows its true compressed size."""

    def __init__(self, compression: str, compressor: Compressor, limit: int) -> None:
        self._compression = compression
        self._compressor = compressor
        self._limit = limit
        self._parts: list[bytes] = []
        self._flushed_size = 0
        self._unflushed_input = 0
        self._total_input = 0

    @property
    def free_bytes(self) -> int:
        """How many more bytes are sure to fit."""
        free = self._limit - self._flushed_size
        return max_input_size(self._compression, free) - self._unflushed_input

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), LARGE_RECORD_BYTES):
            self._append(self._compressor.compress(data[start : start + LARGE_RECORD_BYTES]))
        self._unflushed_input += len(data)
        self._total_input += len(data)

    def flush(self) -> bool:
        """Flushes the compressor to learn the true size. Returns whether more now fits."""
        if not self._unflushed_input:
            return False
        before = self.free_bytes
        self._append(self._compressor.flush())
        self._flushed_size, self._unflushed_input = sum(map(len, self._parts)), 0
        return self.free_bytes > before

    def finish(self, records: int) -> FileBody:
        self._append(self._compressor.finish())
        return FileBody(self._parts, records, self._total_input)

    def _append(self, part: bytes) -> None:
        if part:
            self._parts.append(part)
