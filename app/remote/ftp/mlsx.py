"""Parses FTP listings: MLSD, MLST and MDTM (RFC 3659), and LIST."""

import calendar
import posixpath
import re

from ..filesystem import DirEntry, EntryType

Facts = dict[str, str]

_ENTRY_TYPES = {"file": EntryType.FILE, "dir": EntryType.FOLDER, "cdir": EntryType.FOLDER}
_UNIX_DATE = r"\S+ +\d\d? +(?:\d\d?:\d\d|\d{4})"
_LINK_LINE = re.compile(rf"l.*? {_UNIX_DATE} (.+?) -> (.+)")
_UNIX_LINE = re.compile(rf"(?:(d)|-)\S+ +\d+ +\S+ +(?:\S+ +)?(\d+) +{_UNIX_DATE} (.+)")
_WINDOWS_LINE = re.compile(r"[\d-]{8,10} +\d\d:\d\d(?:[AP]M)? +(?:(<DIR>) +|(\d+) )(.+)")


def split_lines(listing: bytes) -> list[str]:
    """Splits at CRLF if the listing ends in one, so that a name may hold a line feed."""
    text = listing.decode(errors="surrogateescape")
    return list(filter(None, text.split("\r\n" if text.endswith("\r\n") else "\n")))


def parse_facts(line: str) -> tuple[str, Facts]:
    """The name and the facts in a line of MLSD or MLST."""
    facts, _, name = line.partition(" ")
    pairs = (fact.partition("=") for fact in facts.split(";"))
    return posixpath.basename(name), {key.lower(): value for key, _, value in pairs}


def parse_mlsd(lines: list[str]) -> list[DirEntry]:
    parsed = map(parse_facts, lines)
    return [to_entry(name, facts) for name, facts in parsed if _type(facts) not in ("cdir", "pdir")]


def to_entry(name: str, facts: Facts) -> DirEntry:
    size = int(facts["size"]) if facts.get("size", "").isdecimal() else None
    entry_type = _ENTRY_TYPES.get(_type(facts), EntryType.OTHER)
    modified = parse_time(facts.get("modify", ""))
    return DirEntry(name, entry_type, size, modified, "link" in _type(facts), facts.get("unique"))


def parse_links(lines: list[str]) -> dict[str, str]:
    """The target of each link in the lines of a Unix-style LIST."""
    return {found[1]: found[2] for found in map(_LINK_LINE.fullmatch, lines) if found}


def parse_list(lines: list[str]) -> dict[str, DirEntry]:
    """By name, what a LIST in Unix or Windows style shows. It leaves out the zoneless times."""
    entries = {n: DirEntry(n, EntryType.OTHER, None, None, True) for n in parse_links(lines)}
    for line in lines:
        if found := _UNIX_LINE.fullmatch(line) or _WINDOWS_LINE.fullmatch(line):
            is_folder, size, name = found.groups()
            entries[name] = to_entry(
                name, {"type": "dir" if is_folder else "file", "size": size or ""}
            )
    return entries


def parse_time(text: str) -> float | None:
    """YYYYMMDDHHMMSS in UTC. A fraction is dropped, as a server may give it only sometimes."""
    try:
        return calendar.timegm((int(text[:4]), *(int(text[n : n + 2]) for n in range(4, 14, 2))))
    except ValueError:
        return None


def _type(facts: Facts) -> str:
    return facts.get("type", "").lower()
