"""Column names from the top of a CSV file, and the signs that it is about to be misread."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from ..errors import MalformedError, TooLargeError
from ..records.rows import check_columns
from .csv_dialect import DELIMITERS, Dialect
from .csv_grammar import Row, grammar_for

SAMPLE_ROWS = 30
MAX_NAME_BYTES = 4096

_SAMPLE_LINES = 6
_SAMPLE_BYTES = 2**18
_QUOTED = re.compile(rb'"[^"]*+"')
_USUAL = {name: mark for name, mark in DELIMITERS.items() if name != "space"}


def not_utf8(line: int, dialect: Dialect) -> str:
    remedy = dialect.fix("charset", "windows-1252")
    return f"line {line} is not valid UTF-8; save it as UTF-8, or {remedy} (or whichever it is in)"


def check_text(top: bytes, dialect: Dialect) -> None:
    """Refuses what is not text in the charset that it is being read in."""
    if top.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise MalformedError("the data is a workbook or is compressed; save or unpack it as CSV")
    if top.startswith((b"\xff\xfe", b"\xfe\xff", "\xff\xfe".encode())):
        raise MalformedError(f"the text is UTF-16; {dialect.fix('charset', 'utf-16')}")
    if top.startswith("\xef\xbb\xbf".encode()):
        raise MalformedError(f"the text has UTF-8's own mark; {dialect.fix('charset', 'utf-8')}")
    if dialect.header and 0 in top[:2] and 0 in top[2:4]:
        charset = "utf-16-le" if top[0] else "utf-16-be"
        raise MalformedError(f"the text looks like UTF-16; {dialect.fix('charset', charset)}")


def check_delimiter(top: bytes, dialect: Dialect, declared: Sequence[str]) -> None:
    """Refuses text that another usual delimiter would split better."""
    if dialect.cells:
        return
    top = top[:_SAMPLE_BYTES]
    opens_quoted = dialect.quoted and top.startswith(b'"')
    bare = _QUOTED.sub(b"x", top) if dialect.quoted else top
    first, *others = [line for line in bare.splitlines() if line][:_SAMPLE_LINES] or [b""]
    own = first.count(dialect.delimiter.encode())
    if not own and (len(declared) == 1 if not dialect.header else first in _encoded(declared)):
        return
    for name, mark in sorted(_USUAL.items(), key=lambda usual: -first.count(usual[1].encode())):
        if mark in dialect.delimiter:
            continue
        count, below = first.count(mark.encode()), [line.count(mark.encode()) for line in others]
        if count and (not own or (count >= own and below[:1] == [count])):
            raise MalformedError(
                f"the cells seem to be separated by a {name}; {dialect.fix('delimiter', name)}; "
                "if it is part of a cell instead, put that cell of the first row in quotes"
            )
        if not own and not opens_quoted and len(below) > 1 and min(below) == max(below) > 0:
            raise MalformedError(
                f"the first row is one cell, but a {name} seems to separate those below it; "
                f"{dialect.fix('delimiter', name)}, and skipLines for a title; "
                "if there is just one column, put its first cell in quotes"
            )


def _encoded(names: Sequence[str]) -> list[bytes]:
    return [name.encode() for name in names]


def column_names(rows: Sequence[Row], dialect: Dialect, declared: Sequence[str]) -> list[str]:
    """A name for each cell of a row, from the first rows; blank where the header has none."""
    first, grammar = rows[0], grammar_for(dialect)
    if not dialect.header:
        cells = grammar.cells(first.text) if first.well_quoted else []
        if declared and cells == _encoded(declared):
            remedy = dialect.fix("header", "present")
            raise MalformedError(f"line {first.line} is a header, not a record; {remedy}")
        check_columns(width := dialect.cells or max(1, len(cells)))
        return list(declared) or [f"column{n}" for n in range(1, width + 1)]

    names = _header_cells(first, dialect)
    _check_title(rows, len(names), dialect)
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        places = [str(n) for n, name in enumerate(names, 1) if name == repeated[0]]
        raise MalformedError(
            f"the header on line {first.line} repeats a name, in cells {' and '.join(places[:2])}; "
            f"rename one, or if that line is a record, {dialect.fix('header', 'absent')}"
        )
    return _as_declared(names, declared, first.line, dialect) if declared else names


def spaced(header: Row, dialect: Dialect, declared: Sequence[str]) -> Dialect:
    """Makes a space part of the delimiter, if one follows each in the header."""
    mark = dialect.delimiter.encode()
    bare = _QUOTED.sub(b"x", header.text) if dialect.quoted else header.text
    typed_so = len(mark) == 1 and mark != b" " and 0 < bare.count(mark) == bare.count(mark + b" ")
    if dialect.header and typed_so and not any(name.startswith(" ") for name in declared):
        return replace(dialect, delimiter=dialect.delimiter + " ")
    return dialect


def _check_title(rows: Sequence[Row], width: int, dialect: Dialect) -> None:
    """Refuses a header above a wider table, or maxErrorCount could leave out all the real rows."""
    grammar = grammar_for(dialect)
    if rows[-1].well_quoted and len(grammar.cells(rows[-1].text)) <= width:
        return
    below = [(len(grammar.cells(row.text)), row.line) for row in rows[1:] if row.well_quoted]
    table = list(takewhile(lambda row: row[0] == below[-1][0], reversed(below)))
    is_table = len(table) > 2 or (width == 1 and len(table) >= min(2, len(below)))
    if table and is_table and table[0][0] > width:
        count, line = table[-1]
        raise MalformedError(
            f"the rows from line {line} have {count} cells, but the header on line {rows[0].line} "
            f"has {width}; {title_remedy(line, dialect)}"
        )


def title_remedy(header_line: int, dialect: Dialect) -> str:
    remedy = dialect.fix("skipLines", str(header_line - 1))
    return f"if line {header_line} is the real header, below a title, {remedy}"


def _header_cells(row: Row, dialect: Dialect) -> list[str]:
    grammar = grammar_for(dialect)
    if not row.well_quoted:
        fault = f"the header on line {row.line} has text after a closing quote"
        raise MalformedError(f"{fault}; {grammar.quoting_remedy()}")
    cells = [cell or b"" for cell in grammar.cells(row.text)]
    check_columns(len(cells))
    if max(map(len, cells)) > MAX_NAME_BYTES:
        raise TooLargeError(f"a header cell on line {row.line} is over {MAX_NAME_BYTES} bytes")
    try:
        return [cell.decode() if cell.strip() else "" for cell in cells]
    except UnicodeDecodeError:
        raise MalformedError(not_utf8(row.line, dialect)) from None


def _as_declared(
    names: list[str], declared: Sequence[str], line: int, dialect: Dialect
) -> list[str]:
    """Gives a header cell the declared name from which only case or outer spaces set it apart."""
    known = set(declared)
    absent = {name.strip().casefold(): name for name in sorted(known.difference(names))}
    names = [name if name in known else absent.pop(name.strip().casefold(), name) for name in names]
    if known.isdisjoint(names):
        raise MalformedError(
            f"the header on line {line} names none of the declared columns; if it is a record, "
            f"{dialect.fix('header', 'absent')}; if a title, {dialect.fix('skipLines', str(line))}"
        )
    return names
