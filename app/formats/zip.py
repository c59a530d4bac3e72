"""A zip archive of one entry, made from a gzip stream without compressing again."""

import struct
import time

from ..compression.endings import PGP_ENDINGS
from .base import FileBody

_GZIP_HEADER, _GZIP_TRAILER = 10, 8
_OVERHEAD = 1024
"""Both headers with the longest name, and every zip64 record."""
_ZIP64_FROM = 0xFFFFFFFF
_IN_ZIP64 = 0xFFFFFFFF
_DEFLATE, _UTF8_NAME, _UNIX, _REGULAR_FILE = 8, 1 << 11, 3 << 8, 0o100644 << 16


class Zip:
    """Turns a finished gzip stream into a zip archive whose entry is named after the file."""

    def __init__(self, *, encrypted: bool) -> None:
        self._outer_endings = PGP_ENDINGS if encrypted else ()

    def inner_limit(self, limit: int) -> int:
        """The largest gzip stream that is sure to be within `limit` as an archive."""
        return limit - _OVERHEAD

    def wrap(self, content: FileBody, name: str) -> FileBody:
        chunks = list(content.chunks)
        _take(chunks, _GZIP_HEADER, end=0)
        checksum = _take(chunks, _GZIP_TRAILER, end=-1)[:4]
        for endings in (self._outer_endings, (".zip",)):
            if name.lower().endswith(endings):
                name = name[:-4]
        head, tail = _frame(name.encode(), checksum, sum(map(len, chunks)), content.unpacked_size)
        return FileBody([head, *chunks, tail], content.records, content.unpacked_size)


def _take(chunks: list[bytes], count: int, end: int) -> bytes:
    """Removes `count` bytes from the first (`end` 0) or last (-1) chunks."""
    edge = b""
    while len(edge) < count:
        edge = chunks.pop() + edge if end else edge + chunks.pop(0)
    if end:
        chunks.append(edge[:-count])
        return edge[-count:]
    chunks.insert(0, edge[count:])
    return edge[:count]


def _frame(name: bytes, checksum: bytes, packed: int, unpacked: int) -> tuple[bytes, bytes]:
    """What goes before and after the deflate data. Zip64 only when needed: old tools lack it."""
    large = max(packed + _OVERHEAD, unpacked) >= _ZIP64_FROM
    version = 45 if large else 20
    extra = struct.pack("<HHQQ", 1, 16, unpacked, packed) if large else b""
    sizes = (_IN_ZIP64, _IN_ZIP64) if large else (packed, unpacked)
    year, month, day, hour, minute, second = time.gmtime()[:6]
    when = (hour << 11 | minute << 5 | second // 2, year - 1980 << 9 | month << 5 | day)
    entry = struct.pack(
        "<5H4s2I2H", version, _UTF8_NAME, _DEFLATE, *when, checksum, *sizes, len(name), len(extra)
    )
    head = b"PK\x03\x04" + entry + name + extra
    listing = b"PK\x01\x02" + struct.pack("<H", _UNIX | version) + entry
    listing += struct.pack("<3H2I", 0, 0, 0, _REGULAR_FILE, 0) + name + extra
    start = len(head) + packed
    end = b""
    if large:
        end = b"PK\x06\x06" + struct.pack("<Q2H2I4Q", 44, 45, 45, 0, 0, 1, 1, len(listing), start)
        end += b"PK\x06\x07" + struct.pack("<IQI", 0, start + len(listing), 1)
    end += b"PK\x05\x06" + struct.pack("<4H2IH", 0, 0, 1, 1, len(listing), min(start, _IN_ZIP64), 0)
    return head, listing + end
