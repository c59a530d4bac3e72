"""The Avro names of fields whose own names Avro forbids."""

import re
from collections import Counter

NAME_IN_DOC = "sftpost.nameInDoc"
"""The property that marks an Avro field whose `doc` is the name it was sent with."""

_ILLEGAL = re.compile(r"[^A-Za-z0-9_]")
_ESCAPED = re.compile(r"^[0-9]|[^A-Za-z0-9_]")
_LEGAL = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_ASCII_WORD = re.compile(r"[A-Za-z0-9]")
_NOT_LATIN = re.compile(r"[^\W\x00-\u024f\u1e00-\u1eff]")
"""A letter or digit of another script."""


def avro_name(name: str) -> str:
    """Underscores stand for punctuation and accented letters, unless the meaning would be lost."""
    if _LEGAL.fullmatch(name):
        return name
    if _NOT_LATIN.search(name) or not _ASCII_WORD.search(name):
        return _escaped(name)
    plain = _ILLEGAL.sub("_", name)
    return plain if _LEGAL.fullmatch(plain) else "_" + plain


def avro_names(names: list[str]) -> list[str]:
    """For the fields of one record. Of names that collide in any case, illegal ones are escaped."""
    usual = {name: avro_name(name) for name in names}
    counts, taken = Counter(map(str.lower, usual.values())), set(usual.values())
    for name in sorted(names):
        if usual[name] != name and counts[usual[name].lower()] > 1:
            escaped = _escaped(name)
            while escaped in taken:  # only if another field is spelled like an escape
                escaped += "_"
            usual[name] = escaped
            taken.add(escaped)
    return [usual[name] for name in names]


def _escaped(name: str) -> str:
    """Writes each forbidden character as its code point, as Python does with a backslash."""

    def escape(found: re.Match[str]) -> str:
        code = ord(found[0])
        return f"_u{code:04X}" if code <= 0xFFFF else f"_U{code:08X}"

    return _ESCAPED.sub(escape, name) or "_"


def varint(number: int) -> bytes:
    """A number that is not negative, seven bits to a byte, the lowest first."""
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
