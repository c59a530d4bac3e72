"""A zip archive of one entry, made from a gzip stream without compressing again."""

import posixpath
import struct
from dataclasses import dataclass, replace
from datetime import datetime

from .. import paths
from ..compression.endings import PGP_ENDINGS
from ..compression.writing import GZIP_HEADER_BYTES, GZIP_TRAILER_BYTES, Compressor
from ..config.output import OutputSettings
from ..errors import InvalidRecordError
from ..templates import FileInfo, parse_template
from .base import FileBody

ZIP_OVERHEAD = 1024  # both headers with the longest name, and every zip64 record
_ZIP64_FROM = 0xFFFFFFFF
_IN_ZIP64 = 0xFFFFFFFF  # in a 32-bit field: the real value is in the zip64 record
_DEFLATE, _UTF8_NAME, _UNIX, _REGULAR_FILE = 8, 1 << 11, 3 << 8, 0o100644 << 16
_SIZES_FOLLOW = 1 << 3


def entry_name(settings: OutputSettings, file: FileInfo, default: str | None = None) -> str:
    """`entryName`, or `default`, or the file's name without its `.zip` and OpenPGP endings."""
    if settings.entry_name:
        name = file.render(parse_template(settings.entry_name))
        if problem := paths.name_problem(name):
            raise InvalidRecordError(f"entryName gives {name!r}, which {problem}")
        return name
    name = posixpath.basename(file.path)
    for endings in (PGP_ENDINGS if settings.encrypt else (), (".zip",)):
        if name.lower().endswith(endings):
            name = name[:-4]
    return default or name


def gzip_to_zip(body: FileBody, name: str, time: datetime) -> FileBody:
    """`name` and `time` are the entry's."""
    parts = list(body.parts)
    first = last = b""
    while len(first) < GZIP_HEADER_BYTES:
        first += parts.pop(0)
    parts.insert(0, first[GZIP_HEADER_BYTES:])
    while len(last) < GZIP_TRAILER_BYTES:
        last = parts.pop() + last
    parts.append(last[:-GZIP_TRAILER_BYTES])
    checksum = last[-GZIP_TRAILER_BYTES:][:4]
    compressed, size = sum(map(len, parts)), body.uncompressed_size
    large = max(compressed + ZIP_OVERHEAD, size) >= _ZIP64_FROM
    entry = _Entry(name.encode(), time, large, 0, checksum, compressed, size)
    return replace(body, parts=[entry.head(), *parts, entry.index()])


def zip_stream(gzip: Compressor, name: str, time: datetime, max_size: int) -> Compressor:
    """Writes the archive as its content arrives. The checksum and sizes follow the data."""
    large = max_size + max_size // 128 + ZIP_OVERHEAD >= _ZIP64_FROM
    entry = _Entry(name.encode(), time, large, _SIZES_FOLLOW)
    head, gzip_size = entry.head(), 0

    def repackage(data: bytes) -> bytes:
        nonlocal head, gzip_size
        data, gzip_size = data[max(0, GZIP_HEADER_BYTES - gzip_size) :], gzip_size + len(data)
        entry.compressed += len(data)
        data, head = head + data, b""
        return data

    def compress(data: bytes) -> bytes:
        entry.size += len(data)
        return repackage(gzip.compress(data))

    def finish() -> bytes:
        last = gzip.finish()
        data = repackage(last[:-GZIP_TRAILER_BYTES])
        entry.checksum = last[-GZIP_TRAILER_BYTES:][:4]
        return data + entry.index()

    return Compressor(compress, finish=finish)


@dataclass
class _Entry:
    """What goes before and after the deflate data."""

    name: bytes
    time: datetime
    large: bool  # zip64 is used only when needed, as old tools lack it
    flags: int
    checksum: bytes = bytes(4)
    compressed: int = 0
    size: int = 0

    def head(self) -> bytes:
        return b"PK\x03\x04" + self._fields() + self._name_and_extra()

    def index(self) -> bytes:
        descriptor = b""
        if self.flags & _SIZES_FOLLOW:
            sizes = struct.pack("<2Q" if self.large else "<2I", self.compressed, self.size)
            descriptor = b"PK\x07\x08" + self.checksum + sizes
        index = b"PK\x01\x02" + struct.pack("<H", _UNIX | self._version()) + self._fields()
        index += struct.pack("<3H2I", 0, 0, 0, _REGULAR_FILE, 0) + self._name_and_extra()
        start = len(self.head()) + self.compressed + len(descriptor)
        end = b""
        if self.large:
            end = b"PK\x06\x06" + struct.pack("<Q2H2I4Q", 44, 45, 45, 0, 0, 1, 1, len(index), start)
            end += b"PK\x06\x07" + struct.pack("<IQI", 0, start + len(index), 1)
        end += b"PK\x05\x06" + struct.pack("<4HI", 0, 0, 1, 1, len(index))
        return descriptor + index + end + struct.pack("<IH", min(start, _IN_ZIP64), 0)

    def _version(self) -> int:
        return 45 if self.large else 20

    def _fields(self) -> bytes:
        year, month, day, hour, minute, second = self.time.timetuple()[:6]
        dos_time = (hour << 11 | minute << 5 | second // 2, year - 1980 << 9 | month << 5 | day)
        start = self._version(), _UTF8_NAME | self.flags, _DEFLATE, *dos_time, self.checksum
        sizes = (_IN_ZIP64, _IN_ZIP64) if self.large else (self.compressed, self.size)
        return struct.pack("<5H4s2I2H", *start, *sizes, len(self.name), 20 * self.large)

    def _name_and_extra(self) -> bytes:
        extra = struct.pack("<HHQQ", 1, 16, self.size, self.compressed) if self.large else b""
        return self.name + extra
