"""Decompresses in steps of `STEP_BYTES`. Reads every member, and refuses a cut-off stream."""

import bz2
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from lzma import LZMAError
from typing import IO, Any

import cramjam
import pyarrow as pa
from isal import igzip, isal_zlib

from ..errors import MalformedError, TooLargeError, UnsupportedError
from .archives import zip_members
from .steps import STEP_BYTES as STEP_BYTES
from .steps import decompress_streams, is_disk_error, lzma_decompressor

_SNAPPY_IDENTIFIER = b"\xff\x06\x00\x00sNaPpY"
_DAMAGED: Any = (
    *(EOFError, OSError, LZMAError),
    *(isal_zlib.error, cramjam.DecompressionError, pa.ArrowException),
)


def decompress(name: str, source: IO[bytes], limit: int | None = None) -> Iterator[bytes]:
    """Yields what `source` holds, and raises once that is more than `limit` bytes.

    `name` is gzip, deflate, zstd, lz4, snappy (framed), snappy-block, bzip2, xz or zip. A zip
    archive must hold one file, and `source` must then be able to seek.
    """
    total = 0
    chunks = _snappy_block(source, limit) if name == "snappy-block" else _READERS[name](source)
    try:
        for chunk in chunks:
            total += len(chunk)
            _check_size(total, limit)
            yield chunk
    except _DAMAGED as error:
        if is_disk_error(error):
            raise
        codec = name.removesuffix("-block")
        raise MalformedError(f"the {codec} data is cut off or damaged: {error}") from None


def _check_size(size: int, limit: int | None) -> None:
    if limit is not None and size > limit:
        raise TooLargeError(f"the data decompresses to more than {limit} bytes")


def _gzip(source: IO[bytes]) -> Iterator[bytes]:
    with igzip.open(source) as stream:  # type: ignore[no-untyped-call]
        yield from iter(partial(stream.read, STEP_BYTES), b"")


def _arrow(codec: str, source: IO[bytes]) -> Iterator[bytes]:
    # Arrow's reader is used, as those of zstandard and lz4 accept a stream that is cut off.
    stream = pa.CompressedInputStream(pa.PythonFile(source, mode="r"), codec)
    yield from iter(partial(stream.read, STEP_BYTES), b"")


def _deflate(source: IO[bytes]) -> Iterator[bytes]:
    stream = None
    data = b""
    while data := data or source.read(STEP_BYTES // 16):
        stream = stream or isal_zlib.decompressobj()
        yield stream.decompress(data, STEP_BYTES)
        data = stream.unconsumed_tail
        while not data and not stream.eof and (held := stream.decompress(b"", STEP_BYTES)):
            yield held
        if stream.eof:
            data, stream = stream.unused_data, None
    if stream:
        raise EOFError("it ends before its checksum")


def _snappy_block(source: IO[bytes], limit: int | None) -> Iterator[bytes]:
    block = source.read()
    if block.startswith(_SNAPPY_IDENTIFIER):
        raise MalformedError("the data is framed snappy; send it as x-snappy-framed")
    _check_size(cramjam.snappy.decompress_raw_len(block), limit)
    whole = memoryview(cramjam.snappy.decompress_raw(block))
    for start in range(0, len(whole), STEP_BYTES):
        yield bytes(whole[start : start + STEP_BYTES])


def _snappy_framed(source: IO[bytes]) -> Iterator[bytes]:
    if source.read(len(_SNAPPY_IDENTIFIER)) != _SNAPPY_IDENTIFIER:
        raise EOFError("it does not start with the stream identifier")
    while header := source.read(4):
        length = int.from_bytes(header[1:], "little")
        chunk = header + source.read(length)
        if len(chunk) < 4 + length:
            raise EOFError("it ends inside a chunk")
        yield bytes(cramjam.snappy.decompress(_SNAPPY_IDENTIFIER + chunk))


def _zip(file: IO[bytes]) -> Iterator[bytes]:
    with closing(zip_members(file)) as members:
        if (count := sum(1 for _ in members)) != 1:
            raise UnsupportedError(f"the zip archive holds {count} files; it must hold one")
    for member in zip_members(file):
        yield from member.chunks


_READERS: dict[str, Callable[[IO[bytes]], Iterator[bytes]]] = {
    "gzip": _gzip,
    "deflate": _deflate,
    "zstd": partial(_arrow, "zstd"),
    "lz4": partial(_arrow, "lz4"),
    "snappy": _snappy_framed,
    "bzip2": partial(decompress_streams, bz2.BZ2Decompressor),
    "xz": partial(decompress_streams, lzma_decompressor),
    "zip": _zip,
}
