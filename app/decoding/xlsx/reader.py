"""Turns a worksheet's rows into records. Cells become text, as in CSV, for `columns` to type."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from functools import partial
from itertools import chain, islice

import pyarrow as pa
from openpyxl.utils.cell import get_column_letter

from ...config.columns import Column, input_fields
from ...errors import InvalidRecordError, MalformedError, TooLargeError
from ...records.arrow.records import ArrowRecords
from ...records.base import BLOCK_BYTES
from ...records.limits import check_columns
from ..base import Blocks, Position, ReadContext, RecordBlock, RecordLocation
from ..csv.header import MAX_NAME_BYTES, as_declared
from ..lookalikes import SAMPLE_ROWS, is_like_records
from ..streams import spooled
from ..tables import by_prefix
from ..trailer import check_trailer_size
from .rows import sheet_rows
from .values import Cell
from .workbook import Row

_SAMPLE_ROWS = 30
_CELL_BYTES = 4
"""What a cell adds to a block's size besides its text, even if it is empty."""
_HELD_CELL_BYTES = 200
"""What a cell takes as Python objects."""
_IF_TITLE = "if a title stands above the header, give the number of its rows as skipLines"

_Names = dict[int, str]
"""The names of the columns, by their number."""


def read(chunks: Iterable[bytes], context: ReadContext) -> Blocks:
    settings = context.settings
    with spooled(chunks, context.spool) as file:
        if not file.seek(0, 2):
            return
        with closing(sheet_rows(file, context)) as every:
            rows: Iterator[Row] = (r for r in every if r[0] > settings.skip_lines and _has_value(r))
            rows = _without_last(rows, context) if settings.skip_last_lines else rows
            yield from _blocks(rows, context)


def _has_value(row: Row) -> bool:
    return any(not text.isspace() for _, text in row[1].values())


def _without_last(rows: Iterable[Row], context: ReadContext) -> Iterator[Row]:
    """Counts back from the last row that has a value. Empty rows above that one count."""
    held: deque[Row] = deque()
    before: deque[Row] = deque(maxlen=SAMPLE_ROWS)
    count, size = context.settings.skip_last_lines, 0
    is_header = context.settings.header is not False
    for row in rows:
        held.append(row)
        size += _size(row) + _HELD_CELL_BYTES * len(row[1])
        while held and (held[0][0] <= row[0] - count or len(held) > count):
            size -= _size(held[0]) + _HELD_CELL_BYTES * len(held[0][1])
            if not is_header and _size(held[0]) <= BLOCK_BYTES // SAMPLE_ROWS:
                before.append(held[0])
            is_header = False
            yield held.popleft()
        check_trailer_size(size)
    if held:
        sample = [cells for _, cells in (held[0], *before)]
        columns = sorted(set[int]().union(*sample))
        first, *others = ([row[at][1] if at in row else "" for at in columns] for row in sample)
        if is_like_records(first, others):
            context.skipped_record.set()


def _size(row: Row) -> int:
    return sum([len(text) for _, text in row[1].values()])


def _take(rows: Iterator[Row], row_bytes: int, limit: int | None = None) -> list[Row]:
    """Rows of about `BLOCK_BYTES`, if each takes `row_bytes` besides its text."""
    taken, size = [], 0
    for row in islice(rows, limit):
        taken.append(row)
        if (size := size + row_bytes + _size(row)) >= BLOCK_BYTES:
            break
    return taken


