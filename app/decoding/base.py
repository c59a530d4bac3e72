"""The reader interface: what every format's reader is given, and the blocks that it yields."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..config.columns import Column
from ..config.source_format import CELL_FORMATS, FileSettings
from ..errors import TooLargeError
from ..records.base import MAX_PREFIXES, Records, Rejects
from ..units import MIB
from .hints import Origin

MAX_LINE_BYTES = 16 * MIB
"""The longest row of CSV, and the longest line of a source's file."""
MAX_WHOLE_BYTES = 32 * MIB
"""The most of a source's file that is held at once: a blob, or JSON that is not an array."""
DEFAULT_SETTINGS = FileSettings(format="blob")
"""For bytes that belong to no source. The registry chooses their reader, not this `format`."""


@dataclass(frozen=True)
class Position:
    """A place between two records. Sources store it in `stateDir`, so a new field needs a default.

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
    member: int = 0
    """In an archive, the number of files before the one that the other fields refer to."""


START = Position(offset=0, line=1, count=0, names=(), delimiter="")


class RecordLocation(NamedTuple):
    """Where a record is in its file, as far as the format can tell."""

    record: int | None = None
    line: int | None = None
    offset: int | None = None
    text: bytes | None = None
    member: str | None = None
    """The file in an archive that holds it."""


Locate = Callable[[int], RecordLocation]
"""Gives the place in the file of the record with that number."""


@dataclass(slots=True)
class RecordBlock:
    """About `BLOCK_BYTES` of records, and the position at which reading can resume after them."""

    groups: dict[str, Records]
    """The records by prefix."""
    end: Position = START
    locate: Locate = RecordLocation
    """Finds a record of this block, good or bad, by its number."""

    @classmethod
    def counted(cls, groups: dict[str, Records], before: int, after: int) -> "RecordBlock":
        """For a format that resumes by `count`. The block's records are numbered from 1."""
        return cls(groups, Position(0, 1, after, (), ""), lambda n: RecordLocation(before + n))


@dataclass(slots=True)
class ReadContext:
    """All that a reader is told about one body or file, apart from its bytes."""

    settings: FileSettings = field(default_factory=lambda: DEFAULT_SETTINGS)
    prefix: Callable[[], str] = str
    """Gives the current prefix for records that carry none."""
    columns: Sequence[Column] | None = None
    """The declared columns, which name the cells of CSV that has no header."""
    keep_originals: bool = False
    """Whether the output format needs each record's bytes as they were sent."""
    rejects: Rejects = field(default_factory=lambda: Rejects(sys.maxsize))
    """A source empties this after each block, and decides itself how many are too many."""
    origin: Origin = "source"
    """Decides whose settings a hint names, and `is_body`."""
    parameters: Mapping[str, str] = field(default_factory=dict)
    """A body's Content-Type parameters, with their names in lower case."""
    max_bytes: int = 64 * MIB
    """The most that an Arrow, Parquet or Avro body may unpack to."""
    abandoned: threading.Event = field(default_factory=threading.Event)
    """Set once nobody waits for the next block. That ends a child process that is decoding it."""
    prefix_ignored: threading.Event | None = None
    """If given, all records get `prefix`, and the event is set when one carries its own."""
    growing: bool = False
    """Whether the file may be appended to, so that an unfinished last record is left for later."""
    resume: Position | None = None
    """The `end` of the last block that an earlier read of the file gave."""
    spool: Path | None = None
    """The folder for temporary copies of files that can be read only with seeking."""
    on_content: Callable[[bytes], object] | None = None
    """A source calls this with each chunk of the file once it is decrypted and unpacked."""
    skipped_record: threading.Event = field(default_factory=threading.Event)
    """Set when `skipLastLines` has left out what looks like a record."""

    @property
    def is_body(self) -> bool:
        """A body is read as a file is, with three differences, as it is one batch in memory.

        Its records are numbered across its blocks. `maxBodyBytes` limits it instead of
        `MAX_WHOLE_BYTES` and the length of a line. If it is a table, it is a single block.
        """
        return self.origin == "body"

    @property
    def charset(self) -> str | None:
        return self.parameters.get("charset", self.settings.encoding)

    @property
    def declared(self) -> Sequence[Column]:
        """A source's columns, also where `columns` is not given as no record is to be checked."""
        return self.columns or self.settings.columns or ()

    @property
    def start(self) -> Position:
        return self.resume or START

    @property
    def first_byte(self) -> int:
        """Where in the unpacked file the chunks must start. Only UTF-8 can be entered midway."""
        if not self.resume or not self.settings.appendable or self.settings.encoding:
            return 0
        # CSV needs the byte before its position, which may be the first half of a CRLF.
        return max(0, self.resume.offset - (self.settings.format in CELL_FORMATS))


Blocks = Iterator[RecordBlock]
Reader = Callable[[Iterable[bytes], ReadContext], Blocks]
"""Reads a body or a file, given in chunks of any size."""


def too_many_prefixes(record: int) -> TooLargeError:
    reason = f"the batch has more than {MAX_PREFIXES} prefixes; split it"
    return TooLargeError(reason, record=record)
