"""A zip archive of one entry, made from a gzip stream without compressing again."""

import struct
import time

from ..compression.endings import PGP_ENDINGS
from ..compression.writing import GZIP_HEADER_BYTES, GZIP_TRAILER_BYTES
from .base import FileBody

ZIP_OVERHEAD = 1024  # both headers with the longest name, and every zip64 record
_ZIP64_FROM = 0xFFFFFFFF
_IN_ZIP64 = 0xFFFFFFFF  # in a 32-bit field: the real value is in the zip64 record
_DEFLATE, _UTF8_NAME, _UNIX, _REGULAR_FILE = 8, 1 << 11, 3 << 8, 0o100644 << 16


def gzip_to_zip(body: FileBody, name: str, *, encrypted: bool) -> FileBody:
    """`name` is the file's final name. The entry gets it without the `.zip` and OpenPGP endings."""
    parts = list(body.parts)
    first = last = b""
    while len(first) < GZIP_HEADER_BYTES:
        first += parts.pop(0)
    parts.insert(0, first[GZIP_HEADER_BYTES:])
    while len(last) < GZIP_TRAILER_BYTES:
        last = parts.pop() + last
    parts.append(last[:-GZIP_TRAILER_BYTES])
    checksum = last[-GZIP_TRAILER_BYTES:][:4]
    for endings in (PGP_ENDINGS if encrypted else (), (".zip",)):
        if name.lower().endswith(endings):
            name = name[:-4]
    head, tail = _frame(name.encode(), checksum, sum(map(len, parts)), body.uncompressed_size)
    return FileBody([head, *parts, tail], body.records, body.uncompressed_size)


def _frame(name: bytes, checksum: bytes, compressed: int, size: int) -> tuple[bytes, bytes]:
    """What goes before and after the deflate data. Zip64 only when needed: old tools lack it."""
    large = max(compressed + ZIP_OVERHEAD, size) >= _ZIP64_FROM
    version = 45 if large else 20
    extra = struct.pack("<HHQQ", 1, 16, size, compressed) if large else b""
    sizes = (_IN_ZIP64, _IN_ZIP64) if large else (compressed, size)
    year, month, day, hour, minute, second = time.gmtime()[:6]
    dos_time = (hour << 11 | minute << 5 | second // 2, year - 1980 << 9 | month << 5 | day)
    entry = struct.pack("<5H4s", version, _UTF8_NAME, _DEFLATE, *dos_time, checksum)
    entry += struct.pack("<2I2H", *sizes, len(name), len(extra))
    head = b"PK\x03\x04" + entry + name + extra
    index = b"PK\x01\x02" + struct.pack("<H", _UNIX | version) + entry
    index += struct.pack("<3H2I", 0, 0, 0, _REGULAR_FILE, 0) + name + extra
    start = len(head) + compressed
    end = b""
    if large:
        end = b"PK\x06\x06" + struct.pack("<Q2H2I4Q", 44, 45, 45, 0, 0, 1, 1, len(index), start)
        end += b"PK\x06\x07" + struct.pack("<IQI", 0, start + len(index), 1)
    end += b"PK\x05\x06" + struct.pack("<4H2IH", 0, 0, 1, 1, len(index), min(start, _IN_ZIP64), 0)
    return head, index + end
