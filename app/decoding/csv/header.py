"""Examines the first rows of CSV: takes the column names, and refuses what would be misread.

That is another delimiter than the one that is set, a title above the header, or another format.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile

from ...errors import MalformedError, TooLargeError
from ...records.limits import check_columns
from ..hints import parameter_hint
from .dialect import DELIMITERS, MAX_DELIMITER, Dialect, delimiter_name
from .tokenizer import NUMBER, Row, has_words_above_numbers, tokenizer_for

SAMPLE_ROWS = 30
SAMPLE_BYTES = 2**18
MAX_NAME_BYTES = 4096
_SKIP_LINES = parameter_hint("skipLines", "skipLines")
TITLE_HINT = "if a title stands above the header, give the number of its lines as " + _SKIP_LINES
"""Suggests no number of lines, as the row below may be a record that skipping would lose."""

_OTHER_FORMAT = re.compile(
    rb'(?P<JSON>\s*+(?:\[\s*+)?\{\s*+"[^"]*+"\s*+:)|(?P<XML>\s*+<\?xml )'
    rb"|(?P<HTML>(?i:\s*+<(?:!doctype html|html[ >])))"
)
_OTHER_LINE_END = re.compile("[\x1e\x85\u2028]")
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{3}")
_UTF8_CHARACTER = re.compile("[^\x00-\x7f\ufffd]")
_DECIMAL_COMMA = re.compile(rb"-*\d+,\d{1,3}")
_QUOTED = re.compile(rb'"[^"]*+"')

_SAMPLE_LINES = 6
_MAX_TITLE_LINES = 5
_USUAL = ",;\t|"
_CONTROLS = "".join(map(chr, [*range(0x01, 0x09), *range(0x0E, 0x1A), *range(0x1C, 0x20)]))
_UNUSUAL = "~^¦§¬þ•│\uff0c\uff1b" + _CONTROLS
_PUNCTUATION = ":!#*@$"
"""These count as separators only if the header has them too, as they are common in values."""
_ANY = f"[ {re.escape(_USUAL + _UNUSUAL + _PUNCTUATION)}]"
_CANDIDATE = re.compile(f"[{re.escape(_USUAL + _UNUSUAL + _PUNCTUATION)}]")
_NOT_A_SEPARATOR = re.compile(r"\([^()]*\)|\[[^][]*\]|://|/~")
"""Punctuation that separates nothing, as in the header `time (hh:mm)` or in a URL."""
_SPACED_NAMES = re.compile(r"^id \w|_\w* \w| \w+_")
"""Tells `id amount` and `city unit_price` from one name of several words, such as `Net Weight`."""
_SEPARATED = "the cells seem to be separated by {}; "
_BELOW_TITLE = (
    "the first row is one cell, but {} seems to separate those below it; if that row is a title, "
)

Cells = list[bytes]


def utf8_hint(data: bytes, dialect: Dialect) -> str:
    """Advice for a row of `data` that is not UTF-8. It names a charset only if that is likely."""
    text = data.decode(errors="replace")
    if len(_UTF8_CHARACTER.findall(text)) >= text.count("\ufffd"):
        return "other text around it is, so correct that line"
    if _OTHER_SCRIPT.search(data):
        return "save it as UTF-8, or to name its charset, " + dialect.hint("charset", "NAME")
    hint = dialect.hint("charset", "windows-1252")
    return "save it as UTF-8, or if it is Western European text from Windows, " + hint


def column_names(rows: Sequence[Row], dialect: Dialect, declared: Sequence[str]) -> list[str]:
    """A name for each cell of a row, from the first rows; blank where the header has none."""
    first, tokenizer = rows[0], tokenizer_for(dialect)
    if not dialect.header:
        cells = _cells(first, dialect)
        if declared and list(map(_folded, cells)) == [_folded(name.encode()) for name in declared]:
            hint = dialect.hint("header", "present")
            raise MalformedError(f"line {first.line} is a header, not a record; " + hint)
        check_columns(width := dialect.cells or max(1, len(cells)))
        return list(declared) or [f"column{n}" for n in range(1, width + 1)]

    names = _header_cells(first, dialect, b"\n".join(row.text for row in rows))
    if len(rows) == 1 and _OTHER_LINE_END.search("".join(names)):
        raise MalformedError("the rows do not end in LF, CRLF or CR; save the text with those")
    filled = [row for row in rows if row.well_quoted and not tokenizer.has_no_value(row.text)]
    names = _with_trailing_cells(names, filled[1:], dialect)
    _check_title(filled, names, dialect, declared)
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        one, other, *_ = (n for n, name in enumerate(names, 1) if name == repeated[0])
        reason = f"the header on line {first.line} repeats a name, in cells {one} and {other}"
        raise MalformedError(f"{reason}; rename one" + _record_hint(first, dialect))
    return _match_declared(names, declared, rows, dialect) if declared else names


def with_optional_space(header: Row, dialect: Dialect, declared: Sequence[str]) -> Dialect:
    """Makes a space part of the delimiter, if one follows each in the header."""
    separator = dialect.delimiter.encode()
    bare = _QUOTED.sub(b"x", header.text) if dialect.quoted else header.text
    may_be_spaced = dialect.header and len(separator) == 1 and separator != b" "
    is_spaced = 0 < bare.count(separator) == bare.count(separator + b" ")
    if may_be_spaced and is_spaced and not any(name.startswith(" ") for name in declared):
        return replace(dialect, delimiter=dialect.delimiter + " ")
    return dialect


def _cells(row: Row, dialect: Dialect) -> Cells:
    cells = tokenizer_for(dialect).cells(row.text) if row.well_quoted else []
    return [cell or b"" for cell in cells]


def _folded(cell: bytes) -> str:
    return cell.decode(errors="replace").strip().casefold()


def _with_trailing_cells(names: list[str], rows: Sequence[Row], dialect: Dialect) -> list[str]:
    """Fits the header to the rows, if only one of the two ends in a delimiter."""
    if not rows or abs((width := len(_cells(rows[0], dialect))) - len(names)) != 1:
        return names
    table = [_cells(row, dialect) for row in rows]
    if any(len(cells) != width for cells in table):
        return names
    if width < len(names):
        return names if names[-1] or not any(cells[-1] for cells in table) else names[:-1]
    separator = tokenizer_for(dialect).separator
    if not all(row.text.endswith(separator) for row in rows):
        return names
    if dialect.delimiter == "," and len(names) > 1 and _may_lack_quotes(rows, table):
        return names
    return [*names, ""]


def _may_lack_quotes(rows: Sequence[Row], table: list[Cells]) -> bool:
    """Whether the extra comma may be that of `Lee, Ann` or `2,5`, before an empty last cell."""
    if len(rows) < 2 or all(b", " in _QUOTED.sub(b"x", row.text) for row in rows):
        return True
    return any(
        all(_DECIMAL_COMMA.fullmatch(b",".join(cells[at : at + 2])) for cells in table)
        for at in range(1, len(table[0]) - 2)
    )


def _check_title(
    rows: Sequence[Row], names: list[str], dialect: Dialect, declared: Sequence[str]
) -> None:
    """Refuses a header above a wider table, as maxErrorCount could drop all the real rows."""
    width = len(names) if any(names[1:]) else 1  # a spreadsheet pads a title with empty cells
    if len(rows) < 2 or not any(_cells(rows[-1], dialect)[width:]):
        return
    table = [_cells(row, dialect) for row in rows]
    start = len(table) - 1
    while start > 1 and len(table[start - 1]) == len(table[-1]) and any(table[start - 1][1:]):
        start -= 1
    count, line = len(table) - start, rows[start].line
    is_header = _is_header(table[start], table[start + 1 :], declared)
    may_be_header = start == 1 or width == 1 or not any(map(NUMBER.fullmatch, table[start]))
    is_table = count > 2 or (len(names) == 1 and count >= min(2, len(table) - 1))
    if not (is_header or (is_table and may_be_header and start <= _MAX_TITLE_LINES)):
        return
    if not is_header and len(table[start]) == len(names):
        return  # `CellReader` names the blank header cell
    if not is_header:
        hint = "a cell that holds the delimiter needs quotes; " + TITLE_HINT
    elif _is_title(rows[: start + 1], table[:start], table[start]):
        hint = _title_hint(line, dialect)
    else:
        hint = "if they are a second table, send it as a file of its own; " + TITLE_HINT
    below = f"the rows from line {line} have {len(table[start])} cells"
    raise MalformedError(f"{below}, but the header on line {rows[0].line} has {width}; " + hint)


def _is_header(cells: Cells, below: list[Cells], declared: Sequence[str]) -> bool:
    """Whether a row is clearly a header: it has declared names, or has words above numbers."""
    if {name.strip().casefold() for name in declared}.intersection(map(_folded, cells)):
        return True
    return has_words_above_numbers(cells, below)


def _is_title(rows: Sequence[Row], above: list[Cells], header: Cells) -> bool:
    """Whether the rows above a header are clearly a title. `rows` are those and the header."""
    if len(above) == 1:
        return True
    if len(above) > _MAX_TITLE_LINES or any(NUMBER.fullmatch(cells[0]) for cells in above):
        return False
    is_set_apart = rows[-1].line > rows[-2].line + 1 and not set(above[0]) & set(header) - {b""}
    return is_set_apart or not any(any(cells[1:]) for cells in above)


def _title_hint(header_line: int, dialect: Dialect) -> str:
    hint = dialect.hint("skipLines", str(header_line - 1))
    return f"if line {header_line} is the real header and no record is above it, " + hint


def _record_hint(header: Row, dialect: Dialect) -> str:
    """Advises reading the header as a record only if it holds a number, as names seldom do."""
    if any(map(NUMBER.fullmatch, _cells(header, dialect))):
        return "; if that line is a record, " + dialect.hint("header", "absent")
    return "; if there is no header, turn the header setting off"


def _header_cells(row: Row, dialect: Dialect, sample: bytes) -> list[str]:
    if not row.well_quoted:
        problem = f"the header on line {row.line} has text after a closing quote"
        raise MalformedError(f"{problem}; " + tokenizer_for(dialect).quoting_hint(sample))
    cells = _cells(row, dialect)
    check_columns(len(cells))
    if max(map(len, cells)) > MAX_NAME_BYTES:
        raise TooLargeError(f"a header cell on line {row.line} is over {MAX_NAME_BYTES} bytes")
    try:
        return [cell.decode() if cell.strip() else "" for cell in cells]
    except UnicodeDecodeError:
        hint = utf8_hint(sample, dialect)
        raise MalformedError(f"line {row.line} is not valid UTF-8; " + hint) from None


def as_declared(names: Sequence[str], declared: Sequence[str]) -> list[str]:
    """Gives a header cell the declared name from which it differs only in case or spaces."""
    known = set(declared)
    absent = {name.strip().casefold(): name for name in sorted(known.difference(names))}
    return [name if name in known else absent.pop(name.strip().casefold(), name) for name in names]


def _match_declared(
    names: list[str], declared: Sequence[str], rows: Sequence[Row], dialect: Dialect
) -> list[str]:
    """Refuses a header that has none of the declared names."""
    names = as_declared(names, declared)
    if not set(declared).isdisjoint(names):
        return names
    first, table = rows[0], [_cells(row, dialect) or [b""] for row in rows]
    at = next((at for at, cells in enumerate(table) if _is_header(cells, [], declared)), 0)
    if at and _is_title(rows[: at + 1], table[:at], table[at]):
        hint = _title_hint(rows[at].line, dialect)
    else:
        hint = "rename its cells or the columns" + _record_hint(first, dialect) + "; " + TITLE_HINT
    reason = f"the header on line {first.line} names none of the declared columns; "
    raise MalformedError(reason + hint)


def check_format(top: bytes, dialect: Dialect, declared: Sequence[str]) -> None:
    """Refuses text that is not a table, or whose cells have another delimiter."""
    if dialect.header and (found := _OTHER_FORMAT.match(top)):
        raise MalformedError(f"the text is {found.lastgroup}, not a table with a header")
    if not dialect.cells:
        whole_lines = top[: max(top.rfind(b"\n"), top.rfind(b"\r")) + 1]
        _check_separator(whole_lines[:SAMPLE_BYTES], dialect, declared)


def _check_separator(top: bytes, dialect: Dialect, declared: Sequence[str]) -> None:
    bare = _QUOTED.sub(b"x", top) if dialect.quoted else top
    lines = list(filter(None, bare.splitlines()))[: _MAX_TITLE_LINES + _SAMPLE_LINES]
    first, *below = (line.decode(errors="replace") for line in lines or [b""])
    others = below[: _SAMPLE_LINES - 1]
    own = first.count(dialect.delimiter)
    if not own and (first in declared if dialect.header else len(declared) == 1):
        return
    if not own and dialect.header and _splits_at_spaces(first, others):
        raise _separator_error(" ", dialect)
    may_be_title = not own and len(others) > 1 and not (dialect.quoted and top.startswith(b'"'))
    candidates = set(_CANDIDATE.findall(first + "".join(below[:_MAX_TITLE_LINES])))
    if own and not dialect.header and (dialect.delimiter != "," or len(declared) == own + 1):
        candidates.intersection_update(_USUAL)  # the settings fit, so the `^` of `DOE^JOHN` is text
    # The usual ones come first, and 0x1e last, as it is meant to separate rows.
    ranks = {sep: (sep not in _USUAL, sep == "\x1e", -first.count(sep), sep) for sep in candidates}
    for sep in sorted(candidates.difference(dialect.delimiter), key=ranks.__getitem__):
        if _splits_better(sep, own, first, others, has_header=dialect.header):
            raise _separator_error(_whole_separator(sep, first, others), dialect)
        if may_be_title and _splits_table(sep, below):
            raise _separator_error(sep, dialect, _BELOW_TITLE)


def _splits_better(sep: str, own: int, first: str, others: list[str], *, has_header: bool) -> bool:
    """Whether `sep` fits better than the delimiter, which `first` holds `own` times."""
    if not (count := first.count(sep)):
        return False
    if sep in _USUAL:
        return not own or (count >= own and [line.count(sep) for line in others[:1]] == [count])
    if sep in _CONTROLS and has_header and not own:
        return True
    if sep in _PUNCTUATION and (own or not has_header):
        return False
    first, *others = (_NOT_A_SEPARATOR.sub("x", line) for line in [first, *others])
    alike = sum(line.count(sep) == first.count(sep) for line in others)
    filled = sum(bool(cell.strip()) for cell in first.split(sep))
    return filled > own + 1 and (alike == len(others) > 0 if own else 2 * alike > len(others))


def _splits_at_spaces(first: str, others: list[str]) -> bool:
    if not _SPACED_NAMES.search(first):
        return False
    header, *rows = (line.encode().split(b" ") for line in [first, *others])
    return all(len(row) == len(header) for row in rows) and has_words_above_numbers(header, rows)


def _splits_table(sep: str, lines: list[str]) -> bool:
    """Whether the lines below a title, which may have more lines, are a table split by it."""
    table = list(dropwhile(lambda line: sep not in line, lines))[: _SAMPLE_LINES - 1]
    if len(table) < 2 or len({line.count(sep) for line in table}) > 1 or sep in _PUNCTUATION:
        return False
    if sep in _USUAL + _CONTROLS and sep in lines[0]:
        return True
    header, *rows = ([cell.encode() for cell in line.split(sep)] for line in table)
    return has_words_above_numbers(header, rows)


def _whole_separator(sep: str, first: str, others: list[str]) -> str:
    """All of a separator such as `~|~`, as naming a part of it would leave the rest in cells."""
    runs = {run for run in re.findall(f"{_ANY}+", first) if sep in run}
    run = runs.pop()
    is_alike = all(line.count(run) == first.count(run) for line in others)
    is_whole = not runs and is_alike and len(run) <= MAX_DELIMITER and run != sep + " "
    return run if is_whole else sep


def _separator_error(separator: str, dialect: Dialect, finding: str = _SEPARATED) -> MalformedError:
    """`finding` has a `{}` for the separator."""
    name = delimiter_name(separator)
    reason = finding.format(f"a {name}" if name in DELIMITERS else f"'{name}'")
    otherwise = "if there is just one column, declare it in columns"
    if dialect.quoted:
        otherwise = "if it is part of a cell instead, put that cell of the first row in quotes"
    return MalformedError(reason + dialect.hint("delimiter", separator) + f"; {otherwise}")
