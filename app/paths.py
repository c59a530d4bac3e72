"""The rules for prefixes and file names, and the pattern of temporary names."""

import itertools
import os
import re
import secrets

MAX_NAME_BYTES = 255
MAX_PREFIX_BYTES = 1024
ID_LENGTH = 32

TEMPORARY_EXTENSION = ".tmp"
OLD_FILE_MARK = "-old"
"""Follows the tag in the name of a file that was moved aside for its replacement."""

_TEMPORARY = r"(?P<name>.+)\.(?P<tag>\d{1,7}-\d{1,4}-\d{9})(?P<old>-old)?"
_TEMPORARY_GROWTH = len("..1234567-1234-123456789.tmp")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_serials = itertools.count()


def random_id() -> str:
    return secrets.token_hex(ID_LENGTH // 2)


def new_tag() -> str:
    """A new tag for a temporary name on each call, so that no two upload attempts share a file."""
    return f"{os.getpid()}-{next(_serials) % 10_000}-{secrets.randbelow(10**9):09}"


def temporary_name(name: str, extension: str | None = None, tag: str | None = None) -> str:
    """Hidden and ending in `.tmp`, unless the destination has a `tempExtension`."""
    tagged = f"{name}.{tag or new_tag()}"
    return tagged + extension if extension else f".{tagged}{TEMPORARY_EXTENSION}"


def match_temporary_name(name: str, extension: str | None = None) -> re.Match[str] | None:
    """The groups are `name`, `tag` and `old`. Hidden names always match: settings can change."""
    if hidden := re.fullmatch(rf"(?s)\.{_TEMPORARY}\.tmp", name):
        return hidden
    return re.fullmatch(f"(?s){_TEMPORARY}{re.escape(extension)}", name) if extension else None


def is_temporary_name(name: str, extension: str | None = None) -> bool:
    return match_temporary_name(name, extension) is not None


def name_problem(name: str, growth: int = 0) -> str | None:
    """Why a file cannot have `name`, if `growth` more bytes may be appended to it."""
    return "is empty or holds a /" if not name or "/" in name else prefix_problem(name, growth)


def prefix_problem(prefix: str, name_bytes: int) -> str | None:
    """Why `prefix` cannot go before a file name of `name_bytes` bytes, or None if it can."""
    *folders, stem = prefix.split("/")
    longest_folder = max(map(_size, folders), default=0)
    too_long = _size(stem) + name_bytes + _TEMPORARY_GROWTH > MAX_NAME_BYTES
    checks = [
        (prefix.startswith("/"), "starts with /"),
        ("\\" in prefix, "holds a backslash"),
        (_CONTROL_CHARACTER.search(prefix), "holds a control character"),
        (not {"", ".", ".."}.isdisjoint(folders), "has a folder that is '.', '..' or empty"),
        (stem.startswith("."), "would make the file's name start with a dot"),
        (_size(prefix) > MAX_PREFIX_BYTES, f"is longer than {MAX_PREFIX_BYTES} bytes"),
        (longest_folder > MAX_NAME_BYTES, f"has a folder name longer than {MAX_NAME_BYTES} bytes"),
        (too_long, f"is too long for the file's temporary name to fit in {MAX_NAME_BYTES} bytes"),
    ]
    return next((problem for found, problem in checks if found), None)


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))
