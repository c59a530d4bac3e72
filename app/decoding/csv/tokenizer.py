"""Where CSV rows and cells begin and end.

Arrow's parser is fast, but silently accepts an unclosed quote or text after a closing one. So it
gets only blocks that `plain_length` has shown to be well formed, and other blocks are split here.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import MalformedError
from ...records.limits import MAX_COLUMNS, check_columns
from .dialect import Dialect

LINE_END = re.compile(rb"\r\n?|\n")
NUMBER = re.compile(rb"[ \"($+-]*+\d[\d\s.,:/%)\"TZ+-]*+")
"""A number, date or time in any spelling: almost certainly a value, not a column's name."""
QUOTING_RULE = (
    'a cell that starts with a quote must end in one, and a quote inside it is written ""'
)
_MISSING = re.compile(rb"(?i)#?n/a|na|nan|null|none|unknown|\\N|-+|\?")


class Row(NamedTuple):
    """One row of CSV, not yet split into cells."""

    text: bytes
    """Without its line end."""
    line: int
    """The line on which it starts."""
    start: int
    end: int
    """Where the next row starts."""
    well_quoted: bool


def count_lines(data: bytes) -> int:
    feeds = data.count(b"\n")
    return feeds + data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else feeds


def has_words_above_numbers(cells: list[bytes], below: list[list[bytes]]) -> bool:
    """Whether a row is clearly a header for the rows below it, which have as many cells."""
    if any(NUMBER.fullmatch(cell) or _MISSING.fullmatch(cell) for cell in cells):
        return False
    columns = ([cell for cell in column if cell] for column in zip(*below, strict=True))
    return any(
        name and values and all(map(NUMBER.fullmatch, values))
        for name, values in zip(cells, columns, strict=False)
    )


class Tokenizer:
    """Finds rows and cells in one dialect. `tokenizer_for` caches these."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        delimiter = dialect.delimiter.encode()
        self._spaced = delimiter[1:] == b" " and delimiter[:1] != b" "
        self.separator = delimiter[:1] if self._spaced else delimiter
        self._nulls = frozenset([b"", *(text.encode() for text in dialect.null_values)])
        self._is_one_byte = len(delimiter) == 1
        sep = b"".join(b"\\x%02x" % byte for byte in self.separator)
        gap = sep + b" ?+" if self._spaced else sep
        pad = b"" if b" " in self.separator else b" *+"
        inside = rb'[^"]*+(?:""[^"]*+)*+'
        bare = rb"[^%b\r\n]*+" % sep if len(self.separator) == 1 else rb"(?:(?!%b)[^\r\n])*+" % sep
        either = rb'%b"%%b"%b|(?!%b")%%b' % (pad, pad, pad)
        cell = either % (inside, bare) if dialect.quoted else bare
        self._row = re.compile(rb"(?:(?:%b)%b){0,%d}+(%b)?" % (cell, gap, MAX_COLUMNS, cell))
        self._cell = re.compile(rb"(?:%b)%b" % (either % (b"(%b)" % inside, b"(%b)" % bare), gap))
        self._only_gaps = re.compile(rb"(?:%b)*+" % gap)
        self._spacing = re.compile(rb"(?:(?:%b| )*+(?:\r\n?|\n))*+" % gap)
        self._quoted_cell = re.compile(
            rb'(?:\A|%b|[\r\n])"[^"\r\n]*+(?:""[^"\r\n]*+)*+"(?:\Z|%b|[\r\n])' % (gap, sep)
        )
        # For RE2, and without the spaces around quotes that Arrow would keep.
        plain = rb'(?:"(?:[^"]|"")*"|%b(?:[^" %b\r\n][^%b\r\n]*)?)' % (pad[:2], sep, sep)
        self._plain_rows = (rb"\A(?:%b(?:%b%b)*(?:\r\n?|\n))*" % (plain, sep, plain)).decode()

    def plain_length(self, data: bytes) -> int:
        """The length of the whole rows at the start of `data` that Arrow's parser can take."""
        if not self._is_one_byte or data.startswith(b"\xef\xbb\xbf"):
            return 0
        if not self._dialect.quoted or b'"' not in data:
            feed = data.rfind(b"\n")
            return max(feed, data.rfind(b"\r", feed + 1)) + 1
        rest = pc.replace_substring_regex(pa.array([data], pa.binary()), self._plain_rows, "")
        return len(data) - int(pc.binary_length(rest)[0].as_py())

    def rows(self, data: bytes, line: int, *, final: bool) -> Iterator[Row]:
        """The whole rows of `data`, which starts on `line`. If `final`, it ends in a line end."""
        start = 0
        while start < len(data):
            match = self._row.match(data, start)
            assert match, "every part of the pattern is optional"
            if data.startswith(self.separator, match.end()):
                check_columns(MAX_COLUMNS + 1)
            end = LINE_END.search(data, match.end())
            if match[1] is None and final:
                raise self._unreadable(line, "has a quote that is never closed", data)
            if match[1] is None or not end:
                return
            text = data[start : end.start()]
            breaks = count_lines(text) if b'"' in text else 0
            well_quoted = end.start() == match.end()
            if not well_quoted and (breaks or text.count(b'"') % 2):
                problem = "has a quote that is not closed, or text after a quote"
                raise self._unreadable(line, problem, data)
            yield Row(text, line, start, end.end(), well_quoted)
            start, line = end.end(), line + breaks + 1

    def cells(self, text: bytes) -> list[bytes | None]:
        """A well-quoted row's cells. An empty one is None unless it is quoted."""
        if not self._dialect.quoted or b'"' not in text:
            text = text.replace(self.separator + b" ", self.separator) if self._spaced else text
            return [cell or None for cell in text.split(self.separator)]
        matches = self._cell.finditer(text + self.separator)
        return [m[2] or None if m[1] is None else m[1].replace(b'""', b'"') for m in matches]

    def values(self, text: bytes) -> list[bytes | None]:
        """Like `cells`, but an unquoted one that is among `null_values` is None too."""
        cells, nulls = self.cells(text), self._nulls
        if len(nulls) == 1 or nulls.isdisjoint(cells):
            return cells
        if not self._dialect.quoted or b'"' not in text:
            return [None if cell in nulls else cell for cell in cells]
        matches = self._cell.finditer(text + self.separator)
        return [None if m[2] in nulls else cell for m, cell in zip(matches, cells, strict=True)]

    def has_no_value(self, text: bytes) -> bool:
        return bool(self._only_gaps.fullmatch(text))

    def spacing_length(self, data: bytes) -> int:
        """The length of the empty rows at the start of `data`."""
        return match.end() if (match := self._spacing.match(data)) else 0

    def has_quoted_cell(self, data: bytes) -> bool:
        """Whether some cell stands in quotes within one line, as a CSV writer puts them."""
        return bool(self._quoted_cell.search(data))

    def quoting_hint(self, data: bytes) -> str:
        """States the quoting rule. Advises turning quotes off only if `data` has no quoted cell."""
        if self.has_quoted_cell(data):
            return QUOTING_RULE
        hint = self._dialect.hint("quoted", "false")
        return f"{QUOTING_RULE}; if quotes are ordinary characters, " + hint

    def _unreadable(self, line: int, problem: str, data: bytes) -> MalformedError:
        """An error for the whole input: where the row ends is unknown, so it cannot be skipped."""
        return MalformedError(f"the row on line {line} {problem}; " + self.quoting_hint(data))


tokenizer_for = lru_cache(maxsize=64)(Tokenizer)
