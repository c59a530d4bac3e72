"""Reads the one file in a zip archive."""

import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from lzma import LZMAError
from typing import IO

from ..errors import MalformedError, UnsupportedError

_STEP_BYTES = 2**20
_DAMAGE = (zipfile.BadZipFile, zlib.error, LZMAError, EOFError, ValueError, OSError)


def unzip(file: IO[bytes]) -> Iterator[bytes]:
    """`file` must be able to seek."""
    try:
        with zipfile.ZipFile(file) as archive, archive.open(_only_entry(archive)) as entry:
            yield from iter(partial(entry.read, _STEP_BYTES), b"")
    except _DAMAGE:
        raise MalformedError("the zip archive is cut off or damaged") from None
    except (NotImplementedError, RuntimeError):
        reason = "the zip archive has a password, or a compression method that is not supported"
        raise UnsupportedError(reason) from None


def _only_entry(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    entries = [
        entry
        for entry in archive.infolist()
        if not entry.is_dir()
        and not entry.filename.startswith("__MACOSX/")
        and not entry.filename.endswith(".DS_Store")
    ]
    if len(entries) != 1:
        raise UnsupportedError(f"the zip archive holds {len(entries)} files; it must hold one")
    return entries[0]
