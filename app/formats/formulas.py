"""Finds and escapes the CSV cells that a spreadsheet would run.

A cell that starts with `=` is a formula. Many ordinary values start with `+`, `-` or `@`, so such
a cell counts only if it calls a function, refers to another sheet or program, or calculates.
The patterns are in RE2's syntax. Arrow compiles them at every call, so they use ranges instead of
Unicode classes, which take milliseconds to compile.
"""

import pyarrow as pa
import pyarrow.compute as pc

from ..records.arrow.kernels import bytes_of, join_texts


def surround(cells: pa.Array, selected: pa.Array, before: str, after: str) -> pa.Array:
    if not selected.true_count:
        return cells
    if selected.false_count == 0:
        return join_texts(before, cells, after)
    return pc.if_else(selected, join_texts(before, cells, after), cells)


_BLANK = r"[\x00-\x20\x{a0}\x{2000}-\x{200f}\x{2028}-\x{202f}\x{2060}\x{3000}\x{feff}]*"
"""White space and invisible characters."""
_SIGNS = "-+=@\uff0d\uff0b\uff1d\uff20"  # and their full-width forms
_STARTS_WITH_SIGN = f"^{_BLANK}[{_SIGNS}]"

_LETTERS = r"A-Za-z\x{c0}-\x{52f}"  # Latin, Greek and Cyrillic, as in functions' local names
_NAME = rf"[{_LETTERS}][\d_.]*"
# After a space, brackets that hold only words are a remark, as in `- item (optional)`.
_CALL = rf"{_NAME}(?:\(|\s+\((?:\s*\)|[{_LETTERS}\s]*[^{_LETTERS}\s)]))"
_LINK = r"\S\||\|\s*'|\|.*!|\S![\w$']|'\s*[!#]"  # DDE, or a cell of another sheet or file
_CELL = r"\$?[A-Za-z]{1,3}\$?\d+"
_NUMBER = r"(?:\d+(?:[.,]\d+)*|\.\d+)(?:[eE][-+]?\d+)?%?"
_OPERAND = rf'[-+(\s]*(?:{_NUMBER}|{_CELL}(?::{_CELL})?|"(?:[^"]|"")*"|(?i:true|false))[)\s]*'
_CALCULATION = rf"{_OPERAND}(?:(?:[-+*/^&=<>]|<>|<=|>=){_OPERAND})+$"
_FORMULA = (
    rf"(?s)^{_BLANK}(?:[-+@]*=|[-+@](?:.*(?:{_CALL}|{_LINK})|{_CALCULATION})"
    rf"|[-+]{_CELL}[*&^]"  # with a named range
    r"|[-+]\$?[A-Z]{1,2}\$?\d+(?::\$?[A-Z]{1,2}\$?\d+)?$)"  # a bare reference
)


def _base64_regex(digit: str) -> str:
    """Matches base64. Without padding, the last digit must be one that an encoder can end with."""
    digit = rf"(?:{digit}(?:\r?\n)?)"
    last = f"{digit}{{2}}==|{digit}{{3}}=|{digit}[AQgw]|{digit}{{2}}[AEIMQUYcgkosw048]"
    return rf"(?:{digit}{{4}})*(?:{last})?(?:\r?\n)?"


_PHONE = r"\+(?:[-./() ]*\d){7,}(?: *(?i:x|ext\.?) *\d+)?"
_DATE = r"[-+]\d{4,}-\d\d-\d\d"
_HANDLE = r"@[\w.-]+"
_ORDINARY_VALUES = (_base64_regex("[A-Za-z0-9+/]"), _base64_regex(r"[\w-]"), _PHONE, _DATE, _HANDLE)
_ORDINARY = f"^(?:{'|'.join(_ORDINARY_VALUES)})$"
"""Never escaped, though they may look like arithmetic: none can call a function or link."""

_SIGN_BYTES = {sign.encode()[:1] for sign in _SIGNS}
_FIRST_BYTES = {*_SIGNS[:4].encode(), *range(0x21), *b"\xc2\xe2\xe3\xef"}
"""What a sign or a blank can start with in UTF-8."""
_OTHER_BYTES = bytes(set(range(256)) - _FIRST_BYTES)


def escape_formulas(cells: pa.Array) -> pa.Array:
    signed = pc.match_substring_regex(cells, _STARTS_WITH_SIGN).fill_null(False)
    if not signed.true_count:
        return cells
    texts = cells.filter(signed)
    if pc.string_is_ascii(texts).false_count:
        texts = pc.utf8_normalize(texts, "NFKC")  # full-width characters become ASCII
    matches = pc.match_substring_regex(texts, _FORMULA)
    if matches.true_count:
        matches = pc.and_not(matches, pc.match_substring_regex(texts, _ORDINARY))
    return surround(cells, pc.replace_with_mask(signed, signed, matches), "'", "")


def may_hold_formula(cells: pa.Array) -> bool:
    """A quick test that rules out most columns."""
    data = bytes_of(cells)
    if not any(map(data.__contains__, _SIGN_BYTES)):
        return False
    firsts = _first_bytes(cells).translate(None, _OTHER_BYTES)
    if not firsts:
        return False
    # A column of numbers is safe: it has only digits, decimal marks, and leading minus signs.
    return bool(firsts.strip(b"-")) or data.translate(None, b"0123456789.,") != firsts


def _first_bytes(cells: pa.Array) -> bytes:
    """The first byte of each cell that has one."""
    _, offsets, data = cells.buffers()
    bounds = pa.Array.from_buffers(pa.int32(), len(cells) + 1, [None, offsets], offset=cells.offset)
    starts = bounds[:-1]
    if (filled := pc.less(starts, bounds[1:])).false_count:
        starts = starts.filter(filled)
    firsts = pa.Array.from_buffers(pa.uint8(), data.size, [None, data]).take(starts)
    return bytes(firsts.buffers()[1][: len(firsts)])
