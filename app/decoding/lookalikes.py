"""Tells whether what `skipLastLines` left out is clearly a record, from the records before it.

Declared columns cannot tell, as a trailer such as `Total,11` is valid under most of them.
"""

import re
from collections.abc import Sequence

SAMPLE_ROWS = 20
_AMOUNT = re.compile(r"[-+($€£ ]*[0-9]+(?:[., '][0-9]{3})*(?:[.,][0-9]+)?[-)%$€£ ]*")
_DIGIT = re.compile("[0-9]")


def is_like_records(cells: Sequence[str], records: Sequence[Sequence[str]]) -> bool:
    """Whether each cell is of a kind that its column has, and the row cannot be one of totals."""
    records = [record for record in records if len(record) == len(cells)]
    if len(cells) < 2 or not records:
        return False
    kinds = list(map(_kind, cells))
    columns = zip(kinds, zip(*records, strict=True), strict=True)
    if not all(kind in map(_kind, column) for kind, column in columns):
        return False
    firsts = {record[0] for record in records}
    if cells[0].strip() and cells[0] in firsts:
        return True
    if (
        len(firsts) == 1 < len(records)
    ):  # the first cell is the type of record, and this has another
        return False
    filled = [kind for kind in kinds if kind != "empty"]
    return kinds[0] in ("amount", "code") or any(kind != "amount" for kind in filled[1:])


def _kind(cell: str) -> str:
    """A `code` is any other text with a digit, such as a date or `A-17`."""
    if not (cell := cell.strip()):
        return "empty"
    return "amount" if _AMOUNT.fullmatch(cell) else "code" if _DIGIT.search(cell) else "words"
