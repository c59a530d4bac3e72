"""What FTP servers say about files (RFC 3659)."""

import calendar
import posixpath
import re

from ..base import DirEntry, EntryType

Facts = dict[str, str]

_KINDS = {"file": EntryType.FILE, "dir": EntryType.FOLDER, "cdir": EntryType.FOLDER}
_LINK_LINE = re.compile(r"l.*? \S+ +\d\d? +(?:\d\d?:\d\d|\d{4}) (.+?) -> (.+)")
_TRUNCATED = re.compile(
    r"^(\d{3}[- ])? *(output|results?|(directory )?list(ing)?) (was |is )?truncated\b",
    re.IGNORECASE | re.MULTILINE,
)


def lines_of(listing: bytes) -> list[str]:
    """Where lines end in CRLF, as they should, a lone line feed is part of a name."""
    text = listing.decode(errors="surrogateescape")
    return list(filter(None, text.split("\r\n" if text.endswith("\r\n") else "\n")))


def facts_in(line: str) -> tuple[str, Facts]:
    """The name and the facts in a line of MLSD or MLST."""
    facts, _, name = line.partition(" ")
    pairs = (fact.partition("=") for fact in facts.split(";"))
    return posixpath.basename(name), {key.lower(): value for key, _, value in pairs}


def children_in(lines: list[str]) -> list[DirEntry]:
    listed = map(facts_in, lines)
    return [entry_of(*one) for one in listed if _type(one[1]) not in ("cdir", "pdir")]


def entry_of(name: str, facts: Facts) -> DirEntry:
    size = int(facts["size"]) if facts.get("size", "").isdecimal() else None
    kind, modified = _KINDS.get(_type(facts), EntryType.OTHER), time_in(facts.get("modify", ""))
    return DirEntry(name, kind, size, modified, "link" in _type(facts), facts.get("unique"))


def links_in(lines: list[str]) -> dict[str, str]:
    """The target of each link in the lines of a Unix-style LIST."""
    return {found[1]: found[2] for found in map(_LINK_LINE.fullmatch, lines) if found}


def says_truncated(reply: str) -> bool:
    """Pure-FTPd ends a cut listing with the usual 226, so only the words tell.

    They must start a line of the reply, which a path that the server repeats never does.
    """
    return bool(_TRUNCATED.search(reply))


def time_in(text: str) -> float | None:
    """YYYYMMDDHHMMSS in UTC. A fraction is dropped, as a server may give it only sometimes."""
    try:
        return calendar.timegm((int(text[:4]), *(int(text[n : n + 2]) for n in range(4, 14, 2))))
    except ValueError:
        return None


def _type(facts: Facts) -> str:
    return facts.get("type", "").lower()
