"""The encodings that files can be written in, and the ways in which people spell them."""

import codecs
import re
from contextlib import suppress

from ..errors import UnsupportedError
from .checks import codec_name

ASCII = bytes(range(128))
MULTIBYTE = (
    *("shift_jis", "cp932", "euc_jp", "euc_kr", "cp949", "johab"),
    *("gb2312", "gbk", "gb18030", "big5", "cp950", "big5hkscs"),
)
WITH_BOM = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}
"""The names that imply a byte order mark, each with the codec that writes none."""

_STATEFUL = re.compile("iso2022|hz|utf-7|2004|x0213|charmap")
_CODE_PAGE = re.compile(r"(?:windows|win|ibm|cp)?[-_ ]?([0-9]{2,5})")
_ALIASES = {"utf-8-bom": "utf-8-sig", "utf8-bom": "utf-8-sig", "windows-31j": "cp932"}
_FAMILIES = {
    "ansi": "windows-1252 (Western Europe, America) or windows-1250 (Central Europe)",
    "oem": "cp437 or cp850",
    "ebcdic": "cp037 or cp500",
    "unicode": "utf-8 or utf-16",
}


def output_encoding(given: object) -> str:
    """Python's name for the encoding. Raises ValueError unless files can be written in it."""
    name = str(given).strip().lower()
    if name in _FAMILIES:
        raise ValueError(f"{given} stands for several encodings; name one, as {_FAMILIES[name]}")
    if page := _CODE_PAGE.fullmatch(name):
        name = f"cp{int(page[1]):03}"
    try:
        codec_name(name := _ALIASES.get(name, name))
    except UnsupportedError:
        raise ValueError("is not a known encoding, such as utf-8, windows-1252 or ascii") from None
    name = codecs.lookup(name).name
    if _STATEFUL.search(name):
        raise ValueError("cannot be used, as a character's bytes depend on its neighbours")
    with suppress(UnicodeError):
        encoded = ASCII.decode().encode(name)
        if name.startswith("utf-") or encoded == ASCII or is_ebcdic(name):
            return name
    raise ValueError("cannot be used, as it lacks or moves some of the ASCII characters")


def is_ebcdic(codec: str) -> bool:
    return "A".encode(codec) == b"\xc1"
