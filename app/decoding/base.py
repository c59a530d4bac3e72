"""What the readers of whole files are told, and what they give: a block of records at a time."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ..config.columns import Column
from ..config.source_format import CELL_FORMATS, FileSettings
from ..records.arrow.records import ArrowRecords
from ..records.base import Records
from ..records.rejects import Rejects
from .options import Options
from .reserved_columns import by_prefix


@dataclass(frozen=True)
class Position:
    """A place between two records. Sources store it in `stateDir`, so its fields must not change.

    Text formats and chunks resume at `offset`; the others skip `count` records.
    """

    offset: int
    """The bytes before it, once converted to UTF-8."""
    line: int
    """The number of the next line."""
    count: int
    """The records before it, bad ones included."""
    names: Sequence[str]
    """The column names of CSV, or the header line of text."""
    delimiter: str
    """The delimiter of CSV, or a CR if that alone ends the lines of text or NDJSON."""


START = Position(offset=0, line=1, count=0, names=(), delimiter="")
MAX_WHOLE_BYTES = 32 * 2**20
"""The most that is held in one piece: a blob, or a JSON value that is not an array."""


class RecordLocation(NamedTuple):
    """Where a record stands in its file, as far as the format can tell."""

    record: int | None = None
    line: int | None = None
    offset: int | None = None
    text: bytes | None = None


@dataclass
class RecordBlock:
    groups: dict[str, Records]
    """The records by prefix."""
    end: Position
    locate: Callable[[int], RecordLocation]
    """Finds a record of this part, good or bad, by its number."""


@dataclass
class ReadContext:
    settings: FileSettings
    prefix: Callable[[], str] = str
    """Gives the prefix, right now, of records that carry none."""
    columns: Sequence[Column] | None = None
    keep_originals: bool = False
    growing: bool = False
    """Whether more may be appended, so that an unfinished last record waits."""
    resume: Position | None = None
    """The end of the last part that an earlier reading gave."""
    spool: Path | None = None
    """The folder for what has to be on disk to be read."""
    rejects: Rejects = field(default_factory=lambda: Rejects(sys.maxsize))
    """Whoever takes a part empties this, and decides how many are too many."""
    abandoned: threading.Event = field(default_factory=threading.Event)
    """Set once nobody waits for the next part, which ends a child process that works on it."""
    prefix_ignored: threading.Event | None = None
    """As in `Options`."""

    @property
    def start(self) -> Position:
        return self.resume or START

    @property
    def first_byte(self) -> int:
        """Where in the unpacked file the chunks must start."""
        if not self.settings.appendable or self.settings.encoding:
            return 0
        # CSV looks at the byte before its position, which may be the first half of a CRLF.
        return max(0, self.start.offset - (self.settings.format in CELL_FORMATS))

    def options(self) -> Options:
        return Options(
            self.prefix(),
            self.rejects,
            keep_originals=self.keep_originals,
            prefix_ignored=self.prefix_ignored,
        )

    def table_parts(self, tables: Iterable[pa.Table]) -> Iterator[RecordBlock]:
        """For formats that are resumed by counting records."""
        count = 0
        for whole in tables:
            table = whole.slice(max(0, self.start.count - count))
            count += whole.num_rows
            if table.num_rows:
                records = ArrowRecords(table, range(1, table.num_rows + 1))
                groups = by_prefix(records, self.options())
                yield counted_part(groups, count - table.num_rows, count)


def counted_part(groups: dict[str, Records], before: int, after: int) -> RecordBlock:
    return RecordBlock(
        groups, Position(0, 1, after, (), ""), lambda number: RecordLocation(before + number)
    )


FileReader = Callable[[Iterable[bytes], ReadContext], Iterator[RecordBlock]]
