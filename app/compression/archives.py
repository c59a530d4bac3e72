"""The files in zip and tar archives, in the order in which they are stored.

Nothing is extracted to disk, so a member's name is only text.
"""

import bz2
import copy
import lzma
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import IO, NamedTuple, cast

from ..errors import MalformedError, TooLargeError, UnsupportedError
from ..units import MIB, show_size
from .steps import STEP_BYTES, decompress_streams, is_disk_error, lzma_decompressor

_MAX_DIRECTORY_BYTES = 8 * MIB
"""The list of a zip archive's entries, about 100,000, which takes ten times as much in memory."""
_MAX_TAR_HEADER_BYTES = MIB
_NOT_DATA = re.compile(
    r"(?:^|/)(?:__MACOSX/|(?:\._[^/]*|~\$[^/]*|\.DS_Store|Thumbs\.db|desktop\.ini)\Z)"
)
"""What macOS, Windows and Office leave beside a user's files."""
_ZIP_ENCRYPTED, _ZIP_LZMA_END_MARKER, _ZIP_UTF8 = 0x1, 0x2, 0x800
_ZIP_ENTRY = b"PK\x03\x04"
_ZIP_DAMAGED = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error),
    *(EOFError, ValueError, OverflowError, OSError),
)
_FILE_TYPE, _SYMBOLIC_LINK = 0o170000, 0o120000
_TAR_EXTENSIONS = (b"x", b"X", b"g", b"L", b"K")
"""Entries that describe the next one: pax headers, and GNU tar's long names."""
_TAR_WITHOUT_CONTENT = (b"1", b"2", b"3", b"4", b"5", b"6")


class Member(NamedTuple):
    """A file in an archive. Folders, symbolic links and `_NOT_DATA` are no members."""

    name: str
    size: int
    chunks: Iterator[bytes]
    """Can be read only until the next member is taken."""
    is_hard_link: bool = False
    """tar stores a file's second name without the content."""


def zip_members(file: IO[bytes]) -> Generator[Member, None, None]:
    """`file` must be able to seek."""
    with open_zip(file) as archive:
        for entry in archive.infolist():
            name = _plain_name(_zip_name(entry).replace("\\", "/"))
            is_link = (entry.external_attr >> 16) & _FILE_TYPE == _SYMBOLIC_LINK
            if name and not (name.endswith("/") or is_link or _NOT_DATA.search(name)):
                yield Member(name, entry.file_size, _zip_chunks(archive, entry))


def open_zip(file: IO[bytes]) -> zipfile.ZipFile:
    """Refuses an archive whose list of entries would fill the memory, or whose entries overlap."""

    def read(size: int = -1) -> bytes:
        if size > _MAX_DIRECTORY_BYTES:  # zipfile reads the list with one call
            limit = show_size(_MAX_DIRECTORY_BYTES)
            raise TooLargeError(f"the zip archive's list of files is over {limit}; split it")
        return file.read(size)

    limited = SimpleNamespace(read=read, seek=file.seek, tell=file.tell, seekable=file.seekable)
    with _zip_errors():
        archive = zipfile.ZipFile(cast("IO[bytes]", limited))
        if sum(entry.compress_size for entry in archive.infolist()) > file.seek(0, 2):
            raise zipfile.BadZipFile
        file.seek(0)
        # zipfile takes all before the last archive for the program of a self-extracting one.
        if file.read(4) == _ZIP_ENTRY and all(e.header_offset for e in archive.infolist()):
            raise MalformedError("the file is several zip archives joined; send each on its own")
    return archive


@contextmanager
def _zip_errors() -> Iterator[None]:
    try:
        yield
    except _ZIP_DAMAGED as error:
        if is_disk_error(error):
            raise
        raise MalformedError("the zip archive is cut off or damaged") from None
    except NotImplementedError:
        raise UnsupportedError(
            "the zip archive has a compression method that is not supported, such as Deflate64"
        ) from None


def _zip_name(entry: zipfile.ZipInfo) -> str:
    if not entry.flag_bits & _ZIP_UTF8:
        with suppress(UnicodeError):  # macOS and Info-ZIP write UTF-8 without saying so
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _zip_chunks(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    if entry.flag_bits & _ZIP_ENCRYPTED:
        raise UnsupportedError("the zip archive has a password, which is not supported")
    with _zip_errors():
        if entry.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):
            yield from _zip_chunks_in_steps(archive, entry)
        else:
            with archive.open(entry) as content:
                yield from iter(partial(content.read, STEP_BYTES), b"")