def _blocks(rows: Iterator[Row], context: ReadContext) -> Blocks:
    if not (sample := _take(rows, 0, _SAMPLE_ROWS)):
        return
    declared, rows = input_fields(context.columns), chain(sample, rows)
    if context.settings.header is False:
        names = _names_by_position(sample, declared)
    else:
        names = _header_names(sample, declared)
        _, header = next(rows)
        # Where two exports were pasted together, the header is repeated.
        rows = (row for row in rows if len(header) < 2 or row[1] != header)
    table, count = _SheetTable(names, context), context.start.count
    rows = islice(rows, count, None)
    row_bytes = sum(_CELL_BYTES + len(name) // 32 for name in names.values())
    while block := _take(rows, row_bytes):
        end = Position(0, block[-1][0] + 1, count + len(block), (), "")
        yield RecordBlock(
            by_prefix(table.records(block), context), end, partial(_locate, block, count)
        )
        count = end.count


def _locate(block: Sequence[Row], before: int, number: int) -> RecordLocation:
    line, cells = block[number - 1]
    texts = ("" if kind == "unreadable" else text for _, (kind, text) in sorted(cells.items()))
    return RecordLocation(before + number, line, None, "\t".join(texts).encode())


def _names_by_position(sample: Sequence[Row], declared: Sequence[str]) -> _Names:
    number, first = sample[0]
    if declared and as_declared([text for _, text in first.values()], declared) == declared:
        raise MalformedError(f"row {number} is a header; set `header: true` on the source")
    check_columns(width := max(max(cells) for _, cells in sample))
    return dict(enumerate(declared or [f"column{n}" for n in range(1, width + 1)], 1))


def _header_names(sample: Sequence[Row], declared: Sequence[str]) -> _Names:
    """Refuses a first row that is a title, or has names that cannot be told apart."""
    (number, first), *below = sample
    names = _as_names(first, declared)
    if declared and set(declared).isdisjoint(names.values()):
        real = (n for n, cells in below if set(declared) & set(_as_names(cells, declared).values()))
        reason = f"the header in row {number} names none of the declared columns"
        raise MalformedError(f"{reason}; {_title_hint(next(real, None))}")
    widest, cells = max(sample, key=lambda row: len(row[1]))
    if 2 * len(names) <= len(cells) and all(kind == "text" for kind, _ in cells.values()):
        reason = f"row {widest} has {len(cells)} cells, but the header in row {number} has"
        raise MalformedError(f"{reason} {len(names)}; name each column, or {_title_hint(widest)}")
    for column, (kind, text) in first.items():
        if kind == "unreadable":
            raise MalformedError(f"header cell {_place(column, number)} {text}")
        if len(text.encode()) > MAX_NAME_BYTES:
            raise TooLargeError(
                f"header cell {_place(column, number)} is over {MAX_NAME_BYTES} bytes"
            )
    for name, count in Counter(names.values()).items():
        if count > 1:
            one, other, *_ = (_place(at, number) for at in names if names[at] == name)
            raise MalformedError(f"the header repeats a name, in {one} and {other}; rename one")
    return names


def _as_names(cells: dict[int, Cell], declared: Sequence[str]) -> _Names:
    filled = {column: text for column, (_, text) in sorted(cells.items()) if text.strip()}
    return dict(zip(filled, as_declared(list(filled.values()), declared), strict=True))


def _title_hint(header: int | None) -> str:
    if not header:
        return f"check sheet; {_IF_TITLE}"
    return f"if row {header} is the real header, set `skipLines: {header - 1}` on the source"


def _place(column: int, row: int) -> str:
    return f"{get_column_letter(min(column, 18278))}{row}"


class _SheetTable:
    """Makes records of the rows below the header."""

    def __init__(self, names: _Names, context: ReadContext) -> None:
        self._names, self._context = names, context
        self._nulls = frozenset(context.settings.null_values)
        by_field = {column.field: column for column in reversed(context.columns or ())}
        self._respelled = {
            at: column
            for at, name in names.items()
            if (column := by_field.get(name)) and (column.pattern or column.decimal_mark != ".")
        }
        drops = by_field and context.settings.extra_fields == "drop"
        self._dropped = {at for at, name in names.items() if drops and name not in by_field}

    def records(self, rows: Sequence[Row]) -> ArrowRecords:
        kept, numbers = [], []
        for number, row in enumerate(rows, 1):
            if error := self._error(row, number):
                self._context.rejects.add(error)
            else:
                kept.append(row[1])
                numbers.append(number)
        columns = {name: self._column(at, kept) for at, name in self._names.items()}
        return ArrowRecords(pa.table(columns), numbers, untyped=True)

    def _error(self, row: Row, number: int) -> InvalidRecordError | None:
        line, cells = row
        for at, (kind, text) in cells.items():
            if at not in self._names and text.strip() and text not in self._nulls:
                hint = "declare more columns"
                if self._context.settings.header is not False:
                    hint = f"name it; {_IF_TITLE}"
                reason = f"cell {_place(at, line)} has a value, but its column has no name"
                raise MalformedError(f"{reason}; {hint}")
            if (
                kind in ("error", "unreadable")
                and text not in self._nulls
                and at not in self._dropped
            ):
                reason = (
                    text
                    if kind == "unreadable"
                    else f"is {text}; correct it, or add that to nullValues"
                )
                field = self._names[at]
                return InvalidRecordError(
                    f"cell {_place(at, line)} {reason}", record=number, field=field
                )
        return None

    def _column(self, at: int, rows: Sequence[dict[int, Cell]]) -> pa.Array:
        cells = [row.get(at) for row in rows]
        if self._nulls:
            cells = [None if cell and cell[1] in self._nulls else cell for cell in cells]
        if column := self._respelled.get(at):
            return pa.array([cell and _as_typed_in(column, cell) for cell in cells], pa.string())
        return pa.array([cell and cell[1] for cell in cells], pa.string())


def _as_typed_in(column: Column, cell: Cell) -> str:
    """Spells a real date or number as the column expects those that were typed as text."""
    kind, text = cell
    if kind == "number":
        return text.replace(".", column.decimal_mark)
    if kind == "date" and column.pattern:
        moment = datetime.fromisoformat(text)
        with suppress(ValueError):
            spelled = moment.strftime(column.pattern)
            if datetime.strptime(spelled, column.pattern) == moment:  # noqa: DTZ007
                return spelled
    return text
