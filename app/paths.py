"""The rules for prefixes and file names, and the pattern of temporary names."""

import itertools
import os
import re
import secrets
import time

MAX_NAME_BYTES = 255
MAX_PREFIX_BYTES = 1024
ID_LENGTH = 32

_TEMPORARY = re.compile(r"\..+\.\d{1,7}-\d{1,4}-\d{9}\.tmp", re.DOTALL)
_TEMPORARY_GROWTH = len("..1234567-1234-123456789.tmp")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_serials = itertools.count()


def random_id() -> str:
    return secrets.token_hex(ID_LENGTH // 2)


def temporary_name(name: str) -> str:
    """A new hidden name on each call, so that no two upload attempts share a file."""
    tag = f"{os.getpid()}-{next(_serials) % 10_000}-{secrets.randbelow(10**9):09}"
    return f".{name}.{tag}.tmp"


def is_temporary_name(name: str) -> bool:
    return _TEMPORARY.fullmatch(name) is not None


def fill_in_time(template: str, now: float | None = None) -> str:
    """Replaces `%Y`, `%m`, `%d`, `%H` and `%M` with the time in UTC."""
    return time.strftime(template, time.gmtime(now)) if "%" in template else template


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