def _zip_chunks_in_steps(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    """For bzip2 and LZMA, where zipfile would turn 4 KiB into gigabytes in one call."""
    stored = copy.copy(entry)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, entry.compress_size
    del stored.CRC  # it is that of the decompressed bytes
    with archive.open(stored) as raw:
        if entry.compress_type == zipfile.ZIP_BZIP2:
            chunks = decompress_streams(bz2.BZ2Decompressor, raw)
        else:  # The header of a .lzma file is the same 5 bytes of properties, and the size.
            size = -1 if entry.flag_bits & _ZIP_LZMA_END_MARKER else entry.file_size
            header = raw.read(9)[4:] + struct.pack("<q", size)
            chunks = decompress_streams(partial(lzma_decompressor, lzma.FORMAT_AUTO), raw, header)
        checksum = 0
        for chunk in chunks:
            checksum = zlib.crc32(chunk, checksum)
            yield chunk
    if checksum != entry.CRC:
        raise zipfile.BadZipFile


def tar_members(source: IO[bytes]) -> Generator[Member, None, None]:
    """Reads to the end of `source`, which may hold several archives.

    `tarfile.open` is not used, as it takes a damaged or missing header for the end of the archive,
    and reads an extended header of any size into memory.
    """
    extended: dict[str, str] = {}
    has_ended = False
    while block := source.read(tarfile.BLOCKSIZE):
        if has_ended := not block.strip(b"\0"):
            continue
        try:
            entry = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            if entry.type in _TAR_EXTENSIONS:
                extended |= _extended_header(source, entry)
                continue
            size = int(extended.get("size", entry.size))
        except (tarfile.HeaderError, ValueError):
            raise _damaged_tar() from None
        if entry.type == tarfile.GNUTYPE_SPARSE or any("GNU.sparse" in key for key in extended):
            raise UnsupportedError("the tar archive holds a sparse file; make it without --sparse")
        name, extended = _plain_name(extended.get("path", entry.name)), {}
        chunks = _tar_chunks(source, 0 if entry.type in _TAR_WITHOUT_CONTENT else size)
        if entry.isfile() and not _NOT_DATA.search(name):
            # A reader that stops early may close what it is given, and the rest must be skipped.
            yield Member(name, size, iter(partial(next, chunks, b""), b""))
        elif entry.islnk() and not _NOT_DATA.search(name):
            yield Member(name, 0, iter(()), is_hard_link=True)
        for _ in chunks:
            pass
    if not has_ended:
        raise _damaged_tar()


def _tar_chunks(source: IO[bytes], size: int) -> Iterator[bytes]:
    if size < 0:
        raise _damaged_tar()
    for start in range(0, size, STEP_BYTES):
        wanted = min(STEP_BYTES, size - start)
        if len(chunk := source.read(wanted)) < wanted:
            raise _damaged_tar()
        yield chunk
    source.read(-size % tarfile.BLOCKSIZE)


def _extended_header(source: IO[bytes], entry: tarfile.TarInfo) -> dict[str, str]:
    """The values in it that bear on the next entry. Raises ValueError if it is damaged."""
    if entry.size > _MAX_TAR_HEADER_BYTES:
        raise ValueError
    data = b"".join(_tar_chunks(source, entry.size))
    if entry.type == tarfile.GNUTYPE_LONGNAME:
        return {"path": data.rstrip(b"\0").decode(errors="surrogateescape")}
    values, start = {}, 0
    while entry.type in (b"x", b"X") and data[start : start + 1].strip(b"\0"):
        space = data.index(b" ", start)  # each value is written as `LENGTH KEY=VALUE\n`
        end = start + int(data[start:space])
        if not space < end <= len(data):
            raise ValueError
        key, _, value = data[space + 1 : end - 1].decode(errors="surrogateescape").partition("=")
        if key in ("path", "size", "GNU.sparse.size", "GNU.sparse.realsize"):
            values[key] = value
        start = end
    return values


def _damaged_tar() -> MalformedError:
    return MalformedError("the tar archive is cut off or damaged")


def _plain_name(name: str) -> str:
    return re.sub(r"^(?:\.?/)+", "", name)
