"""Turns the paths that a client sends into names within its account.

A name is a path below the account's `home`, without a leading slash; the home itself is "". It is
only ever a key in the account's index. No part of it reaches the disk, where files have numbers.
"""

import errno
import re

MAX_PATH_BYTES = 1024
MAX_NAME_BYTES = 255
MAX_DEPTH = 32
_MAX_REQUEST_BYTES = 4096
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def decode(path: bytes) -> str:
    """A path need not be UTF-8."""
    return path.decode(errors="surrogateescape")


def encode(path: str) -> bytes:
    return path.encode(errors="surrogateescape")


def absolute(home: str, path: str) -> str:
    """Resolves `.`, `..` and a leading `~`. A relative path starts from `home`."""
    if len(path) > _MAX_REQUEST_BYTES:
        raise OSError(errno.ENAMETOOLONG, f"A path may have at most {MAX_PATH_BYTES} bytes")
    if path.partition("/")[0] == "~":
        path = f".{path[1:]}"
    parts: list[str] = []
    for part in (path if path.startswith("/") else f"{home}/{path}").split("/"):
        if part == "..":
            del parts[-1:]
        elif part not in ("", "."):
            parts.append(part)
    return "/" + "/".join(parts)


def below(folder: str, path: str) -> str | None:
    """The part of the absolute `path` that is below `folder`, or None if it is not within it."""
    prefix = folder.rstrip("/") + "/"
    return "" if path == folder else path[len(prefix) :] if path.startswith(prefix) else None


def name_in(home: str, path: str) -> str:
    """Raises the same error for every path outside `home`."""
    if (name := below(home, absolute(home, path))) is None:
        raise PermissionError(errno.EACCES, f"This account can use only {home}")
    return name


def check_new(name: str) -> None:
    """Raises unless a file or folder may be given this name."""
    parts = encode(name).split(b"/")
    if _CONTROL_CHARACTER.search(name):
        raise OSError(errno.EILSEQ, "A name cannot hold a control character")
    if len(parts) > MAX_DEPTH:
        raise OSError(errno.ENAMETOOLONG, f"A path may have at most {MAX_DEPTH} levels")
    if max(map(len, parts)) > MAX_NAME_BYTES or len(encode(name)) > MAX_PATH_BYTES:
        limits = f"{MAX_NAME_BYTES} bytes, and a path {MAX_PATH_BYTES}"
        raise OSError(errno.ENAMETOOLONG, f"A name may have at most {limits}")


def split(name: str) -> tuple[str, str]:
    folder, _, last = name.rpartition("/")
    return folder, last


def join(folder: str, last: str) -> str:
    return f"{folder}/{last}" if folder else last
