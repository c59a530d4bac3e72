"""A file under construction: one compressed stream that is measured, never predicted."""

from collections.abc import Callable

import zstandard

from ..compression.levels import compressor_factory
from ..compression.writing import Compressor, max_input_size
from ..config.output import OutputSettings
from .base import LARGE_RECORD_BYTES, FileBody


def streams(settings: OutputSettings, limit: int) -> "Callable[[], SizedStream]":
    new_compressor = compressor_factory(settings.compression, settings.compression_level)
    return lambda: SizedStream(settings.compression, new_compressor(), limit)


def compressor_bytes(settings: OutputSettings) -> int:
    """Only zstd's high levels take much: about 80 MiB at level 19."""
    if settings.compression != "zstd" or settings.compression_level is None:
        return 0
    parameters = zstandard.ZstdCompressionParameters.from_level(settings.compression_level)
    return parameters.estimated_compression_context_size()


class SizedStream:
    def __init__(self, compression: str, compressor: Compressor, limit: int) -> None:
        self._compression = compression
        self._compressor = compressor
        self._limit = limit
        self._chunks: list[bytes] = []
        self._measured = 0
        self._unmeasured = 0
        self._taken = 0

    @property
    def room(self) -> int:
        """How many more bytes are sure to fit."""
        return max_input_size(self._compression, self._limit - self._measured) - self._unmeasured

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), LARGE_RECORD_BYTES):
            self._keep(self._compressor.compress(data[start : start + LARGE_RECORD_BYTES]))
        self._unmeasured += len(data)
        self._taken += len(data)

    def measure(self) -> bool:
        """Learns the true size so far; says whether that made more room."""
        if not self._unmeasured:
            return False
        before = self.room
        self._keep(self._compressor.flush())
        self._measured, self._unmeasured = sum(map(len, self._chunks)), 0
        return self.room > before

    def finish(self, records: int) -> FileBody:
        self._keep(self._compressor.finish())
        return FileBody(self._chunks, records, self._taken)

    def _keep(self, chunk: bytes) -> None:
        if chunk:
            self._chunks.append(chunk)
