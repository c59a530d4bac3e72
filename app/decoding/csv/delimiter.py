"""Refuses CSV whose first rows show that its cells are separated by something else."""

import re
from collections.abc import Sequence
from itertools import dropwhile

from ...errors import MalformedError
from .dialect import DELIMITERS, MAX_DELIMITER, Dialect, delimiter_name
from .tokenizer import has_words_above_numbers

QUOTED = re.compile(rb'"[^"]*+"')

_SAMPLE_LINES = 6
MAX_TITLE_LINES = 5
_SAMPLE_BYTES = 2**18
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


def check_separator(top: bytes, dialect: Dialect, declared: Sequence[str]) -> None:
    if dialect.cells:
        return
    top = top[:_SAMPLE_BYTES]
    bare = QUOTED.sub(b"x", top) if dialect.quoted else top
    lines = list(filter(None, bare.splitlines()))[: MAX_TITLE_LINES + _SAMPLE_LINES]
    first, *below = (line.decode(errors="replace") for line in lines or [b""])
    others = below[: _SAMPLE_LINES - 1]
    own = first.count(dialect.delimiter)
    if not own and (first in declared if dialect.header else len(declared) == 1):
        return
    if not own and dialect.header and _splits_at_spaces(first, others):
        raise _wrong_separator(" ", dialect)
    may_be_title = not own and len(others) > 1 and not (dialect.quoted and top.startswith(b'"'))
    candidates = set(_CANDIDATE.findall(first + "".join(below[:MAX_TITLE_LINES])))
    if own and not dialect.header and (dialect.delimiter != "," or len(declared) == own + 1):
        candidates.intersection_update(_USUAL)  # the settings fit, so the `^` of `DOE^JOHN` is text
    # The usual ones come first, and 0x1e last, as it is meant to separate rows.
    ranks = {
        sep: (
            sep not in _USUAL,
            sep == "\x1e",
            -first.count(sep),
            sep,
        )
        for sep in candidates
    }
    for sep in sorted(candidates.difference(dialect.delimiter), key=ranks.__getitem__):
        if _splits_better(sep, own, first, others, has_header=dialect.header):
            raise _wrong_separator(_whole_separator(sep, first, others), dialect)
        if may_be_title and _splits_table(sep, below):
            raise MalformedError(
                f"the first row is one cell, but {_describe(sep)} "
                "seems to separate those below it; if that row is a title, "
                + dialect.hint("delimiter", sep)
                + "; "
                + _one_column_hint(dialect)
            )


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


def _wrong_separator(separator: str, dialect: Dialect) -> MalformedError:
    return MalformedError(
        f"the cells seem to be separated by {_describe(separator)}; "
        + dialect.hint("delimiter", separator)
        + "; "
        + _one_column_hint(dialect)
    )


def _describe(separator: str) -> str:
    name = delimiter_name(separator)
    return f"a {name}" if name in DELIMITERS else f"'{name}'"


def _one_column_hint(dialect: Dialect) -> str:
    if dialect.quoted:
        return "if it is part of a cell instead, put that cell of the first row in quotes"
    return "if there is just one column, declare it in columns"
